"""Points sorted into square bins, so that any part of a large scan can be fetched again."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparseconv.io.cloud import Array
from sparseconv.segmentation.model.cells import Lattice
from sparseconv.segmentation.storage import ArrayStore

# A run is the rows of one stored array that lie in one bin.
_RUN = np.dtype([("bin", "i8", 2), ("array", "i4"), ("start", "i4"), ("count", "i4")])


class Box(NamedTuple):
    """The bins from ``low`` to ``high``, both included."""

    low: Array
    high: Array

    def grown(self, margin: int) -> Box:
        return Box(self.low - margin, self.high + margin)

    def holds(self, bins: Array) -> Array:
        (i, j), (low, high) = bins.T, self
        return (i >= low[0]) & (i <= high[0]) & (j >= low[1]) & (j <= high[1])


class Binned(NamedTuple):
    """Rows of float64 that begin with x and y, sorted by bin, on the host."""

    rows: Array
    runs: Array
    order: Array
    """Where each row was before."""


def sort_into_bins(points: Tensor, size: float) -> Binned:
    """The bins are ``size`` metres square."""
    lattice = Lattice(points, size)
    keys, order = lattice.keys.sort(stable=True)
    keys, counts = keys.unique_consecutive(return_counts=True)
    rows = np.empty(points.shape)  # NumPy asks for huge pages, which fill much faster
    torch.from_numpy(rows).copy_(points[order])
    runs = np.zeros(len(keys), _RUN)
    runs["bin"], runs["count"] = lattice.cells(keys).cpu().numpy(), counts.cpu().numpy()
    runs["start"] = runs["count"].cumsum() - runs["count"]
    return Binned(rows, runs, order.int().cpu().numpy())


class Bins:
    """Pieces that were sorted into bins of one size. Add them all, and then read."""

    def __init__(self, store: ArrayStore) -> None:
        self._store = store
        self._added: list[Array] = []
        self._columns = 0

    def add(self, piece: Binned) -> int:
        """Take over ``piece``, and return the number of its stored array."""
        piece.runs["array"] = number = self._store.add(piece.rows)
        self._added.append(piece.runs)
        self._columns = piece.rows.shape[1]
        return number

    @cached_property
    def runs(self) -> Array:
        return np.concatenate(self._added)

    def within(self, box: Box) -> Array:
        return self.runs[box.holds(self.runs["bin"])]

    def read(self, runs: Array) -> Tensor:
        rows = np.empty((runs["count"].sum(), self._columns))
        for number, start, part in contiguous_runs(runs):
            self._store.read_into(rows[part], number, start)
        return torch.from_numpy(rows)


def contiguous_runs(runs: Array) -> Iterator[tuple[int, int, slice]]:
    """Join runs that touch. Yields an array's number, a row in it, and the place among ``runs``."""
    arrays, starts, counts = runs["array"], runs["start"], runs["count"]
    apart = (arrays[1:] != arrays[:-1]) | (starts[1:] != starts[:-1] + counts[:-1])
    firsts = np.flatnonzero(np.r_[True, apart])
    edges = np.r_[0, counts.cumsum()][np.r_[firsts, len(runs)]].tolist()
    places = map(slice, edges[:-1], edges[1:])
    return zip(arrays[firsts].tolist(), starts[firsts].tolist(), places, strict=True)


def split_runs(runs: Array, limit: int) -> list[Array]:
    """``runs`` in groups of ``limit`` points, and the rest. Runs are cut where a group ends."""
    ends = runs["count"].cumsum()
    edges = np.union1d(np.arange(0, ends[-1], limit), ends)
    whole = np.searchsorted(ends, edges[:-1], side="right")
    parts = runs[whole]
    parts["start"] += edges[:-1] - (ends[whole] - parts["count"])
    parts["count"] = np.diff(edges)
    return np.split(parts, np.flatnonzero(edges[:-1] % limit == 0)[1:])


def plan_tiles(runs: Array, wanted: Array, margin: int, limit: int) -> Iterator[Box]:
    """Boxes that share out the ``wanted`` runs, each with at most ``limit`` points in its margin.

    A box no wider than its margin is not cut further, since that would hardly save any memory.
    """
    pending = [(runs, runs[wanted])]
    while pending:
        near, core = pending.pop()
        box = Box(core["bin"].min(axis=0), core["bin"].max(axis=0))
        near = near[box.grown(margin).holds(near["bin"])]
        sides = box.high - box.low + 1
        if near["count"].sum() <= limit or sides.max() <= margin:
            yield box
            continue
        axis = sides.argmax()
        first = core["bin"][:, axis] < box.low[axis] + sides[axis] // 2
        pending += [(near, core[~first]), (near, core[first])]
