"""The Point Cloud Library's PCD: text, binary, or compressed field by field with LZF."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .class_names import ClassNames
from .cloud import Array, PointCloud, Source
from .columns import (
    Hints,
    axis_names,
    cloud_of,
    columns_of,
    numeric_fields,
    records_of,
    require_distinct,
    types_of,
)
from .errors import InputError, UncountedPointsError
from .libraries import require
from .metadata import Metadata, from_comments, with_names
from .pieces import Pieces, one_piece
from .rows import (
    binary_rows,
    check_rest,
    count_of,
    filled_lines,
    float32_axes,
    narrow_axes,
    number_lines,
    number_rows,
    require_rows,
)

_KEYS = {
    "VERSION",
    "FIELDS",
    "SIZE",
    "TYPE",
    "COUNT",
    "WIDTH",
    "HEIGHT",
    "VIEWPOINT",
    "POINTS",
    "DATA",
}
_TYPES = {"f4", "f8", *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8))}
_PADDING, _PACKED_COLORS = "_", ("rgb", "rgba")
_MAX_VALUES_A_POINT = 2**16
# LZF's longest back reference takes 3 bytes and stands for 264.
_MAX_LZF_RATIO = 88


@dataclass(frozen=True)
class PcdSource(Source):
    encoding: str = "binary"
    height: int = 1
    points: int = 0
    viewpoint: str = "0 0 0 1 0 0 0"
    types: Mapping[str, np.dtype[Any]] = field(default_factory=dict)
    comments: tuple[str, ...] = ()

    def metadata(self) -> Metadata:
        return from_comments(self.comments, axis_names(self.types))

    def with_class_names(self, names: ClassNames) -> PcdSource:
        return replace(self, comments=tuple(with_names(self.comments, names)))


def read(path: Path, hints: Hints, step: int) -> Pieces[PointCloud]:
    header, comments, start = _parse_header(path)
    encoding = " ".join(header["DATA"]).lower()
    dtype, names = _record_type(header)

    counts = {
        k: count_of(" ".join(header[k])) for k in ("WIDTH", "HEIGHT", "POINTS") if k in header
    }
    height = counts.get("HEIGHT", 1)
    if not counts.keys() & {"WIDTH", "POINTS"}:
        raise InputError("the header is damaged: it has neither POINTS nor WIDTH")
    points = counts["WIDTH"] * height if "WIDTH" in counts else counts["POINTS"]
    if points != counts.get("POINTS", points):
        raise InputError(
            f"the header is damaged: POINTS is {counts['POINTS']}, but WIDTH x HEIGHT is {points}"
        )

    viewpoint = " ".join(header.get("VIEWPOINT", [])) or PcdSource.viewpoint
    height = height if "WIDTH" in counts and points else 1

    def cloud(columns: dict[str, Array]) -> PointCloud:
        source = PcdSource(encoding, height, points, viewpoint, types_of(columns), comments)
        return cloud_of(columns, source)

    if encoding == "binary":
        pieces = binary_rows(path, start, dtype, points, step)
        check_rest(path, points, start + points * dtype.itemsize, dtype.itemsize)
        return pieces.map(lambda records: cloud({name: records[name] for name in names}))
    if not (parse := {"ascii": _parse_text, "binary_compressed": _decompress}.get(encoding)):
        raise InputError(f"expected DATA ascii, binary or binary_compressed, got {encoding[:40]!r}")
    body = memoryview(path.read_bytes())[start:]
    return one_piece(cloud(parse(body, dtype, names, points)), points)


def _parse_header(path: Path) -> tuple[dict[str, list[str]], tuple[str, ...], int]:
    """The header's entries and comments, and where the points begin."""
    header, comments, start = {}, [], 0
    with open(path, encoding="latin-1", newline="") as stream:  # for lines with any ending
        for line in stream:
            start += len(line)
            text = line.encode("latin-1").decode("utf-8-sig", "surrogateescape").lstrip()
            if text.startswith("#") and not re.match(r"#\s*\.?PCD v", text):
                comments.append(text[1:].removeprefix(" ").rstrip("\r\n"))
            words = text.split()
            if not words or words[0].startswith("#"):
                continue
            key = "FIELDS" if words[0] == "COLUMNS" else words[0].upper()
            if key not in _KEYS:
                raise InputError(
                    f"not a PCD file, or a damaged one: its header has {words[0][:40]!r}"
                )
            header[key] = words[1:]
            if key == "DATA":
                return header, tuple(comments), start
    raise InputError("the file is cut off: its header has no DATA")


def _record_type(header: dict[str, list[str]]) -> tuple[np.dtype[Any], list[str]]:
    """The type of one point, and the names of its fields that are not padding."""
    names = header.get("FIELDS", [])
    sizes, kinds, counts = (
        header.get(key, [default] * len(names))
        for key, default in (("SIZE", "4"), ("TYPE", "F"), ("COUNT", "1"))
    )
    if not 0 < len(names) == len(sizes) == len(kinds) == len(counts):
        raise InputError("the header is damaged: FIELDS, SIZE, TYPE and COUNT do not match")
    widths = [count_of(count) for count in counts]
    if 0 in widths or sum(widths) > _MAX_VALUES_A_POINT:
        raise InputError(f"expected COUNT from 1, and up to {_MAX_VALUES_A_POINT} values a point")
    fields = []
    for index, (name, size, kind, width) in enumerate(
        zip(names, sizes, kinds, widths, strict=True)
    ):
        if (code := kind.lower() + size) not in _TYPES:
            raise InputError(f"the field {name!r} has the unknown type {kind} of size {size}")
        unique = f"padding {index}" if name == _PADDING else name
        fields.append((unique, f"<{code}", (width,) if width > 1 else ()))
    require_distinct(name for name, _, _ in fields)
    return np.dtype(fields), [name for name in names if name != _PADDING]


def _parse_text(
    body: memoryview, dtype: np.dtype[Any], names: list[str], points: int
) -> dict[str, Array]:
    lines = filled_lines(body)
    require_rows(points, len(lines), "points")
    if len(lines) > points:
        raise InputError(f"the file is damaged: it promises {points} points and has {len(lines)}")
    widths = {name: math.prod(dtype[name].shape) for name in dtype.names or ()}
    if lines and len(lines[0].split()) != sum(widths.values()):
        widths = {name: widths[name] for name in names}  # padding may be left out
    packed = [name for name in _PACKED_COLORS if name in names and dtype[name] == "<f4"]
    axes = float32_axes({name: dtype[name] for name in names})
    fields = [(name, "f8" if name in packed + axes else dtype[name]) for name in widths]
    records = number_rows(lines, np.dtype(fields), "points")
    columns = narrow_axes({name: records[name] for name in names}, axes)
    for name in packed:
        # Some versions of PCL print the colour's bits as an integer, and still declare a float.
        index = sum(list(widths.values())[: list(widths).index(name)])
        as_bits = all(line.split()[index].isdecimal() for line in lines)
        with np.errstate(over="ignore", invalid="ignore"):
            columns[name] = records[name].astype(np.uint32 if as_bits else np.float32)
    return columns


def _decompress(
    body: memoryview, dtype: np.dtype[Any], names: list[str], points: int
) -> dict[str, Array]:
    data = b""
    if not points and any(body[:8]):
        raise UncountedPointsError(0, len(body))
    if points:
        require_rows(8, len(body), "bytes")
        packed, size = struct.unpack_from("<II", body)
        require_rows(packed, len(body) - 8, "compressed bytes")
        if size != points * dtype.itemsize:
            dtype = np.dtype([(name, dtype[name]) for name in names])  # padding may be left out
        if not 0 < size == points * dtype.itemsize <= min(packed * _MAX_LZF_RATIO, 2**31 - 1):
            raise InputError(f"the file is damaged: its compressed data cannot be {points} points")
        try:
            data = require("lzf").decompress(bytes(body[8 : 8 + packed]), size) or b""
        except ValueError:
            data = b""
        if len(data) != size:
            raise InputError("the file is damaged: its points do not decompress")
    offsets = {name: entry[1] * points for name, entry in (dtype.fields or {}).items()}
    return {name: np.frombuffer(data, dtype[name], points, offsets[name]) for name in names}


def write(stream: BinaryIO, pieces: Pieces[PointCloud]) -> None:
    """Only binary is read in pieces, so the other encodings arrive as one."""
    for cloud in pieces:
        source = cloud._source if isinstance(cloud._source, PcdSource) else PcdSource()
        columns = _fields(cloud, source)
        if not stream.tell():
            stream.write(_header(columns, pieces.count, source, _comments(cloud)))
        if source.encoding == "ascii":
            stream.writelines(number_lines(columns.values()))
        elif source.encoding == "binary":
            stream.write(records_of(columns).view(np.uint8).data)
        else:
            stream.write(_compress(columns))


def _fields(cloud: PointCloud, source: PcdSource) -> dict[str, Array]:
    columns = numeric_fields(columns_of(cloud, source.types), "PCD")
    if _PADDING in columns:
        raise InputError(f"the field name {_PADDING!r} is reserved in PCD")
    for name in _PACKED_COLORS if source.encoding == "ascii" else ():
        # Many opaque colours are NaN when taken as floats, and would be lost in text.
        if name in columns and columns[name].dtype == np.float32 and np.isnan(columns[name]).any():
            columns[name] = columns[name].view(np.uint32)
    return columns


def _comments(cloud: PointCloud) -> Sequence[str]:
    source = cloud._source
    return source.comments if isinstance(source, PcdSource) else source.metadata().header_comments()


def _header(
    columns: dict[str, Array], points: int, source: PcdSource, comments: Sequence[str]
) -> bytes:
    height = source.height if points == source.points else 1
    header = {
        "VERSION": ["0.7"],
        "FIELDS": list(columns),
        "SIZE": [str(values.dtype.itemsize) for values in columns.values()],
        "TYPE": [values.dtype.kind.upper() for values in columns.values()],
        "COUNT": [str(values.shape[1] if values.ndim == 2 else 1) for values in columns.values()],
        "WIDTH": [str(points // height)],
        "HEIGHT": [str(height)],
        "VIEWPOINT": [source.viewpoint],
        "POINTS": [str(points)],
        "DATA": [source.encoding],
    }
    lines = ["# .PCD v0.7 - Point Cloud Data file format\n", *(f"# {text}\n" for text in comments)]
    lines += [f"{key} {' '.join(words)}\n" for key, words in header.items()]
    return "".join(lines).encode(errors="surrogateescape")


def _compress(columns: dict[str, Array]) -> bytes:
    data = b"".join(records_of({name: values}).tobytes() for name, values in columns.items())
    room = len(data) + len(data) // 16 + 64  # what does not compress grows a little
    if room >= 2**31:
        raise InputError("a compressed PCD file holds less than 2 GB of points")
    packed = require("lzf").compress(data, room) if data else b""
    return struct.pack("<II", len(packed), len(data)) + packed
