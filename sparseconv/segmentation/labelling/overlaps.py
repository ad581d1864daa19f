"""Whether two files whose bounding boxes overlap hold the same ground, or only interlock.

Tiles of a turned grid interlock, and so do stretches of a road and parcels with ragged edges.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from sparseconv.io.cloud import Array

K = TypeVar("K")

_CELL_SPACINGS, _MOST_CELLS_ALONG = 3, 64
_MOST_SHARED, _MOST_WITHIN = 0.25, 0.1


class Overlap(NamedTuple):
    """What two boxes share, from the corner ``low`` to ``high``, in square cells."""

    low: Array
    high: Array
    cell: float

    @classmethod
    def of(cls, first: Array, second: Array, spacing: float) -> Overlap:
        """Of two boxes [2, 2] that share some area, for points so far apart."""
        low, high = np.maximum(first[0], second[0]), np.minimum(first[1], second[1])
        return cls(low, high, max(_CELL_SPACINGS * spacing, (high - low).max() / _MOST_CELLS_ALONG))

    def occupied(self, xyz: Array) -> Array:
        """A mask of the cells."""
        inside = ((xyz[:, :2] >= self.low) & (xyz[:, :2] <= self.high)).all(axis=1)
        mask = np.zeros(self._cells(self.high) + 1, bool)
        mask[tuple(self._cells(xyz[inside, :2]).T)] = True
        return mask

    def _cells(self, xy: Array) -> Array:
        return ((xy - self.low) / self.cell).astype(np.int64)


def footprints(overlaps: Mapping[K, Overlap], pieces: Iterable[Array]) -> dict[K, Array]:
    """The cells of each overlap in which a file has points."""
    masks = {key: overlap.occupied(np.zeros((0, 3))) for key, overlap in overlaps.items()}
    for xyz in pieces:
        for key, overlap in overlaps.items():
            masks[key] |= overlap.occupied(xyz)
    return masks


def interlock(first: Array, second: Array) -> bool:
    """Whether two footprints share no more than a line of cells."""
    both = first & second
    within = both[1:-1, 1:-1] & both[:-2, 1:-1] & both[2:, 1:-1] & both[1:-1, :-2] & both[1:-1, 2:]
    few = both.sum() <= _MOST_SHARED * (first | second).sum()
    return bool(few and within.sum() <= _MOST_WITHIN * both.sum())
