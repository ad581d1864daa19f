"""Scoring many scans: all together, and each alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sparseconv.datasets import Classes, Scene
from sparseconv.io.cloud import Array
from sparseconv.io.errors import naming
from sparseconv.segmentation.labelling.segmenter import Segmenter
from sparseconv.segmentation.model.checks import Conventions
from sparseconv.segmentation.model.features import finite_points

from .metrics import Scores, count_pairs
from .truth import as_seen, check_scene, true_scenes

_EXAMPLES, _EXAMPLE_POINTS = 4, 500_000


class Comparison(NamedTuple):
    """A scan's upright points, with the indices of their true and predicted classes, or -1."""

    name: str
    xyz: Array
    truth: Array
    predicted: Array

    def confusion(self, classes: Classes) -> Array:
        return count_pairs(self.truth, self.predicted, len(classes))


class Evaluation:
    """The scores of all ``comparisons`` together, and of each, worst first."""

    def __init__(self, classes: Classes, comparisons: Iterable[Comparison]) -> None:
        self.classes = classes
        self.files: list[tuple[str, Scores]] = []
        self.unscored: list[str] = []
        """The scans that have no point of any class."""
        self.examples: list[tuple[Comparison, Scores]] = []
        """The worst few, with enough of their points for a picture."""
        for comparison in comparisons:
            if not (matrix := comparison.confusion(classes)).any():
                self.unscored.append(comparison.name)
                continue
            scores = Scores(matrix, classes)
            self.files.append((comparison.name, scores))
            self.examples.append((_thinned(comparison), scores))
            self.examples = sorted(self.examples, key=lambda entry: entry[1].miou)[:_EXAMPLES]
        self.files.sort(key=lambda entry: entry[1].miou)
        nothing = np.zeros((len(classes), len(classes) + 1), np.int64)
        self.scores = Scores(sum((scores.matrix for _, scores in self.files), nothing), classes)

    def to_json(self) -> dict[str, Any]:
        files = [{"file": name, **scores.to_json()} for name, scores in self.files]
        return self.scores.to_json() | {"files": files, "unscored": self.unscored}


def _thinned(comparison: Comparison) -> Comparison:
    name, xyz, truth, predicted = comparison
    if len(xyz) <= _EXAMPLE_POINTS:
        return comparison
    rows = np.random.default_rng(0).choice(len(xyz), _EXAMPLE_POINTS, replace=False)
    return Comparison(name, xyz[rows], truth[rows], predicted[rows])


def compare(segmenter: Segmenter, scene: Scene) -> Comparison:
    """Label a scene from ``as_seen``."""
    with naming(scene.name):
        features, device = segmenter._spec.features, segmenter.device
        points, _ = finite_points(features, scene.xyz, scene.attributes, device)
        predicted = segmenter._classify(points)[:, 0].astype(np.int64)
    return Comparison(scene.name, scene.xyz, segmenter.classes.indices(scene.codes), predicted)


def evaluate(
    segmenter: Segmenter,
    scenes: Iterable[Scene],
    stated: Conventions | None = None,
    *,
    accept_predictions: bool = False,
) -> Evaluation:
    spec, conventions = segmenter._spec, stated or Conventions()

    def comparisons() -> Iterator[Comparison]:
        for _, scene in true_scenes(scenes, accept_predictions=accept_predictions):
            seen = as_seen(scene, spec.classes, spec.label_field, conventions.up_for(spec))
            check_scene(seen, spec, conventions)
            yield compare(segmenter, seen)

    return Evaluation(spec.classes, comparisons())
