"""From samples to a batch."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree

from sparseconv.backends import checks
from sparseconv.backends.contract import Sites
from sparseconv.geometry.grid import Grid
from sparseconv.tensor.sparse_tensor import SparseTensor, is_sparse, on_grid
from sparseconv.tensor.voxelize import INVERSE_MARK


def collate(samples: Sequence[Any]) -> Any:
    """Join samples into one of the same form; a ``collate_fn`` for a `DataLoader`.

    A sample is a `SparseTensor`, or tuples, lists and dicts of them and of other values.
    Sparse tensors are stacked along the batch index. Tensors and arrays are joined along their
    first axis, numbers become a tensor, and anything else a list. An inverse map is also shifted,
    to index the sample's first sparse tensor once that is joined. It is one that `voxelize`
    returned, or whose key or field is named ``inverse``.
    """
    if not len(samples):
        raise ValueError("collate: expected at least one sample")
    flat = [_pytree.tree_flatten_with_path(sample, is_sparse) for sample in samples]
    form = flat[0][1]
    fields = [dict(leaves) for leaves, _ in flat]
    for index, field in enumerate(fields):
        if field.keys() != fields[0].keys():
            raise ValueError(
                f"collate: sample 0 has {_names(fields[0])}, sample {index} has {_names(field)}"
            )
    columns = {path: [field[path] for field in fields] for path in fields[0]}
    voxels = next((column for column in columns.values() if is_sparse(column[0])), None)
    joined = [_join(path, column, voxels) for path, column in columns.items()]
    return _pytree.tree_unflatten(joined, form)


def _names(field: Mapping[Any, Any]) -> list[str]:
    return [f"sample{_pytree.keystr(path)}" for path in field]


def _join(path: Any, column: list[Any], voxels: list[SparseTensor] | None) -> Any:
    first = column[0]
    if is_sparse(first):
        return _stack(column)
    if not isinstance(first, Tensor | np.ndarray | np.number | int | float):
        return column
    parts = [torch.atleast_1d(torch.as_tensor(value)) for value in column]
    named = _pytree.keystr(path[-1:]) in (".inverse", "['inverse']")
    if voxels is not None and (named or hasattr(first, INVERSE_MARK)):
        starts = itertools.accumulate(map(len, voxels), initial=0)
        parts = [part + start for part, start in zip(parts, starts, strict=False)]
    return torch.cat(parts)


def _stack(tensors: list[SparseTensor]) -> SparseTensor:
    def form(x: SparseTensor) -> str:
        return f"{x.features.shape[1]} channels of {x.dtype} at stride {x.stride} on {x.device}"

    coords, batch_size = [], 0
    for index, x in enumerate(tensors):
        if form(x) != form(tensors[0]):
            raise ValueError(
                f"collate: sample 0 has {form(tensors[0])}, sample {index} has {form(x)}"
            )
        coords.append(x.coords + torch.tensor([batch_size] + [0] * len(x.stride), device=x.device))
        batch_size += max(x.batch_size, 1)
    sites = Sites(checks.to_int32("collate: coords", torch.cat(coords)))
    grid = Grid._of(sites, tensors[0].stride, batch_size)
    return on_grid(torch.cat([x.features for x in tensors]), grid)
