"""Which way is up in a scan."""

from __future__ import annotations

from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError

NO_UP = "none"
# The columns that become x, y and z. Each is a rotation, so nothing is mirrored.
_COLUMNS = {"x": [1, 2, 0], "y": [2, 0, 1], "z": [0, 1, 2]}
UP_AXES = (*_COLUMNS, *(f"-{axis}" for axis in _COLUMNS), NO_UP)


def require_axis(up: str | None) -> None:
    if up is not None and up not in UP_AXES:
        raise InputError(f"up must be one of {', '.join(UP_AXES)}, got {up!r}")


def upright(xyz: Array, up: str) -> Array:
    """``xyz`` [N, 3], turned so that the axis ``up`` becomes z."""
    if up in ("z", NO_UP):
        return xyz
    turned = xyz[:, _COLUMNS[up[-1]]]
    if up.startswith("-"):
        turned[:, 1:] *= -1
    return turned


def towards_camera(xyz: Array) -> str:
    """For a scan with no axis up, the one from which to draw it. Most cameras look along z."""
    return "z" if (xyz[:, 2] <= 0).all() else "-z"


def axis_name(up: str, axis: int, sign: float) -> str:
    """The scan's own name for a direction along an ``axis`` of its ``upright`` points."""
    flipped = (up.startswith("-") and axis > 0) != (sign < 0)
    return "-" * flipped + "xyz"[_COLUMNS[up[-1]][axis]]
