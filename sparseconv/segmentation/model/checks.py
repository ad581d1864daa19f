"""Refusing a scan that would be misread: in other units, on its side, or with odd attributes.

Each refusal names the flag with which the user says what the scan means, and that ends the check.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError
from sparseconv.io.intensity import DECIBELS, scale_named

from .features import Feature, attribute_columns
from .file import ModelSpec
from .orientation import NO_UP, axis_name, require_axis
from .profile import Profile, contrast

logger = logging.getLogger(__name__)

# Training thins its crops to a quarter, which doubles their spacing. Feet would make it 3.3 times.
_SPARSER = 2.0
# A scan that is a little sparser and also much taller is more likely in feet than both by chance.
_A_LITTLE_SPARSER, _MUCH_TALLER = 1.25, 1.5
_SPARSER_THAN_ANY_HEADER_EXCUSES = 30.0
_USUAL_RELIEF, _MOST_RELIEF, _MOST_SPACING = 33.0, 100.0, 6.0  # metres
_FEWEST_VALUES = 30
_GIVE_UNITS = "give --units: ft, us-ft, cm or mm, or m if metres are right (units= in Python)"
_GIVE_SCALE = "give --intensity: db, signed8, signed12, signed16 or linear (intensity= in Python)"


@dataclass(frozen=True)
class Conventions:
    """What the user says of the scans. None leaves it to the file, or for ``up`` to the model."""

    units: str | None = None
    up: str | None = None
    intensity: str | None = None

    def __post_init__(self) -> None:
        require_axis(self.up)
        if self.intensity is not None:
            scale_named(self.intensity)

    def up_for(self, spec: ModelSpec) -> str:
        if self.up is not None and (self.up == NO_UP) != (spec.up == NO_UP):
            have = "no axis" if spec.up == NO_UP else "an axis"
            raise InputError(
                f"--up {self.up} does not suit a model that was trained with {have} up"
            )
        return self.up or spec.up


def check_geometry(
    name: str, scan: Profile | None, spec: ModelSpec, stated: Conventions, *, assumed_metres: bool
) -> None:
    """Compare a scan, which is in metres and upright as far as is known, with the training data."""
    if scan is None:
        return
    if stated.up is None:
        _check_up(scan, spec)
    sparser, taller = _sparser_and_taller(scan, spec)
    suspect = sparser > _SPARSER or (sparser > _A_LITTLE_SPARSER and taller > _MUCH_TALLER)
    if stated.units is None and suspect and assumed_metres:
        raise InputError(
            f"the file gives no units, and in metres its points would be {sparser:.3g} times as "
            f"far apart as the training data's; {_GIVE_UNITS}"
        )
    if stated.units is None and sparser > _SPARSER_THAN_ANY_HEADER_EXCUSES:
        raise InputError(
            f"in the units that the file gives, its points are {sparser:.3g} times as far apart "
            f"as the training data's; {_GIVE_UNITS}"
        )
    denser = spec.profile.spacing[0] / scan.spacing if spec.profile else 0
    if max(sparser, denser) > _SPARSER or (not denser and scan.density > 4 * spec.density):
        logger.warning(
            "%s: its density is %.1f points a square metre, and the training data's was %.1f; "
            "train on scans like it for the best labels",
            name,
            scan.density,
            spec.density,
        )


def _sparser_and_taller(scan: Profile, spec: ModelSpec) -> tuple[float, float]:
    if spec.profile:
        relief = max(spec.profile.relief[1], spec.profile.spacing[1])
        return scan.spacing / spec.profile.spacing[1], scan.relief / relief
    # Older models know only their density, which never falls below one point to an occupied cell.
    loosest = 3 * max(1.5 * spec.voxel_size, 1.6 / math.sqrt(spec.density))
    density = scan.density
    if spec.density > 3:  # then the scan's is comparable once its empty cells are counted too
        density = min(density, 2 * (density - 1) + 0.1)
    sparser = max(math.sqrt(spec.density / density), scan.spacing / loosest)
    return sparser, scan.relief / _USUAL_RELIEF


def _check_up(scan: Profile, spec: ModelSpec) -> None:
    if spec.up == NO_UP or scan.on_a_map:
        return
    if spec.profile is None:
        _check_up_by_shape(scan, spec.up)
        return
    (least, most), (lowest, highest) = spec.profile.vertical_spread, spec.profile.relief
    misfit = np.maximum(least - scan.spread, scan.spread - most).clip(0)
    axis = int(np.argmin(misfit[:2] - 0.01 * np.abs(scan.grounding[:2])))
    # A narrow strip of an upright scan is as thin as a scan on its side, but no taller than usual.
    confirmed = abs(scan.grounding[axis]) > 1 or not lowest / 1.3 < scan.relief < highest * 1.3
    if misfit[2] > misfit[axis] + 0.08 and confirmed:
        raise _not_up(scan, spec.up, axis, "beside the training data")
    if spec.profile.grounding > 1 and scan.grounding[2] < -1.2:
        raise _not_up(scan, spec.up, 2, "beside the training data")


def _check_up_by_shape(scan: Profile, up: str) -> None:
    axis = int(scan.spread[:2].argmin())
    on_its_side = scan.spread[axis] < 0.22 < 0.36 < np.delete(scan.spread, axis).min()
    if on_its_side and abs(scan.grounding[axis]) > 1:
        raise _not_up(scan, up, axis, "by its shape")


def _not_up(scan: Profile, up: str, axis: int, how: str) -> InputError:
    likely = axis_name(up, axis, -1 if scan.grounding[axis] < -1 else 1)
    return InputError(
        f"{how}, the scan looks as if {up} were not up; give --up {likely}, or whichever axis is "
        f"up, or --up {up} if that is right (up= in Python)"
    )


def check_training_geometry(
    scan: Profile, usual: Profile, up: str, stated: Conventions, *, assumed_metres: bool
) -> None:
    """With no model to compare with, go by what scans are like, and by the ``usual`` one."""
    if stated.up is None and not scan.on_a_map:
        _check_up_by_shape(scan, up)
    odd = scan.spacing > 2.5 * usual.spacing and scan.relief > 2 * usual.relief
    if assumed_metres and (odd or scan.spacing > _MOST_SPACING or scan.relief > _MOST_RELIEF):
        raise InputError(
            f"the file gives no units, and in metres its points would be {scan.spacing:.3g} m "
            f"apart and rise {scan.relief:.3g} m{', unlike the other scans' * odd}; {_GIVE_UNITS}"
        )


def unmeasured(feature: Feature, values: Array) -> str | None:
    """Why the ``values`` [N, attributes] of a built-in feature say nothing, if they do not.

    A LAS file has every field of its point format, and stores 0 for what was not measured.
    """
    if feature.mean is not None or not values.shape[1] or len(values) < _FEWEST_VALUES:
        return None
    if feature.name == "returns":
        number, count = values.T
        if np.mean((number >= 1) & (number <= count)) < 0.5:
            return "its return numbers do not run from 1 to the number of returns"
    elif (values == values[0, 0]).all():
        return f"it has only {values[0, 0]:g} for {', '.join(feature.kind.attributes)}"
    return None


def check_attributes(
    features: Sequence[Feature],
    sample: Array,
    stated: Conventions,
    cure: str,
    usual_contrast: float | None = None,
) -> None:
    """``sample`` has rows as ``finite_points`` makes them. ``cure`` may name the ``{feature}``."""
    for feature, columns in attribute_columns(features):
        if cause := unmeasured(feature, sample[:, columns]):
            advice = cure.format(feature=feature.name)
            raise InputError(f"the model takes the feature {feature.name!r}, but {cause}; {advice}")
        if feature.kind.attributes == ("intensity",) and stated.intensity is None and len(sample):
            _check_intensities(sample[:, columns.start], usual_contrast)


def _check_intensities(values: Array, usual_contrast: float | None) -> None:
    if np.mean(values < 0) > 0.01:
        raise InputError(
            f"its intensities run from {values.min():g} to {values.max():g}, and the file does "
            f"not say on which scale; {_GIVE_SCALE}"
        )
    # Decibels above 0 are small numbers, which differ far less from each other than echoes do.
    if usual_contrast and len(values) >= _FEWEST_VALUES and 2 < values.max() < 100:
        own, in_decibels = contrast(values), contrast(DECIBELS.linear(values))
        if own < usual_contrast / 3 < in_decibels:
            raise InputError(
                f"its intensities run from {values.min():g} to {values.max():g}, and vary as "
                f"little as decibels would; {_GIVE_SCALE}"
            )
