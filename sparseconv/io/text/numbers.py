"""Numbers as people and spreadsheets write them: with either decimal mark, and grouped digits."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError

_SPACES = " '\u00a0\u2009\u202f\u2019"
_MINUS = "\u2212"
_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-", "-nan(ind)", "1.#qnan", "-1.#ind"}
_BARE = re.compile(r"[-.0-9]*")  # of which Python takes no number that the patterns refuse
_OTHER = {".": ",", ",": "."}


def _pattern(mark: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{_OTHER[mark]}{_SPACES}]\d{{3}})+"
    # "1," is a number and a separator, whereas "1." is a number.
    fraction = r"\.\d*" if mark == "." else r",\d+"
    digits = rf"(?:{grouped}|\d+)(?:{fraction})?|[{mark}]\d+"
    return re.compile(
        rf"[-+{_MINUS}]?(?:(?:{digits})(?:e[-+]?\d+)?|nan|inf(?:inity)?)", re.I | re.A
    )


_NUMBER = {mark: _pattern(mark) for mark in _OTHER}
_TO_PYTHON = {
    mark: str.maketrans({mark: ".", _MINUS: "-"} | dict.fromkeys(other + _SPACES))
    for mark, other in _OTHER.items()
}


def is_number(cell: str, marks: Iterable[str] = ".,") -> bool:
    return any(_NUMBER[mark].fullmatch(cell) for mark in marks)


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def decimal_mark(cells: Iterable[str], separator: str) -> str:
    """The mark that the first telling cell uses. Raises where 1,234 could be either number."""
    doubtful = None
    for cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark in _NUMBER if is_number(cell, mark)]
            if len(marks) == 1:
                return marks[0]
            if marks and doubtful is None:
                doubtful = cell
    if doubtful is None or "." in doubtful:
        return "."
    if separator == ";":  # which is chosen because the comma is taken
        return ","
    raise InputError(
        f"the comma in {doubtful!r} may be a decimal mark or group thousands, and no other number "
        "tells; give --decimal , or --decimal . (decimal= in Python)"
    )


def parse_numbers(cells: Sequence[str], mark: str, *, integers: bool) -> Array | None:
    """int64 if ``integers`` may be and all are, or float64 with NaN for gaps; None for any text."""
    if mark == "." and _BARE.fullmatch("".join(cells)):
        with suppress(ValueError):
            return _converted(cells, integers)
    number, table = _NUMBER[mark].fullmatch, _TO_PYTHON[mark]
    if not all(number(cell) or is_missing(cell) for cell in cells):
        return None
    words = ["nan" if is_missing(cell) else cell.translate(table) for cell in cells]
    return _converted(words, integers)


def _converted(words: Sequence[str], integers: bool) -> Array:
    if integers:
        with suppress(ValueError, OverflowError):
            return np.array([int(word) for word in words], np.int64)
    return np.array([float(word) for word in words])
