"""From features on a grid to a dense tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends import checks
from sparseconv.backends.checks import PerAxis
from sparseconv.backends.torch_internals import assume
from sparseconv.geometry.grid import Grid


def to_dense(
    features: Tensor, grid: Grid, shape: PerAxis | None, origin: Sequence[int] | None
) -> Tensor:
    """See `SparseTensor.dense`."""
    dims, coords = len(grid.stride), grid._sites.coords.long()
    start = [0] * dims if origin is None else list(origin)
    if len(start) != dims:
        raise ValueError(f"dense: origin must have {dims} values, got {origin!r}")
    index = (coords[:, 1:] - coords.new_tensor(start)) // coords.new_tensor(grid.stride)
    size = _needed(index) if shape is None else list(checks.per_axis("shape", shape, dims))

    def explain(_: int) -> str:
        if (index < 0).any():
            least = coords[:, 1:].amin(0).tolist()
            return f"dense: sites reach down to {least}, below the origin {start}"
        return f"dense: the sites need shape {_needed(index)}, got {size}"

    outside = index < 0 if shape is None else (index < 0) | (index >= index.new_tensor(size))
    checks.none_of(outside.any(1), "dense: the sites must lie inside the shape", explain)
    out = features.new_zeros(grid.batch_size, features.shape[1], *size)
    place: Any = coords[:, 0], slice(None), *index.unbind(1)
    out[place] = features
    return out


def _needed(index: Tensor) -> list[int]:
    sizes = torch.cat([index + 1, index.new_zeros(1, index.shape[1])]).amax(0).tolist()
    for size in sizes:
        assume(size >= 0)
    return sizes
