"""The units that a LAS header declares, as WKT or as GeoTIFF keys."""

from __future__ import annotations

import laspy
from laspy.vlrs.known import GeoKeyDirectoryVlr
from pyproj.database import get_units_map

from sparseconv.io.crs import Units, map_system, parse_system, units_of
from sparseconv.io.errors import DegreesError, GeocentricError

# Key numbers and model types of the GeoTIFF standard.
_MODEL_TYPE, _GEOGRAPHIC_CRS, _PROJECTED_CRS, _LINEAR_UNITS = 1024, 2048, 3072, 3076
_VERTICAL_CRS, _VERTICAL_UNITS = 4096, 4099
_PROJECTED, _GEOGRAPHIC, _GEOCENTRIC = 1, 2, 3
_WKT_RECORD = ("LASF_Projection", 2112)


def metres_per_unit(header: laspy.LasHeader) -> tuple[float, float] | None:
    """Horizontal and vertical units. Heights with none of their own share the horizontal one."""
    records = [*header.vlrs, *(header.evlrs or [])]
    wkt = [r for r in records if (r.user_id, r.record_id) == _WKT_RECORD]
    keys = [r for r in records if isinstance(r, GeoKeyDirectoryVlr)]
    # Where a file has both, a bit in its header says which one counts.
    prefers_wkt = header.global_encoding.wkt or header.point_format.id >= 6
    for record in wkt + keys if prefers_wkt else keys + wkt:
        if isinstance(record, GeoKeyDirectoryVlr):
            horizontal, vertical = _from_keys(record)
        else:  # from its bytes, since laspy leaves WKT alone unless it is UTF-8
            text = record.record_data_bytes().partition(b"\0")[0].decode(errors="replace")
            horizontal, vertical = units_of(map_system(text))
        if horizontal:
            return horizontal, vertical or horizontal
    return None


def _from_keys(directory: GeoKeyDirectoryVlr) -> Units:
    """Read the keys here: laspy ignores their units, and takes a custom projection for degrees."""
    keys = {k.id: k.value_offset for k in directory.geo_keys if k.tiff_tag_location == 0}
    model, projected = keys.get(_MODEL_TYPE), keys.get(_PROJECTED_CRS)  # 0 means undefined
    if model == _GEOCENTRIC:
        raise GeocentricError
    if not projected and model != _PROJECTED:
        map_system(keys.get(_GEOGRAPHIC_CRS))
        if model == _GEOGRAPHIC:
            raise DegreesError("a geographic system")
    linear = {int(u.code): u.conv_factor for u in get_units_map("EPSG", "linear").values()}
    # Heights above an ellipsoid are declared by a geographic system, which says nothing of x and y.
    heights = parse_system(keys.get(_VERTICAL_CRS))
    return (
        linear.get(keys.get(_LINEAR_UNITS, 0)) or units_of(map_system(projected))[0],
        linear.get(keys.get(_VERTICAL_UNITS, 0)) or units_of(heights)[1],
    )
