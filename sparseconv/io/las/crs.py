"""The coordinate system, units and remarks in the records of a LAS file."""

from __future__ import annotations

from dataclasses import replace

import laspy
import pyproj
from laspy.vlrs.known import GeoKeyDirectoryVlr, WktCoordinateSystemVlr
from laspy.vlrs.vlrlist import VLRList

from sparseconv.io.class_names import ClassNames
from sparseconv.io.crs import Units, map_system, parse_system, short_form, units_of
from sparseconv.io.errors import DegreesError, InputError
from sparseconv.io.lengths import DEGREE, symbol_of
from sparseconv.io.metadata import Metadata, from_comments

from .geotiff import GeoKeys

_WKT_RECORD, _TEXT_RECORD = ("LASF_Projection", 2112), ("LASF_Spec", 3)
_LONGEST_RECORD = 65535


def metres_per_unit(header: laspy.LasHeader) -> tuple[float, float] | None:
    """Horizontal and vertical units. Heights with none of their own share the horizontal one."""
    horizontal, vertical = _units(header)
    remarks = _remarks(header)
    if horizontal and not remarks.horizontal and not remarks.vertical:
        return horizontal, vertical or horizontal
    return read_metadata(header).metres_per_unit() if remarks != Metadata() else None


def read_metadata(header: laspy.LasHeader) -> Metadata:
    found = _remarks(header)
    systems = (d.system() if isinstance(d, GeoKeys) else d for d in _definitions(header))
    system = next(filter(None, systems), "")
    try:
        horizontal, vertical = _units(header)
        implied = units_of(parse_system(system))
    except DegreesError:
        (horizontal, vertical), implied = (None if system else DEGREE, None), (None, None)
    except InputError:
        horizontal, vertical = implied = None, None
    # GeoTIFF keys can give units that are not those of their system.
    if not found.horizontal and horizontal and (horizontal, vertical) != implied:
        found = replace(found, horizontal=(horizontal,))
    if not found.vertical and horizontal and vertical and vertical != implied[1]:
        found = replace(found, vertical=(vertical,))
    return replace(found, system=short_form(system) or found.system)


def write_metadata(header: laspy.LasHeader, metadata: Metadata) -> None:
    """Into a new header of LAS 1.4: the system as WKT, and the rest as a text area description."""
    if (crs := parse_system(metadata.system)) is not None:
        is_wkt = metadata.system.partition("[")[0].strip().isupper() and "[" in metadata.system
        wkt = metadata.system if is_wkt else _wkt_of(crs)
        header.vlrs.append(WktCoordinateSystemVlr(wkt))
        metadata = replace(metadata, system="")
    elif metadata.horizontal and (size := max(metadata.horizontal)) not in (1, DEGREE):
        unit = f'UNIT["{symbol_of(size) or "unknown"}",{size!r}]'  # for programs that read only WKT
        header.vlrs.append(WktCoordinateSystemVlr(f'LOCAL_CS["unknown",{unit}]'))
    if lines := replace(metadata, intensity=None).comments():
        text = "\n".join(lines).encode(errors="surrogateescape") + b"\0"
        record = laspy.VLR(*_TEXT_RECORD, "Text area description", text)
        if len(text) > _LONGEST_RECORD:
            header.evlrs = VLRList([record])
        else:
            header.vlrs.append(record)


def write_class_names(header: laspy.LasHeader, names: ClassNames) -> None:
    """As a text area description of their own. Earlier names for their field are taken out."""
    for records in (header.vlrs, header.evlrs or []):
        for record in [r for r in records if (r.user_id, r.record_id) == _TEXT_RECORD]:
            lines = record.record_data_bytes().partition(b"\0")[0].split(b"\n")
            kept = [line for line in lines if not names.outdates(line.decode(errors="replace"))]
            if not kept:
                records.remove(record)
            elif kept != lines:
                record.record_data = b"\n".join(kept) + b"\0"
    if len(text := "\n".join(names.remarks()).encode() + b"\0") <= _LONGEST_RECORD:
        header.vlrs.append(laspy.VLR(*_TEXT_RECORD, "Class names", text))


def _wkt_of(crs: pyproj.CRS) -> str:
    """The specification asks for the first version of WKT, which cannot describe every system."""
    try:
        return crs.to_wkt("WKT1_GDAL")
    except pyproj.exceptions.CRSError:
        return crs.to_wkt()


def _units(header: laspy.LasHeader) -> Units:
    for definition in _definitions(header):
        if isinstance(definition, GeoKeys):
            units = definition.units()
        else:
            units = units_of(map_system(definition))
        if units[0]:
            return units
    return None, None


def _definitions(header: laspy.LasHeader) -> list[GeoKeys | str]:
    """Where a file has both WKT and GeoTIFF keys, a bit in its header says which comes first."""
    records = [*header.vlrs, *(header.evlrs or [])]
    wkt: list[GeoKeys | str] = [*_texts(header, _WKT_RECORD)]
    keys = [GeoKeys(r, records) for r in records if isinstance(r, GeoKeyDirectoryVlr)]
    prefers_wkt = header.global_encoding.wkt or header.point_format.id >= 6
    return [*wkt, *keys] if prefers_wkt else [*keys, *wkt]


def _remarks(header: laspy.LasHeader) -> Metadata:
    return from_comments(line for text in _texts(header, _TEXT_RECORD) for line in text.split("\n"))


def _texts(header: laspy.LasHeader, kind: tuple[str, int]) -> list[str]:
    """From the records' bytes, since laspy leaves WKT alone unless it is UTF-8."""
    records = [r for r in (*header.vlrs, *(header.evlrs or [])) if (r.user_id, r.record_id) == kind]
    return [r.record_data_bytes().partition(b"\0")[0].decode(errors="replace") for r in records]
