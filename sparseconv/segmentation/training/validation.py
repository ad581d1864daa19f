"""What a run is scored on along the way: the user's scans, or blocks held out of its own."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from sparseconv.datasets import Sample, Scene
from sparseconv.datasets._scene import Scenes
from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError, naming
from sparseconv.segmentation.distributed import World
from sparseconv.segmentation.labelling.segmenter import Segmenter
from sparseconv.segmentation.model.classifier import Classifier
from sparseconv.segmentation.model.features import finite_points
from sparseconv.segmentation.model.file import ModelSpec
from sparseconv.segmentation.report.metrics import Scores, count_pairs, scene_confusion
from sparseconv.segmentation.storage import CachedScenes


class Validation:
    """Checks ``scenes`` at once for what would stop the run at its first report."""

    def __init__(
        self, spec: ModelSpec, scenes: Scenes | Sequence[Scene], blocks: Sequence[Sample]
    ) -> None:
        self._scenes, self.blocks = CachedScenes(scenes), blocks
        checksum, scored = hashlib.sha256(), False
        for scene in self._scenes:
            with naming(scene.name):
                points, _ = finite_points(spec.features, scene.xyz, scene.attributes)
            labels = spec.classes.indices(scene.codes)
            scored |= bool((labels >= 0).any())
            checksum.update(points.numpy().tobytes() + labels.tobytes())
        if scenes and not scored:
            raise InputError(f"no validation point has a code of the classes {spec.classes}")
        self.digest = checksum.hexdigest()

    def __bool__(self) -> bool:
        return bool(self._scenes or self.blocks)

    def score(self, classifier: Classifier, world: World) -> Scores:
        classes = classifier.spec.classes
        own = sum(self._confusions(classifier, world), np.zeros((len(classes),) * 2, np.int64))
        return Scores.of(np.sum(world.all_gather(own), axis=0), classes)

    def _confusions(self, classifier: Classifier, world: World) -> Iterator[Array]:
        for index in range(world.rank, len(self._scenes), world.size):
            yield scene_confusion(Segmenter(classifier), self._scenes[index])
        for block in self.blocks[world.rank :: world.size]:
            xyz, features = (torch.from_numpy(a).to(classifier.device) for a in block[:2])
            predicted = classifier.probabilities(xyz.double(), features).argmax(dim=1)
            yield count_pairs(block.labels, predicted.cpu().numpy(), len(classifier.spec.classes))
