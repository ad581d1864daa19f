"""From the rows of a text file to columns, whose types hold for the whole file."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

import numpy as np

from sparseconv.io.cloud import Array
from sparseconv.io.columns import are_whole
from sparseconv.io.errors import InputError
from sparseconv.io.pieces import Pieces

from .formulas import unguarded
from .numbers import parse_numbers
from .table import Block, Table

# An array of strings gives each cell the room of the longest. Beyond this, cells are objects.
_LONGEST_FIXED_TEXT = 64

_Parser = Callable[[Block, list[str]], list[Array]]
"""Gives columns of at least these kinds, in the order of int64 ("i"), float64 and text ("O")."""
_Columns = tuple[Pieces[tuple[Block, list[Array]]], list[str]]


class _NotPlainError(Exception):
    pass


def parse_columns(table: Table, decimal: str, text: Collection[int]) -> _Columns:
    """Each block with its columns, and their kinds: "i", "f" or, as for those in ``text``, "U"."""
    if not table.blocks.count:
        empty = [np.zeros(0) for _ in table.first_row]
        return table.blocks.map(lambda block: (block, empty)), ["f"] * len(empty)
    kinds = ["O" if position in text else "i" for position in range(len(table.first_row))]
    if not text:
        with suppress(_NotPlainError):
            return _parsed(table, partial(_plain_columns, table, decimal), kinds)
    return _parsed(table, partial(_any_columns, table, decimal), kinds)


def _parsed(table: Table, parse: _Parser, kinds: list[str]) -> _Columns:
    """A first pass finds each column's kind, and the narrowest type that holds all of it."""
    whole, short = [True] * len(kinds), [True] * len(kinds)
    for block in table.blocks:
        columns = parse(block, kinds)
        kinds = [values.dtype.kind for values in columns]
        whole = [so_far and _are_exact(v) for so_far, v in zip(whole, columns, strict=True)]
        short = [so_far and _are_short(v) for so_far, v in zip(short, columns, strict=True)]
    single = columns if table.blocks.is_single else None
    final = ["i" if w else k.replace("O", "U") for k, w in zip(kinds, whole, strict=True)]
    types: list[type] = [
        {"i": np.int64, "f": np.float64, "U": str if fits else object}[kind]
        for kind, fits in zip(final, short, strict=True)
    ]

    def narrowed(block: Block) -> tuple[Block, list[Array]]:
        parsed = zip(single or parse(block, kinds), types, strict=True)
        return block, [values.astype(dtype, copy=False) for values, dtype in parsed]

    return table.blocks.map(narrowed), final


def _are_short(values: Array) -> bool:
    return values.dtype.kind != "O" or max(map(len, values)) <= _LONGEST_FIXED_TEXT


def _are_exact(values: Array) -> bool:
    return are_whole(values) and bool(values.min() > -(2**53) and values.max() < 2**53)


def _plain_columns(table: Table, decimal: str, block: Block, kinds: list[str]) -> list[Array]:
    """The quick way, for a full table of bare numbers."""
    rows = block.rows
    if decimal == ",":
        if block.separator == "," or "." in table.signs:
            raise _NotPlainError
        rows = [row.replace(",", ".") for row in rows]
    try:
        delimiter = None if block.separator == " " else block.separator
        numbers = np.loadtxt(rows, delimiter=delimiter, comments=None, ndmin=2)
    except ValueError:
        raise _NotPlainError from None
    rounded = (np.abs(numbers[np.isfinite(numbers)]) >= 2**53).any()  # if they were integers
    if rounded or numbers.shape[1] != len(kinds):
        raise _NotPlainError
    return list(numbers.T)


def _any_columns(table: Table, decimal: str, block: Block, kinds: list[str]) -> list[Array]:
    rows, first, width = list(block.cells()), table.first_row, len(table.first_row)
    for row, number in zip(rows, block.line_numbers, strict=True):
        if len(row) != width and (any(row[width:]) or any(first[len(row) :])):
            raise InputError(
                f"line {number} has {len(row)} values, but line {table.first_line} has "
                f"{width}; the file is damaged or cut off"
            )
    columns = []
    for kind, cells in zip(kinds, cells_by_column(rows, width), strict=True):
        numbers = None if kind == "O" else parse_numbers(cells, decimal, integers=kind == "i")
        columns.append(np.array([*map(unguarded, cells)], object) if numbers is None else numbers)
    return columns


def cells_by_column(rows: list[list[str]], width: int) -> list[tuple[str, ...]]:
    """What a row leaves out is empty."""
    columns = list(itertools.islice(itertools.zip_longest(*rows, fillvalue=""), width))
    return columns + [("",) * len(rows)] * (width - len(columns))
