"""Features that depend on a point's surroundings, by way of a raster of square metres.

Saved models depend on every number here: a better estimate needs a new feature name.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .cells import Lattice

_CELL = 1.0
# Radii in cells. A window removes what is narrower than itself: cars, then trees, then buildings.
RADII = (2, 6, 20)
_PIT_RADIUS, _PIT_RANK, _PIT_DEPTH = 3, 0.15, 1.0
_BRIGHTNESS_RADIUS = 20
# Walls are looked for in cells of twice the size.
_WALL_RADIUS, _WALL_HEIGHT, _PATH_STEPS, _GAP_STEPS = 27, 2.0, 30, 2
WIDEST_ROOF = 4 * _WALL_RADIUS * _CELL
_BLOCK, _MARGIN = 256, 2 * max(RADII) + _PIT_RADIUS
_WALL_MARGIN = 2 * (2 * _WALL_RADIUS + _PATH_STEPS + 1) + _PIT_RADIUS
REACH, WALL_REACH = (_MARGIN + 1) * _CELL, (_WALL_MARGIN + 1) * _CELL
"""In metres: no point further away along x or y changes a feature, or `heights_and_walls`."""


def summarise(points: Tensor, cell: float = _CELL) -> Tensor:
    """One point for each occupied cell, which gives the same rasters as all of ``points`` do.

    It has the cell's least z, and the greatest value of each column after that. A ``cell``
    may be a half, a quarter and so on of a raster's.
    """
    lattice = Lattice(points, cell)
    keys, inverse = lattice.keys.unique(return_inverse=True)
    middles = (lattice.cells(keys).double() + 0.5) * cell
    extremes = [
        _reduced(points[:, column], inverse, len(keys), "amin" if column == 2 else "amax")
        for column in range(2, points.shape[1])
    ]
    return torch.cat([middles, torch.stack(extremes, dim=1)], dim=1)


def heights_above_ground(points: Tensor, around: Tensor | None = None) -> Tensor:
    """Metres above each of three estimates of the ground, float32 [N, 3], from fine to coarse.

    An estimate is the morphological opening of the lowest points, which follows even slopes. They
    are taken from ``around``, which must cover ``points``, and by default is ``points``.
    """
    return (points[:, 2:3] - _filtered(points, around, 2, "amin", _openings)).float()


def heights_and_walls(points: Tensor, around: Tensor | None = None) -> Tensor:
    """[N, 4]: the two finer `heights_above_ground`, the height behind walls, and the greatest.

    No window tells a wide roof from a hill. But a hill can be walked up, and a roof only climbed:
    its height is the least sum of walls on any path from the ground. Where there is no wall,
    the third column repeats the second.
    """
    heights = points[:, 2:3] - _filtered(points, around, 2, "amin", _grounds, _WALL_MARGIN)
    fine, middle, coarse, climbed = heights.float().unbind(1)
    climbed = torch.where(climbed > _WALL_HEIGHT, torch.maximum(climbed, middle), middle)
    return torch.stack([fine, middle, climbed, torch.maximum(coarse, climbed)], dim=1)


def typical_brightest(points: Tensor, column: int, around: Tensor | None = None) -> Tensor:
    """[N, 1]: the geometric mean, over the cells near each point, of their greatest value.

    Only positive values of ``column`` count. Where there are none, the result is NaN.
    """
    return _filtered(points, around, column, "amax", _geometric_means)


def _reduced(values: Tensor, cells: Tensor, count: int, how: str) -> Tensor:
    return values.new_zeros(count).scatter_reduce_(0, cells, values, how, include_self=False)


def _filtered(
    points: Tensor,
    around: Tensor | None,
    column: int,
    how: str,
    filters: Callable[[Tensor, Tensor, Tensor], Tensor],
    margin: int = _MARGIN,
) -> Tensor:
    """``filters(raster, i, j)`` at each point, a block at a time, so that empty space is free."""
    source = points if around is None else around
    lattice = Lattice(source, _CELL)
    keys, inverse = lattice.keys.unique(return_inverse=True)
    cells, values = lattice.cells(keys), _reduced(source[:, column], inverse, len(keys), how)
    if around is not None:
        inverse = torch.searchsorted(keys, lattice.keys_of(points))
    blocks, along = Lattice(cells[inverse.unique()].double(), _BLOCK), cells[:, 0].contiguous()
    done, results = [], []
    for corner in blocks.cells(blocks.keys.unique()) * _BLOCK:
        strip = corner[0] + corner.new_tensor([-margin, _BLOCK + margin])
        start, end = torch.searchsorted(along, strip).tolist()
        across = cells[start:end, 1] - corner[1]
        rows = start + ((across >= -margin) & (across < _BLOCK + margin)).nonzero()[:, 0]
        local = cells[rows] - corner
        inside = ((local >= 0) & (local < _BLOCK)).all(dim=1)
        local -= local.amin(dim=0) // 2 * 2  # pairs of cells are fixed to the map too
        raster = values.new_full((local.amax(dim=0) + 1).tolist(), math.inf)
        raster[local.unbind(1)] = values[rows]
        done.append(rows[inside])
        results.append(filters(raster, *local.unbind(1))[inside])
    by_cell = values.new_empty(len(keys), results[0].shape[1])
    return by_cell.index_copy_(0, torch.cat(done), torch.cat(results))[inverse]


def _openings(floor: Tensor, i: Tensor, j: Tensor) -> Tensor:
    floor[i, j] = _without_pits(floor, i, j)
    return torch.stack([_opening(floor, radius)[i, j] for radius in RADII], dim=1)


def _opening(floor: Tensor, radius: int) -> Tensor:
    eroded = torch.where(floor.isfinite(), -_window(F.max_pool2d, -floor, radius), -math.inf)
    return _window(F.max_pool2d, eroded, radius)


def _grounds(floor: Tensor, i: Tensor, j: Tensor) -> Tensor:
    openings = _openings(floor, i, j)
    coarse = -F.max_pool2d(-floor[None], 2, ceil_mode=True)[0]
    return torch.cat([openings, (coarse - _climbs(coarse))[i // 2, j // 2, None]], dim=1)


def _climbs(floor: Tensor) -> Tensor:
    """For each cell, the least height of walls on a way to it, or above the widest opening."""
    climbs = torch.where(floor.isfinite(), floor - _opening(floor, _WALL_RADIUS), math.inf)
    # A way may cross small gaps, such as the shadow of a wall, at the level of their low side.
    floor, climbs = (F.pad(r, (_GAP_STEPS,) * 4, value=math.inf) for r in (floor, climbs))
    for _ in range(_GAP_STEPS):
        floor = torch.where(floor.isfinite(), floor, -_window(F.max_pool2d, -floor, 1))
    steps = [step for step in itertools.product((-1, 0, 1), repeat=2) if any(step)]
    costs = []
    for a, b in steps:
        rise = floor - _shifted(floor, a, b)
        # A slope is as steep before and after, and a wall is not.
        beside = torch.fmin(_shifted(rise, a, b), _shifted(rise, -a, -b)).nan_to_num(0, 0, 0)
        cost = torch.where(rise - beside.clamp_min(0) > _WALL_HEIGHT, rise, 0)
        costs.append(torch.where(rise.isfinite(), cost, math.inf))
    for _ in range(_PATH_STEPS):
        before = climbs
        for step, cost in zip(steps, costs, strict=True):
            climbs = torch.minimum(climbs, _shifted(before, *step) + cost)
    return climbs[_GAP_STEPS:-_GAP_STEPS, _GAP_STEPS:-_GAP_STEPS]


def _shifted(raster: Tensor, a: int, b: int) -> Tensor:
    """Each cell's neighbour at (a, b), or infinity."""
    return F.pad(raster, (-b, b, -a, a), value=math.inf)


def _without_pits(floor: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """Lift cells far below nearly all their neighbours: stray echoes from under the ground."""
    width = 2 * _PIT_RADIUS + 1
    padded = F.pad(floor, (_PIT_RADIUS,) * 4, value=math.inf)
    around = padded.unfold(0, width, 1).unfold(1, width, 1)[i, j].flatten(1)
    rank = (around.isfinite().sum(dim=1, keepdim=True).double() * _PIT_RANK).long()
    least = around.topk(int(width**2 * _PIT_RANK) + 1, dim=1, largest=False).values
    level, own = least.gather(1, rank)[:, 0], floor[i, j]
    return torch.where(own < level - _PIT_DEPTH, level, own)


def _geometric_means(raster: Tensor, i: Tensor, j: Tensor) -> Tensor:
    known = raster.isfinite() & (raster > 0)
    logs, share = (
        _window(F.avg_pool2d, part, _BRIGHTNESS_RADIUS)[i, j]
        for part in (torch.where(known, raster.log(), 0), known.double())
    )
    return (logs / share).exp()[:, None]


def _window(pool: Callable[..., Tensor], raster: Tensor, radius: int) -> Tensor:
    width = 2 * radius + 1
    rows = pool(raster[None], (width, 1), stride=1, padding=(radius, 0))
    return pool(rows, (1, width), stride=1, padding=(0, radius))[0]
