"""From points to a sparse tensor, and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparseconv.backends import checks
from sparseconv.backends.contract import INT32
from sparseconv.backends.float64 import floor_to_int32, widened
from sparseconv.backends.torch_internals import to_list
from sparseconv.blas._matrix import fixed
from sparseconv.functional import recording
from sparseconv.functional.pooling import group_matrix
from sparseconv.geometry.grid import Grid, distinct
from sparseconv.geometry.shape import Shape
from sparseconv.tensor import sampling
from sparseconv.tensor.binning import bin_points
from sparseconv.tensor.sparse_tensor import SparseTensor, grid_of, on_grid, require_sparse

Array = Tensor | np.ndarray


class Voxels(NamedTuple):
    tensor: SparseTensor
    inverse: Tensor


class _Located(NamedTuple):
    places: Tensor
    """The points in voxels after their batch index, [P, 1 + D], and `widened`."""
    batch_size: int | None
    given: Tensor
    """The points as they came, on the device of the results."""

    def rows_in(self, grid: Grid) -> Tensor:
        return sampling.cell_rows(grid, floor_to_int32("points", self.places).to(self.given.device))


def voxelize(
    points: Array,
    features: Array,
    voxel_size: float | Sequence[float],
    *,
    batch: Array | None = None,
    reduce: str = "mean",
    bounds: Sequence[Sequence[float]] | Array | None = None,
    max_voxels: int | None = None,
    max_points: int | None = None,
    onto: SparseTensor | Grid | None = None,
) -> Voxels:
    """Merge ``points`` [P, D] with ``features`` [P, C] into voxels.

    A point's voxel is ``floor(points / voxel_size)``, worked out in float64, in the sample
    ``batch`` [P]. Voxels come in the order of their first points, and take the "mean", "sum",
    "max" or "first" of their points' features. Returns the tensor ``x`` and ``inverse``,
    int64 [P], such that ``x.features[inverse]`` has a row for each point.

    ``bounds`` is a lower and an upper corner. Voxels then count from the lower one, in a bounded
    grid whose shape is ``(high - low) / voxel_size``, rounded, and points outside it are dropped.
    Subtract the lower corner from the points that you give to `devoxelize` and `interpolate`.

    Each sample keeps its first ``max_voxels``. Each voxel reduces its first ``max_points``, and
    the others keep their voxel in ``inverse``. A point that has no voxel gets -1 there.

    With ``onto``, the voxels are the cells of that grid, at any tensor stride, and one that holds
    no point gets zeros.
    """
    sampling.check_reduction("voxelize", reduce)
    if onto is not None:
        if any(limit is not None for limit in (bounds, max_voxels, max_points)):
            raise ValueError("voxelize: onto sets the sites, so it takes no bounds and no limits")
        grid = grid_of("voxelize", onto)
        located = _located_on("voxelize", grid, points, voxel_size, batch)
        features = _features("voxelize", features, located, reduce)
        inverse = located.rows_in(grid)
        members = sampling.membership(inverse, grid._sites.coords.shape[0])
        return Voxels(on_grid(sampling.merge_rows(features, members, reduce), grid), inverse)
    for name, limit in (("max_voxels", max_voxels), ("max_points", max_points)):
        if limit is not None:
            checks.positive(f"voxelize: {name}", limit)
    points = as_tensor("voxelize: points", points)
    low, shape = (None, None) if bounds is None else _bounds(points, voxel_size, bounds)
    located = _located("voxelize", points, voxel_size, batch, low)
    features = _features("voxelize", features, located, reduce)
    cells, ones = located.places.detach().floor(), (1,) * points.shape[1]
    if shape is None:
        cells = checks.to_int32("voxelize: points / voxel_size", cells).to(points.device)
    else:  # a point outside the shape is dropped, however far it lies
        cells = cells.clamp(-1, INT32.max).int().to(points.device)
    if shape is None and max_voxels is None and max_points is None:
        sites, inverse = distinct(cells)
        members = group_matrix(inverse, sites.coords.shape[0])
    else:
        sites, inverse, kept, voxels, _ = bin_points(cells, shape, max_voxels, max_points)
        members = fixed(voxels, kept, (len(sites.coords), len(cells)), is_sorted=True)
    extent = None if shape is None else Shape.of(shape)
    grid = Grid._of(sites, ones, located.batch_size, None, extent)
    return Voxels(on_grid(sampling.merge_rows(features, members, reduce), grid), inverse.long())


def _bounds(
    points: Tensor, voxel_size: float | Sequence[float], bounds: Any
) -> tuple[Tensor, tuple[int, ...]]:
    """The lower corner, and the nearest whole number of voxels from it to the upper one."""
    corners = np.array(bounds.tolist() if isinstance(bounds, Tensor) else bounds, dtype=np.float64)
    if corners.shape != (2, *points.shape[1:]) or not np.isfinite(corners).all():
        raise ValueError(
            f"voxelize: bounds must be a lower and an upper corner for points "
            f"{list(points.shape)}, got {corners.tolist()}"
        )
    low, high = torch.from_numpy(corners)
    sizes = (_in_voxels("voxelize", (high - low).reshape(1, -1), voxel_size)[0] + 0.5).floor()
    shape = checks.per_axis("voxelize: the voxels in bounds", [*map(int, sizes)], len(sizes))
    return low, shape


def splat(
    points: Array,
    features: Array,
    voxel_size: float | Sequence[float],
    *,
    batch: Array | None = None,
) -> SparseTensor:
    """Spread ``features`` [P, C] over the 2^D voxel centres around each of ``points`` [P, D].

    It is the transpose of `interpolate`: each site sums its points' weighted features.
    """
    places, batch_size, points = located = _located("splat", points, voxel_size, batch)
    features, ones = _features("splat", features, located, "sum"), (1,) * points.shape[1]
    corners = sampling.corners_of(sampling.from_centres(places, ones), ones).flatten(0, 1)
    sites, _ = distinct(checks.to_int32("splat: points / voxel_size", corners).to(points.device))
    grid = Grid._of(sites, ones, batch_size)
    return on_grid(sampling.between_centres(grid, places, features, transposed=True), grid)


def devoxelize(
    x: SparseTensor,
    points: Array,
    voxel_size: float | Sequence[float],
    *,
    batch: Array | None = None,
) -> Tensor:
    """The features [P, C] of the cell of ``x`` that holds each of ``points`` [P, D], or zeros.

    ``voxel_size`` is that of `voxelize`, whatever the tensor stride of ``x``.
    """
    require_sparse("devoxelize", x)
    located = _located_on("devoxelize", x.grid, points, voxel_size, batch)
    matrix = sampling.membership(located.rows_in(x.grid), x.coords.shape[0])
    return sampling.copy_rows(x.features, matrix)


def interpolate(
    x: SparseTensor,
    points: Array,
    voxel_size: float | Sequence[float],
    *,
    batch: Array | None = None,
) -> Tensor:
    """The features [P, C] of ``x``, interpolated multilinearly at ``points`` [P, D].

    A site's features stand at the centre of its cell, and the weights of the sites that are present
    sum to one. A point with none around it gets zeros. Gradients reach the points too.
    """
    require_sparse("interpolate", x)
    located = _located_on("interpolate", x.grid, points, voxel_size, batch)
    checks.floating("interpolate", x.features)
    return sampling.between_centres(x.grid, located.places, x.features)


def _located_on(
    op: str,
    grid: Grid,
    points: Array,
    voxel_size: float | Sequence[float],
    batch: Array | None,
) -> _Located:
    located = _located(op, points, voxel_size, batch)
    if (given := located.given.shape[1]) != (dims := len(grid.stride)):
        raise ValueError(f"{op}: the tensor has {dims} spatial axes, points have {given}")
    checks.same_device(op, "the tensor is", grid._sites.coords, "points are", located.given)
    if batch is None and not torch.compiler.is_compiling() and grid.batch_size > 1:
        raise ValueError(f"{op}: the tensor has {grid.batch_size} samples, but batch is None")
    return located


def _located(
    op: str,
    points: Array,
    voxel_size: float | Sequence[float],
    batch: Array | None,
    low: Tensor | None = None,
) -> _Located:
    """Voxels count from ``low``, or from the origin."""
    points = as_tensor(f"{op}: points", points)
    if points.ndim != 2 or not 1 <= points.shape[1] <= checks.MAX_DIMS:
        raise ValueError(
            f"{op}: points must be [P, D] with D from 1 to {checks.MAX_DIMS}, "
            f"got {list(points.shape)}"
        )
    samples, batch_size = _samples(op, batch, points)
    places = _in_voxels(op, points, voxel_size, low)
    return _Located(torch.cat([samples[:, None].to(places.device), places], 1), batch_size, points)


def _features(op: str, features: Array, located: _Located, reduce: str) -> Tensor:
    features, points = as_tensor(f"{op}: features", features), located.given
    if features.ndim != 2 or features.shape[0] != points.shape[0]:
        raise ValueError(
            f"{op}: features must be [{len(points)}, C] to match points, got {list(features.shape)}"
        )
    checks.same_device(op, "points are", points, "features are", features)
    if reduce != "first":
        checks.floating(op, features)
    return features


def as_tensor(name: str, value: Array) -> Tensor:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    checks.tensor(name, value)
    return recording.computed(value)


def _in_voxels(
    op: str, points: Tensor, voxel_size: float | Sequence[float], low: Tensor | None = None
) -> Tensor:
    given: Any = voxel_size.tolist() if isinstance(voxel_size, Array) else voxel_size
    sizes = list(given) if isinstance(given, Sequence) else [given]
    if len(sizes) not in (1, points.shape[1]) or not all(0 < size < math.inf for size in sizes):
        raise ValueError(
            f"{op}: voxel_size must be one positive number or {points.shape[1]}, got {voxel_size!r}"
        )
    wrong = ~points.isfinite().all(1)
    checks.none_of(
        wrong,
        f"{op}: points must be finite",
        lambda row: (
            f"{op}: {int(wrong.sum())} of {len(points)} points are not finite; "
            f"the first is row {row}, {points[row].tolist()}"
        ),
    )
    wide = widened(points)
    wide = wide if low is None else wide - low.to(wide.device)
    # Dividing by a Python number would multiply by its reciprocal on a GPU, and move points.
    return wide / wide.new_tensor(sizes)


def _samples(op: str, batch: Array | None, points: Tensor) -> tuple[Tensor, int | None]:
    """Each point's batch index, and the batch size, unless a graph is being traced."""
    if batch is None:
        return points.new_zeros(points.shape[0], dtype=torch.int32), 1
    batch = as_tensor(f"{op}: batch", batch)
    if batch.is_floating_point():
        raise TypeError(f"{op}: batch must be integers, got {batch.dtype}")
    if batch.shape != points.shape[:1]:
        raise ValueError(f"{op}: batch must be [{len(points)}], got {list(batch.shape)}")
    checks.same_device(op, "points are", points, "batch is", batch)
    batch = checks.to_int32(f"{op}: batch", batch)
    if torch.compiler.is_compiling():  # the graph checks the sign with the sites
        return batch, None
    least, largest = to_list(torch.stack(batch.aminmax())) if len(batch) else (0, -1)
    if least < 0:
        raise ValueError(f"{op}: a batch index cannot be negative, got {least}")
    return batch, largest + 1
