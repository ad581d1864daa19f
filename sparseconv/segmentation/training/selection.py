"""Which scenes a run takes, and what it finds out about them before it starts."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sparseconv.datasets import Scene
from sparseconv.datasets._scene import Scenes
from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError, naming
from sparseconv.segmentation.model.checks import (
    Conventions,
    check_attributes,
    check_training_geometry,
)
from sparseconv.segmentation.model.features import attribute_columns
from sparseconv.segmentation.model.file import ModelSpec
from sparseconv.segmentation.model.profile import Probe, Profile, TrainingProfile, contrast
from sparseconv.segmentation.report.truth import sample_of, true_scenes

logger = logging.getLogger(__name__)

_PROFILED_SCENES = 32  # of a published dataset, whose scenes are many and alike
_SAME_PLACE = 0.006  # metres: a copy in another format may be rounded to centimetres


@dataclass(frozen=True)
class Selection(Scenes):
    """Some of ``scenes``, each passed through ``prepare``."""

    scenes: Scenes
    indices: Sequence[int]
    prepare: Callable[[Scene], Scene] = lambda scene: scene

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Scene:
        return self.prepare(self.scenes[self.indices[index]])


@dataclass(frozen=True)
class Split:
    training: Selection
    validation: Selection
    code_counts: Counter[int]
    """The points of each code in the training scenes."""
    label_fields: set[str]


def split(data: Scenes, validation: Scenes, *, accept_predictions: bool) -> Split:
    """Leave out predictions, and from ``data`` the scenes of ``validation``, under any name."""
    held: dict[int, list[Array]] = defaultdict(list)
    validating, training, shared = [], [], 0
    for index, scene in true_scenes(validation, accept_predictions=accept_predictions):
        if len(scene.xyz):
            held[len(scene.xyz)].append(_fingerprint(scene))
        validating.append(index)
    counts: Counter[int] = Counter()
    fields = set()
    for index, scene in true_scenes(data, accept_predictions=accept_predictions):
        alike = held.get(len(scene.xyz))
        if alike and (np.abs(alike - _fingerprint(scene)).max(axis=1) < _SAME_PLACE).any():
            shared += 1
        elif len(scene.xyz):
            training.append(index)
            fields.add(scene.label_field)
            codes, numbers = np.unique(scene.codes, return_counts=True)
            counts.update(dict(zip(codes.tolist(), numbers.tolist(), strict=True)))
    if shared and not training:
        logger.warning("--val has every scan of the data, so blocks of them are held out instead")
        return split(data, Selection(validation, []), accept_predictions=accept_predictions)
    if not training:
        raise InputError("the training data has no points")
    if shared:
        logger.info("%d of the scans are also in --val, and are not trained on", shared)
    return Split(Selection(data, training), Selection(validation, validating), counts, fields)


def _fingerprint(scene: Scene) -> Array:
    """The same for the same points, in any order."""
    xyz = scene.xyz
    with np.errstate(over="ignore", invalid="ignore"):
        return np.r_[xyz.min(axis=0), xyz.max(axis=0), xyz.mean(axis=0), xyz.std(axis=0)]


def profile_scenes(scenes: Scenes, spec: ModelSpec, stated: Conventions) -> TrainingProfile | None:
    """What the model is to keep of its training scenes. Refuses any that would be misread."""
    columns = [c for f, c in attribute_columns(spec.features) if "intensity" in f.kind.attributes]
    step, found, contrasts = 1 + len(scenes) // _PROFILED_SCENES, [], []
    for index, scene in enumerate(scenes):
        with naming(scene.name):
            sample = sample_of(scene, spec)
            check_attributes(spec.features, sample, stated, "give --features without {feature}")
        if (scene.label_field or index % step == 0) and (own := Profile.of(Probe().add(scene.xyz))):
            found.append((own, scene.name, bool(scene.label_field), scene.assumed_metres))
            contrasts += [contrast(sample[:, column.start]) for column in columns[:1]]
    if not found:
        return None
    profiles = [profile for profile, *_ in found]
    usual = sorted(profiles, key=lambda profile: profile.spacing)[(len(profiles) - 1) // 2]
    for profile, name, from_file, assumed in found:
        if from_file:
            with naming(name):
                check_training_geometry(profile, usual, spec.up, stated, assumed_metres=assumed)
    return TrainingProfile.of(profiles, contrasts)
