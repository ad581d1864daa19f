"""Labelling points with a trained network."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sparseconv.datasets import Classes
from sparseconv.datasets._scene import UNLABELLED
from sparseconv.io.cloud import Array, PointCloud
from sparseconv.io.files import PathLike
from sparseconv.segmentation.device import resolve_device
from sparseconv.segmentation.model.classifier import Classifier
from sparseconv.segmentation.model.features import finite_points
from sparseconv.segmentation.model.file import load_model
from sparseconv.segmentation.storage import ArrayStore

from .tiled_scan import TiledScan

DEFAULT_MEMORY = 2.0
"""In gigabytes."""


class Segmenter:
    """A trained model, ready to label scans. Get one from ``load``."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier, self._spec = classifier, classifier.spec

    @property
    def classes(self) -> Classes:
        return self._spec.classes

    @property
    def voxel_size(self) -> float:
        """In metres."""
        return self._spec.voxel_size

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self._spec.features)

    @property
    def device(self) -> torch.device:
        return self._classifier.device

    def predict(
        self, xyz: ArrayLike, attributes: Mapping[str, ArrayLike] | None = None
    ) -> tuple[Array, Array]:
        """Label ``xyz`` ([N, 3], metres, z up), given the ``attributes`` that the features need.

        Returns each point's class as its first listed code (int64 [N]), and the probability that
        the network gives that class (float32 [N]). A point that is not finite gets -1 and 0.
        """
        cloud = PointCloud(_on_host(xyz), {k: _on_host(v) for k, v in (attributes or {}).items()})
        points, finite = finite_points(
            self._spec.features, cloud.xyz, cloud.attributes, self.device
        )
        return as_labels(self.classes, *self._classify(points), finite)

    def _classify(self, points: Tensor) -> tuple[Array, Array]:
        capacity = self._classifier.capacity(DEFAULT_MEMORY * 1e9)
        if 0 < len(points) <= capacity:
            indices, confidence = self._classifier.classify(points)
            return indices.cpu().numpy(), confidence.cpu().numpy()
        scan = TiledScan(self._classifier, ArrayStore(Path(), math.inf))
        scan.add(scan.prepare(points))
        deque(scan.label(capacity), maxlen=0)
        return scan.results(0)


def as_labels(
    classes: Classes, indices: Array, confidence: Array, finite: Array | None
) -> tuple[Array, Array]:
    """Codes for class ``indices``, with -1 and 0 put in where a mask says a point is not finite."""
    codes = np.array([group[0] for group in classes.values()], np.int64).take(indices)
    if finite is None:
        return codes, confidence
    labels, padded = np.full(len(finite), UNLABELLED, np.int64), np.zeros(len(finite), np.float32)
    labels[finite], padded[finite] = codes, confidence
    return labels, padded


def _on_host(values: ArrayLike) -> Array:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


def load(run: PathLike, device: str | torch.device | None = None) -> Segmenter:
    """Open a run's folder, or its ``model.safetensors``, on ``device``: by default, any GPU."""
    chosen = resolve_device(device)
    spec, network = load_model(run)
    return Segmenter(Classifier(spec, network.to(chosen)))
