"""Reading PLY, as text or in either byte order."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from sparseconv.io.class_names import ClassNames
from sparseconv.io.cloud import Array, PointCloud, Source, as_faces
from sparseconv.io.columns import Hints, axis_names, cloud_of, require_distinct, types_of
from sparseconv.io.errors import InputError
from sparseconv.io.metadata import Metadata, from_comments, with_names
from sparseconv.io.pieces import ALL, Pieces, one_piece, spans
from sparseconv.io.rows import (
    byte_range,
    check_rest,
    count_of,
    filled_lines,
    float32_axes,
    narrow_axes,
    number_rows,
    require_rows,
    triangles,
)

TYPE_NAMES = {
    "i1": "char",
    "u1": "uchar",
    "i2": "short",
    "u2": "ushort",
    "i4": "int",
    "u4": "uint",
    "f4": "float",
    "f8": "double",
}
_TYPES = {name: code for code, name in TYPE_NAMES.items()}
_TYPES |= {np.dtype(code).name: code for code in [*TYPE_NAMES, "i8", "u8"]}
BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
# Where lines end in a bare CR, an LF after the last one is the first byte of the points.
_END = re.compile(rb"\rend_header[ \t]*\r|[\r\n]end_header[ \t]*(\r?\n|\r|\Z)")


class _Property(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    length: np.dtype[Any] | None
    """The type of a list's length; None for a single value."""


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]
    declaration: list[str]


class _Lists(NamedTuple):
    """The items of a list property, row after row, and how many belong to each."""

    items: Array
    sizes: Array


_Values = dict[str, Array | _Lists]
_Part = tuple[Pieces[_Values], Iterable[bytes]]
"""An element's values, and the bytes to write it back with."""


class Stored(NamedTuple):
    """An element as it stands in a file."""

    declaration: list[str]
    data: Iterable[bytes | memoryview]


@dataclass(frozen=True, eq=False)
class PlySource(Source):
    encoding: str = "binary_little_endian"
    comments: list[str] = field(default_factory=list)
    types: Mapping[str, np.dtype[Any]] = field(default_factory=dict)
    others: list[Stored] = field(default_factory=list)
    """The elements other than the vertices, which hold for these points and faces."""
    points: int = 0
    faces: Array | None = None

    def metadata(self) -> Metadata:
        comments = (re.sub(r"^\s*\w+ ?", "", line) for line in self.comments)
        return from_comments(comments, axis_names(self.types))

    def with_class_names(self, names: ClassNames) -> PlySource:
        return replace(self, comments=with_names(self.comments, names, "comment "))


def read(path: Path, hints: Hints, step: int) -> Pieces[PointCloud]:
    """Only a single piece has ``faces``. Those of a larger file are checked, and stay on disk."""
    header, start = _find_header(path)
    encoding, comments, elements = _parse_header(header)
    points = next(element.rows for element in elements if element.name == "vertex")
    whole = encoding == "ascii" or points <= step
    if encoding == "ascii":
        parts = _text_elements(memoryview(path.read_bytes())[start:], elements)
    else:
        parts, end = _binary_elements(path, start, elements, ALL if whole else step)
        check_rest(path, points, end, _least_row_size(elements))

    faces, others = None, []
    for element, (pieces, data) in zip(elements, parts, strict=True):
        if element.name == "vertex":
            vertices = pieces
            continue
        others.append(Stored(element.declaration, list(data) if whole else data))
        for values in pieces if element.name == "face" and element.rows else ():
            corners = values.get("vertex_indices", values.get("vertex_index"))
            if isinstance(corners, _Lists) and whole:
                faces = triangles(*corners)
            elif isinstance(corners, _Lists):
                as_faces(triangles(*corners), points)
    widths: dict[str, int] = {}

    def cloud(values: _Values) -> PointCloud:
        columns = {name: _rectangular(name, entry, widths) for name, entry in values.items()}
        source = PlySource(encoding, comments, types_of(columns), others, points, faces)
        return cloud_of(columns, source, None if faces is None else faces.copy())

    return vertices.map(cloud)


def _least_row_size(elements: list[_Element]) -> int:
    """Of a vertex or a face, in bytes."""

    def size(entry: _Property) -> int:
        one = entry.dtype.itemsize
        return one if entry.length is None else entry.length.itemsize + 3 * one

    rows = (element.properties for element in elements if element.name in ("vertex", "face"))
    return min((sum(map(size, row)) for row in rows if row), default=1)


def _find_header(path: Path) -> tuple[bytes, int]:
    """The header, and where the elements begin."""
    with open(path, "rb") as stream:
        data = stream.read(4096)
        if data.removeprefix(codecs.BOM_UTF8)[:3].lower() != b"ply":
            raise InputError("not a PLY file: it does not begin with 'ply'")
        while not (end := _END.search(data)) or end.end() == len(data):
            if not (more := stream.read(len(data))):
                break
            data += more
    if not end:
        raise InputError("the file is cut off: its header has no end_header")
    return data[: end.start()], end.end()


def _text_elements(body: memoryview, elements: list[_Element]) -> list[_Part]:
    lines = filled_lines(body)
    parts: list[_Part] = []
    for element in elements:
        count = element.rows if element.properties else 0
        require_rows(count, len(lines), f"{element.name} rows")
        own, lines = lines[:count], lines[count:]
        if element.name == "vertex":
            parts.append((one_piece(_parse_text_vertices(own, element), count), []))
        else:
            data = "".join(f"{line}\n" for line in own).encode("latin-1")
            parts.append((one_piece(_parse_text(own, element), count), [data]))
    if lines:
        raise InputError(f"the file is damaged: it has {len(lines)} more rows than it declares")
    return parts


def _binary_elements(
    path: Path, start: int, elements: list[_Element], step: int
) -> tuple[list[_Part], int]:
    """The elements from the byte ``start`` on, and where they end."""
    parts: list[_Part] = []
    for element in elements:
        pieces, size = _binary_element(path, start, element, step)
        parts.append((pieces, byte_range(path, start, size)))
        start += size
    return parts, start


def _binary_element(
    path: Path, start: int, element: _Element, step: int
) -> tuple[Pieces[_Values], int]:
    """The element's values and its size in bytes."""
    if not element.properties:
        return one_piece({}, 0), 0
    end = path.stat().st_size
    least = sum((p.dtype if p.length is None else p.length).itemsize for p in element.properties)
    require_rows(element.rows, (end - start) // least, f"{element.name} rows")

    def parse() -> Iterator[tuple[_Values, int]]:
        with open(path, "rb") as stream:
            stream.seek(start)
            for _, rows in spans(element.rows, step):
                yield _parse_binary(stream, element._replace(rows=rows), end), stream.tell()

    pieces, size = Pieces(element.rows, step, parse), least * element.rows
    if any(entry.length is not None for entry in element.properties):
        size = max(reached for _, reached in pieces) - start
    return pieces.map(lambda piece: piece[0]), size


def _parse_header(header: bytes) -> tuple[str, list[str], list[_Element]]:
    encoding, comments = "", []
    elements: list[_Element] = []

    def dtype(name: str) -> np.dtype[Any]:
        return np.dtype(BYTE_ORDERS[encoding] + _TYPES[name])

    for line in (raw.decode(errors="surrogateescape") for raw in header.splitlines()[1:]):
        match line.split():
            case []:
                continue
            case ["comment" | "obj_info", *_]:
                comments.append(line)
                continue
            case ["format", name, _] if name in BYTE_ORDERS and not encoding:
                encoding = name
                continue
            case ["element", name, rows] if encoding:
                elements.append(_Element(name, count_of(rows), [], []))
            case ["property", kind, name] if elements and kind in _TYPES:
                elements[-1].properties.append(_Property(name, dtype(kind), None))
            case ["property", "list", length, kind, name] if (
                elements and kind in _TYPES and _TYPES.get(length, "f")[0] != "f"
            ):
                elements[-1].properties.append(_Property(name, dtype(kind), dtype(length)))
            case _:
                raise InputError(f"the header is damaged at {line[:80]!r}")
        elements[-1].declaration.append(line)
    if [element.name for element in elements].count("vertex") != 1:
        raise InputError("expected one element called 'vertex' in the header")
    for element in elements:
        require_distinct(entry.name for entry in element.properties)
    return encoding, comments, elements


def _parse_text_vertices(lines: list[str], element: _Element) -> _Values:
    axes = float32_axes({p.name: p.dtype for p in element.properties if p.length is None})
    wide = [p._replace(dtype=np.dtype("f8")) if p.name in axes else p for p in element.properties]
    values = _parse_text(lines, element._replace(properties=wide))
    return values | narrow_axes({n: _rectangular(n, values[n], {}) for n in axes}, axes)


def _parse_text(lines: list[str], element: _Element) -> _Values:
    what = f"{element.name} rows"
    if all(entry.length is None for entry in element.properties):
        dtype = np.dtype([(entry.name, entry.dtype) for entry in element.properties])
        records = number_rows(lines, dtype, what)
        return {entry.name: records[entry.name] for entry in element.properties}
    words: list[list[str]] = [[] for _ in element.properties]
    sizes: list[list[int]] = [[] for _ in element.properties]
    for line in lines:
        row, at = line.split(), 0
        for index, entry in enumerate(element.properties):
            size = 1
            if entry.length is not None and at < len(row):
                size, at = count_of(row[at]), at + 1
            words[index] += row[at : at + size]
            sizes[index].append(size)
            at += size
        if at != len(row):
            raise InputError(f"the file is damaged or cut off among its {what}, at {line[:80]!r}")
    items = [number_rows(w, p.dtype, what) for w, p in zip(words, element.properties, strict=True)]
    return _values(element, items, sizes)


def _parse_binary(stream: BinaryIO, element: _Element, end: int) -> _Values:
    """The element's rows, from a stream of ``end`` bytes that is left standing after them."""
    # Nearly always every row has lists as long as the first row's, and numpy can take them at once.
    begin = stream.tell()
    first = _walk(stream, begin, element._replace(rows=min(element.rows, 1)), end)
    size = stream.tell() - begin
    if not element.rows or begin + size * element.rows > end:
        return _walk(stream, begin, element, end)
    stream.seek(begin)
    rows = np.frombuffer(stream.read(size * element.rows), np.uint8).reshape(-1, size)
    values: _Values = {}
    at = 0
    for name, dtype, length in element.properties:
        if length is None:
            values[name] = rows[:, at : at + dtype.itemsize].view(dtype)[:, 0]
            at += dtype.itemsize
            continue
        sizes = rows[:, at : at + length.itemsize].view(length)[:, 0]
        if (sizes != sizes[0]).any():
            return _walk(stream, begin, element, end)
        start = at + length.itemsize
        at = start + first[name][0].nbytes
        values[name] = _Lists(rows[:, start:at].copy().reshape(-1).view(dtype), sizes)
    return values


def _walk(stream: BinaryIO, at: int, element: _Element, end: int) -> _Values:
    """``_parse_binary`` a row at a time, for lists of any lengths."""
    pieces = [bytearray() for _ in element.properties]
    sizes: list[list[int]] = [[] for _ in element.properties]
    stream.seek(at)
    for _ in range(element.rows):
        for index, (_, dtype, length) in enumerate(element.properties):
            size = 1
            if length is not None:
                data, at = stream.read(length.itemsize), at + length.itemsize
                size = int.from_bytes(data, "big" if length.str[0] == ">" else "little")
            if (at := at + size * dtype.itemsize) > end:
                raise InputError(f"the file is cut off among its {element.name} rows")
            pieces[index] += stream.read(size * dtype.itemsize)
            sizes[index].append(size)
    items = [np.frombuffer(b, p.dtype) for b, p in zip(pieces, element.properties, strict=True)]
    return _values(element, items, sizes)


def _values(element: _Element, items: list[Array], sizes: list[list[int]]) -> _Values:
    return {
        entry.name: values if entry.length is None else _Lists(values, np.array(counts, np.int64))
        for entry, values, counts in zip(element.properties, items, sizes, strict=True)
    }


def _rectangular(name: str, values: Array | _Lists, widths: dict[str, int]) -> Array:
    """``widths`` remembers the length of each list from one piece to the next."""
    if not isinstance(values, _Lists):
        return values
    width = widths.setdefault(name, int(values.sizes.max(initial=0)) if len(values.sizes) else 1)
    if (values.sizes != width).any():
        raise InputError(f"the vertex property {name!r} has lists of different lengths")
    return values.items.reshape(len(values.sizes), width)
