"""Between real points and the sites of a grid. Each direction is a sparse matrix.

Here ``points`` are [P, 1 + D], batch index first, in the units of the grid's coordinates.
"""

from __future__ import annotations

import functools
import itertools

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends import checks
from sparseconv.backends.contract import INT32, Sites, accumulator
from sparseconv.backends.float64 import beside, floor_to_int32, widened
from sparseconv.blas._matrix import SparseMatrix, fixed
from sparseconv.blas._products import Engine, multiply
from sparseconv.functional.pooling import group_matrix, pool
from sparseconv.geometry.grid import Grid, distinct
from sparseconv.geometry.unknown import UnknownCoords

_REDUCTIONS = ("mean", "sum", "max", "first")


def check_reduction(op: str, reduce: str) -> None:
    if reduce not in _REDUCTIONS:
        raise ValueError(f"{op}: reduce must be one of {_REDUCTIONS}, got {reduce!r}")


def merge_sites(coords: Tensor, stride: tuple[int, ...]) -> tuple[Grid, Tensor | None]:
    """The grid of integer ``coords``, and each row's site. That is None if no row repeats."""
    if isinstance(coords, UnknownCoords):  # a saved program refuses repeats when it runs
        return Grid(coords, stride=stride), None
    checks.integer_coords(coords)
    sites, backend = Sites(checks.to_int32("coords", coords)), backends.select(coords)
    if backend.is_traced:  # and so cannot know whether any repeats
        sites, rows = distinct(sites.coords)
        return Grid._of(sites, stride, None), rows.long()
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


def _check_columns(points: Tensor, stride: tuple[int, ...]) -> None:
    if points.ndim != 2 or points.shape[1] != 1 + len(stride):
        raise ValueError(
            f"points must be [P, {1 + len(stride)}], batch index first, got {list(points.shape)}"
        )


def cells_of(points: Tensor, stride: tuple[int, ...]) -> Tensor:
    """``floor(points / stride) * stride``: int64 [P, 1 + D]."""
    _check_columns(points, stride)
    if points.is_floating_point():
        points = floor_to_int32("points", points)
    # A tensor stride of zero is that of a whole sample, whose site is the origin.
    step = torch.tensor((1, *stride), device=points.device)
    return points.long() // step.clamp(min=1) * step


def cell_rows(grid: Grid, points: Tensor) -> Tensor:
    """The row of the site whose cell holds each point, or -1: int64 [P]."""
    return grid.lookup(cells_of(points, grid.stride))


def membership(rows: Tensor, num_rows: int) -> SparseMatrix:
    """`group_matrix`, where -1 stands for no group."""
    members = torch.nonzero(rows >= 0)[:, 0]
    return fixed(rows[members], members, (num_rows, rows.shape[0]))


def corners_of(points: Tensor, stride: tuple[int, ...]) -> Tensor:
    """The corners of each point's cell: int64 [P, 2^D, 1 + D]."""
    _check_columns(points, stride)
    steps = [(0, *step) for step in itertools.product(*((0, t) for t in stride))]
    # The lowest corner of a point just inside int32 may lie outside it.
    below = (widened(points.detach()) < INT32.min).to(points.device)
    lowest = cells_of(points + below * points.new_tensor((0, *stride)), stride)
    lowest = lowest - below * lowest.new_tensor((0, *stride))
    return lowest[:, None] + lowest.new_tensor(steps)


def linear_weights(grid: Grid, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Site, point and weight of each corner of a point's cell that ``grid`` has."""
    checks.same_device("interpolation", "sites are", grid.coords, "points are", points)
    return _linear_weights(grid, widened(points))


def _linear_weights(grid: Grid, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``points`` are `widened`, and the results are on the grid's device."""
    if 0 in grid.stride:
        raise ValueError(f"interpolation needs a positive tensor stride, got {grid.stride}")
    corners, sites = corners_of(points, grid.stride), grid._sites.coords
    inside = corners.clamp(INT32.min, INT32.max)
    rows = grid.lookup(inside.flatten(0, 1).to(sites.device))
    rows = rows.view(corners.shape[:2]).to(points.device)
    point, corner = torch.nonzero((rows >= 0) & (inside == corners).all(2)).unbind(1)
    distance = (corners[point, corner, 1:] - points[point, 1:]) / corners.new_tensor(grid.stride)
    # By the corner's side and not by `abs`, so that a point on a face has a one-sided slope.
    shares = torch.where(distance > 0, 1 - distance, 1 + distance)
    weights = beside(functools.reduce(torch.mul, shares.unbind(1)), sites)
    return rows[point, corner].to(sites.device), point.to(sites.device), weights


def linear_matrix(grid: Grid, points: Tensor) -> SparseMatrix:
    """[P, N]: it interpolates, and its transpose splats."""
    site, point, weights = linear_weights(grid, points)
    return fixed(point, site, (len(points), len(grid)), weights=weights, is_sorted=True)


def from_centres(points: Tensor, stride: tuple[int, ...]) -> Tensor:
    """Points as they would lie if each cell's centre stood at its site."""
    return points - points.new_tensor((0, *stride)) / 2


def between_centres(grid: Grid, points: Tensor, feats: Tensor, transposed: bool = False) -> Tensor:
    """Interpolate between the centres of the cells that ``grid`` has, or splat onto them.

    ``points`` are `widened`.
    """
    site, point, weights = _linear_weights(grid, from_centres(points, grid.stride))
    shape = points.shape[0], grid._sites.coords.shape[0]
    structure = fixed(point, site, shape, is_sorted=True)._structure
    engine, ones = Engine.of(feats), weights.new_ones(shape[1], 1)
    totals = multiply(structure, weights, ones, engine)[:, 0]
    weights = weights / torch.where(totals > 0, totals, 1)[point]
    structure = structure.T if transposed else structure
    return multiply(structure, weights.to(accumulator(feats.dtype)), feats, engine)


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
