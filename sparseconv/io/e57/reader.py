"""E57, through pye57's bindings. Its own reader drops fields that it does not know, and points."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pye57 import libe57
from pye57.utils import convert_spherical_to_cartesian, get_node
from pyquaternion import Quaternion

from sparseconv.io.cloud import Array, PointCloud
from sparseconv.io.columns import Hints
from sparseconv.io.errors import InputError
from sparseconv.io.fields import INVALID_FLAGS
from sparseconv.io.intensity import IntensityScale
from sparseconv.io.pieces import Pieces, rechunk

from .counts import check_counts
from .source import E57Source

_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
# Reading in pieces lets a header that overstates its points fail before memory runs out.
_POINTS_PER_READ = 65536


class _Scan(NamedTuple):
    node: Any
    points: int
    axes: tuple[str, ...]
    types: dict[str, np.dtype[Any]]


def read(path: Path, hints: Hints, step: int) -> Pieces[PointCloud]:
    with _open(path) as (file, scans):
        root = file.root()
        system = root["coordinateMetadata"].value() if root.isDefined("coordinateMetadata") else ""
        scales = {_intensity_scale(scan.node) for scan in scans if "intensity" in scan.types}
    check_counts(path)
    source = E57Source(system, scales.pop() if len(scales) == 1 else None)
    types: dict[str, np.dtype[Any]] = {}
    for scan in scans:
        for name, dtype in scan.types.items():
            if name not in scan.axes:
                types[name] = np.promote_types(types.get(name, dtype), dtype)
    lacking = {name for name in types for scan in scans if name not in scan.types}
    flags = {INVALID_FLAGS[name]: name for name in sorted(lacking & INVALID_FLAGS.keys())}
    types |= {flag: np.dtype(np.uint8) for flag in flags if flag not in types}

    def cloud(xyz: Array, fields: dict[str, Array]) -> PointCloud:
        """A field that only some scans have is 0 in the others, and flagged as E57 provides."""
        attributes = {
            name: fields[name].astype(dtype, copy=False)
            if name in fields
            else np.full(len(xyz), name in flags and flags[name] not in fields, dtype)
            for name, dtype in types.items()
        }
        return PointCloud(xyz, attributes, _source=source)

    def clouds() -> Iterator[PointCloud]:
        yield cloud(np.zeros((0, 3)), {})
        with _open(path) as (file, scans):
            for scan in scans:
                yield from (cloud(_take_xyz(scan, f), f) for f in _records(file, scan))

    return Pieces(sum(scan.points for scan in scans), step, lambda: rechunk(clouds(), step))


@contextmanager
def _open(path: Path) -> Iterator[tuple[Any, list[_Scan]]]:
    with open(path, "rb") as stream:
        if stream.read(8) != b"ASTM-E57":
            raise InputError("not an E57 file: it does not begin with 'ASTM-E57'")
    try:
        file = libe57.ImageFile(str(path), "r")
        try:
            nodes, size = file.root()["data3D"], path.stat().st_size
            yield file, [_describe(nodes[index], size) for index in range(len(nodes))]
        finally:
            file.close()
    except libe57.E57Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"the file is damaged or cut off ({cause})") from error


def _describe(node: Any, size: int) -> _Scan:
    if (count := node["points"].childCount()) > 8 * size:
        raise InputError(f"the file is damaged: {size} bytes cannot hold {count} points")
    types = dict(_fields(libe57.StructureNode(node["points"].prototype())))
    axes = next((names for names in (_CARTESIAN, _SPHERICAL) if types.keys() >= set(names)), None)
    if axes is None:
        raise InputError("a scan has neither cartesian nor spherical coordinates")
    return _Scan(node, count, axes, types)


def _intensity_scale(node: Any) -> IntensityScale | None:
    """Limits such as -2048 and 2047 are a signed integer's, whose least value is no echo."""
    paths = [f"intensityLimits/intensity{end}" for end in ("Minimum", "Maximum")]
    if not all(map(node.isDefined, paths)):
        return None
    limits = (node["intensityLimits"][path.partition("/")[2]] for path in paths)
    low, high = (getattr(limit, "scaledValue", limit.value)() for limit in limits)
    zero = next((-(2**bits) for bits in (7, 11, 15) if 0 <= low + 2**bits <= 1), None)
    return IntensityScale(zero) if zero and abs(high + zero) <= 1 else None


def _records(file: Any, scan: _Scan) -> Iterator[dict[str, Array]]:
    if not scan.points:
        return
    capacity, count = min(scan.points, _POINTS_PER_READ), 0
    arrays = {name: np.empty(capacity, np.float64) for name in scan.types}
    buffers = libe57.VectorSourceDestBuffer()
    for name, array in arrays.items():
        buffers.append(libe57.SourceDestBuffer(file, name, array, capacity, True, True))
    reader = scan.node["points"].reader(buffers)
    try:
        while got := reader.read():
            count += got
            yield {name: array[:got].astype(scan.types[name]) for name, array in arrays.items()}
    finally:
        reader.close()
    if count != scan.points:
        raise InputError(
            f"the file is cut off: a scan promises {scan.points} points and has {count}"
        )


def _take_xyz(scan: _Scan, fields: dict[str, Array]) -> Array:
    """Take the coordinates out of ``fields``, into the file's frame. Invalid points are NaN."""
    node, axes = scan.node, scan.axes
    xyz: Array = np.stack([fields.pop(name) for name in axes], axis=1, dtype=np.float64)
    if axes is _SPHERICAL:
        xyz = convert_spherical_to_cartesian(xyz)
    if node.isDefined("pose/rotation"):
        turn = Quaternion([node["pose"]["rotation"][part].value() for part in "wxyz"])
        xyz = xyz @ turn.rotation_matrix.T if turn else xyz  # some writers leave it all zero
    if node.isDefined("pose/translation"):
        xyz += [node["pose"]["translation"][axis].value() for axis in "xyz"]
    state = "cartesianInvalidState" if axes is _CARTESIAN else "sphericalInvalidState"
    if state in fields:
        xyz[fields[state] != 0] = np.nan
    return xyz


def _fields(structure: Any, prefix: str = "") -> Iterator[tuple[str, np.dtype[Any]]]:
    """The path of each number in a record, and a type that holds its declared range."""
    for index in range(structure.childCount()):
        name = structure.get(index).elementName()
        node = get_node(structure, name)
        if isinstance(node, libe57.StructureNode):
            yield from _fields(node, f"{prefix}{name}/")
        elif isinstance(node, libe57.IntegerNode):
            low, high = node.minimum(), node.maximum()
            yield prefix + name, np.min_scalar_type(min(low, -high - 1) if low < 0 else high)
        elif isinstance(node, libe57.FloatNode) and node.precision() == libe57.E57_SINGLE:
            yield prefix + name, np.dtype(np.float32)
        elif isinstance(node, libe57.FloatNode | libe57.ScaledIntegerNode):
            yield prefix + name, np.dtype(np.float64)
