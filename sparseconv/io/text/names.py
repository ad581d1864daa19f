"""Columns of names that look like numbers, such as 007, which is not the point 7."""

from __future__ import annotations

import re
from collections.abc import Mapping

from .table import Table

_OF_NAMES = re.compile(
    r"(point|pt|punkt|p|station|tree)?[\s_.-]*(name|id|nr|no|num|number|nummer|nom)\.?"
    r"|.+[\s_](name|id|nr|no)|point|pt|punkt|station|desc(ription)?",
    re.I,
)
_PADDED = re.compile(r"0\d+")
# These would not be written again as they stand. "12.0" is how some programs save the number 12.
_NOT_PLAIN = re.compile(r"0\d+|\+\d+|\d+e\d+|\d+\.\d*[1-9]0+|\d{19,}", re.I)


def holds_names(column: str) -> bool:
    return bool(_OF_NAMES.fullmatch(column[:80]))


def find_names(table: Table, names: Mapping[int, str]) -> tuple[set[int], dict[int, int]]:
    """Of the columns at these positions, those to read as text, and the digits of padded numbers.

    A column is text where numbers would lose something: where its header says that it holds names
    and a cell is no plain number, or where zeros fill up its cells to different lengths.
    """
    named = {position for position, name in names.items() if holds_names(name)}
    checked = set(names) if table.has_leading_zeros else named
    text: set[int] = set()
    padded: dict[int, int] = {}
    shortest: dict[int, int] = {}
    for row in table.cells() if checked else ():
        for position in checked:
            cell = row[position] if position < len(row) else ""
            if position in named and _NOT_PLAIN.fullmatch(cell):
                text.add(position)
            if cell.isdecimal():
                shortest[position] = min(shortest.get(position, len(cell)), len(cell))
                if _PADDED.fullmatch(cell):
                    padded[position] = max(padded.get(position, 0), len(cell))
    text |= {position for position, digits in padded.items() if shortest[position] < digits}
    return text, padded
