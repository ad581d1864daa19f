"""From samples to a batch."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparseconv.backends import checks
from sparseconv.backends.contract import Sites
from sparseconv.backends.torch_internals import pytree
from sparseconv.geometry.grid import Grid
from sparseconv.tensor.sparse_tensor import SparseTensor, is_sparse, is_whole, on_grid

_Columns = dict[Any, list[Any]]  # each sample's value, by its path in a sample


def collate(samples: Sequence[Any]) -> Any:
    """Join samples into one of the same form; a ``collate_fn`` for a `DataLoader`.

    A sample is a `SparseTensor`, or tuples, lists and dicts of them and of other values.
    Sparse tensors are stacked along the batch index. Tensors and arrays are joined along their
    first axis, numbers become a tensor, and anything else a list. An inverse map is also shifted,
    to index its sparse tensor once that is joined. It is one whose key or field is named
    ``inverse``, or that names every row of a sparse tensor in order of first appearance, in each
    sample, as `voxelize` does. Integers in a tuple that could be either labels or an inverse are
    refused: use a dict.
    """
    if not len(samples):
        raise ValueError("collate: expected at least one sample")
    flat = [pytree.tree_flatten_with_path(sample, is_whole) for sample in samples]
    form = flat[0][1]
    fields = [dict(leaves) for leaves, _ in flat]
    for index, field in enumerate(fields):
        if field.keys() != fields[0].keys():
            raise ValueError(
                f"collate: sample 0 has {_names(fields[0])}, sample {index} has {_names(field)}"
            )
    columns = {path: [field[path] for field in fields] for path in fields[0]}
    joined = [_join(path, columns) for path in columns]
    return pytree.tree_unflatten(joined, form)


def _names(field: Mapping[Any, Any]) -> list[str]:
    return [f"sample{pytree.keystr(path)}" for path in field]


def _join(path: Any, columns: _Columns) -> Any:
    column = columns[path]
    if is_sparse(column[0]):
        return _stack(column)
    if not isinstance(column[0], Tensor | np.ndarray | np.number | int | float):
        return column
    parts = [torch.as_tensor(value) for value in column]
    if (voxels := _indexed(path, parts, columns)) is not None:
        starts = itertools.accumulate(map(len, voxels), initial=0)
        parts = [_shifted(part, start) for part, start in zip(parts, starts, strict=False)]
    return torch.cat([torch.atleast_1d(part) for part in parts])


def _shifted(rows: Tensor, start: int) -> Tensor:
    """A small type could not hold the result, and a negative row stands for none."""
    rows = rows if rows.dtype in (torch.int32, torch.int64) else rows.long()
    return torch.where(rows >= 0, rows + start, rows)


def _indexed(path: Any, parts: list[Tensor], columns: _Columns) -> list[SparseTensor] | None:
    """The sparse tensors whose rows ``parts`` name, if they are an inverse map."""
    if parts[0].is_floating_point() or parts[0].dtype is torch.bool:
        return None
    paths = list(columns)

    def distance(other: Any) -> tuple[int, bool, int]:
        """A tensor in the same container is nearest, and there the last one before."""
        shared = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, path, other)))
        apart = paths.index(other) - paths.index(path)
        return -shared, apart > 0, abs(apart)

    nearest = [columns[each] for each in sorted(paths, key=distance) if is_sparse(columns[each][0])]
    covered = [voxels for voxels in nearest if all(map(_covers, parts, voxels))]
    if pytree.keystr(path[-1:]) in (".inverse", "['inverse']"):
        return next(iter(covered + nearest), None)
    if covered and all(map(_is_in_order, parts)):
        return covered[0]
    if covered and isinstance(path[-1], pytree.SequenceKey):
        raise ValueError(
            f"collate: sample{pytree.keystr(path)} could be labels or an inverse map. Return a "
            "dict, with an inverse map under the key 'inverse'"
        )
    return None


def _covers(rows: Tensor, x: SparseTensor) -> bool:
    if rows.ndim != 1 or len(rows) < len(x) or not len(rows):
        return rows.shape == (len(x),)
    least, most = map(int, rows.long().aminmax())
    if least < -1 or most != len(x) - 1:  # -1 is a point that has no voxel
        return False
    return bool((rows.long() + 1).bincount()[1:].all())


def _is_in_order(rows: Tensor) -> bool:
    """Whether each number first appears after the one below it."""
    highest = rows.long().cummax(0).values
    return bool((highest.diff(prepend=highest.new_full((1,), -1)) <= 1).all())


def _stack(tensors: list[SparseTensor]) -> SparseTensor:
    def form(x: SparseTensor) -> str:
        shape = "" if x.grid.shape is None else f" in the shape {x.grid.shape}"
        sites = f"at stride {x.stride}{shape} on {x.device}"
        return f"{x.features.shape[1]} channels of {x.dtype} {sites}"

    coords, batch_size = [], 0
    for index, x in enumerate(tensors):
        if form(x) != form(tensors[0]):
            raise ValueError(
                f"collate: sample 0 has {form(tensors[0])}, sample {index} has {form(x)}"
            )
        coords.append(x.coords + torch.tensor([batch_size] + [0] * len(x.stride), device=x.device))
        batch_size += max(x.batch_size, 1)
    sites = Sites(checks.to_int32("collate: coords", torch.cat(coords)))
    grid = Grid._of(sites, tensors[0].stride, batch_size, None, tensors[0]._grid._shape)
    return on_grid(torch.cat([x.features for x in tensors]), grid)
