"""A sparse tensor in torch's own formats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from sparseconv.backends.torch_internals import to_list
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.unknown import UnknownCoords
from sparseconv.minkowski._common import convert_to_int_list
from sparseconv.tensor.sparse_tensor import SparseTensor, on_grid


def _steps(x: SparseTensor, contract: bool) -> tuple[int, ...]:
    return tuple(max(t, 1) if contract else 1 for t in x.stride)


def _least(x: SparseTensor) -> list[int]:
    return to_list(x.coords[:, 1:].amin(0)) if len(x) else [0] * len(x.stride)


def _corner(name: str, value: Tensor | int, x: SparseTensor) -> list[int]:
    flat = value.flatten() if isinstance(value, Tensor) else value
    corner = convert_to_int_list(flat, len(x.stride))
    if any(c % t for c, t in zip(corner, _steps(x, True), strict=True)):
        raise ValueError(f"{name} must be a multiple of the tensor stride {x.stride}, got {corner}")
    return corner


def _used_batch_size(x: SparseTensor) -> int:
    return Grid._of(x.grid._store, x.stride, None).batch_size


def dense(
    x: SparseTensor, shape: Sequence[int] | None, least: Tensor | int | None, contract: bool
) -> tuple[Tensor, Tensor, Tensor]:
    # A saved program checks the samples and the sites when it runs.
    is_saved = isinstance(x.coords, UnknownCoords) and shape is not None
    dims, batch_size = len(x.stride), 0 if is_saved else _used_batch_size(x)
    if shape is not None:
        if len(shape) != dims + 2 or shape[0] < batch_size:
            raise ValueError(
                f"dense: shape must be at least {batch_size} samples, the channels and "
                f"{dims} sizes, got {list(shape)}"
            )
        batch_size, shape = shape[0], list(shape[2:])
    origin = None if least is None else _corner("min_coordinate", least, x)
    corner = origin or (None if is_saved else _least(x))
    if origin is None and corner is not None and min(corner) < 0:
        raise ValueError(f"dense: coordinates reach down to {corner}; pass min_coordinate")
    grid = Grid._of(x.grid._store, _steps(x, contract), batch_size)
    values = on_grid(x.features, grid).dense(shape, origin).contiguous()
    lowest = x.coords.new_tensor([corner]) if corner else cast(UnknownCoords, x.coords).least()
    return values, lowest, torch.tensor(x.stride, dtype=torch.int32)


def coo(
    x: SparseTensor, least: Tensor | None, largest: Tensor | None, contract: bool
) -> tuple[Tensor, Tensor, Tensor]:
    coords = x.coords.long()
    steps = coords.new_tensor((1, *_steps(x, contract)))
    corner = coords.new_tensor(
        [0, *(_least(x) if least is None else _corner("min_coords", least, x))]
    )
    index = (coords - corner) // steps
    size = to_list(index.amax(0) + 1) if len(x) else [0] * len(steps)
    if largest is not None:
        last = coords.new_tensor([x.batch_size - 1, *_corner("max_coords", largest, x)])
        size = to_list((last - corner) // steps + 1)
    if ((index < 0) | (index >= index.new_tensor(size))).any():
        raise ValueError(f"sparse: some coordinates lie outside {least} to {largest}")
    shape = (*size, x.features.shape[1])
    values = torch.sparse_coo_tensor(index.T, x.features, shape, check_invariants=False)
    return values, (corner // steps)[None, 1:].int(), torch.tensor(x.stride, dtype=torch.int32)
