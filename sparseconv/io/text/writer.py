"""Writing a table of points. A cloud from a text file keeps its layout, remarks and cells."""

from __future__ import annotations

import bisect
import codecs
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import BinaryIO, NamedTuple

import numpy as np

from sparseconv.io.cloud import Array, InMetres, PointCloud, Source, is_text
from sparseconv.io.columns import AXES, columns_of, require_axes, require_distinct, types_of
from sparseconv.io.errors import InputError
from sparseconv.io.pieces import Pieces, with_common_options
from sparseconv.io.rows import ROWS_PER_WRITE

from .columns import cells_by_column
from .formulas import guarded, guarded_comment, guarded_line
from .layout import is_count, split
from .names import holds_names
from .numbers import is_missing, is_number
from .source import TextSource, declared_by


class _Piece(NamedTuple):
    columns: dict[str, Array]
    origin: Source
    source: TextSource | None
    """The origin again, if its layout is that of the new file."""


class _Style(NamedTuple):
    separator: str
    decimal: str = "."
    newline: str = "\n"
    encoding: str = "utf-8"

    def rows(self, columns: Iterable[Sequence[str]]) -> Iterator[str]:
        cells = (_quoted(column, self.separator) for column in columns)
        return map(self.separator.join, zip(*cells, strict=True))


def write(stream: BinaryIO, pieces: Pieces[PointCloud], *, separator: str) -> None:
    """``separator`` is the suffix's own, for a cloud that did not come from such a file."""

    def prepared(cloud: PointCloud) -> _Piece:
        source = cloud._source if isinstance(cloud._source, TextSource) else None
        if source and (source.suffix == ".csv") != (separator == ","):
            source = None
        columns = columns_of(cloud, types_of(source.columns) if source else {})
        return _Piece(_flattened(columns), cloud._source, source)

    def put(lines: Iterable[str]) -> None:
        stream.write(encoder.encode("".join(line + style.newline for line in lines)))

    for piece, unchanged in with_common_options(stream, pieces.map(prepared), _unchanged):
        if not stream.tell():
            style = _Style(separator)
            if source := piece.source:
                style = _Style(
                    source.layout.separator, source.decimal, source.newline, source.encoding
                )
            encoder = codecs.getincrementalencoder(style.encoding)("surrogateescape")
            notes = [f"# {guarded_comment(note)}" for note in _notes(piece)]
            # Programs take the first line of a CSV file for its header, so its notes come last.
            first, last = ([], notes) if separator == "," else (notes, [])
            put([*first, *_head(piece, style, pieces.count, bool(notes))])
        for lines in _body(piece, dict(unchanged), style):
            put(lines)
    put(last)


def _unchanged(piece: _Piece) -> set[tuple[str, int]]:
    """The columns that are as they were read, with their positions in a row."""
    columns, _, source = piece
    if not source:
        return set()
    kept = source.positions.items()
    return {(n, i) for n, i in kept if n in columns and _same(columns[n], source.columns[n])}


def _notes(piece: _Piece) -> list[str]:
    """What the cloud's file said about its points, and the lines that are kept do not."""
    metadata, source = piece.origin.metadata(), piece.source
    if not source:
        if isinstance(piece.origin, InMetres) and not metadata.system:
            metadata = replace(metadata, horizontal=(), vertical=())  # as is assumed anyway
        return metadata.comments()
    # The header is written with the columns' present names, which the user may have given.
    kept = declared_by(replace(source.layout, header=None), source.positions, metadata.remarks)
    said = {*kept.declarations(), *(line.strip("#/% ") for line in source.block.comments.values())}
    return [line for line in metadata.declarations() if line not in said]


def _head(piece: _Piece, style: _Style, points: int, has_notes: bool) -> list[str]:
    columns, _, source = piece
    lines, prefix, headed = [], "", style.separator == ","
    if source:
        prefix, headed = source.layout.header_prefix, source.layout.header is not None
        # A count would be wrong for another number of points.
        stale = source.promised not in (None, points)
        lines = [guarded_line(t) for t in source.layout.titles if not (stale and is_count(t))]
    if not headed and style.separator != ",":
        prefix = "# "  # programs that expect bare numbers pass over a comment
    if headed or has_notes or not points or list(columns) != list(AXES):
        lines += [prefix + row for row in style.rows([guarded(name)] for name in columns)]
    if source:
        blank = "-" if style.separator == " " else ""
        for line in source.layout.subheaders:
            cells = dict(enumerate(_as_text(split(line, style.separator))))
            lines += style.rows([cells.get(source.positions.get(n, -1), blank)] for n in columns)
    return lines


def _body(piece: _Piece, unchanged: dict[str, int], style: _Style) -> Iterator[list[str]]:
    """The lines of the points and of the comments among them, a few hundred at a time."""
    columns, origin, source = piece
    count = len(next(iter(columns.values())))
    comments = _comments_by_row(source, in_place=bool(unchanged)) if source else {}
    # Numbers that were filled up with zeros stay so in a selection, or in another layout.
    moved = not unchanged.keys() >= set(require_axes(columns))
    padding = origin.padding if isinstance(origin, TextSource) and moved else {}
    original = source.block.cells() if source and unchanged else iter(())
    width = max(unchanged.values(), default=0) + 1
    for start in range(0, count, ROWS_PER_WRITE):
        cells = cells_by_column(list(itertools.islice(original, ROWS_PER_WRITE)), width)
        words: list[Sequence[str]] = []
        for name, values in columns.items():
            if name not in unchanged:
                part = values[start : start + ROWS_PER_WRITE]
                words.append(_words(part, style.decimal, padding.get(name, 0)))
                if part.dtype.kind == "f" and holds_names(name):  # one gap makes them all floats
                    words[-1] = [word.removesuffix(f"{style.decimal}0") for word in words[-1]]
            elif values.dtype.kind in "iuf":
                words.append(cells[unchanged[name]])
            else:
                words.append(_as_text(cells[unchanged[name]]))
        rows = enumerate(style.rows(words), start)
        yield [line for index, row in rows for line in (*comments.get(index, ()), row)]
    yield comments.get(count, [])


def _comments_by_row(source: TextSource, *, in_place: bool) -> dict[int, list[str]]:
    """The comments that come before each row. All come first where the rows are others."""
    comments, block = defaultdict(list), source.block
    for number, line in block.comments.items():
        if number > len(source.layout.titles):
            row = bisect.bisect(block.line_numbers, number) if in_place else 0
            comments[row].append(guarded_line(line))
    return comments


def _as_text(cells: Sequence[str]) -> list[str]:
    """Cells as they were read, except that none is a formula."""
    return [c if c[:1] == "'" or is_number(c) or is_missing(c) else guarded(c) for c in cells]


def _quoted(cells: Sequence[str], separator: str) -> Sequence[str]:
    """With quotes around those that would be split, lost or taken for a comment."""
    marks = r'"\s' if separator == " " else rf'"\r\n\t;{separator}'
    if all(cells) and not re.search(f"[{marks}#%/]", "".join(cells)):
        return cells
    special = re.compile(f"[{marks}]|^[#%/]" + "|^$" * (separator == " "))
    return ['"' + cell.replace('"', '""') + '"' if special.search(cell) else cell for cell in cells]


def _flattened(columns: dict[str, Array]) -> dict[str, Array]:
    flat = []
    for name, values in columns.items():
        if not (values.dtype.kind in "biuf" or is_text(values)) or values.ndim > 2:
            raise InputError(
                f"text cannot hold the attribute {name!r}: {values.dtype} {list(values.shape)}"
            )
        if values.ndim == 1:
            flat.append((name, values))
        else:
            flat += [(f"{name}_{index}", column) for index, column in enumerate(values.T)]
    require_distinct(name for name, _ in flat)
    return dict(flat)


def _same(a: Array, b: Array) -> bool:
    return bool(np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f"))


def _words(values: Array, decimal: str, digits: int) -> list[str]:
    if values.dtype.kind not in "biuf":
        return [guarded(text) for text in values.tolist()]
    words: list[str] = (
        (values.view(np.uint8) if values.dtype == bool else values).astype(str).tolist()
    )
    if digits and values.dtype.kind in "iu":
        return [word.zfill(digits) for word in words]
    return words if decimal == "." else [word.replace(".", decimal) for word in words]
