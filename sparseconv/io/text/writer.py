"""Writing a table of points. A cloud from a text file keeps its layout and its unchanged cells."""

from __future__ import annotations

import codecs
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import numpy as np

from sparseconv.io.cloud import Array, PointCloud
from sparseconv.io.columns import AXES, columns_of, require_distinct, types_of
from sparseconv.io.errors import InputError
from sparseconv.io.pieces import Pieces, with_common_options
from sparseconv.io.rows import ROWS_PER_WRITE

from .columns import FORMULA, cells_by_column
from .reader import TextSource

_Piece = tuple[dict[str, Array], TextSource | None]


def write(stream: BinaryIO, pieces: Pieces[PointCloud], *, separator: str) -> None:
    """``separator`` is the suffix's own, for a cloud that did not come from such a file."""

    def prepared(cloud: PointCloud) -> _Piece:
        source = cloud._source if isinstance(cloud._source, TextSource) else None
        if source and (source.suffix == ".csv") != (separator == ","):
            source = None
        return _flattened(columns_of(cloud, types_of(source.columns) if source else {})), source

    for piece, unchanged in with_common_options(stream, pieces.map(prepared), _unchanged):
        _write_piece(stream, piece, dict(unchanged), separator, pieces.count)


def _unchanged(piece: _Piece) -> set[tuple[str, int]]:
    """The columns that are as they were read, with their positions in a row."""
    columns, source = piece
    if not source:
        return set()
    kept = source.positions.items()
    return {(n, i) for n, i in kept if n in columns and _same(columns[n], source.columns[n])}


def _write_piece(
    stream: BinaryIO, piece: _Piece, unchanged: dict[str, int], separator: str, points: int
) -> None:
    columns, source = piece
    titles, prefix, decimal, newline, encoding = [], "", ".", "\n", "utf-8"
    if source:
        separator, prefix = source.layout.separator, source.layout.header_prefix
        decimal, newline, encoding = source.decimal, source.newline, source.encoding
        # A count would be wrong for another number of points.
        titles = source.layout.titles if source.promised in (None, points) else []
    headed = source.layout.header is not None if source else separator == ","
    if not headed and separator != ",":
        prefix = "# "  # programs that expect bare numbers pass over a comment

    def lines(table: Iterable[Sequence[str]]) -> str:
        rows = zip(*(_quoted(cells, separator) for cells in table), strict=True)
        return newline.join(map(separator.join, rows)) + newline

    encoder = codecs.getincrementalencoder(encoding)("surrogateescape")
    head = [title + newline for title in titles]
    if headed or not points or list(columns) != list(AXES):
        head.append(prefix + lines([name] for name in _words(np.array(list(columns)), decimal)))
    beginning = encoder.encode("".join(head))  # which takes any byte order mark with it
    if not stream.tell():
        stream.write(beginning)
    original = source.block.cells() if source and unchanged else iter(())
    width = max(unchanged.values(), default=0) + 1
    for start in range(0, len(next(iter(columns.values()))), ROWS_PER_WRITE):
        cells = cells_by_column(list(itertools.islice(original, ROWS_PER_WRITE)), width)
        words = [
            cells[unchanged[name]]
            if name in unchanged
            else _words(values[start : start + ROWS_PER_WRITE], decimal)
            for name, values in columns.items()
        ]
        stream.write(encoder.encode(lines(words)))


def _quoted(cells: Sequence[str], separator: str) -> Sequence[str]:
    """With quotes around those that would be split, lost or taken for a comment."""
    marks = r'"\s' if separator == " " else rf'"\r\n{separator}'
    if all(cells) and not re.search(f"[{marks}#%/]", "".join(cells)):
        return cells
    special = re.compile(f"[{marks}]|^[#%/]" + "|^$" * (separator == " "))
    return ['"' + cell.replace('"', '""') + '"' if special.search(cell) else cell for cell in cells]


def _flattened(columns: dict[str, Array]) -> dict[str, Array]:
    flat = []
    for name, values in columns.items():
        if values.dtype.kind not in "biufU" or values.ndim > 2:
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


def _words(values: Array, decimal: str) -> list[str]:
    if values.dtype.kind == "U":
        return [f"'{text}" if FORMULA.match(text) else text for text in values.tolist()]
    words: list[str] = (
        (values.view(np.uint8) if values.dtype == bool else values).astype(str).tolist()
    )
    return words if decimal == "." else [word.replace(".", decimal) for word in words]
