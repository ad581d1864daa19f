"""Reading tables of points from text: xyz, pts, txt and csv."""

from __future__ import annotations

import io
import itertools
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from sparseconv.io.cloud import Array, PointCloud
from sparseconv.io.columns import (
    AXES,
    COLOR,
    NAME_THEM,
    Hints,
    axis_of,
    cloud_of,
    column_names,
    find_axes,
    require_axes,
    require_distinct,
)
from sparseconv.io.errors import InputError
from sparseconv.io.fields import find_field
from sparseconv.io.intensity import SIGNED_12_BITS
from sparseconv.io.pieces import Pieces
from sparseconv.io.point_numbers import refuse_point_numbers

from .columns import parse_columns
from .file import TextFile
from .formulas import unguarded
from .layout import find_separator, split
from .names import find_names, holds_names
from .numbers import decimal_mark, is_missing, is_number
from .source import TextSource, declared_by
from .table import Block, CommentOrPointError, Table, find_table

logger = logging.getLogger(__name__)

_PTS_COLUMNS = {4: (*AXES, "intensity"), 7: (*AXES, "intensity", *COLOR)}
_DEGREES = re.compile(r"(lat|lon|lng|long|latitude|longitude)\b", re.I)
# While it is parsed, a row takes the memory of this many points of a binary file.
_WEIGHT = 4


def has_points(path: Path) -> bool:
    """Whether the start of the file looks like a table of points, rather than like prose."""
    with open(path, "rb") as stream:
        lines = list(TextFile(partial(io.BytesIO, stream.read(2**16))))
    if (separator := find_separator(lines)) is None:
        return False
    try:
        table = find_table(lines)
        named, cells = find_axes(table.layout.header or ()) is not None, table.cells()
    except InputError:  # if it is a damaged table, reading it will say what is wrong
        named, cells = False, (split(line, separator) for line in lines if line.strip())
    rows = list(itertools.islice(cells, 200))
    return named or 2 * sum(sum(map(is_number, row)) >= 3 for row in rows) > len(rows)


def read(path: Path, hints: Hints, step: int) -> Pieces[PointCloud]:
    text, suffix = TextFile(lambda: path.open("rb")), path.suffix.lower()
    table = find_table(text, max(step // _WEIGHT, 1), hints.columns)
    if suffix == ".pts" and table.promised not in (None, table.blocks.count):
        raise InputError(
            f"the file is damaged or cut off: it promises {table.promised} points "
            f"and has {table.blocks.count}"
        )
    decimal = hints.decimal or _decimal_mark(table)
    used, header = _used_columns(table, hints)
    as_text, padded = find_names(table, _attribute_names(used, hints.columns or header))
    pieces, kinds = parse_columns(table, decimal, as_text)
    values = pieces.map(lambda piece: [piece[1][i] for i in used])
    names = _names(values, [kinds[i] for i in used], header, hints, suffix, table)
    positions = dict(zip(names, used, strict=True))
    for name, position in positions.items():
        if kinds[position] == "U" and position not in as_text:
            _check_words(path, table, name, position, name in require_axes(names), decimal)
    if table.layout.starts_with_names:
        _refuse_marked_numbers(table)
    declared = declared_by(table.layout, positions, table.comments)
    if suffix == ".pts" and not declared.intensity and _is_signed(pieces, positions, kinds):
        declared = replace(declared, intensity=SIGNED_12_BITS)
    padding = {name: padded[position] for name, position in positions.items() if position in padded}
    form = suffix, text.encoding, text.newline, table.layout, decimal, table.promised, positions

    def cloud(piece: tuple[Block, list[Array]]) -> PointCloud:
        block, parsed = piece
        columns = {name: parsed[position] for name, position in positions.items()}
        return cloud_of(columns, TextSource(*form, block, columns, declared, padding))

    return pieces.map(cloud)


def _attribute_names(used: list[int], names: Sequence[str] | None) -> dict[int, str]:
    """By position, the columns that are no coordinates, with the names that are known."""
    if not names or not (axes := find_axes(names)):
        return dict.fromkeys(used[3:], "")
    return {position: name for position, name in zip(used, names, strict=False) if name not in axes}


def _refuse_marked_numbers(table: Table) -> None:
    """Among points called 6 and 8, "#7" is more likely the point 7, struck out."""
    marked, plain = 0, False
    for block in table.blocks if "#" in table.signs else ():
        for row, number in zip(block.rows, block.line_numbers, strict=True):
            marked = marked or (number if row.lstrip().startswith("#") else 0)
            plain = plain or split(row, block.separator)[0].isdecimal()
            if marked and plain:
                raise CommentOrPointError(marked)


def _is_signed(
    pieces: Pieces[tuple[Block, list[Array]]], positions: dict[str, int], kinds: list[str]
) -> bool:
    """Leica's PTS counts from -2048, and other programs' from 0. Only the values tell which."""
    name = find_field(positions, "intensity")
    if name is None or kinds[positions[name]] != "i":
        return False
    return any((columns[positions[name]] < 0).any() for _, columns in pieces)


def _decimal_mark(table: Table) -> str:
    separator = table.layout.separator
    if ('"' if separator == "," else ",") not in table.signs:  # then no number has a comma
        return "."
    return decimal_mark(itertools.chain.from_iterable(table.cells()), separator)


def _used_columns(table: Table, hints: Hints) -> tuple[list[int], list[str] | None]:
    """Their positions and the header's names. Separators at the ends of rows make unused ones."""
    named, width = len(table.layout.header or ()), len(table.first_row)
    header = [*(table.layout.header or ()), *[""] * (width - named)]
    used = [i for i in range(width) if header[i] or table.first_row[i] or not _is_blank(table, i)]
    if not named:
        return used, None
    if not hints.columns and (any(header[width:]) or named <= max(used, default=0)):
        raise InputError(
            f"the header has {named} names, but line {table.first_line} has {width} "
            f"values; a separator that is also the decimal mark needs quotes, or else {NAME_THEM}"
        )
    return used, [unguarded(header[i]) or f"column_{i + 1}" for i in used]


def _is_blank(table: Table, position: int) -> bool:
    return not any(any(row[position : position + 1]) for row in table.cells())


def _check_words(
    path: Path, table: Table, name: str, position: int, is_axis: bool, decimal: str
) -> None:
    """Refuse a word among the coordinates, and point out one in another column of numbers."""
    rows = itertools.islice(table.cells(), 1000)
    cells = (unguarded(cell) for row in rows for cell in row[position : position + 1])
    texts = [text for text in cells if not is_missing(text)]
    numbers = sum(map(is_number, texts))
    if is_axis or 2 * numbers >= len(texts) > 0:
        line, cell = _first_text(table, position, decimal)
        cause = f"line {line}: expected a number for {name}, got {cell[:40]!r}"
        if is_number(cell):
            raise InputError(f"{cause}; the decimal mark is {decimal!r}, or give --decimal")
        if is_axis:
            raise InputError(cause if numbers else f"{cause}; {NAME_THEM}")
        logger.warning("%s: %s, so that column is read as text", path, cause)


def _first_text(table: Table, position: int, decimal: str) -> tuple[int, str]:
    return next(
        (line, cell)
        for block in table.blocks
        for row, line in zip(block.cells(), block.line_numbers, strict=True)
        for cell in row[position : position + 1]
        if not (is_number(cell, decimal) or is_missing(cell))
    )


def _names(
    values: Pieces[list[Array]],
    kinds: list[str],
    header: list[str] | None,
    hints: Hints,
    suffix: str,
    table: Table,
) -> Sequence[str]:
    width = len(kinds)
    if hints.columns is not None:
        return column_names(values, width, hints.columns)
    if header and find_axes(header):
        require_distinct(header)
        return header
    if header and any(map(_DEGREES.match, header)):
        raise InputError(
            "the header gives longitude and latitude; reproject them to metres or feet, "
            f"or to read them as they are, {NAME_THEM}"
        )
    # Three names may be in any language, but not say that their columns are in another order.
    if header and (
        len(header) > 3
        or holds_names(header[0])
        or any(axis_of(n) not in (None, i) for i, n in enumerate(header))
    ):
        raise InputError(f"the header {', '.join(header)} has no x, y and z; {NAME_THEM}")
    if width > 3 and not header:
        paired = table.layout.separator == "," and width >= 6 and hints.decimal != "."
        if paired and not table.signs & {".", '"'}:
            raise InputError(
                f"line {table.first_line} may be {width} integers, or numbers with "
                "decimal commas; give --decimal . (decimal= in Python) if they are integers"
            )
    # Remarks at the end of a row say nothing about the columns before them.
    count = min(width, max([3, *(i + 1 for i, kind in enumerate(kinds) if kind != "U")]))
    names = column_names(values, count, _PTS_COLUMNS.get(count) if suffix == ".pts" else None)
    if suffix != ".pts" or table.promised is None:
        refuse_point_numbers(values)
    return [*names, *(f"column_{i + 1}" for i in range(count, width))]
