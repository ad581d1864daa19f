"""Which lines of a text file are its points."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from sparseconv.io.errors import InputError
from sparseconv.io.pieces import ALL, Pieces

from .layout import FILLER, Layout, count_numbers, find_layout, is_count, split

_SUMMARY = re.compile(r"(grand )?total|sum|average|mean", re.I)
_LEADING_ZERO = re.compile(r"0(?<![\d.]0)\d")


class CommentOrPointError(InputError):
    def __init__(self, line: int) -> None:
        super().__init__(
            f"line {line} may be a comment or a point; put its name in quotes if it is a point, "
            "or else delete the line"
        )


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
    comments: list[str]
    """Those that are not among the titles."""
    has_leading_zeros: bool
    signs: set[str]
    """Which of the point, the comma, the quotation mark and # occur in the rows."""

    def cells(self) -> Iterator[list[str]]:
        return (row for block in self.blocks for row in block.cells())


def find_table(
    lines: Iterable[str], step: int = ALL, columns: Sequence[str] | None = None
) -> Table:
    """Go through ``lines`` once; if there are more than ``step`` points, every pass does again."""
    layout = find_layout(lines, columns)
    first_row, first_line = layout.header or [], 0
    count, promised, comments, zeros, signs = 0, layout.count or 0, [], False, set()
    for block in _blocks(lines, layout, step):
        if block.rows and not count:
            first_row, first_line = next(block.cells()), block.line_numbers[0]
        count += len(block.rows)
        promised += sum(block.counts)
        comments += [line for n, line in block.comments.items() if n > len(layout.titles)]
        if layout.starts_with_names:
            _refuse_commented_points(block, len(first_row))
        text = "\n".join(block.rows)
        zeros = zeros or bool(_LEADING_ZERO.search(text))
        signs |= set(filter(text.__contains__, '.,"#'))
    if not count and not layout.header:
        raise InputError("expected a header with x, y and z, or rows of at least three numbers")
    if count and _SUMMARY.fullmatch(split(block.rows[-1], layout.separator)[0]):
        raise InputError(
            f"line {block.line_numbers[-1]} sums up the others and is not a point; remove it"
        )
    single = [block] if count <= step else None
    blocks = Pieces(count, step, lambda: single or _blocks(lines, layout, step))
    total = None if layout.count is None else promised
    return Table(layout, blocks, first_row, first_line, total, comments, zeros, signs)


def _refuse_commented_points(block: Block, width: int) -> None:
    for number, line in block.comments.items():
        cells = split(line, block.separator)
        numbers = cells if len(cells) == width else cells[1:4]  # a row may end early
        if len(cells) <= width and count_numbers(numbers) >= 3:
            raise CommentOrPointError(number)


def _blocks(lines: Iterable[str], layout: Layout, step: int) -> Iterator[Block]:
    separator, counted, comment = layout.separator, layout.count is not None, layout.comment
    repeated = {layout.header_line, *layout.subheaders}  # where files were joined
    block = Block(separator, comments=dict(layout.comments))
    numbered = enumerate(itertools.islice(lines, layout.start, None), layout.start + 1)
    for number, line in numbered:
        if counted and is_count(line):
            block.counts.append(int(line.strip(FILLER)))
        elif line in repeated or not line.strip(FILLER):
            continue
        elif comment.match(line):
            block.comments[number] = line
        else:
            if len(block.rows) == step:
                yield block
                block = Block(separator)
            if '"' in line and line.count('"') % 2 and f'{separator}"' in separator + line:
                line = _joined_to_its_end(line, number, numbered)
            block.rows.append(line)
            block.line_numbers.append(number)
    yield block


def _joined_to_its_end(first: str, number: int, rest: Iterator[tuple[int, str]]) -> str:
    """A row in which a quoted cell goes on across line breaks."""
    lines = [first]
    for _, line in rest:
        lines.append(line)
        if line.count('"') % 2:
            return "\n".join(lines)
    raise InputError(f"line {number} opens a quotation that is never closed")
