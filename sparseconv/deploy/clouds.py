"""A model's input and its sparse results, whichever front end they are of."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparseconv.backends import checks
from sparseconv.backends.torch_internals import pytree
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.shape import Shape
from sparseconv.minkowski import SparseTensor as MinkowskiTensor
from sparseconv.minkowski._tensors import on_map
from sparseconv.spconv.pytorch import SparseConvTensor
from sparseconv.tensor.sparse_tensor import SparseTensor, is_whole, on_grid


class Cloud(NamedTuple):
    features: Tensor
    coords: Tensor
    stride: tuple[int, ...]
    samples: int | None  # None where only the coordinates say
    shape: tuple[int, ...]  # empty if it has none
    tensor: Any = None  # that these are the parts of


def _leaves(arguments: Any) -> tuple[list[Any], Any]:
    return pytree.tree_flatten(arguments, is_whole)


def cloud_in(op: str, arguments: Any) -> Cloud:
    """Tuples, lists and dicts may hold it. They hold nothing else, since that would be ignored."""
    leaves = _leaves(arguments)[0]
    if len(leaves) == 1 and isinstance(x := leaves[0], SparseConvTensor):
        ones = (1,) * len(x.spatial_shape)
        return _checked(
            op, Cloud(x.features, x.indices, ones, x.batch_size, (*x.spatial_shape,), x)
        )
    if len(leaves) == 1 and isinstance(x := leaves[0], SparseTensor | MinkowskiTensor):
        grid = x.grid if isinstance(x, SparseTensor) else x._x.grid
        sites = grid._sites.coords, grid.stride, grid.batch_size, grid.shape or ()
        return _checked(op, Cloud(x.features, *sites, x))

    tensors = [each for each in leaves if isinstance(each, Tensor)]
    tensors.sort(key=Tensor.is_floating_point, reverse=True)
    sizes = [each for each in leaves if type(each) is int]
    kinds = [each.is_floating_point() for each in tensors]
    if kinds != [True, False] or len(sizes) > 1 or len(leaves) != 2 + len(sizes):
        got = [str(x.dtype) if isinstance(x, Tensor) else type(x).__name__ for x in leaves]
        raise TypeError(
            f"{op}: expected one sparse tensor, or features, integer coordinates and maybe a batch "
            f"size; got {', '.join(got) or 'nothing'}"
        )
    (features, coords), samples = tensors, sizes[0] if sizes else None
    checks.integer_coords(coords)
    return _checked(op, Cloud(features, coords, (1,) * (coords.shape[1] - 1), samples, ()))


def _checked(op: str, cloud: Cloud) -> Cloud:
    features, coords = cloud.features, cloud.coords
    checks.floating(op, features)
    checks.integer_coords(coords)
    if features.ndim != 2 or len(features) != len(coords):
        raise ValueError(
            f"{op}: features must be [{len(coords)}, C] to match coords {list(coords.shape)}, "
            f"got {list(features.shape)}"
        )
    checks.same_device(op, "features are", features, "coords are", coords)
    if cloud.samples is not None:
        checks.positive(f"{op}: the batch size", cloud.samples, 0)
    return cloud


def with_cloud(arguments: Any, cloud: Cloud) -> Any:
    """New containers like ``arguments``, with the parts of ``cloud`` in place of their own."""
    features, coords, stride, samples, shape, _ = cloud

    def replaced(leaf: Any) -> Any:
        if isinstance(leaf, SparseConvTensor):
            x = SparseConvTensor(features, coords, shape, 1)
            x.batch_size = samples or 1
            return x
        if isinstance(leaf, MinkowskiTensor):
            return MinkowskiTensor(features, coords, list(stride))
        if isinstance(leaf, SparseTensor):
            return SparseTensor(features, coords, stride=stride, shape=shape or None)
        if isinstance(leaf, Tensor):
            return features if leaf.is_floating_point() else coords
        return samples

    leaves, structure = _leaves(arguments)
    return pytree.tree_unflatten([*map(replaced, leaves)], structure)


def as_native(op: str, y: Any) -> SparseTensor | None:
    """None unless ``y`` is a sparse tensor."""
    if not isinstance(y, SparseConvTensor):
        return (
            y._x if isinstance(y, MinkowskiTensor) else y if isinstance(y, SparseTensor) else None
        )
    grid, shape = y._located().grid, tuple(y.spatial_shape)
    feats = y._operand_on(op, grid)
    return on_grid(feats, grid if grid.shape == shape else grid._bounded(Shape.of(shape)))


def on_input(features: Tensor, like: Any) -> Any:
    """A tensor of the front end of ``like``, on its very sites."""
    if isinstance(like, SparseConvTensor):
        return like.replace_feature(features)
    return (
        like._with(features) if isinstance(like, MinkowskiTensor) else like.with_features(features)
    )


def on_other(features: Tensor, grid: Grid, like: Any) -> Any:
    """A tensor on ``grid``, of the front end of ``like`` if that can have such a grid."""
    x = on_grid(features, grid)
    if isinstance(like, SparseConvTensor) and grid.shape is not None and max(grid.stride) == 1:
        return SparseConvTensor(features, grid._sites.coords, grid.shape, like.batch_size)
    if isinstance(like, MinkowskiTensor):
        return on_map(x, like._manager._add(grid), like._manager)
    return x


def int32_coords(cloud: Cloud) -> Tensor:
    coords = cloud.coords
    return coords.contiguous() if coords.dtype is torch.int32 else checks.to_int32("coords", coords)
