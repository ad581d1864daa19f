"""The scale of a model, from the spacing and the extent of its training scans."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sparseconv.datasets._scene import Scene, Scenes
from sparseconv.io.cloud import Array
from sparseconv.segmentation.model.cells import cells_of
from sparseconv.segmentation.model.profile import Probe

_SCENES, _QUERIES, _FIRST_STRIP = 8, 400, 1024
_CONNECTED = 0.85
_ROUND_SIZES = np.outer(10.0 ** np.arange(-5, 3), [1, 1.5, 2, 2.5, 3, 4, 5, 7]).round(6).ravel()
_CELLS_ACROSS, _SPACINGS_TO_A_CELL = 40, 3


@dataclass(frozen=True)
class Scale:
    spacing: float
    """In metres: in the usual scan, 85% of the points have two others this near.

    Where density falls with range, the median would describe only the scanner's surroundings.
    """
    extent: float
    """The longest side of any scan, in metres."""
    density: float
    """Points to an occupied square metre, seen from above."""

    @classmethod
    def of(cls, scenes: Scenes | Sequence[Scene]) -> Scale:
        spacings, extents, points, cells = [], [], 0, 0
        for xyz in some_clouds(scenes):
            middle = cells_of(torch.tensor(Probe().add(xyz).xyz[:, :2]), 1.0).numpy()
            points, cells = points + len(middle), cells + len(np.unique(middle, axis=0))
            low, high = np.quantile(xyz[:: 1 + len(xyz) // 10_000], [0.001, 0.999], axis=0)
            extents.append((high - low).max())
            if len(distances := _second_nearest(xyz)):
                spacings.append(np.quantile(distances, _CONNECTED))
        return cls(float(np.median(spacings or [1])), float(max(extents)), round(points / cells, 2))

    @property
    def voxel_size(self) -> float:
        """The round size that is nearest to the spacing, at which surfaces hang together."""
        return float(_ROUND_SIZES[np.abs(np.log(_ROUND_SIZES / self.spacing)).argmin()])

    @property
    def raster_cell(self) -> float:
        """In metres, a power of 2.

        A metre suits cars, trees and houses, unless the scans are too small to hold those or too
        sparse to show them.
        """
        fine = max(self.extent / _CELLS_ACROSS, _SPACINGS_TO_A_CELL * self.spacing)
        coarse = max(1, self.spacing / _SPACINGS_TO_A_CELL)
        return float(2.0 ** round(math.log2(min(fine, coarse))))


def some_clouds(scenes: Scenes | Sequence[Scene]) -> Iterator[Array]:
    """The points of a few scenes that have some, from all over ``scenes``."""
    for part in np.array_split(np.arange(len(scenes)), _SCENES):
        clouds = (scenes[index].xyz for index in part.tolist())
        yield from itertools.islice(filter(len, clouds), 1)


def _second_nearest(xyz: Array) -> Array:
    """For some points, the distance to the second nearest that is not a copy, if there is one."""
    axis = int(np.ptp(xyz, axis=0).argmax())
    columns = np.ascontiguousarray(xyz[np.argsort(xyz[:, axis])].T)

    def within(row: int, start: int, end: int) -> float:
        squares = np.square(columns[:, max(start, 0) : end] - columns[:, row, None]).sum(axis=0)
        nearest = squares.min(where=squares > 0, initial=np.inf)
        return math.sqrt(squares.min(where=squares > nearest, initial=np.inf))

    distances = []
    for row in np.random.default_rng(0).permutation(len(xyz))[:_QUERIES].tolist():
        bound = within(row, row - _FIRST_STRIP, row + _FIRST_STRIP)
        start, end = np.searchsorted(columns[axis], columns[axis, row] + np.array([-bound, bound]))
        distances.append(min(bound, within(row, start, end)))
    return np.array([distance for distance in distances if distance < math.inf])
