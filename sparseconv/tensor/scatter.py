"""From features on a grid to a dense tensor."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from sparseconv.backends import checks
from sparseconv.backends.checks import PerAxis
from sparseconv.backends.contract import DenseLayout
from sparseconv.backends.torch_internals import assume_size, to_list
from sparseconv.functional import dense, recording
from sparseconv.functional.recording import Operand
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.unknown import UnknownCoords


def to_dense(feats: Operand, grid: Grid, layout: DenseLayout) -> Tensor:
    """Callers have checked that every site has a place in ``layout``."""
    recorder = recording.recorder_of(feats)
    if recorder is not None and (out := recorder.dense(feats, layout)) is not None:
        return out
    return dense.to_dense(recording.computed(feats), grid, layout)


def layout_of(grid: Grid, shape: PerAxis | None, origin: Sequence[int] | None) -> DenseLayout:
    """For the arguments of `SparseTensor.dense`. A bounded grid's sites need no look."""
    dims = len(grid.stride)
    start = (0,) * dims if origin is None else tuple(map(int, origin))
    if len(start) != dims:
        raise ValueError(f"dense: origin must have {dims} values, got {origin!r}")
    size = None if shape is None else checks.per_axis("shape", shape, dims)
    bounds = None if any(start) else grid.shape
    if bounds is not None and (size is None or all(map(operator.le, bounds, size))):
        size = size or bounds
    else:
        size = holding(grid, size, start)
    return DenseLayout(grid.batch_size, size, start, grid.stride)


def holding(grid: Grid, size: tuple[int, ...] | None, start: tuple[int, ...]) -> tuple[int, ...]:
    """``size`` once every site is seen to lie in it, or else the least that holds them."""
    if size is not None and isinstance(grid._sites.coords, UnknownCoords):
        return size  # a saved program looks at its sites when it runs
    coords = grid._sites.coords[:, 1:].long()
    index = (coords - coords.new_tensor(start)) // coords.new_tensor(grid.stride)

    def explain(_: int) -> str:
        if (index < 0).any():
            least = coords.amin(0).tolist()
            return f"dense: sites reach down to {least}, below the origin {list(start)}"
        return f"dense: the sites need shape {_needed(index)}, got {list(size or ())}"

    outside = index < 0 if size is None else (index < 0) | (index >= index.new_tensor(size))
    checks.none_of(outside.any(1), "dense: the sites must lie inside the shape", explain)
    return tuple(_needed(index)) if size is None else size


def _needed(index: Tensor) -> list[int]:
    sizes = to_list(torch.cat([index + 1, index.new_zeros(1, index.shape[1])]).amax(0))
    for size in sizes:
        assume_size(size)
    return sizes
