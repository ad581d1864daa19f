"""The units of a coordinate reference system."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .errors import DegreesError, GeocentricError
from .libraries import require

if TYPE_CHECKING:
    import pyproj

Units = tuple[float | None, float | None]
"""Metres in the horizontal and in the vertical unit, as far as they are known."""


def parse_system(definition: str | int | None) -> pyproj.CRS | None:
    """From WKT, a PROJ string or an authority's code; None for what PROJ does not know."""
    library = require("pyproj")
    try:
        return library.CRS(definition) if definition else None
    except (library.exceptions.CRSError, UnicodeError):
        return None


def map_system(definition: str | int | None) -> pyproj.CRS | None:
    """The system of x and y, which must not be angles or centred on the Earth."""
    crs = parse_system(definition)
    if crs is not None and crs.is_geographic:
        raise DegreesError(crs.name)
    if crs is not None and crs.is_geocentric:
        raise GeocentricError
    return crs


def short_form(definition: str) -> str:
    """An authority's code where that says all that ``definition`` does."""
    crs = parse_system(definition)
    if crs is not None and (code := crs.to_json_dict().get("id")):
        name = f"{code['authority']}:{code['code']}"
        return name if crs == parse_system(name) else definition
    return definition


def units_of(crs: pyproj.CRS | None) -> Units:
    axes = [] if crs is None else crs.axis_info
    units = {axis.direction in ("up", "down"): axis.unit_conversion_factor for axis in axes}
    return units.get(False), units.get(True)
