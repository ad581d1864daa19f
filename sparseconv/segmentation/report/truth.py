"""Labelled scans as the truth to train on or to score against."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from sparseconv.datasets import Classes, Scene
from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError, naming
from sparseconv.segmentation.labelling.journal import Journal
from sparseconv.segmentation.labelling.segmenter import check_sample
from sparseconv.segmentation.labelling.signature import CONFIDENCE, count_corrections
from sparseconv.segmentation.model.checks import Conventions, check_geometry
from sparseconv.segmentation.model.features import finite_points
from sparseconv.segmentation.model.file import ModelSpec
from sparseconv.segmentation.model.noise import marked, noise_codes
from sparseconv.segmentation.model.orientation import upright
from sparseconv.segmentation.model.profile import Probe, Profile

logger = logging.getLogger(__name__)

_SAMPLE_POINTS = 200_000


def true_scenes(
    scenes: Iterable[Scene], *, accept_predictions: bool
) -> Iterator[tuple[int, Scene]]:
    """Each scene with its index, but for those whose labels are a model's own."""
    skipped: list[str] = []
    index = -1
    for index, scene in enumerate(scenes):
        if accept_predictions or not _is_predicted(scene):
            yield index, scene
        else:
            skipped.append(scene.name)
    if not skipped:
        return
    more = f" and {len(skipped) - 1} more" * (len(skipped) > 1)
    cause = "the labels are a model's predictions, not the truth"
    cure = "--accept-predictions takes them all the same"
    if len(skipped) > index:
        raise InputError(f"{skipped[0]}{more}: {cause}; give scans with true labels ({cure})")
    logger.warning("%s%s: skipped, as %s (%s)", skipped[0], more, cause, cure)


def _is_predicted(scene: Scene) -> bool:
    if not scene.label_field:
        return False
    corrected = count_corrections(scene.attributes, scene.label_field, scene.codes)
    if corrected:
        logger.warning(
            "%s: predicted labels, %d of them corrected, are taken as true", scene.name, corrected
        )
    if corrected is None and CONFIDENCE in scene.attributes:
        path = Path(scene.name).absolute()
        return any(Journal(folder).predates_signatures(path) for folder in path.parents)
    return corrected == 0


def noise_of(scene: Scene, classes: Classes, label_field: str) -> Array:
    """A mask [N] of the points that `segment` would keep from the network."""
    fields = dict(scene.attributes)
    if scene.label_field:
        fields[scene.label_field] = scene.codes
    return marked(fields, len(scene.xyz), noise_codes(classes, label_field, fields))


def as_seen(scene: Scene, classes: Classes, label_field: str, up: str) -> Scene:
    """The scene as the network gets it: upright, and without noise and withheld points."""
    if (noise := noise_of(scene, classes, label_field)).any():
        rows = np.flatnonzero(~noise)
        attributes = {name: values[rows] for name, values in scene.attributes.items()}
        scene = replace(scene, xyz=scene.xyz[rows], attributes=attributes, codes=scene.codes[rows])
    return replace(scene, xyz=upright(scene.xyz, up))


def sample_of(scene: Scene, spec: ModelSpec) -> Array:
    """Rows from all over the scene, as ``finite_points`` makes them."""
    rows = slice(None, None, 1 + len(scene.xyz) // _SAMPLE_POINTS)
    attributes = {name: values[rows] for name, values in scene.attributes.items()}
    return finite_points(spec.features, scene.xyz[rows], attributes)[0].numpy()


def check_scene(scene: Scene, spec: ModelSpec, stated: Conventions) -> None:
    """Refuse, as `segment` would, a scene from ``as_seen`` that the model would misread."""
    with naming(scene.name):
        check_sample(spec, sample_of(scene, spec), stated)
        if scene.label_field:  # the layouts of published datasets fix their units and axes
            profile = Profile.of(Probe().add(scene.xyz))
            check_geometry(scene.name, profile, spec, stated, assumed_metres=scene.assumed_metres)
