"""Some channels of features; some rows or samples of a grid, and the rows that those took."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparseconv import backends
from sparseconv.backends.contract import Sites
from sparseconv.backends.torch_internals import to_list
from sparseconv.geometry.grid import Grid


def positions(what: str, index: Any, size: int, device: torch.device) -> Tensor:
    """Those of ``range(size)`` that a slice, a mask or a list of integers picks: int64 [M]."""
    if isinstance(index, slice):
        picked = range(size)[index]
        return torch.arange(len(picked), device=device) * picked.step + picked.start
    if not isinstance(index, Tensor | np.ndarray | list | tuple | range):
        raise TypeError(f"{what}: expected a slice, a mask or integers, got {type(index).__name__}")
    if not isinstance(index, Tensor):
        index = torch.from_numpy(np.array(index, None if len(index) else np.int64))
    if index.is_floating_point() or index.is_complex() or index.ndim != 1:
        raise TypeError(
            f"{what}: expected integers or booleans [M], got {index.dtype} {list(index.shape)}"
        )
    index = index.to(device)
    if index.dtype is torch.bool:
        if index.shape[0] != size:
            raise IndexError(f"{what}: a mask must be [{size}], got {list(index.shape)}")
        return torch.nonzero(index)[:, 0]
    index = index.long()
    if (outside := (index < -size) | (index >= size)).any():
        raise IndexError(f"{what}: there are {size}, got the index {int(index[outside][0])}")
    return torch.where(index < 0, index + size, index)


def is_all(index: Any) -> bool:
    return index is ... or (isinstance(index, slice) and index == slice(None))


def some_channels(feats: Tensor, index: Any) -> Tensor:
    """One integer keeps its axis. A slice gives a view, as in torch."""
    if is_all(index):
        return feats
    if isinstance(index, slice) and (index.step or 1) > 0:
        return feats[:, index]
    return feats[:, positions("channels", _listed(index), feats.shape[1], feats.device)]


def _listed(index: Any) -> Any:
    is_one = isinstance(index, int) or getattr(index, "ndim", 1) == 0
    return [operator.index(index)] if is_one else index


def some_rows(grid: Grid, index: Any) -> tuple[Grid, Tensor]:
    if isinstance(index, int | np.integer):
        raise TypeError(
            f"x[{index}] could mean a row or a sample: write x[[{index}]] or x.sample({index})"
        )
    rows = positions("rows", index, grid._sites.coords.shape[0], grid.device)
    sites = Sites(grid._sites.coords[rows])
    if not isinstance(index, slice) and getattr(index, "dtype", None) is not torch.bool:
        backends.select(rows).check(sites)  # a row may have been named twice
    return grid._with_sites(sites, grid.batch_size), rows


def some_samples(grid: Grid, index: Any) -> tuple[Grid, Tensor]:
    """The samples are numbered anew, in the order of ``index``. So are those of the parents."""
    return _renumbered(grid, positions("samples", _listed(index), grid.batch_size, grid.device))


def each_sample(grid: Grid) -> tuple[list[Grid], Tensor]:
    """A grid for each sample, and the rows of one after another."""
    joined, rows = _renumbered(grid, torch.arange(grid.batch_size, device=grid.device))
    return _split(joined), rows


def _split(grid: Grid) -> list[Grid]:
    parts = grid._sites.coords[:, 1:].split(to_list(grid.batch_offsets.diff()))
    parents = [None] * len(parts) if grid.parent is None else _split(grid.parent)
    return [
        Grid._of(Sites(F.pad(part, (1, 0))), grid.stride, 1, parent, grid._shape)
        for part, parent in zip(parts, parents, strict=True)
    ]


def _renumbered(grid: Grid, samples: Tensor) -> tuple[Grid, Tensor]:
    coords = grid._sites.coords
    batch, order = coords[:, 0].long().sort(stable=True)
    starts = torch.searchsorted(batch, samples)
    sizes = torch.searchsorted(batch, samples, right=True) - starts
    numbers = torch.repeat_interleave(sizes)
    shifts = starts - (sizes.cumsum(0) - sizes)
    rows = order[torch.arange(len(numbers), device=coords.device) + shifts[numbers]]
    coords = torch.cat([numbers.int()[:, None], coords[rows, 1:]], 1)
    parent = None if grid.parent is None else _renumbered(grid.parent, samples)[0]
    return Grid._of(Sites(coords), grid.stride, len(samples), parent, grid._shape), rows
