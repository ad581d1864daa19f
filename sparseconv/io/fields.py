"""Finding a field by what it means, since every format and program spells its names its own way."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .class_names import ClassNames
from .cloud import Array, PointCloud
from .columns import COLOR
from .intensity import DECIBELS, LINEAR, IntensityScale, says_decibels, scale_named

_SYNONYMS = {
    "intensity": ("remission", "reflectance", "i"),
    "red": ("colorred", "diffusered", "r"),
    "green": ("colorgreen", "diffusegreen", "g"),
    "blue": ("colorblue", "diffuseblue", "b"),
    "nx": ("normalx", "nornormalx"),
    "ny": ("normaly", "nornormaly"),
    "nz": ("normalz", "nornormalz"),
    "number_of_returns": ("returncount",),
    "label": ("labels", "class"),
}
INVALID_FLAGS = {
    "intensity": "isIntensityInvalid",
    "timeStamp": "isTimeStampInvalid",
    **dict.fromkeys(("colorRed", "colorGreen", "colorBlue"), "isColorInvalid"),
}
"""E57's fields, and those that mark the points at which they mean nothing."""


def find_field(names: Iterable[str], wanted: str) -> str | None:
    """``wanted`` itself; or that name in another case or spacing, after "scalar_", or a synonym."""
    names = list(names)
    if wanted in names:
        return wanted
    plain = {_plain(name): name for name in reversed(names)}
    options = (_plain(wanted), *_SYNONYMS.get(wanted, ()))
    return next((plain[option] for option in options if option in plain), None)


def field_values(attributes: Mapping[str, Array], wanted: str) -> Array | None:
    """The values of ``find_field``'s field, or of ``wanted`` where it is stored in another form.

    Those that the file marks as invalid are NaN.
    """
    if (name := find_field(attributes, wanted)) is not None:
        return _valid_values(attributes, name)
    if wanted == "return_number" and "returnIndex" in attributes:
        return attributes["returnIndex"] + 1  # E57 counts from 0
    if wanted not in COLOR:
        return None
    channel = COLOR.index(wanted)
    for name in ("rgb", "rgba", "color", "colors"):
        values = attributes.get(find_field(attributes, name) or "")
        if values is None or values.dtype.kind not in "iuf":
            continue
        if values.shape[1:] in ((3,), (4,)):
            return values[:, channel]
        if values.ndim == 1 and (values.dtype.kind != "f" or values.dtype == np.float32):
            # PCD packs the channels into 32 bits, which it may declare to be a float.
            bits = values.view(np.uint32) if values.dtype.kind == "f" else values.astype(np.uint32)
            return (bits >> 8 * (2 - channel)).astype(np.uint8)
    return None


def _valid_values(attributes: Mapping[str, Array], name: str) -> Array:
    values, flag = attributes[name], INVALID_FLAGS.get(name)
    if flag is None or flag not in attributes or values.dtype.kind not in "iuf":
        return values
    invalid = attributes[flag] == 1
    if invalid.shape != values.shape or not invalid.any():
        return values
    return np.where(invalid, np.nan, values)


def class_names(cloud: PointCloud, field: str) -> dict[str, tuple[int, ...]]:
    """The codes of each class that the cloud's file names in ``field``."""
    return cloud._source.class_names(field)


def with_class_names(cloud: PointCloud, names: ClassNames | None) -> PointCloud:
    return cloud if names is None else replace(cloud, _source=cloud._source.with_class_names(names))


def label_type(cloud: PointCloud, name: str, codes: list[int]) -> np.dtype[Any]:
    """The type in which the cloud's file stores ``codes`` in the field ``name``, if it can."""
    return cloud._source.label_type(name, codes, cloud.attributes.get(name))


def intensity_scale(cloud: PointCloud, stated: str | None = None) -> IntensityScale:
    """The scale that the user has ``stated``, or else the cloud's file or format, or ``LINEAR``."""
    if stated is not None:
        return scale_named(stated)
    if (name := find_field(cloud.attributes, "intensity")) is None:
        return LINEAR
    return DECIBELS if says_decibels(name) else cloud._source.intensity_scale(name) or LINEAR


def with_linear_intensity(
    attributes: Mapping[str, Array], scale: IntensityScale
) -> Mapping[str, Array]:
    """``attributes``, in which ``intensity`` is 0 for no echo and grows in proportion to it."""
    values = None if scale == LINEAR else field_values(attributes, "intensity")
    if values is None or values.dtype.kind not in "iuf":
        return attributes
    return ChainMap({"intensity": scale.linear(values)}, attributes)  # type: ignore[arg-type]


def unit_colors(rgb: Array) -> Array:
    """From 0 to 1. A missing colour is black."""
    rgb = np.nan_to_num(rgb)
    return rgb / full_color(rgb.max(initial=0))


def full_color(brightest: float) -> int:
    """Files hold colours up to 1, 255 or 65535, and do not say which."""
    return 1 if brightest <= 1 else 255 if brightest <= 255 else 65535


def vectors(attributes: Mapping[str, Array], names: Iterable[str]) -> Array | None:
    """The fields ``names`` side by side as float64, if there is one number a point for each."""
    found = [field_values(attributes, name) for name in names]
    columns = [c for c in found if c is not None and c.ndim == 1 and c.dtype.kind in "iuf"]
    return np.stack(columns, axis=1, dtype=np.float64) if len(columns) == len(found) else None


def _plain(name: str) -> str:
    return re.sub(r"^scalar_|[(\[][^(\[]*[)\]]$|[\s_]db$|[\s_:-]", "", name.lower())
