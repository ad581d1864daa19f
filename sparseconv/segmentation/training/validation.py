"""What a run is scored on along the way: the user's scans, or blocks held out of its own."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from sparseconv.datasets import Sample
from sparseconv.datasets._scene import Scenes
from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError, naming
from sparseconv.segmentation.distributed import SINGLE_PROCESS, World
from sparseconv.segmentation.labelling.segmenter import Segmenter
from sparseconv.segmentation.model.checks import Conventions
from sparseconv.segmentation.model.classifier import Classifier
from sparseconv.segmentation.model.features import finite_points
from sparseconv.segmentation.model.file import ModelSpec
from sparseconv.segmentation.report.evaluation import Comparison, compare
from sparseconv.segmentation.report.metrics import Scores
from sparseconv.segmentation.report.truth import check_scene


class Validation:
    """Checks ``scenes`` at once for what would stop the run at its first report."""

    def __init__(
        self, spec: ModelSpec, scenes: Scenes, blocks: Sequence[Sample], stated: Conventions
    ) -> None:
        self._scenes, self.blocks = scenes, blocks
        self.class_counts = np.zeros(len(spec.classes), np.int64)
        checksum = hashlib.sha256()
        for scene in scenes:
            check_scene(scene, spec, stated)
            with naming(scene.name):
                points, _ = finite_points(spec.features, scene.xyz, scene.attributes)
            labels = spec.classes.indices(scene.codes)
            self._count(labels)
            checksum.update(points.numpy().tobytes() + labels.tobytes())
        if scenes and not self.class_counts.any():
            raise InputError(f"no validation point has a code of the classes {spec.classes}")
        for block in blocks:
            self._count(block.labels)
        self.digest = checksum.hexdigest()

    def __bool__(self) -> bool:
        return bool(self._scenes or self.blocks)

    def lacks(self, trained_counts: Array) -> Array:
        """A mask of the classes that are trained on, but not scored."""
        return (trained_counts > 0) & (self.class_counts == 0)

    def can_choose(self, trained_counts: Array) -> bool:
        """Whether a better score means a better model.

        Without some class, a model that has not learnt it yet does as well as any. Blocks lie
        among the training data, so they cannot show that a model has trained for too long.
        """
        return bool(self._scenes) and not self.lacks(trained_counts).any()

    def score(self, classifier: Classifier, world: World) -> Scores:
        classes = classifier.spec.classes
        own = np.zeros((len(classes), len(classes) + 1), np.int64)
        for comparison in self.comparisons(classifier, world):
            own += comparison.confusion(classes)
        return Scores(np.sum(world.all_gather(own), axis=0), classes)

    def _count(self, labels: Array) -> None:
        self.class_counts += np.bincount(labels[labels >= 0], minlength=len(self.class_counts))

    def comparisons(
        self, classifier: Classifier, world: World = SINGLE_PROCESS
    ) -> Iterator[Comparison]:
        """Of this process's share."""
        for index in range(world.rank, len(self._scenes), world.size):
            yield compare(Segmenter(classifier), self._scenes[index])
        for index in range(world.rank, len(self.blocks), world.size):
            block = self.blocks[index]
            xyz, features = (torch.from_numpy(a).to(classifier.device) for a in block[:2])
            predicted = classifier.probabilities(xyz.double(), features).argmax(dim=1).cpu().numpy()
            yield Comparison(f"held-out block {index + 1}", block.xyz, block.labels, predicted)
