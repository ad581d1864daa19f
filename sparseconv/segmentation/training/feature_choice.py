"""The features that a run gives its network."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from sparseconv.datasets._scene import Scene, Scenes
from sparseconv.io.errors import InputError, naming
from sparseconv.io.fields import field_values
from sparseconv.segmentation.model.checks import unmeasured
from sparseconv.segmentation.model.features import BUILT_IN, Feature, attribute_values
from sparseconv.segmentation.model.orientation import NO_UP

from .scale import Scale

logger = logging.getLogger(__name__)


def choose_features(
    names: Sequence[str] | None, scenes: Scenes | Sequence[Scene], scale: Scale, up: str = "z"
) -> tuple[Feature, ...]:
    """The features called ``names``; by default, those that mean the same in any survey."""
    if names is None:
        names = [*["height"] * (up != NO_UP), *_informative(scenes)]
    return tuple(_feature(name, scenes, scale) for name in names)


def _feature(name: str, scenes: Scenes | Sequence[Scene], scale: Scale) -> Feature:
    if name == "height":
        return Feature(name, cell=scale.raster_cell)
    return Feature(name) if name in BUILT_IN else _standardised(name, scenes)


def _informative(scenes: Iterable[Scene]) -> list[str]:
    """Returns, brightness and colour, where every scene has measured them and some vary."""
    varies = {"returns": False, "brightness": False, "color": False}
    lacking: dict[str, str] = {}
    for scene in (scene for scene in scenes if len(scene.xyz)):
        for name in varies:
            try:
                columns = [
                    attribute_values(scene.attributes, a, name) for a in BUILT_IN[name].attributes
                ]
            except InputError:
                columns = []
            if not columns or unmeasured(Feature(name), np.stack(columns, axis=1)):
                lacking.setdefault(name, scene.name)
            else:
                least = 1 if name == "returns" else columns[-1].min()
                varies[name] |= bool(columns[-1].max() > least)
    for name in (name for name in lacking if varies[name]):
        logger.warning(
            "%s: it has nothing for the feature %r, which is left out", lacking[name], name
        )
    return [name for name in varies if varies[name] and name not in lacking]


def _standardised(name: str, scenes: Iterable[Scene]) -> Feature:
    moments = []
    with np.errstate(over="ignore", invalid="ignore"):
        for scene in (scene for scene in scenes if len(scene.xyz)):
            with naming(scene.name):
                if field_values(scene.attributes, name) is None:
                    known = ", ".join(dict.fromkeys([*BUILT_IN, *scene.attributes]))
                    raise InputError(f"there is no feature {name!r}; choose from {known}")
                values = attribute_values(scene.attributes, name, name).astype(np.float64)
            moments.append((len(values), values.mean(), values.var()))
        counts, means, variances = np.array(moments).T
        mean = np.average(means, weights=counts)
        variance = np.average(variances + (means - mean) ** 2, weights=counts)
    return Feature(name, float(mean), float(np.sqrt(variance)) or 1.0)
