"""A few numbers that say how a scan's points are laid out, whatever its size and place.

A model keeps those of its training data, which shows up a scan in other units or on its side.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import SupportsFloat

import numpy as np

from sparseconv.io.cloud import Array

_PROBE_POINTS, _SHAPE_POINTS = 200_000, 60_000
_FEWEST_POINTS = 300
"""Fewer say too little to judge a scan by."""
_QUERIES, _NEIGHBOURS = 192, 8
# Shape is measured among this many points, spread over the probe, so at a coarser scale.
_COARSE_POINTS, _COARSE_NEIGHBOURS = 3000, 24
_COLUMN_SPACINGS = 12
_FAR_FROM_THE_ORIGIN, _HIGHEST_LAND = 200_000.0, 10_000.0


class Probe:
    """Of points that come in pieces, the ``size`` that are nearest to one place.

    Thinning a large scan instead would change its spacing.
    """

    def __init__(self, size: int = _PROBE_POINTS) -> None:
        self._size, self._reach = min(size, _PROBE_POINTS), math.inf
        self._centre: Array | None = None
        self.xyz = np.zeros((0, 3))

    def add(self, xyz: Array) -> Probe:
        if not len(xyz):
            return self
        if self._centre is None:
            self._centre = np.median(_spread(xyz, 1000), axis=0)[:2]
        near = np.flatnonzero(self._distances(xyz) <= self._reach)
        if not len(near):
            return self
        self.xyz = np.concatenate([self.xyz, xyz[near]])
        if len(self.xyz) > self._size:
            distances = self._distances(self.xyz)
            rows = np.sort(np.argpartition(distances, self._size)[: self._size])
            self.xyz, self._reach = self.xyz[rows], distances[rows].max()
        return self

    def _distances(self, xyz: Array) -> Array:
        assert self._centre is not None
        return np.maximum(*(np.abs(xyz[:, axis] - self._centre[axis]) for axis in (0, 1)))


@dataclass(frozen=True)
class Profile:
    spacing: float
    """The usual distance to the eighth nearest point."""
    relief: float
    """How far the taller things rise above what is beside them."""
    density: float
    """Points to an occupied square metre, seen from above."""
    spread: Array
    """[3]: each axis's share in the variance of the usual neighbourhood."""
    grounding: Array
    """[3]: above 0 if the low side along an axis is smoother than the high one, as ground is."""
    on_a_map: bool
    """Whether x and y are plainly a map's, and z a height."""

    @classmethod
    def of(cls, probe: Probe) -> Profile | None:
        """None if the points are too few, or too far apart to compute with."""
        if len(probe.xyz) < _FEWEST_POINTS or np.abs(probe.xyz).max() > 1e15:
            return None
        xyz = Probe(_SHAPE_POINTS).add(probe.xyz).xyz
        middle = np.median(xyz, axis=0)
        xyz = xyz - middle
        queries = _spread(xyz, _QUERIES)
        spacing = float(np.median(_nearest(queries, xyz, _NEIGHBOURS)[0]))
        if not math.isfinite(spacing):
            return None
        coarse = _spread(xyz, _COARSE_POINTS)
        variances = coarse[_nearest(queries, coarse, _COARSE_NEIGHBOURS)[1]].var(axis=1)
        spread = (variances / variances.sum(axis=1, keepdims=True).clip(1e-30)).mean(axis=0)
        reliefs, grounding = np.array([_columns(xyz, a, spacing) for a in range(3)]).T
        density = len(probe.xyz) / len(np.unique(_column_keys(probe.xyz[:, :2], 1.0)))
        on_a_map = is_on_a_map(middle[:2]) and abs(middle[2]) < _HIGHEST_LAND
        return cls(spacing, float(reliefs[2]), density, spread, grounding, bool(on_a_map))


@dataclass(frozen=True)
class TrainingProfile:
    """The least and the greatest among the training scans; of the last two, the median."""

    spacing: tuple[float, ...]
    relief: tuple[float, ...]
    vertical_spread: tuple[float, ...]
    grounding: float
    contrast: float
    """Of the intensities, or 0 if the model takes none."""

    def __post_init__(self) -> None:
        ranges = (self.spacing, self.relief, self.vertical_spread)
        finite = math.isfinite(sum(map(sum, ranges)) + self.grounding + self.contrast)
        if not (finite and all(len(r) == 2 for r in ranges) and min(self.spacing) > 0):
            raise ValueError(f"not a profile of scans: {self}")

    @classmethod
    def of(cls, scans: Sequence[Profile], contrasts: Sequence[float]) -> TrainingProfile:
        values = np.array([(s.spacing, s.relief, s.spread[2], s.grounding[2]) for s in scans]).T
        spacing, relief, spread = ((_short(v.min()), _short(v.max())) for v in values[:3])
        grounding, usual = _short(np.median(values[3])), _short(np.median(contrasts or [0]))
        return cls(spacing, relief, spread, grounding, usual)


def is_on_a_map(xy: Array) -> bool:
    """Whether coordinates are too large to be those of a scanner, a room or a site's own grid."""
    return bool(np.abs(xy).max() > _FAR_FROM_THE_ORIGIN)


def contrast(intensities: Array) -> float:
    """How many doublings lie between the weak echoes and the strong ones."""
    if not len(positive := intensities[intensities > 0]):
        return 0.0
    weak, strong = np.log2(np.quantile(positive.astype(np.float64), [0.1, 0.9]))
    return float(strong - weak)


def _short(value: SupportsFloat) -> float:
    return float(f"{float(value):.4g}")


def _spread(xyz: Array, count: int) -> Array:
    """Up to ``count`` rows. A regular step could keep time with the scanner's lines."""
    return xyz[np.random.default_rng(0).choice(len(xyz), min(count, len(xyz)), replace=False)]


def _nearest(queries: Array, xyz: Array, count: int) -> tuple[Array, Array]:
    """The distance to each query's ``count``-th neighbour, and the rows of all, [Q, count]."""
    x, y, z = np.ascontiguousarray(xyz.T, np.float32)
    distances, rows = [], []
    for a, b, c in queries.astype(np.float32):
        squares = (x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2
        squares[squares == 0] = np.inf  # the point itself, and its copies
        rows.append(np.argpartition(squares, count - 1)[:count].copy())
        distances.append(squares[rows[-1][-1]])
    return np.sqrt(distances), np.array(rows)


def _column_keys(across: Array, width: float) -> Array:
    cells = np.floor(across / width) - np.floor(across[0] / width)
    i, j = cells.clip(-(2**29), 2**29).astype(np.int64).T
    return i * 2**31 + j


def _columns(xyz: Array, axis: int, spacing: float) -> tuple[float, float]:
    """The relief and the grounding, from square columns along ``axis``."""
    width = _COLUMN_SPACINGS * spacing
    keys, heights = _column_keys(np.delete(xyz, axis, 1), width), xyz[:, axis]
    order = np.lexsort((heights, keys))
    cells, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    # Quantiles, since unmarked noise would be the lowest point of many a column.
    skipped = counts // 25
    low, high = heights[order[starts + skipped]], heights[order[starts + counts - 1 - skipped]]
    relief = float(np.quantile(np.repeat(high - low, counts), 0.9))
    first, second = np.concatenate([_pairs(cells, step) for step in (1, 2**31)], axis=1)
    if len(first) < 20:
        return relief, 0.0
    bottom, top = (np.quantile(np.abs(s[first] - s[second]), 0.7) for s in (low, high))
    return relief, math.log((top + width / 20) / (bottom + width / 20))


def _pairs(cells: Array, step: int) -> Sequence[Array]:
    return np.intersect1d(cells, cells + step, assume_unique=True, return_indices=True)[1:]
