"""How training crops are varied, so that a model holds on other surveys."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from sparseconv.datasets import Affine, Compose, Jitter, PerturbFeatures, Sample, Thin
from sparseconv.datasets._augment import Augmentation
from sparseconv.segmentation.model.features import decode_heights, encode_heights
from sparseconv.segmentation.model.file import ModelSpec

from .data import TrainingData

_KERB, _LOW, _STOREY = 0.3, 1.0, 2.2  # metres
_CHANCE, _RECOLOUR_CHANCE = 0.3, 0.1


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
class ShiftBrightness:
    """Make each class brighter or darker, as a laser of another wavelength would find it."""

    column: int
    classes: int

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        if rng.random() >= _RECOLOUR_CHANCE:
            return sample
        features = sample.features.copy()
        features[:, self.column] += rng.uniform(-1.5, 1, self.classes + 1)[sample.labels]
        return sample._replace(features=features)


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


def augmentations(spec: ModelSpec, data: TrainingData) -> Compose:
    def donor(width: float, rng: Generator) -> Sample:
        return data.square(*data.pick(rng, evenly=True), width)

    steps: list[Augmentation] = []
    start = 1
    for feature in spec.features:
        columns = slice(start, start + feature.kind.channels)
        start = columns.stop
        if feature.name == "height":
            steps.insert(0, Transplant(columns, donor, 20 * data.spacing))
            steps += [
                LowerBuildings(columns),
                NarrowBuildings(columns),
                PerturbFeatures(columns, gain=1.1, drop=0),
            ]
        elif feature.name == "returns":
            steps.append(PerturbFeatures(columns, gain=1, drop=0.05))
        elif feature.name in ("brightness", "intensity"):
            recolour = ShiftBrightness(columns.start, len(spec.classes))
            steps += [recolour, PerturbFeatures(columns, gain=1.4, drop=0.1)]
    thin, jitter = Thin(0.25, probability=0.2), Jitter(spec.voxel_size / 20)
    return Compose([*steps, thin, Affine(1.15, slope=0.4), jitter])
