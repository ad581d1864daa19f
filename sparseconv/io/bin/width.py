"""How many values a point has in a file of bare numbers, judged by the numbers alone."""

from __future__ import annotations

import math

import numpy as np

from sparseconv.io.cloud import Array
from sparseconv.io.columns import are_whole

_OTHER_WIDTHS = range(3, 17)
_FEW_ROWS = 200


def has_width(sample: Array, count: int, width: int) -> bool:
    """Whether ``count`` values, which begin with ``sample``, are rows of x, y, z and more."""
    rows = sample[: len(sample) // width * width].reshape(-1, width)
    rows = rows[np.isfinite(rows).all(axis=1)]
    others = [other for other in _OTHER_WIDTHS if other != width and count % other == 0]
    if not len(rows):
        return True
    xyz, last = rows[:, :3], rows[:, -1]
    multiples = [times for times in (2, 3, 4) if count % (times * width) == 0]
    if _are_halves_of_doubles(xyz) or any(_take_turns(xyz, times) for times in multiples):
        return False
    if any(is_such(last) and not is_such(xyz) for is_such in (_are_fractions, are_whole)):
        return True
    # Rows of another width would put other columns in the place of x and y, in a fixed cycle.
    # A lidar's beams take turns too, but in cycles of 2, 4, 8 and so on.
    cycles = {other // math.gcd(other, width) for other in others} - {1, 2, 4, 8}
    if any(_has_cycle(xyz[:, :2], cycle) for cycle in cycles):
        return False
    # No cycle shows where x, y and z are spread alike, or where the rows are few.
    if 3 in others or (len(rows) < _FEW_ROWS and any(other < 8 for other in others)):
        return bool(np.ptp(last) == 0) or all(_differ(last, axis) for axis in xyz.T)
    return True


def _are_fractions(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _are_halves_of_doubles(xyz: Array) -> bool:
    """The low half of a float64, taken for a float32, is a number of any size at all."""
    sizes = np.abs(xyz)
    return bool(np.mean((sizes > 1e12) & (sizes < 1e38)) > 0.02)


def _take_turns(xyz: Array, cycle: int) -> bool:
    """Whether only the first of each ``cycle`` rows is a place, as where rows are wider.

    The second then holds colours or normals, or lies wholly apart from the first.
    """
    if len(xyz) < 8 * cycle:
        return False
    first, second = xyz[::cycle], xyz[1::cycle]
    kinds = [(are_whole(rows), np.abs(rows).max() <= 1) for rows in (first, second)]
    apart = (first.min(axis=0) > second.max(axis=0)) | (second.min(axis=0) > first.max(axis=0))
    return kinds[0] != kinds[1] or bool(apart[:2].all())


def _has_cycle(places: Array, cycle: int) -> bool:
    return len(places) >= cycle and any(
        _differ(column[::cycle], column[phase::cycle])
        for column in places.T
        for phase in range(1, cycle)
    )


def _differ(a: Array, b: Array) -> bool:
    """Whether the Kolmogorov-Smirnov distance of two samples is far beyond chance."""
    a, b, both = np.sort(a), np.sort(b), np.concatenate([a, b])
    shares = [np.searchsorted(values, both, "right") / len(values) for values in (a, b)]
    chance = 2 * math.sqrt(1 / len(a) + 1 / len(b))
    return bool(np.abs(shares[0] - shares[1]).max() > 0.15 + chance)
