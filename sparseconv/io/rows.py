"""What PLY, PCD and OFF have in common: counted rows, in binary or as lines of numbers."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .cloud import Array
from .columns import find_axes
from .errors import InputError, UncountedPointsError
from .pieces import Pieces, spans

ROWS_PER_WRITE = 512  # so few that their lists die before the cycle collector looks at them
_BYTES_PER_READ = 2**20
_HARMLESS_ROUNDING = 1e-3  # a millimetre, in a file of metres


def count_of(word: str) -> int:
    if not (word.isascii() and word.isdecimal() and len(word) < 19):
        raise InputError(f"the file is damaged: expected a count, got {word[:40]!r}")
    return int(word)


def require_rows(count: int, available: int, what: str) -> None:
    if count > available:
        raise InputError(f"the file is cut off: it promises {count} {what} and has {available}")


def binary_rows(
    path: Path, start: int, dtype: np.dtype[Any], count: int, step: int
) -> Pieces[Array]:
    """The ``count`` records of ``dtype`` that begin at the byte ``start``."""
    require_rows(count, (path.stat().st_size - start) // dtype.itemsize, "points")

    def read() -> Iterator[Array]:
        for first, rows in spans(count, step):
            yield np.fromfile(path, dtype, rows, offset=start + first * dtype.itemsize)

    return Pieces(count, step, read)


def byte_range(path: Path, start: int, size: int) -> Pieces[bytes]:
    return binary_rows(path, start, np.dtype("u1"), size, _BYTES_PER_READ).map(np.ndarray.tobytes)


def check_rest(path: Path, points: int, end: int, row_size: int) -> None:
    """Refuse a file in which rows, and not padding, follow the ``end`` of the counted ones."""
    rest = byte_range(path, end, path.stat().st_size - end)
    if rest.count >= row_size and any(data.strip(b"\0\x1a\r\n\t ") for data in rest):
        raise UncountedPointsError(points, rest.count)


def filled_lines(data: bytes | memoryview) -> list[str]:
    return [line for line in str(data, "latin-1").splitlines() if line.strip(" \t\0\x1a\x1f\xa0")]


def number_rows(lines: Sequence[str], dtype: np.dtype[Any], what: str) -> Array:
    """One record of ``dtype`` from each line."""
    if not lines:
        return np.zeros(0, dtype)
    try:
        with warnings.catch_warnings():
            # NumPy 2.2 only warns of a number that its integer type cannot hold, and changes it.
            warnings.filterwarnings("error", "loadtxt", DeprecationWarning)
            return np.loadtxt(lines, dtype, comments=None, ndmin=1)
    except ValueError as error:
        cause = str(error).partition(";")[0]
        raise InputError(f"the file is damaged or cut off among its {what}: {cause}") from error


def float32_axes(types: Mapping[str, np.dtype[Any]]) -> list[str]:
    """The coordinates to parse as float64, and then to give to ``narrow_axes``."""
    return [name for name in find_axes(types) or () if types[name] == np.float32]


def narrow_axes(columns: Mapping[str, Array], axes: Sequence[str]) -> dict[str, Array]:
    """``axes`` as the float32 that a header declares, unless the text is clearly finer than that.

    Programs declare floats and print a map's coordinates, which float32 holds to half a metre.
    """
    narrow = {}
    for name in axes:
        values = columns[name]
        with np.errstate(over="ignore", invalid="ignore"):
            narrow[name] = values.astype(np.float32)
            moved = np.abs(narrow[name] - values) > _HARMLESS_ROUNDING
        # The fewest digits that stand for a float32 may be that far from it too.
        if (narrow[name][moved].astype(str).astype(np.float64) != values[moved]).any():
            return dict(columns)
    return {**columns, **narrow}


def number_lines(columns: Iterable[Array]) -> Iterator[bytes]:
    """Each number with the fewest digits that read back to the same value."""
    flat = [part for column in columns for part in np.atleast_2d(column.T)]
    for start in range(0, len(flat[0]), ROWS_PER_WRITE):
        words = [column[start : start + ROWS_PER_WRITE].astype(str).tolist() for column in flat]
        yield "".join(" ".join(row) + "\n" for row in zip(*words, strict=True)).encode()


def triangles(corners: Array, sizes: Array) -> Array:
    """Cut polygons, whose ``corners`` follow one another, into fans: int64 [F, 3]."""
    sizes = sizes.astype(np.int64)
    fans = (sizes - 2).clip(0)
    first = np.repeat(np.cumsum(sizes) - sizes, fans)
    step = np.arange(len(first)) - np.repeat(np.cumsum(fans) - fans, fans)
    return corners.astype(np.int64)[np.stack([first, first + step + 1, first + step + 2], axis=1)]
