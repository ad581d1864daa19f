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
from sparseconv.segmentation.model.rasters import REACH, summarise
from sparseconv.segmentation.storage import ArrayStore

from .bins import Binned, Bins, Box, contiguous_runs, plan_tiles, sort_into_bins

_BIN_VOXELS, _MARGIN_BINS = 32, 2
_SAMPLE_POINTS = 200_000


def reach(classifier: Classifier) -> float:
    """How far from a point, in metres along x or y, others are taken into account."""
    spec = classifier.spec
    return _MARGIN_BINS * _BIN_VOXELS * spec.voxel_size + (REACH if spec.uses_rasters else 0)


class BinnedPiece(NamedTuple):
    points: Binned
    summary: Binned | None


class _Tile(NamedTuple):
    points: Tensor
    summary: Tensor | None
    runs: Array
    """Those that the tile labels, whose points the mask ``rows`` marks."""
    rows: Tensor


class TiledScan:
    """Takes a scan's points a piece at a time, labels them, and gives the labels back by piece.

    Voxels and features do not depend on the tiles, and the network sees a margin around each, so
    there are no seams. Rasters, which reach further, need only a summary of the points.
    """

    def __init__(self, classifier: Classifier, store: ArrayStore) -> None:
        self._classifier, self._store = classifier, store
        self._bin_size = _BIN_VOXELS * classifier.spec.voxel_size
        self._points, self._summary = Bins(store), Bins(store)
        self.sample = torch.empty(0, dtype=torch.float64)
        """Points from all over what has been prepared, on the host."""
        self._sample_step = 1
        # For each piece, the stored arrays of its order and its results; None for an empty one.
        self._pieces: list[tuple[int, int] | None] = []
        self._results: dict[int, int] = {}
        self.count = 0
        self.area = 0
        """The square metres that the labelled points occupy."""

    def prepare(self, points: Tensor) -> BinnedPiece | None:
        """Do the device's work on finite rows, as ``finite_points`` makes them; None for no rows.

        This leaves the store alone, so one thread can prepare a piece while another adds the last.
        """
        if not len(points):
            return None
        summary = None
        if self._classifier.spec.uses_rasters:
            summary = sort_into_bins(summarise(points), self._bin_size)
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
        self._results[number] = self._store.add(np.zeros((len(order), 2), np.float32))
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
        for tile in prefetch(map(self._fetch, boxes)):
            yield self._label_tile(tile)

    def results(self, piece: int) -> tuple[Array, Array]:
        """The class index and the confidence of each point of a piece."""
        if (stored := self._pieces[piece]) is None:
            return np.zeros(0, np.int64), np.zeros(0, np.float32)
        device = self._classifier.device
        order, values = (torch.from_numpy(self._store.read(n)).to(device) for n in stored)
        indices, confidence = torch.empty_like(values).index_copy_(0, order.long(), values).T
        return indices.long().cpu().numpy(), confidence.contiguous().cpu().numpy()

    def _keep(self, piece: BinnedPiece) -> int:
        if piece.summary is not None:
            self._summary.add(piece.summary)
        return self._points.add(piece.points)

    def _are_own(self, runs: Array) -> Array:
        return np.isin(runs["array"], list(self._results))

    def _fetch(self, box: Box) -> _Tile:
        seen, summary = box.grown(_MARGIN_BINS), None
        if self._classifier.spec.uses_rasters:
            # One metre more, since a summary point stands in the middle of its cell.
            around = seen.grown(math.ceil((REACH + 1) / self._bin_size))
            summary = self._summary.read(self._summary.within(around))
        runs = self._points.within(seen)
        wanted = box.holds(runs["bin"]) & self._are_own(runs)
        mask = torch.from_numpy(np.repeat(wanted, runs["count"]))
        return _Tile(self._points.read(runs), summary, runs[wanted], mask)

    def _label_tile(self, tile: _Tile) -> int:
        device = self._classifier.device
        points, rows = tile.points.to(device), tile.rows.to(device).nonzero()[:, 0]
        around = Surroundings(
            None if tile.summary is None else tile.summary.to(device), self.sample
        )
        indices, confidence = self._classifier.classify(points, around)
        values = torch.stack([indices.float(), confidence], dim=1)[rows].cpu().numpy()
        for number, start, part in contiguous_runs(tile.runs):
            self._store.write(self._results[number], start, values[part])
        self.area += len(summarise(points[rows, :3]))
        return len(rows)
