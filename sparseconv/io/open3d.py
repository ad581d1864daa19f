"""To and from Open3D's geometries. Open3D is an extra, and is imported on first use."""

from __future__ import annotations

import math
from importlib import import_module
from typing import Any

import numpy as np

from sparseconv import SparseTensor

from .cloud import Array, PointCloud, finite_rows
from .columns import COLOR, NORMAL
from .errors import InputError, MissingExtraError
from .fields import unit_colors, vectors

_SYSTEM_LIBRARIES = "libgl1 libegl1 libgomp1 libusb-1.0-0 libx11-6"


def import_open3d() -> Any:
    try:
        return import_module("open3d")
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError):
            message = "Open3D is not installed; run: pip install open3d"
        else:
            message = (
                f"Open3D does not load ({error}); on Debian or Ubuntu, run: "
                f"sudo apt-get install {_SYSTEM_LIBRARIES}"
            )
        raise MissingExtraError(message) from error


def to_open3d(data: PointCloud | SparseTensor, *, voxel_size: float | None = None) -> Any:
    """An Open3D ``PointCloud``, a ``TriangleMesh`` if ``data`` has faces, or a ``VoxelGrid``.

    With ``voxel_size`` the result is a grid of the voxels that ``voxelize`` gives. A sparse tensor
    needs the size that it was voxelised with, and must hold one sample in three dimensions.
    Colours and normals go along; Open3D has no place for other attributes.
    """
    if not isinstance(data, PointCloud | SparseTensor):
        raise TypeError(f"expected a PointCloud or a SparseTensor, got {type(data).__name__}")
    if voxel_size is not None and not 0 < voxel_size < math.inf:
        raise InputError(f"the voxel size must be positive, got {voxel_size}")
    if isinstance(data, SparseTensor):
        if voxel_size is None:
            raise InputError("a sparse tensor needs the voxel_size that it was made with")
        strides = set(np.atleast_1d(data.stride).tolist())
        if data.batch_size > 1 or data.coords.shape[1] != 4 or len(strides) > 1:
            raise InputError(
                f"expected one sample with cubic voxels, got {data.batch_size} with stride "
                f"{data.stride} in {data.coords.shape[1] - 1} dimensions"
            )
        (stride,) = strides
        cells = data.coords[:, 1:].numpy(force=True) // stride
        return _voxel_grid(cells.astype(np.float64), None, voxel_size * stride)

    colors, normals = vectors(data.attributes, COLOR), vectors(data.attributes, NORMAL)
    colors = None if colors is None else unit_colors(colors)
    if voxel_size is not None:
        rows = finite_rows(data.xyz)
        cells = np.floor(data.xyz[rows] / voxel_size)
        return _voxel_grid(cells, None if colors is None else colors[rows], voxel_size)
    o3d = import_open3d()
    if data.faces is None:
        geometry, prefix = o3d.geometry.PointCloud(_vector(data.xyz)), ""
    else:
        faces = o3d.utility.Vector3iVector(np.array(data.faces, np.int32, order="C"))
        geometry, prefix = o3d.geometry.TriangleMesh(_vector(data.xyz), faces), "vertex_"
    for name, values in (("colors", colors), ("normals", normals)):
        if values is not None:
            setattr(geometry, prefix + name, _vector(values))
    return geometry


def _vector(values: Array) -> Any:
    return import_open3d().utility.Vector3dVector(np.array(values, np.float64, order="C"))


def _voxel_grid(cells: Array, colors: Array | None, size: float) -> Any:
    geometry = import_open3d().geometry
    if not len(cells):
        grid = geometry.VoxelGrid()
        grid.voxel_size = size
        return grid
    low, high = cells.min(axis=0), cells.max(axis=0) + 1
    if (high - low).max() >= 2**31:
        raise InputError(f"voxels of {size:g} are too small for Open3D to number in this cloud")
    centres = geometry.PointCloud(_vector((cells + 0.5) * size))
    if colors is not None:
        centres.colors = _vector(colors)
    return geometry.VoxelGrid.create_from_point_cloud_within_bounds(
        centres, size, low * size, high * size
    )


def from_open3d(geometry: Any) -> PointCloud:
    """A copy of a point cloud, a triangle mesh or the centres of a voxel grid's voxels.

    Colours become ``red``, ``green`` and ``blue`` (uint8), and normals ``nx``, ``ny`` and ``nz``.
    """
    kinds = import_open3d().geometry
    if hasattr(geometry, "to_legacy"):
        geometry = geometry.to_legacy()
    faces, normals = None, []
    if isinstance(geometry, kinds.PointCloud):
        xyz, colors, normals = geometry.points, geometry.colors, geometry.normals
    elif isinstance(geometry, kinds.TriangleMesh):
        xyz, colors, normals = geometry.vertices, geometry.vertex_colors, geometry.vertex_normals
        faces = np.array(geometry.triangles, np.int64).reshape(-1, 3)
    elif isinstance(geometry, kinds.VoxelGrid):
        voxels = sorted(geometry.get_voxels(), key=lambda voxel: tuple(voxel.grid_index))
        cells = np.array([voxel.grid_index for voxel in voxels]).reshape(-1, 3)
        xyz = geometry.origin + (cells + 0.5) * geometry.voxel_size
        # A grid without colours says that it has them, and that they are all black.
        colors = [voxel.color for voxel in voxels]
        colors = colors if np.any(colors) else []
    else:
        raise TypeError(
            f"expected Open3D's PointCloud, TriangleMesh or VoxelGrid, got {type(geometry)}"
        )
    attributes: dict[str, Array] = {}
    if len(colors):
        levels = np.rint(255 * np.asarray(colors).clip(0, 1)).astype(np.uint8)
        attributes |= dict(zip(COLOR, levels.T.copy(), strict=True))
    if len(normals):
        attributes |= dict(zip(NORMAL, np.asarray(normals).T.copy(), strict=True))
    return PointCloud(np.array(xyz).reshape(-1, 3), attributes, faces=faces)
