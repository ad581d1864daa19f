"""Filling the standard dimensions of LAS, as its specification defines them, from a cloud's fields.

Every point has these dimensions, so one that was left empty would hide a field of another name.
"""

from __future__ import annotations

from collections.abc import Mapping

import laspy
import numpy as np
from laspy.point.dims import DimensionInfo

from sparseconv.io.cloud import Array, PointCloud
from sparseconv.io.columns import COLOR, require_distinct
from sparseconv.io.fields import field_values, full_color, intensity_scale
from sparseconv.io.intensity import LINEAR, IntensityScale

from .reader import COORDINATES, LasSource, fits

_FULL = 65535
_CHANNELS = (*COLOR, "nir")


def new_point_format(attributes: Mapping[str, Array]) -> int:
    found = [name for name in _CHANNELS if _numbers(attributes, name) is not None]
    return 8 if "nir" in found else 7 if found else 6


def with_standard_fields(cloud: PointCloud, point_format: laspy.PointFormat) -> dict[str, Array]:
    """The cloud's attributes, with the standard dimensions that they give. All others stay."""
    attributes, standard = cloud.attributes, {}
    from_las = isinstance(cloud._source, LasSource)
    dimensions = {d.name: d for d in point_format.standard_dimensions if d.name not in COORDINATES}
    found = {n: v for n in dimensions if (v := _numbers(attributes, n)) is not None}
    for name, values in found.items():
        if name not in attributes and fits(values, dimensions[name]).all():
            standard[name] = values
    for names in (COLOR, ("nir",)):
        channels = {name: found[name] for name in names if name in found}
        # What was read from LAS has 16 bits, and goes back as it came.
        if not (
            from_las and all(v.dtype.kind != "f" and v.itemsize > 1 for v in channels.values())
        ):
            standard |= _colors_in_16_bits(channels)
    if "intensity" in found:
        scale, dimension = intensity_scale(cloud), dimensions["intensity"]
        own = "intensity" in attributes
        rounds = not fits(found["intensity"], dimension).all()
        if not own or scale != LINEAR or (rounds and not from_las):
            standard |= _intensity(found["intensity"], scale, dimension)
            if own and "intensity" in standard and (scale.decibels or (rounds and not scale.zero)):
                name = "intensity_dB" if scale.decibels else "original_intensity"
                require_distinct([name, *attributes])
                standard[name] = attributes["intensity"]
    return attributes | standard | _returns(attributes | standard, len(cloud), from_las)


def _numbers(attributes: Mapping[str, Array], name: str) -> Array | None:
    values = field_values(attributes, name)
    return (
        values if values is not None and values.ndim == 1 and values.dtype.kind in "biuf" else None
    )


def _colors_in_16_bits(channels: dict[str, Array]) -> dict[str, Array]:
    """Nothing for values that are no colours; the caller refuses or keeps those."""
    if not channels:
        return {}
    values = np.nan_to_num(np.stack(list(channels.values())))  # black stands for none
    if not values.size or not 0 <= values.min() <= values.max() <= _FULL:
        return {}
    full = (
        full_color(values.max()) if values.dtype.kind == "f" else max(full_color(values.max()), 255)
    )
    stretched = np.rint(values.astype(np.float64) * (_FULL / full)).astype(np.uint16)
    return dict(zip(channels, stretched, strict=True))


def _intensity(values: Array, scale: IntensityScale, dimension: DimensionInfo) -> dict[str, Array]:
    linear = np.nan_to_num(scale.linear(values).astype(np.float64), posinf=0, neginf=0)
    if not len(linear) or linear.min() < 0:
        return {}  # on a scale that nobody declared
    if scale.decibels or not fits(linear, dimension).all():
        full = full_color(brightest := linear.max())
        linear *= _FULL / (brightest or 1 if scale.decibels or brightest > _FULL else full)
    return {"intensity": np.rint(linear).astype(np.uint16)}


def _returns(attributes: Mapping[str, Array], count: int, from_las: bool) -> dict[str, Array]:
    """Both count from 1. A point of which nothing is known is its pulse's only return."""
    number = attributes.get("return_number", np.ones(count, np.uint8))
    total = attributes.get("number_of_returns", number if from_las else np.zeros(count, np.uint8))
    numeric = all(v.ndim == 1 and v.dtype.kind in "biuf" for v in (number, total))
    if numeric and not from_las:
        number, total = np.nan_to_num(number), np.nan_to_num(total)
        from_zero = (number == 0).any() and ((number < total).all() or not total.any())
        number = number + 1 if from_zero else np.where(number == 0, 1, number)
        total = np.where(total == 0, number, total)
    return {"return_number": number, "number_of_returns": total}
