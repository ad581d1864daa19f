"""Between real points and the sites of a grid. Each direction is a sparse matrix.

Here ``points`` are [P, 1 + D], batch index first, in the units of the grid's coordinates.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends import checks
from sparseconv.backends.contract import INT32, Sites
from sparseconv.blas._matrix import SparseMatrix, fixed
from sparseconv.functional.pooling import group_matrix, pool
from sparseconv.geometry.grid import Grid, distinct


def merge_sites(coords: Tensor, stride: tuple[int, ...]) -> tuple[Grid, Tensor | None]:
    """The grid of integer ``coords``, and each row's site. That is None if no row repeats."""
    checks.integer_coords(coords)
    sites, backend = Sites(checks.to_int32("coords", coords)), backends.select(coords)
    repeated_row, least_batch, batch_size = backend.survey(sites)
    inverse = None
    if repeated_row >= 0:
        sites, rows = distinct(sites.coords)
        inverse = rows.long()
    if least_batch < 0:
        backend.check(sites)
    return Grid._of(sites, stride, batch_size), inverse


def first_members(groups: Tensor, num_groups: int) -> Tensor:
    """The first row of each group, none of which is empty: int64 [num_groups]."""
    pattern = group_matrix(groups, num_groups)._structure.pattern
    return pattern.cols[pattern.row_offsets[:-1]].long()


def merge_rows(feats: Tensor, matrix: SparseMatrix, reduce: str) -> Tensor:
    """`pool`, which may also keep the "first" of each matrix row, in any type."""
    if reduce != "first":
        return pool(feats, matrix, reduce)
    _, cols, starts = matrix._structure.pattern
    filled = torch.nonzero(starts.diff())[:, 0]
    kept = feats.index_select(0, cols[starts[filled]])
    if len(filled) == matrix.shape[0]:
        return kept
    return feats.new_zeros(matrix.shape[0], feats.shape[1]).index_copy(0, filled, kept)


def cells_of(points: Tensor, stride: tuple[int, ...]) -> Tensor:
    """``floor(points / stride) * stride``: int64 [P, 1 + D]."""
    if points.ndim != 2 or points.shape[1] != 1 + len(stride):
        raise ValueError(
            f"points must be [P, {1 + len(stride)}], batch index first, got {list(points.shape)}"
        )
    if points.is_floating_point():
        points = checks.to_int32("points", points.detach().double().floor())
    # A tensor stride of zero is that of a whole sample, whose site is the origin.
    step = torch.tensor((1, *stride), device=points.device)
    return points.long() // step.clamp(min=1) * step


def cell_rows(grid: Grid, points: Tensor) -> Tensor:
    """The row of the site whose cell holds each point, or -1: int64 [P]."""
    return grid.lookup(cells_of(points, grid.stride))


def membership(rows: Tensor, num_rows: int) -> SparseMatrix:
    """`group_matrix`, where -1 stands for no group."""
    members = torch.nonzero(rows >= 0)[:, 0]
    return fixed(rows[members], members, (num_rows, len(rows)))


def corners_of(points: Tensor, stride: tuple[int, ...]) -> Tensor:
    """The corners of each point's cell: int64 [P, 2^D, 1 + D]."""
    steps = [(0, *step) for step in itertools.product(*((0, t) for t in stride))]
    return cells_of(points, stride)[:, None] + torch.tensor(steps, device=points.device)


def linear_weights(grid: Grid, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Site, point and float64 weight of each corner of a point's cell that ``grid`` has."""
    if 0 in grid.stride:
        raise ValueError(f"interpolation needs a positive tensor stride, got {grid.stride}")
    checks.same_device("interpolation", "sites are", grid.coords, "points are", points)
    corners = corners_of(points, grid.stride)
    inside = corners.clamp(INT32.min, INT32.max)
    rows = grid.lookup(inside.flatten(0, 1)).view(corners.shape[:2])
    point, corner = torch.nonzero((rows >= 0) & (inside == corners).all(2)).unbind(1)
    distance = (corners[point, corner, 1:] - points.detach()[point, 1:].double()).abs()
    return rows[point, corner], point, (1 - distance / distance.new_tensor(grid.stride)).prod(1)


def linear_matrix(grid: Grid, points: Tensor) -> SparseMatrix:
    """[P, N]: it interpolates, and its transpose splats."""
    site, point, weights = linear_weights(grid, points)
    return fixed(point, site, (len(points), len(grid)), weights=weights, is_sorted=True)


def sample_membership(origins: Grid, points: Tensor) -> SparseMatrix:
    """Ones where a point is of the sample that a site of ``origins`` stands for."""
    if origins.coords[:, 1:].any():
        raise ValueError(
            "broadcast: expected one site a sample, at the origin, as global pooling gives; "
            f"got {len(origins)} sites for {origins.batch_size} samples"
        )
    return membership(origins.lookup(cells_of(points, (0,) * len(origins.stride))), len(origins))


def copy_rows(feats: Tensor, groups: SparseMatrix) -> Tensor:
    """Give each member its group's row of ``feats``, in any type; zeros if it is in no group."""
    if feats.is_floating_point():
        return groups._multiply(feats, transposed=True)
    out = feats.new_zeros(groups.shape[1], feats.shape[1])
    return out.index_copy(0, groups._structure.cols.long(), feats[groups._structure.rows])
