"""From a file's units to the metres that models work in."""

from __future__ import annotations

import logging
import math

import numpy as np

from .cloud import Array, PointCloud, finite_rows
from .errors import DegreesError, GeocentricError, InputError, UnclearUnitsError
from .lengths import FOOT, US_FOOT

logger = logging.getLogger(__name__)

UNITS = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": FOOT, "us-ft": US_FOOT}
ASSUMING_METRES = "%s: no coordinate system gives its units; assuming metres for all such files"

_EQUATORIAL_RADIUS, _POLAR_RADIUS = 6_378_137.0, 6_356_752.3
_ABOVE_ALL_LAND = 15_000.0


def declares_units(cloud: PointCloud) -> bool:
    """Whether the cloud's file gives lengths for its units, so that none need be assumed."""
    try:
        return cloud._source.metres_per_unit() is not None
    except InputError:
        return False


class UnitNotices:
    """Lets one run say that it assumes metres once, however many files it reads."""

    def __init__(self, *, deferred: bool = False) -> None:
        self._deferred = deferred
        self.first: str | None = None
        """The first such file. If the notice is ``deferred``, giving it is left to the caller."""

    def name_for(self, cloud: PointCloud, units: str | None, name: str) -> str | None:
        """The ``name`` to give ``in_metres``."""
        if units is not None or declares_units(cloud):
            return name
        silent, self.first = self._deferred or self.first is not None, self.first or name
        return None if silent else name


def in_metres(cloud: PointCloud, units: str | None, name: str | None) -> Array:
    """``cloud.xyz`` in metres. ``units`` overrides the file's own; a ``name`` asks for notices."""
    return scaled(cloud.xyz, metres_per_unit(cloud, units, name))


def scaled(xyz: Array, factors: Array) -> Array:
    return xyz if (factors == 1).all() else xyz * factors


def metres_per_unit(cloud: PointCloud, units: str | None, name: str | None) -> Array:
    """The factors [3] that ``in_metres`` applies."""
    if units is not None and units not in UNITS:
        raise InputError(f"units must be one of {', '.join(UNITS)}, got {units!r}")
    try:
        declared = cloud._source.metres_per_unit()
    except DegreesError:
        # Projected files with a geographic header exist; the user may vouch for those alone.
        if units is None or within_degrees(cloud.xyz):
            raise
        declared = (math.nan, math.nan)
    except UnclearUnitsError as error:
        if units is None:
            raise
        return np.array([UNITS[units], UNITS[units], error.vertical or UNITS[units]])

    if units is not None:
        horizontal = vertical = UNITS[units]
        if name and declared and not np.allclose(declared, horizontal, rtol=1e-4):
            logger.warning("%s: using %s, though its header says otherwise", name, units)
    elif declared:
        horizontal, vertical = declared
    elif _looks_like_degrees(cloud.xyz):
        raise InputError(
            "the coordinates look like degrees; reproject them, or give --units if they are not"
        )
    else:
        if name:
            logger.warning(ASSUMING_METRES, name)
        horizontal = vertical = 1.0
    factors = np.array([horizontal, horizontal, vertical])
    if _looks_geocentric(cloud.xyz[:: 1 + len(cloud) // 1000] * factors):
        raise GeocentricError
    return factors


def within_degrees(xyz: Array) -> bool:
    return not (np.abs(xyz[finite_rows(xyz), :2]) > (360, 90)).any()


def _looks_geocentric(xyz: Array) -> bool:
    """Map coordinates can lie an Earth's radius from their origin too, but with no such z."""
    if not len(xyz := xyz[finite_rows(xyz)]):
        return False
    x, y, z = np.quantile(xyz, 0.5, axis=0, method="nearest")
    radii = math.hypot(x / _EQUATORIAL_RADIUS, y / _EQUATORIAL_RADIUS, z / _POLAR_RADIUS)
    return bool(abs(radii - 1) * _POLAR_RADIUS < _ABOVE_ALL_LAND < abs(z))


def _looks_like_degrees(xyz: Array) -> bool:
    """A scan in degrees is, by its numbers, hundreds of times taller than it is wide."""
    xyz = xyz[finite_rows(xyz)]
    if len(xyz) < 2 or not within_degrees(xyz):
        return False
    extent = np.ptp(xyz, axis=0)
    return bool(0 < 200 * extent[:2].max() < extent[2])
