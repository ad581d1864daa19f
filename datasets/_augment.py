"""Seeded augmentations. Each maps a sample and a random generator to a new sample."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from sparseconv.io.cloud import Array


class Sample(NamedTuple):
    """A piece of a scene near the origin: ``xyz`` [N, 3], ``features`` [N, C], ``labels`` [N].

    An augmentation is a function of a sample and a NumPy `Generator`, and leaves its input alone.
    """

    xyz: Array
    features: Array
    labels: Array

    def take(self, rows: Array) -> Sample:
        """A sample of the points with these numbers."""
        return Sample(*(array.take(rows, axis=0) for array in self))


Augmentation = Callable[[Sample, Generator], Sample]


@dataclass(frozen=True)
class Compose:
    """Several augmentations in turn."""

    steps: Sequence[Augmentation]

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        for step in self.steps:
            sample = step(sample, rng)
        return sample


@dataclass(frozen=True)
class Thin:
    """With ``probability``, keep a random share of the points, no less than ``least``."""

    least: float
    probability: float

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        if rng.random() >= self.probability or not len(sample.xyz):
            return sample
        draws = rng.random(len(sample.xyz), np.float32)
        return sample.take(np.flatnonzero(draws <= max(rng.uniform(self.least, 1), draws.min())))


@dataclass(frozen=True)
class Affine:
    """Turn about z, mirror, scale by up to ``scale`` either way, and shear z by up to ``slope``.

    A shear, unlike a tilt, puts the scene on a hillside with its walls and trunks still upright.
    """

    scale: float
    slope: float

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        angle, mirror = rng.uniform(0, 2 * np.pi), rng.choice([-1, 1])
        cos, sin = np.cos(angle), np.sin(angle)
        rise = self.slope * rng.random() ** 2 * rng.uniform(-1, 1, 2) / np.sqrt(2)
        matrix = np.array([[mirror * cos, -sin, 0], [mirror * sin, cos, 0], [*rise, 1]])
        matrix *= self.scale ** rng.uniform(-1, 1)
        # Not a matrix product: BLAS would start threads that compete with the training step's.
        x, y, z = np.ascontiguousarray(sample.xyz.T)
        rows = [a * x + b * y + c * z for a, b, c in matrix.tolist()]
        return sample._replace(xyz=np.stack(rows, axis=1))


@dataclass(frozen=True)
class Jitter:
    """Move each point along each axis by up to a limit, itself drawn from 0 to ``distance``."""

    distance: float

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        noise = 2 * rng.random(sample.xyz.shape, np.float32) - 1
        return sample._replace(xyz=sample.xyz + noise * rng.uniform(0, self.distance))


@dataclass(frozen=True)
class PerturbFeatures:
    """Scale ``columns`` by up to ``gain`` either way, or zero them with probability ``drop``."""

    columns: slice
    gain: float
    drop: float

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        features = sample.features.copy()
        dropped = rng.random() < self.drop
        features[:, self.columns] *= 0 if dropped else self.gain ** rng.uniform(-1, 1)
        return sample._replace(features=features)
