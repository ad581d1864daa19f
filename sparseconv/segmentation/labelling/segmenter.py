"""Labelling points with a trained network."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sparseconv.datasets import Classes
from sparseconv.datasets._scene import UNLABELLED
from sparseconv.io.cloud import Array, PointCloud, finite_rows
from sparseconv.io.errors import InputError
from sparseconv.io.fields import find_field, intensity_scale, with_linear_intensity
from sparseconv.io.files import PathLike
from sparseconv.io.units import declares_units, in_metres
from sparseconv.segmentation.device import resolve_device
from sparseconv.segmentation.model.checks import Conventions, check_attributes, check_geometry
from sparseconv.segmentation.model.classifier import Classifier
from sparseconv.segmentation.model.features import finite_points
from sparseconv.segmentation.model.file import ModelSpec, load_model
from sparseconv.segmentation.model.noise import codes_in, marked, noise_codes
from sparseconv.segmentation.model.orientation import upright
from sparseconv.segmentation.model.profile import Probe, Profile
from sparseconv.segmentation.storage import ArrayStore

from .tiled_scan import TiledScan, as_results

DEFAULT_MEMORY = 2.0
"""In gigabytes."""
_DO_WITHOUT = (
    "add --without {feature} (Segmenter.without in Python), or train a model that needs none"
)


class Segmenter:
    """A trained model, ready to label scans. Get one from ``load``."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier, self._spec = classifier, classifier.spec

    @property
    def classes(self) -> Classes:
        """The names and codes, in the order of the network's outputs."""
        return self._spec.classes

    @property
    def voxel_size(self) -> float:
        """In metres."""
        return self._spec.voxel_size

    @property
    def features(self) -> tuple[str, ...]:
        """The names of those that the model takes."""
        return tuple(feature.name for feature in self._spec.features)

    @property
    def device(self) -> torch.device:
        """Where the network runs."""
        return self._classifier.device

    def without(self, *features: str) -> Segmenter:
        """The same model for scans that lack ``features``, which costs some accuracy."""
        optional = [f.name for f in self._spec.features if f.absent or f.kind.attributes]
        if unknown := [name for name in features if name not in optional]:
            raise InputError(
                f"the model cannot do without {', '.join(unknown)}; "
                f"of a scan's fields, it takes {', '.join(optional) or 'none'}"
            )
        changed = (
            replace(f, absent=True) if f.name in features else f for f in self._spec.features
        )
        spec = replace(self._spec, features=tuple(changed))
        return Segmenter(replace(self._classifier, spec=spec))

    def predict(
        self,
        xyz: ArrayLike | PointCloud,
        attributes: Mapping[str, ArrayLike] | None = None,
        *,
        keep: Collection[int] | None = None,
        units: str | None = None,
        up: str | None = None,
        intensity: str | None = None,
    ) -> tuple[Array, Array]:
        """Label a cloud, or ``xyz`` ([N, 3], metres) with the ``attributes`` that features need.

        Returns each point's class as its first listed code (int64 [N]), and the probability that
        the network gives that class (float32 [N]). A point that is not finite gets -1 and 0, and
        one that is noise or withheld the label that it has, and 0.

        The options are those of ``sparseconv segment``, and a cloud is read and checked as it is
        there. Arrays are in metres unless ``units`` is given, and their geometry is not checked.
        """
        stated, spec = Conventions(units, up, intensity), self._spec
        if not isinstance(xyz, PointCloud):
            fields = {name: _on_host(values) for name, values in (attributes or {}).items()}
            cloud = PointCloud(_on_host(xyz), fields)
        elif attributes is None:
            cloud = xyz
        else:
            raise TypeError("predict: a PointCloud brings its own attributes")
        from_file = cloud is xyz
        metres = in_metres(cloud, units, None) if from_file or units else cloud.xyz
        kept, noise = kept_and_noise(spec, cloud.attributes, keep)
        points, used = finite_points(
            spec.features,
            upright(metres, stated.up_for(spec)),
            with_linear_intensity(cloud.attributes, intensity_scale(cloud, intensity)),
            self.device,
            marked(cloud.attributes, len(cloud), noise),
        )
        sample = points[:: 1 + len(points) // 200_000].cpu().numpy()
        check_sample(spec, sample, stated)
        if from_file:
            profile = Profile.of(Probe().add(points[:, :3].cpu().numpy()))
            check_geometry(
                "the cloud", profile, spec, stated, assumed_metres=not declares_units(cloud)
            )
        labels, values = as_labels(self.classes, self._classify(points), used)
        rows = marked(cloud.attributes, len(cloud), kept) & finite_rows(cloud.xyz)
        field = find_field(cloud.attributes, spec.label_field)
        labels[rows], values[rows] = codes_in(cloud.attributes, len(cloud), field)[rows], 0
        return labels, np.ascontiguousarray(values[:, 0])

    def _classify(self, points: Tensor) -> Array:
        """The results, as ``as_results`` makes them, for rows from ``finite_points``."""
        capacity = self._classifier.capacity(DEFAULT_MEMORY * 1e9)
        if 0 < len(points) <= capacity:
            return as_results(self._classifier.classify(points))
        scan = TiledScan(self._classifier, ArrayStore(Path(), math.inf))
        scan.add(scan.prepare(points))
        deque(scan.label(capacity), maxlen=0)
        return scan.results(0)


def kept_and_noise(
    spec: ModelSpec, fields: Collection[str], keep: Collection[int] | None
) -> tuple[set[int], set[int]]:
    """The classification codes that stay as they are, and those of them that are not seen."""
    if isinstance(keep, str):
        raise TypeError(f"keep takes whole numbers, as in (7, 18), got {keep!r}")
    noise = noise_codes(spec.classes, spec.label_field, fields)
    kept = noise if keep is None else set(map(int, keep))
    return kept, kept & noise


def check_sample(spec: ModelSpec, sample: Array, stated: Conventions) -> None:
    """Refuse a scan whose attributes are not of the kind that the model learnt from."""
    usual = spec.profile.contrast if spec.profile else None
    check_attributes(spec.features, sample, stated, _DO_WITHOUT, usual)


def as_labels(classes: Classes, results: Array, used: Array | None) -> tuple[Array, Array]:
    """Codes, and the other columns of ``results``; -1 and 0 where a mask says there is no row."""
    firsts = np.array([group[0] for group in classes.values()], np.int64)
    codes, values = firsts.take(results[:, 0].astype(np.intp)), results[:, 1:]
    if used is None:
        return codes, values
    labels = np.full(len(used), UNLABELLED, np.int64)
    padded = np.zeros((len(used), values.shape[1]), np.float32)
    labels[used], padded[used] = codes, values
    return labels, padded


def _on_host(values: ArrayLike) -> Array:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


def load(run: PathLike, device: str | torch.device | None = None) -> Segmenter:
    """Open a run's folder, or its ``model.safetensors``, on ``device``: by default, any GPU."""
    chosen = resolve_device(device)
    spec, network = load_model(run)
    return Segmenter(Classifier(spec, network.to(chosen)))
