"""Whether two files continue each other where they meet, as the tiles of one scan do.

Local coordinates say nothing of that: any two rooms, plots or sweeps lie near the origin.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from sparseconv.io.cloud import Array, finite_rows

K = TypeVar("K")

_CELL_SPACINGS = 3
_MOST_CELLS_ALONG = 2000
# Where tiles overlap, they hold the same points, so much smaller cells must still agree.
_FINER_IN_OVERLAPS = 8
_LEAST_AGREEMENT = 0.6
_BITS = 20


class Seam(NamedTuple):
    """A narrow band, from the corner ``low`` to ``high``, that is compared in cubic cells."""

    low: Array
    high: Array
    cell: float

    @classmethod
    def between(cls, first: Array, second: Array, spacing: float) -> Seam | None:
        """Along the side at which two boxes [2, 2] meet, if they do, for points so far apart."""
        low, high = np.maximum(first[0], second[0]), np.minimum(first[1], second[1])
        across = int(np.argmin(high - low))
        depth, length = (high - low)[across], (high - low)[1 - across]
        cell = max(_CELL_SPACINGS * spacing, length / _MOST_CELLS_ALONG)
        if not cell > 0 or depth < -cell or length < 2 * cell:
            return None
        middle = (low[across] + high[across]) / 2
        low[across], high[across] = middle - cell, middle + cell
        return cls(low, high, cell / _FINER_IN_OVERLAPS if depth > 2 * cell else cell)

    def cells(self, xyz: Array) -> Array:
        """The occupied cells, each as one number."""
        inside = ((xyz[:, :2] >= self.low) & (xyz[:, :2] <= self.high)).all(axis=1)
        band = xyz[inside & finite_rows(xyz)] - np.append(self.low, 0)
        i, j, k = ((np.floor(band / self.cell) + 2 ** (_BITS - 1)) % 2**_BITS).astype(np.int64).T
        return np.unique(_number(i, j, k))


def occupied_cells(seams: Mapping[K, Seam], pieces: Iterable[Array]) -> dict[K, Array]:
    """The cells of each seam in which a file has points."""
    cells = dict.fromkeys(seams, np.zeros(0, np.int64))
    for xyz in pieces:
        cells = {key: np.union1d(cells[key], seam.cells(xyz)) for key, seam in seams.items()}
    return cells


def continuous(first: Array, second: Array) -> bool:
    """Whether most of each side's cells touch one of the other's."""
    steps = np.array([_number(*step) for step in itertools.product((-1, 0, 1), repeat=3)])
    return all(
        len(own) and np.isin(own[:, None] + steps, other).any(axis=1).mean() >= _LEAST_AGREEMENT
        for own, other in [(first, second), (second, first)]
    )


def _number(i: Array | int, j: Array | int, k: Array | int) -> Array | int:
    return (i * 2**_BITS + j) * 2**_BITS + k
