"""A coordinate system as GeoTIFF keys. laspy ignores their units and their own projections."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyproj
from laspy.vlrs.known import GeoKeyDirectoryVlr
from pyproj.crs import CoordinateOperation, Datum, ProjectedCRS  # type: ignore[attr-defined]
from pyproj.database import get_units_map
from pyproj.exceptions import CRSError

from sparseconv.io.crs import Units, map_system, parse_system, units_of
from sparseconv.io.errors import DegreesError, GeocentricError

# Key numbers and model types of the GeoTIFF standard.
_MODEL_TYPE, _GEOGRAPHIC_CRS, _DATUM, _PROJECTED_CRS = 1024, 2048, 2050, 3072
_PROJECTION, _METHOD, _LINEAR_UNITS, _VERTICAL_CRS, _VERTICAL_UNITS = 3074, 3075, 3076, 4096, 4099
_PROJECTED, _GEOGRAPHIC, _GEOCENTRIC = 1, 2, 3
_DOUBLES = 34736
# PROJ's names for methods, and for parameters with the keys that may hold each.
_METHODS = {1: "tmerc", 8: "lcc", 9: "lcc", 10: "laea", 11: "aea", 16: "sterea", 18: "cass"}
_PARAMETERS = {
    "lat_1": (3078, 3081),
    "lat_2": (3079,),
    "lon_0": (3080, 3084, 3088),
    "lat_0": (3081, 3085, 3089),
    "x_0": (3082, 3086),
    "y_0": (3083, 3087),
    "k_0": (3092, 3093),
}


class GeoKeys:
    def __init__(self, directory: GeoKeyDirectoryVlr, records: Iterable[Any]) -> None:
        data = next((r.record_data_bytes() for r in records if r.record_id == _DOUBLES), b"")
        doubles = np.frombuffer(data, "<f8", len(data) // 8).tolist()
        entries = [(k.id, k.tiff_tag_location, k.value_offset) for k in directory.geo_keys]
        self._codes = {key: value for key, place, value in entries if place == 0}  # 0 is undefined
        self._numbers = {
            key: doubles[at]
            for key, place, at in entries
            if place == _DOUBLES and at < len(doubles)
        }

    def units(self) -> Units:
        model, projected = self._codes.get(_MODEL_TYPE), self._codes.get(_PROJECTED_CRS)
        if model == _GEOCENTRIC:
            raise GeocentricError
        if not projected and model != _PROJECTED:
            map_system(self._codes.get(_GEOGRAPHIC_CRS))
            if model == _GEOGRAPHIC:
                raise DegreesError("a geographic system")
        # Heights above an ellipsoid have a geographic system, which says nothing of x and y.
        return (
            self._unit(_LINEAR_UNITS) or units_of(map_system(projected))[0],
            self._unit(_VERTICAL_UNITS) or units_of(self._system(_VERTICAL_CRS))[1],
        )

    def system(self) -> str:
        """As an EPSG code or WKT; empty if the keys do not give one that we know."""
        is_map = self._codes.get(_PROJECTED_CRS) or self._codes.get(_MODEL_TYPE) == _PROJECTED
        key = _PROJECTED_CRS if is_map else _GEOGRAPHIC_CRS
        if self._system(key) is None:
            return self._own_projection() if is_map else ""
        heights = self._system(_VERTICAL_CRS)
        more = f"+{self._codes[_VERTICAL_CRS]}" if heights and heights.is_vertical else ""
        return f"EPSG:{self._codes[key]}{more}"

    def _own_projection(self) -> str:
        base, unit = self._system(_GEOGRAPHIC_CRS), self._unit(_LINEAR_UNITS) or 1.0
        try:
            if base is None:
                datum = Datum.from_epsg(self._codes.get(_DATUM, 0))
                base = pyproj.crs.GeographicCRS(datum=datum)
            length = {"type": "LinearUnit", "name": "unknown", "conversion_factor": unit}
            definition = ProjectedCRS(self._conversion(unit), geodetic_crs=base).to_json_dict()
            for axis in definition["coordinate_system"]["axis"]:
                axis["unit"] = "metre" if unit == 1 else length
            return pyproj.CRS.from_json_dict(definition).to_wkt("WKT1_GDAL")
        except CRSError:
            return ""

    def _conversion(self, unit: float) -> CoordinateOperation | None:
        if (method := _METHODS.get(self._codes.get(_METHOD, 0))) is None:
            return CoordinateOperation.from_epsg(self._codes.get(_PROJECTION, 0))
        definition: dict[str, Any] = {"proj": method}
        for name, keys in _PARAMETERS.items():
            if values := [self._numbers[key] for key in keys if key in self._numbers]:
                definition[name] = values[0] * (unit if name in ("x_0", "y_0") else 1)
        return pyproj.CRS.from_dict(definition).coordinate_operation

    def _system(self, key: int) -> pyproj.CRS | None:
        return parse_system(self._codes.get(key))

    def _unit(self, key: int) -> float | None:
        units, code = get_units_map("EPSG", "linear").values(), str(self._codes.get(key))
        return next((unit.conv_factor for unit in units if unit.code == code), None)
