"""What training does when the user does not say: the network, the classes and the effort."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch

from sparseconv.datasets import Classes, Scene
from sparseconv.datasets._scene import Scenes
from sparseconv.io.errors import InputError
from sparseconv.models import VARIANTS, Variant
from sparseconv.segmentation.model.file import View
from sparseconv.segmentation.model.noise import NOISE_CODES


@dataclass(frozen=True)
class Recipe:
    variant: Variant
    steps: int
    """The length of a default run, unless ``MIN_EPOCHS`` take longer."""
    crops: int
    crop_width: int
    """In voxels. A crop of a sparse place is wider."""
    learning_rate: float
    weight_decay: float = 0.2
    shape_scales: int = 4
    views: int = 1
    """How many differently laid grids a prediction averages over."""
    workers: int = 0
    """Processes that make batches. On the CPU they would only take cores from the network."""


MIN_EPOCHS = 10
USUAL_LAYERS = 1.8
"""Crops that are fuller, as of foliage, get fewer steps, so that a run's work stays the same."""
VIEWS_WITHOUT_UP = 4
"""Things may then lie at any angle, and answers differ more from one grid to the next."""

_TINY, _LARGE = VARIANTS["MinkUNetTiny"], VARIANTS["MinkUNet14A"]
# Many small crops teach more than a few large ones of the same cost.
_ON_THE_CPU = Recipe(_TINY, steps=2000, crops=8, crop_width=36, learning_rate=1e-2, views=2)
# On a few hectares a larger network, more crops or more steps only learn them by heart, and travel
# worse. Wider crops show whole things, and need more decay.
_ON_A_GPU = replace(_ON_THE_CPU, crop_width=52, weight_decay=0.6, views=8, workers=8)
_FOR_MUCH_DATA = Recipe(
    _LARGE, 4000, crops=16, crop_width=80, learning_rate=3e-3, weight_decay=0.05, workers=8
)
_MUCH_DATA = 20_000_000  # points

_MAX_FOUND_CLASSES = 256
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
# Files round to centimetres or millimetres. A point on a voxel's face would change sides whenever
# its units were converted.
_OFF_THE_LATTICE = 0.45

# The standard LAS classes, as far as versions 1.1 to 1.4 agree on them or add to each other.
LAS_NAMES = {
    1: "unclassified",
    2: "ground",
    3: "low_vegetation",
    4: "medium_vegetation",
    5: "high_vegetation",
    6: "building",
    9: "water",
    10: "rail",
    11: "road",
    13: "wire_guard",
    14: "wire_conductor",
    15: "transmission_tower",
    16: "wire_connector",
    17: "bridge_deck",
}
_LAS_NOT_CLASSES = {0: "never classified"} | dict.fromkeys(NOISE_CODES, "noise")


def choose_recipe(scenes: Scenes | Sequence[Scene], device: torch.device) -> Recipe:
    if device.type == "cpu":
        return _ON_THE_CPU
    totals = itertools.accumulate(len(scene.xyz) for scene in scenes)
    return _FOR_MUCH_DATA if any(total >= _MUCH_DATA for total in totals) else _ON_A_GPU


def choose_point_width(variant: Variant, classes: Classes) -> int:
    return max(32, variant.planes[-1], 8 * math.ceil(len(classes) / 4))


def choose_classes(present: Collection[int], *, las_codes: bool) -> Classes:
    """A class for each code in the data. ``las_codes`` says that they have their LAS meanings."""
    found = sorted(code for code in present if code >= 0)
    left_out = [code for code in found if las_codes and code in _LAS_NOT_CLASSES]
    codes = [code for code in found if code not in left_out]
    if len(codes) < 2 <= len(found):
        meanings = " and ".join(f"{code} means {_LAS_NOT_CLASSES[code]}" for code in left_out)
        raise InputError(
            f"in a classification, code {meanings}, and leaving that out leaves {len(codes)} of "
            f"the 2 classes that training needs; to train on every code, give "
            f"--classes {','.join(f'class_{code}={code}' for code in found)}"
        )
    if not 2 <= len(codes) <= _MAX_FOUND_CLASSES:
        raise InputError(
            f"expected 2 to {_MAX_FOUND_CLASSES} classes in the labels, found {len(codes)}; "
            "check --label-field, or give --classes"
        )
    names = LAS_NAMES if las_codes else {}
    return Classes({names.get(code, f"class_{code}"): [code] for code in codes})


def choose_views(count: int, voxel_size: float, *, turned: bool) -> tuple[View, ...]:
    """Grids that are spread evenly in angle and in height, and whose coarse levels differ too."""
    views, digits = [], max(2, 1 - math.floor(math.log10(voxel_size)))
    for index in range(count):
        metres = round(index * (5 + 1 / count) * voxel_size, digits)
        metres += _OFF_THE_LATTICE * 10.0**-digits
        views.append(View(turned * index * _GOLDEN_ANGLE, (metres / voxel_size,) * 3))
    return tuple(views)
