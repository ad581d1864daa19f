"""Which lines of a text file are its points."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from sparseconv.io.errors import InputError
from sparseconv.io.pieces import ALL, Pieces

from .layout import COMMENT, FILLER, Layout, count_numbers, find_layout, is_count, split

_SUMMARY = re.compile(r"(grand )?total|sum|average|mean", re.I)


@dataclass(frozen=True)
class Block:
    """A stretch of the file: its ``rows`` of points, and the counts and comments among them."""

    separator: str
    rows: list[str] = field(default_factory=list)
    line_numbers: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    comments: dict[int, str] = field(default_factory=dict)

    def cells(self) -> Iterator[list[str]]:
        return (split(row, self.separator) for row in self.rows)


@dataclass
class Table:
    layout: Layout
    blocks: Pieces[Block]
    first_row: list[str]
    """Its cells or, if there are no points, the header's."""
    first_line: int
    promised: int | None
    """The sum of the lines that hold only a count, as in PTS."""
    commented_points: list[int]
    """The numbers of the lines that would be points but for a comment sign, as in ``#7,1,2,3``."""
    signs: set[str]
    """Which of the point, the comma and the quotation mark occur in the rows."""

    def cells(self) -> Iterator[list[str]]:
        return (row for block in self.blocks for row in block.cells())


def find_table(lines: Iterable[str], step: int = ALL) -> Table:
    """Go through ``lines`` once; if there are more than ``step`` points, every pass does again."""
    layout = find_layout(iter(lines))
    first_row, first_line = layout.header or [], 0
    count, promised, commented, signs = 0, layout.count or 0, [], set()
    for block in _blocks(lines, layout, step):
        if block.rows and not count:
            first_row, first_line = next(block.cells()), block.line_numbers[0]
        count += len(block.rows)
        promised += sum(block.counts)
        for number, line in block.comments.items():
            cells = split(line, layout.separator)
            if len(cells) == len(first_row) and count_numbers(cells) >= 3:
                commented.append(number)
        signs |= set(filter("".join(block.rows).__contains__, '.,"'))
    if not count and not layout.header:
        raise InputError("expected a header with x, y and z, or rows of at least three numbers")
    if count and _SUMMARY.fullmatch(split(block.rows[-1], layout.separator)[0]):
        raise InputError(
            f"line {block.line_numbers[-1]} sums up the others and is not a point; remove it"
        )
    sole = [block] if count <= step else None
    blocks = Pieces(count, step, lambda: sole or _blocks(lines, layout, step))
    total = None if layout.count is None else promised
    return Table(layout, blocks, first_row, first_line, total, commented, signs)


def _blocks(lines: Iterable[str], layout: Layout, step: int) -> Iterator[Block]:
    separator, counted, open_quote = layout.separator, layout.count is not None, False
    block = Block(separator, comments=dict(layout.comments))
    for number, line in enumerate(itertools.islice(lines, layout.start, None), layout.start + 1):
        if open_quote:  # a quoted cell goes on across a line break
            block.rows[-1] += f"\n{line}"
            open_quote = line.count('"') % 2 == 0
        elif counted and is_count(line):
            block.counts.append(int(line.strip(FILLER)))
        elif COMMENT.match(line):
            block.comments[number] = line
        elif line.strip(FILLER) and line != layout.header_line:
            if len(block.rows) == step:
                yield block
                block = Block(separator)
            block.rows.append(line)
            block.line_numbers.append(number)
            open_quote = (
                '"' in line and line.count('"') % 2 == 1 and f'{separator}"' in separator + line
            )
    if open_quote:
        raise InputError(f"line {block.line_numbers[-1]} opens a quotation that is never closed")
    yield block
