"""Labelling a scan of any size, in overlapping tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparseconv.io.cloud import Array
from sparseconv.io.prefetch import prefetch
from sparseconv.segmentation.model.classifier import Classifier
from sparseconv.segmentation.model.features import Surroundings
from sparseconv.segmentation.model.rasters import summarise
from sparseconv.segmentation.storage import ArrayStore

from .bins import Binned, Bins, Box, contiguous_runs, plan_tiles, sort_into_bins, split_runs
from .dense_tile import DenseTile

_BIN_VOXELS, _MARGIN_BINS = 32, 2
_SAMPLE_POINTS = 200_000
# However little memory there is to be, so many points or voxels are taken at once.
_FEWEST_POINTS, _FEWEST_VOXELS = 20_000, 100_000


def reach(classifier: Classifier) -> float:
    """How far from a point, in metres along x or y, others are taken into account."""
    spec = classifier.spec
    return _MARGIN_BINS * _BIN_VOXELS * spec.voxel_size + spec.raster_reach


class BinnedPiece(NamedTuple):
    points: Binned
    summary: Binned | None


class _Tile(NamedTuple):
    runs: Array
    wanted: Array
    """A mask of the runs that the tile labels."""
    points: Tensor | None
    """Those of the runs, unless they are too many to hold."""
    summary: Tensor | None


class TiledScan:
    """Takes a scan's points a piece at a time, labels them, and gives the labels back by piece.

    Voxels and features do not depend on the tiles, and the network sees a margin around each, so
    there are no seams. Rasters, which reach further, need only a summary of the points.
    """

    def __init__(
        self, classifier: Classifier, store: ArrayStore, probabilities: bool = False
    ) -> None:
        self._classifier, self._store, self._probabilities = classifier, store, probabilities
        self._width = 2 + probabilities * len(classifier.spec.classes)
        self._bin_size = _BIN_VOXELS * classifier.spec.voxel_size
        self._points, self._summary = Bins(store), Bins(store)
        self.sample = torch.empty(0, dtype=torch.float64)
        """Points from all over what has been prepared, on the host."""
        self._sample_step = 1
        # For each piece, the stored arrays of its order and its results; None for an empty one.
        self._pieces: list[tuple[int, int] | None] = []
        self._results: dict[int, int] = {}
        self.count = 0

    def prepare(self, points: Tensor) -> BinnedPiece | None:
        """Do the device's work on finite rows, as ``finite_points`` makes them; None for no rows.

        This leaves the store alone, so one thread can prepare a piece while another adds the last.
        """
        if not len(points):
            return None
        summary = None
        if (spec := self._classifier.spec).raster_reach:
            summary = sort_into_bins(summarise(points, spec.raster_cell), self._bin_size)
        self.sample = torch.cat([self.sample, points[:: self._sample_step].cpu()])
        while len(self.sample) > _SAMPLE_POINTS:
            self.sample, self._sample_step = self.sample[::2].clone(), 2 * self._sample_step
        return BinnedPiece(sort_into_bins(points, self._bin_size), summary)

    def add(self, piece: BinnedPiece | None) -> None:
        """The next piece to label."""
        if piece is None:
            self._pieces.append(None)
            return
        number, order = self._keep(piece), piece.points.order
        self._results[number] = self._store.add(np.zeros((len(order), self._width), np.float32))
        self._pieces.append((self._store.add(order), self._results[number]))
        self.count += len(order)

    def add_context(self, piece: BinnedPiece | None) -> None:
        """Points that are seen but not labelled."""
        if piece is not None:
            self._keep(piece)

    def label(self, tile_points: int) -> Iterator[int]:
        """Run the network on at most ``tile_points`` at once; yields how many each tile labels."""
        if not self.count:
            return
        runs = self._points.runs
        boxes = plan_tiles(runs, self._are_own(runs), _MARGIN_BINS, tile_points)
        limit = max(tile_points, _FEWEST_POINTS)
        for tile in prefetch(self._fetch(box, limit) for box in boxes):
            self._label_tile(tile, limit)
            yield int(tile.runs["count"][tile.wanted].sum())

    def results(self, piece: int) -> Array:
        """A row for each point of a piece, as ``as_results`` makes them."""
        if (stored := self._pieces[piece]) is None:
            return np.zeros((0, self._width), np.float32)
        device = self._classifier.device
        order, values = (torch.from_numpy(self._store.read(n)).to(device) for n in stored)
        return torch.empty_like(values).index_copy_(0, order.long(), values).cpu().numpy()

    def _keep(self, piece: BinnedPiece) -> int:
        if piece.summary is not None:
            self._summary.add(piece.summary)
        return self._points.add(piece.points)

    def _are_own(self, runs: Array) -> Array:
        return np.isin(runs["array"], list(self._results))

    def _fetch(self, box: Box, limit: int) -> _Tile:
        seen, summary = box.grown(_MARGIN_BINS), None
        if (spec := self._classifier.spec).raster_reach:
            # One cell more, since a summary point stands in the middle of its own.
            around = seen.grown(math.ceil((spec.raster_reach + spec.raster_cell) / self._bin_size))
            summary = self._summary.read(self._summary.within(around))
        runs = self._points.within(seen)
        wanted = box.holds(runs["bin"]) & self._are_own(runs)
        points = self._points.read(runs) if runs["count"].sum() <= limit else None
        return _Tile(runs, wanted, points, summary)

    def _label_tile(self, tile: _Tile, limit: int) -> None:
        classifier, device = self._classifier, self._classifier.device
        summary = None if tile.summary is None else tile.summary.to(device)
        around, own = Surroundings(summary, self.sample), tile.runs[tile.wanted]
        if tile.points is not None:
            rows = torch.from_numpy(np.repeat(tile.wanted, tile.runs["count"])).to(device)
            self._write(own, classifier.classify(tile.points.to(device), around)[rows])
            return
        parts = (self._points.read(runs).to(device) for runs in split_runs(tile.runs, limit // 2))
        dense = DenseTile(classifier, parts, around, max(limit, _FEWEST_VOXELS))
        for runs in split_runs(own, limit // 2):
            self._write(runs, dense.probabilities(self._points.read(runs).to(device)))

    def _write(self, runs: Array, probabilities: Tensor) -> None:
        values = as_results(probabilities, self._probabilities)
        for number, start, part in contiguous_runs(runs):
            self._store.write(self._results[number], start, values[part])


def as_results(probabilities: Tensor, with_all: bool = False) -> Array:
    """float32 rows: the likeliest class's index, its probability and, if asked, all of them."""
    confidence, indices = probabilities.max(dim=1, keepdim=True)
    columns = [indices.float(), confidence, probabilities]
    return torch.cat(columns[: 2 + with_all], dim=1).cpu().numpy()
