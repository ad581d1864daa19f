"""Scoring labels against the truth."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from sparseconv.datasets import Classes, Scene
from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError, naming
from sparseconv.segmentation.labelling.segmenter import Segmenter
from sparseconv.segmentation.model.checks import Conventions
from sparseconv.segmentation.model.features import finite_points

from .truth import as_seen, check_scene, true_scenes


@dataclass(frozen=True)
class Scores:
    """In per cent. ``iou`` has the classes that occur in the truth, and ``miou`` is its mean."""

    miou: float
    accuracy: float
    iou: dict[str, float]

    @classmethod
    def of(cls, matrix: Array, classes: Classes) -> Scores:
        """From a ``confusion`` matrix."""
        if not matrix.any():
            raise InputError(f"no point has a code of the classes {classes}: nothing to score")
        hits, truth = np.diag(matrix), matrix.sum(axis=1)
        union = truth + matrix.sum(axis=0) - hits
        iou = {name: float(100 * hits[i] / union[i]) for i, name in enumerate(classes) if truth[i]}
        return cls(sum(iou.values()) / len(iou), float(100 * hits.sum() / truth.sum()), iou)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        width = max(map(len, [*self.iou, "accuracy"]))
        rows = [*self.iou.items(), ("mIoU", self.miou), ("accuracy", self.accuracy)]
        lines = [f"{name:<{width}}  {value:5.1f}" for name, value in rows]
        lines.insert(-2, "-" * (width + 7))
        return "\n".join([f"{'class':<{width}}  IoU %", *lines])


def confusion(truth: Array, predicted: Array, classes: Classes) -> Array:
    """Counts [true class, predicted class] from codes, leaving out truth that is in no class."""
    return count_pairs(classes.indices(truth), classes.indices(predicted), len(classes))


def count_pairs(truth: Array, predicted: Array, size: int) -> Array:
    """``confusion`` from class indices."""
    pairs = (truth * size + predicted)[truth >= 0]
    return np.bincount(pairs, minlength=size**2).reshape(size, size)


def scene_confusion(segmenter: Segmenter, scene: Scene) -> Array:
    """Of a scene from ``as_seen``."""
    with naming(scene.name):
        features, device = segmenter._spec.features, segmenter.device
        points, _ = finite_points(features, scene.xyz, scene.attributes, device)
        predicted = segmenter._classify(points)[:, 0].astype(np.int64)
    return count_pairs(segmenter.classes.indices(scene.codes), predicted, len(segmenter.classes))


def evaluate(
    segmenter: Segmenter,
    scenes: Iterable[Scene],
    stated: Conventions | None = None,
    *,
    accept_predictions: bool = False,
) -> Scores:
    """Score all the points of ``scenes`` together."""
    spec, stated = segmenter._spec, stated or Conventions()
    matrix = np.zeros((len(spec.classes),) * 2, np.int64)
    for _, scene in true_scenes(scenes, accept_predictions=accept_predictions):
        seen = as_seen(scene, spec.classes, spec.label_field, stated.up_for(spec))
        check_scene(seen, spec, stated)
        matrix += scene_confusion(segmenter, seen)
    return Scores.of(matrix, spec.classes)
