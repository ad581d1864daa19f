"""How training crops are varied, so that a model holds on other surveys."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from sparseconv.datasets import Affine, Compose, Jitter, PerturbFeatures, Sample, Thin
from sparseconv.datasets._augment import Augmentation
from sparseconv.segmentation.model.file import ModelSpec
from sparseconv.segmentation.model.orientation import NO_UP

from .data import TrainingData
from .landscape import (
    LowerBuildings,
    NarrowBuildings,
    RaiseHills,
    RaiseRoofs,
    Transplant,
    ground_and_roof,
)

_RECOLOUR_CHANCE = 0.1
_SCALE, _SLOPE = 1.15, 0.4
_NOD = 0.15  # about the deviation of half of each angle, in radians
_SCALE_OF_THINGS = 1.3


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


@dataclass(frozen=True)
class ShiftColor:
    """Tint the crop, as another light or camera would."""

    columns: slice

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        features = sample.features.copy()
        features[:, self.columns] *= rng.uniform(0.8, 1.2, 3).astype(np.float32)
        return sample._replace(features=features)


@dataclass(frozen=True)
class Tumble:
    """Turn, mirror and scale a crop that has no axis up.

    A camera that looks along ``viewing_axis`` is rolled freely, as things may stand or lie, but
    only nodded, as it never sees their backs. Without one, every direction is as likely.
    """

    viewing_axis: int | None

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        quaternion = rng.normal(size=4)
        if self.viewing_axis is not None:
            roll = [0, 1 + self.viewing_axis]
            quaternion[roll] /= _NOD * np.linalg.norm(quaternion[roll])
        w, a, b, c = quaternion
        cross = np.array([[0, -c, b], [c, 0, -a], [-b, a, 0]])
        matrix = np.eye(3) + 2 * (w * cross + cross @ cross) / (w * w + a * a + b * b + c * c)
        matrix[:, int(self.viewing_axis == 0)] *= rng.choice([-1, 1])
        matrix *= _SCALE_OF_THINGS ** rng.uniform(-1, 1)
        return sample._replace(xyz=np.einsum("nj,ij->ni", sample.xyz, matrix.astype(np.float32)))


def augmentations(spec: ModelSpec, data: TrainingData, viewing_axis: int | None) -> Compose:
    steps: list[Augmentation] = []
    start = 1
    for feature in spec.features:
        columns = slice(start, start + feature.kind.channels)
        start = columns.stop
        if feature.name == "height":
            steps[:0] = _of_landscapes(data, columns, feature.cell)
            steps.append(PerturbFeatures(columns, gain=1.1, drop=0))
        elif feature.name == "returns":
            steps.append(PerturbFeatures(columns, gain=1, drop=0.05))
        elif feature.name in ("brightness", "intensity"):
            recolour = ShiftBrightness(columns.start, len(spec.classes))
            steps += [recolour, PerturbFeatures(columns, gain=1.4, drop=0.1)]
        elif feature.name == "color":
            steps += [ShiftColor(columns), PerturbFeatures(columns, gain=1.4, drop=0.2)]
    turn = Tumble(viewing_axis) if spec.up == NO_UP else Affine(_SCALE, _SLOPE)
    return Compose([*steps, Thin(0.25, probability=0.2), turn, Jitter(spec.voxel_size / 20)])


def _of_landscapes(data: TrainingData, heights: slice, cell: float | None) -> list[Augmentation]:
    """None unless the data has roofs. Heights without a ``cell`` cannot tell, and show no walls."""

    def donor(width: float, rng: Generator) -> Sample:
        return data.square(*data.pick(rng, evenly=True), width)

    transplant = Transplant(heights, donor, 20 * data.spacing)
    buildings = LowerBuildings(heights), NarrowBuildings(heights)
    if cell is None:
        return [transplant, *buildings]
    if cell == 1 and (surfaces := ground_and_roof(data, heights)):
        return [transplant, RaiseRoofs(heights, *surfaces), *buildings, RaiseHills(heights)]
    return []
