"""The scale and offset by which LAS stores coordinates as 32-bit integers."""

from __future__ import annotations

import laspy
import numpy as np

from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError

_FINEST = 1e-7
_LARGEST_ERROR = 5e-4  # half a millimetre, in a file of metres


def choose_scale(header: laspy.LasHeader, xyz: Array) -> None:
    """Give a new header the finest decimal scale at which the points fit on each axis."""
    if not len(xyz):
        return
    header.offsets, header.scales = _finest(xyz)
    with np.errstate(over="ignore", invalid="ignore"):
        if header.scales.max() <= _FINEST or _error(header, xyz) <= _tolerance(xyz):
            return
    axis = int(header.scales.argmax())
    raise InputError(
        f"{'xyz'[axis]} runs from {xyz[:, axis].min():g} to {xyz[:, axis].max():g}, which LAS can "
        f"hold only in steps of {header.scales[axis]:g}; leave out the points whose coordinates "
        "mean 'no data', or write PLY"
    )


def refine_scale(header: laspy.LasHeader, xyz: Array) -> None:
    """Keep a file's scale, unless its points have been moved to places between its steps."""
    steps = steps_of(header, xyz)
    if not ((steps >= -(2**31)) & (steps < 2**31)).all():
        raise InputError(f"the coordinates do not fit the file's scale {header.scales} and offset")
    if len(xyz) and _error(header, xyz) > max(header.scales.min() / 100, _FINEST):
        offsets, scales = _finest(xyz)
        finer = scales < header.scales
        header.offsets = np.where(finer, offsets, header.offsets)
        header.scales = np.where(finer, scales, header.scales)


def steps_of(header: laspy.LasHeader, xyz: Array) -> Array:
    return np.rint((xyz - header.offsets) / header.scales)


def _finest(xyz: Array) -> tuple[Array, Array]:
    low, high = xyz.min(axis=0), xyz.max(axis=0)
    offsets = np.rint(low / 2 + high / 2)
    reach = np.maximum(high - offsets, offsets - low).clip(1e9 * _FINEST)
    return offsets, 10 ** np.ceil(np.log10(reach / 2e9))


def _error(header: laspy.LasHeader, xyz: Array) -> float:
    return float(np.abs(steps_of(header, xyz) * header.scales + header.offsets - xyz).max())


def _tolerance(xyz: Array) -> float:
    """How far rounding may move a point, judged by the size of the cloud without its strays."""
    sample = xyz[:: len(xyz) // 100_000 + 1]
    middle = np.quantile(sample, 0.5, axis=0, method="lower")
    spread = float(np.quantile(np.abs(sample - middle), 0.5, axis=0, method="lower").max())
    # A cloud in small units needs no finer steps than its own size allows.
    return max(min(1e-4 * spread or _LARGEST_ERROR, _LARGEST_ERROR), 1e-7 * spread, _FINEST)
