"""Features that depend on a point's surroundings, by way of a raster of square metres.

Saved models depend on every number here: a better estimate needs a new feature name.
"""

from __future__ import annotations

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
_BLOCK, _MARGIN = 256, 2 * max(RADII) + _PIT_RADIUS
REACH = (_MARGIN + 1) * _CELL
"""In metres: no point further away along x or y changes a feature."""


def summarise(points: Tensor) -> Tensor:
    """One point for each occupied cell, which gives the same rasters as all of ``points`` do.

    It has the cell's least z, and the greatest value of each column after that.
    """
    lattice = Lattice(points, _CELL)
    keys, inverse = lattice.keys.unique(return_inverse=True)
    middles = (lattice.cells(keys).double() + 0.5) * _CELL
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
) -> Tensor:
    """``filters(raster, i, j)`` at each point, a block at a time, so that empty space is free."""
    source = points if around is None else around
    lattice = Lattice(source, _CELL)
    keys, inverse = lattice.keys.unique(return_inverse=True)
    cells, values = lattice.cells(keys), _reduced(source[:, column], inverse, len(keys), how)
    blocks, along = Lattice(cells.double(), _BLOCK), cells[:, 0].contiguous()
    done, results = [], []
    for corner in blocks.cells(blocks.keys.unique()) * _BLOCK:
        strip = corner[0] + corner.new_tensor([-_MARGIN, _BLOCK + _MARGIN])
        start, end = torch.searchsorted(along, strip).tolist()
        across = cells[start:end, 1] - corner[1]
        rows = start + ((across >= -_MARGIN) & (across < _BLOCK + _MARGIN)).nonzero()[:, 0]
        local = cells[rows] - corner
        inside = ((local >= 0) & (local < _BLOCK)).all(dim=1)
        local -= local.amin(dim=0)
        raster = values.new_full((local.amax(dim=0) + 1).tolist(), math.inf)
        raster[local.unbind(1)] = values[rows]
        done.append(rows[inside])
        results.append(filters(raster, *local.unbind(1))[inside])
    if around is not None:
        inverse = torch.searchsorted(keys, lattice.keys_of(points))
    return torch.cat(results)[torch.cat(done).argsort()][inverse]


def _openings(floor: Tensor, i: Tensor, j: Tensor) -> Tensor:
    floor[i, j] = _without_pits(floor, i, j)
    occupied, columns = floor.isfinite(), []
    for radius in RADII:
        eroded = torch.where(occupied, -_window(F.max_pool2d, -floor, radius), -math.inf)
        columns.append(_window(F.max_pool2d, eroded, radius)[i, j])
    return torch.stack(columns, dim=1)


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
