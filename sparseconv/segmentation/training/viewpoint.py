"""Recognising scans that are in a camera's coordinates, where no axis is a height."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from sparseconv.io.cloud import Array

_NARROWEST, _WIDEST = 0.05, math.tan(math.radians(65))
_SAMPLE_POINTS, _FEWEST_POINTS = 50_000, 1000
_BINS, _REGULAR, _DEEPER = 2**15, 0.4, 1.05


def viewing_axis(clouds: Iterable[Array]) -> int | None:
    """The axis along which all ``clouds`` lie ahead of the origin, if there is one."""
    axes = {_ahead(xyz) for xyz in clouds}
    return axes.pop() if len(axes) == 1 else None


def is_depth_frame(xyz: Array) -> bool:
    """Whether the points lie on rays from the origin, through rows and columns of pixels."""
    if len(xyz) < _FEWEST_POINTS or _ahead(xyz) != 2:
        return False
    xyz = _sample(xyz)
    xyz = xyz[np.argsort(np.abs(xyz[:, 2]))]
    # A level grid is regular from the origin too, but with another step at each depth.
    near, *_, far = np.array_split(xyz, 5)
    if not len(far) or np.median(far[:, 2]) / np.median(near[:, 2]) < _DEEPER:
        return False
    return all(_same_pixels(_spectrum(near, axis), _spectrum(far, axis)) for axis in (0, 1))


def _same_pixels(near: Array, far: Array) -> bool:
    """Whether the first peak of ``near`` is one of ``far``. Later ones could meet by chance."""
    first = int((near > _REGULAR).argmax())
    peak = first + near[first : first * 3 // 2 + 1].argmax()
    return bool(min(near[peak], far[peak]) > _REGULAR)


def _sample(xyz: Array) -> Array:
    """Without the points at the origin, which stand for pixels with no depth."""
    xyz = xyz[np.random.default_rng(0).integers(len(xyz), size=min(len(xyz), _SAMPLE_POINTS))]
    return xyz[xyz.any(axis=1)]


def _ahead(xyz: Array) -> int | None:
    if not len(xyz := _sample(xyz)):
        return None
    axis = int(np.abs(middle := np.median(xyz, axis=0)).argmax())
    depth, aside = xyz[:, axis, None] * np.sign(middle[axis]), np.delete(xyz, axis, 1)
    if not (np.abs(aside) < _WIDEST * depth).all():
        return None
    # From the origin of a map, any scan is a speck.
    return axis if np.ptp(aside / depth, axis=0).max() > _NARROWEST else None


def _spectrum(xyz: Array, axis: int) -> Array:
    """For each focal length, from 0 to 1, how closely the rays keep to whole pixels."""
    counts, _ = np.histogram(xyz[:, axis] / xyz[:, 2], _BINS, (-_WIDEST, _WIDEST))
    strength: Array = np.abs(np.fft.rfft(counts)) / len(xyz)
    # Any narrow bundle of rays is strong at first. Pixels show after that has faded.
    return strength * np.logical_or.accumulate(strength < _REGULAR / 4)
