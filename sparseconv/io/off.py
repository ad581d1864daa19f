"""OFF meshes, with or without normals, colours and texture coordinates at their vertices."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from .cloud import Array, Described, PointCloud
from .columns import AXES, COLOR, NORMAL, Hints, cloud_of, column_names
from .errors import InputError
from .metadata import from_comments
from .pieces import one_piece
from .rows import count_of, filled_lines, number_rows, require_rows, triangles

# The keyword is optional, and many of ModelNet40's files have no line break after it.
_KEYWORD = re.compile(r"\s*(?:(ST)?(C)?(N)?OFF|(?=\d))(.*)")
_COMMENT = re.compile(rb"#([^\r\n]*)")


def read(path: Path, hints: Hints) -> PointCloud:
    data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    comments = [text.decode(errors="surrogateescape") for text in _COMMENT.findall(data)]
    lines = filled_lines(_COMMENT.sub(b"", data))
    if not lines or not (keyword := _KEYWORD.match(lines[0])):
        raise InputError("not an OFF file: it begins with neither 'OFF' nor its counts")
    textured, colored, has_normals, rest = keyword.groups()
    if "BINARY" in rest:
        raise InputError("binary OFF is not read; save the mesh as text, or as PLY")
    lines = [rest, *lines[1:]] if rest.strip() else lines[1:]
    if not lines or len(counts := lines[0].split()) not in (2, 3):
        raise InputError(
            "the file is damaged or cut off: expected its numbers of vertices and faces"
        )
    points, polygons = map(count_of, counts[:2])
    require_rows(points + polygons, len(lines) - 1, "vertices and faces")
    # The edges may be listed too, though they rarely are.
    if (more := len(lines) - 1 - points - polygons) and [str(more)] != counts[2:]:
        raise InputError(f"the file is damaged: it has {more} more rows than it declares")

    names = [*AXES, *(NORMAL if has_normals else ())]
    width = len(lines[1].split()) if points else 3
    names += [*COLOR, "alpha"][: max(0, width - len(names) - 2 * bool(textured))] if colored else []
    names += ["s", "t"] if textured else []
    width = max(width, len(names))
    table = number_rows(lines[1 : 1 + points], np.dtype([("row", "f8", (width,))]), "vertices")
    values = list(table["row"].T)
    found = column_names(one_piece(values, points), width, names if len(names) == width else None)
    faces = _triangles(lines[1 + points : 1 + points + polygons]) if polygons else None
    return cloud_of(
        dict(zip(found, values, strict=True)), Described(from_comments(comments)), faces
    )


def _triangles(lines: list[str]) -> Array:
    corners, sizes = [], []
    for line in lines:
        size, *words = line.split()
        sizes.append(count_of(size))
        require_rows(sizes[-1], len(words), "corners of a face")
        corners += words[: sizes[-1]]  # a colour may follow
    return triangles(number_rows(corners, np.dtype("i8"), "faces"), np.array(sizes))
