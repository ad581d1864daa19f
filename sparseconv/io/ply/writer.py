"""Writing PLY. A cloud from such a file keeps its encoding, comments and other elements."""

from __future__ import annotations

import re
from typing import BinaryIO

import numpy as np

from sparseconv.io.cloud import Array, PointCloud
from sparseconv.io.columns import columns_of, numeric_fields, records_of
from sparseconv.io.errors import InputError
from sparseconv.io.pieces import Pieces, with_common_options
from sparseconv.io.rows import number_lines

from .reader import BYTE_ORDERS, TYPE_NAMES, PlySource, Stored

# PLY has no 64-bit integers. These stand in for them, in order of preference.
_STAND_INS = {"i4": (-(2**31), 2**31), "u4": (0, 2**32), "f8": (-(2**53), 2**53)}


def write(stream: BinaryIO, pieces: Pieces[PointCloud]) -> None:
    tables = pieces.map(lambda cloud: (cloud, _vertex_fields(cloud)))
    for (cloud, fields), stand_ins in with_common_options(
        stream, tables, lambda table: _fitting(table[1])
    ):
        source = _source_of(cloud)
        vertices = _element("vertex", pieces.count, fields, stand_ins, source.encoding)
        if not stream.tell():
            others = _other_elements(cloud, pieces.count, source)
            header = ["ply", f"format {source.encoding} 1.0", *_comments(cloud)]
            header += [line for element in (vertices, *others) for line in element.declaration]
            stream.write("\n".join([*header, "end_header\n"]).encode(errors="surrogateescape"))
        stream.writelines(vertices.data)
    for element in others:
        stream.writelines(element.data)


def _source_of(cloud: PointCloud) -> PlySource:
    return cloud._source if isinstance(cloud._source, PlySource) else PlySource()


def _comments(cloud: PointCloud) -> list[str]:
    if isinstance(cloud._source, PlySource):
        return cloud._source.comments
    return [f"comment {text}" for text in cloud._source.metadata().header_comments()]


def _vertex_fields(cloud: PointCloud) -> dict[str, Array]:
    return numeric_fields(columns_of(cloud, _source_of(cloud).types), "PLY")


def _other_elements(cloud: PointCloud, points: int, source: PlySource) -> list[Stored]:
    if points == source.points and np.array_equal(cloud.faces, source.faces):  # type: ignore[arg-type]
        return source.others
    kept = [
        element
        for element in source.others
        if not _is_faces(element) and (points == source.points or not _names_vertices(element))
    ]
    if cloud.faces is None:
        return kept
    fields = {"vertex_indices": cloud.faces}
    return [_element("face", len(cloud.faces), fields, _fitting(fields), source.encoding), *kept]


def _is_faces(element: Stored) -> bool:
    return element.declaration[0].split()[1] in ("face", "tristrips")


def _names_vertices(element: Stored) -> bool:
    """Whether it refers to vertices by their rows, as edges do and a camera does not."""
    return any(re.search(r"vert|\bv\d\s*$", line) for line in element.declaration[1:])


def _fitting(fields: dict[str, Array]) -> set[tuple[str, str]]:
    """The name of each field of 64-bit integers, with each stand-in that holds its values."""
    fitting = set()
    for name, values in fields.items():
        if values.dtype.str[1:] not in TYPE_NAMES:
            low, high = int(values.min(initial=0)), int(values.max(initial=0))
            fitting |= {(name, code) for code, (a, b) in _STAND_INS.items() if a <= low <= high < b}
    return fitting


def _element(
    element: str, rows: int, fields: dict[str, Array], fitting: set[tuple[str, str]], encoding: str
) -> Stored:
    """The declaration of an element that has ``rows`` in all, and the bytes of these ``fields``."""
    declaration, columns = [f"element {element} {rows}"], {}
    for name, values in fields.items():
        code, kind = values.dtype.str[1:], ""
        if code not in TYPE_NAMES:
            code = next((code for code in _STAND_INS if (name, code) in fitting), "")
        if not code:
            raise InputError(f"PLY cannot hold the attribute {name!r}: its integers need 64 bits")
        if values.ndim == 2:
            length = np.min_scalar_type(values.shape[1])
            columns[f"{name} length"] = np.full(len(values), values.shape[1], length)
            kind = f"list {TYPE_NAMES[length.str[1:]]} "
        columns[name] = values.astype(code, copy=False)
        declaration.append(f"property {kind}{TYPE_NAMES[code]} {name}")
    if encoding == "ascii":
        return Stored(declaration, number_lines(columns.values()))
    return Stored(declaration, [records_of(columns, BYTE_ORDERS[encoding]).view(np.uint8).data])
