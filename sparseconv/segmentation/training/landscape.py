"""Variations of ground and buildings, for the roofs and slopes that a few tiles do not have.

They work on the ``heights`` among a crop's features, which must be from cells of a metre.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from sparseconv.datasets import Sample
from sparseconv.datasets._scene import UNLABELLED
from sparseconv.segmentation.model.features import decode_heights, encode_heights

from .data import TrainingData

_KERB, _LOW, _STOREY = 0.3, 1.0, 2.2  # metres
_CHANCE, _ROOF_CHANCE, _HILL_CHANCE = 0.3, 0.08, 0.15
_STEEPEST, _HIGHEST_HILLTOP = 1.2, 30.0
# How much of a hilltop each estimate of the ground cuts off, beside the coarsest.
_CUT_OFF = np.array([0.015, 0.13, 0.13, 1], np.float32)
_SURVEYED_SQUARES = 64


@dataclass(frozen=True)
class Transplant:
    """Replace up to two spots of ground by small squares of other scenes, cut down to a storey.

    A piece of roof then stands for a shed, and what a thing is no longer follows from where it is.
    ``donor`` gives a square of so many metres, around the origin.
    """

    heights: slice
    donor: Callable[[float, Generator], Sample]
    width: float

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        for _ in range(rng.integers(3)):
            ground = np.flatnonzero(
                sample.features[:, self.heights.stop - 1] < encode_heights(_LOW)
            )
            if not len(ground):
                break
            spot, width = rng.choice(ground), self.width * rng.uniform(0.4, 1)
            x, y, z = sample.xyz[spot]
            z -= decode_heights(sample.features[spot, self.heights.start])
            patch = self._cut_down(self.donor(width, rng), rng)
            outside = np.maximum(np.abs(sample.xyz[:, 0] - x), np.abs(sample.xyz[:, 1] - y))
            kept = sample.take(np.flatnonzero(outside > width / 2))
            placed = patch._replace(xyz=patch.xyz + np.array([x, y, z]))
            sample = Sample(*map(np.concatenate, zip(kept, placed, strict=True)))
        return sample

    def _cut_down(self, patch: Sample, rng: Generator) -> Sample:
        """With its ground at z = 0, and half of its points no higher than a low roof."""
        height = decode_heights(patch.features[:, self.heights.stop - 1])
        level = np.median(patch.xyz[:, 2] - height)
        depth = np.median(height) - rng.uniform(2, 3.5)
        patch = _without_layer(patch, self.heights, _KERB, depth if depth > _LOW else 0)
        patch.xyz[:, 2] -= level
        return _narrowed(patch, self.heights, 0, _LOW)


@dataclass(frozen=True)
class LowerBuildings:
    """Cut out a layer above the first storey, so that blocks of flats also stand for bungalows."""

    heights: slice

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        if rng.random() >= _CHANCE:
            return sample
        # The point that sets the depth survives, so the crop is never left empty.
        height = float(decode_heights(rng.choice(sample.features[:, self.heights.stop - 1])))
        depth = (height - _STOREY) * rng.uniform(0.7, 0.99)
        return _without_layer(sample, self.heights, _STOREY, depth) if depth > _STOREY else sample


@dataclass(frozen=True)
class NarrowBuildings:
    """Give things the heights they would have if the finer windows could reach across them."""

    heights: slice

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        if rng.random() >= _CHANCE:
            return sample
        return _narrowed(sample, self.heights, int(rng.integers(2)), _STOREY)


@dataclass(frozen=True)
class RaiseRoofs:
    """Lift a stretch of bare ground, which then stands for a flat roof of any width."""

    heights: slice
    ground: int
    roof: int

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        if rng.random() >= _ROOF_CHANCE:
            return sample
        angle, lift = rng.uniform(0, 2 * np.pi), rng.uniform(3, 15)
        along = sample.xyz[:, 0] * np.cos(angle) + sample.xyz[:, 1] * np.sin(angle)
        inside = along > along.min() * rng.uniform(-0.5, 2)
        bare = (sample.features[:, self.heights.start] < encode_heights(_KERB)) & (
            sample.features[:, self.heights.stop - 1] < encode_heights(_LOW)
        )
        if not (inside & bare).any():
            return sample
        kept = np.flatnonzero(~inside | bare)
        sample, roof = sample.take(kept), np.flatnonzero(inside[kept])
        sample.xyz[roof, 2] += lift
        sample.labels[roof] = np.where(sample.labels[roof] == self.ground, self.roof, UNLABELLED)
        sample.features[roof, self.heights.stop - 2 : self.heights.stop] = encode_heights(lift)
        return sample


@dataclass(frozen=True)
class RaiseHills:
    """Put the crop on a steep slope, near a top that windows cut off and no wall surrounds."""

    heights: slice

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        if rng.random() >= _HILL_CHANCE:
            return sample
        angle, slope = rng.uniform(0, 2 * np.pi), rng.uniform(0, _STEEPEST)
        rise = (slope * np.array([np.cos(angle), np.sin(angle)])).astype(np.float32)
        xyz, features = sample.xyz.copy(), sample.features.copy()
        xyz[:, 2] += (xyz[:, :2] * rise).sum(axis=1)
        # The ground of a cell is its lowest corner.
        in_cell = (xyz[:, :2] % 1 * rise - rise.clip(max=0)).sum(axis=1, keepdims=True)
        top = _HIGHEST_HILLTOP * rng.random() ** 2 * _CUT_OFF
        heights = decode_heights(features[:, self.heights]) + in_cell * rng.uniform(0.6, 1) + top
        features[:, self.heights] = encode_heights(heights)
        return Sample(xyz, features, sample.labels)


def _without_layer(sample: Sample, heights: slice, bottom: float, depth: float) -> Sample:
    """A copy without the points from ``bottom`` to ``depth`` above it, and the rest let down."""
    height = decode_heights(sample.features[:, heights.stop - 1])
    rows = np.flatnonzero((height <= bottom) | (height > bottom + depth))
    sample, height = sample.take(rows), height[rows]
    above, columns = np.flatnonzero(height > bottom), sample.features[:, heights]
    sample.xyz[above, 2] -= depth
    columns[above] = np.minimum(columns[above], encode_heights(height[above, None] - depth))
    return sample


def _narrowed(sample: Sample, heights: slice, first: int, above: float) -> Sample:
    """A copy whose raised points have their coarsest height in each column from ``first`` on."""
    features = sample.features.copy()
    columns = features[:, heights]
    raised = np.flatnonzero(columns[:, -1] > encode_heights(above))
    columns[raised, first:] = columns[raised, -1:]
    return sample._replace(features=features)


def ground_and_roof(data: TrainingData, heights: slice) -> tuple[int, int] | None:
    """The classes of most of the low surfaces and of most of the walled ones, if there are both."""
    rng, counts = np.random.default_rng(0), np.zeros((2, len(data.class_counts)))
    for _ in range(_SURVEYED_SQUARES):
        _, features, labels = data.square(*data.pick(rng, evenly=False), 20 * data.spacing)
        fine, _, climbed, _ = decode_heights(features[:, heights]).T
        for row, level in enumerate([climbed < _KERB, climbed > _STOREY]):
            found = labels[(fine < _KERB) & level & (labels >= 0)]
            counts[row] += np.bincount(found, minlength=counts.shape[1])
    ground, roof = counts.argmax(axis=1).tolist()
    plain = counts[1, roof] > max(0.6 * counts[1].sum(), 0.02 * counts[0].sum())
    return (ground, roof) if plain and ground != roof else None
