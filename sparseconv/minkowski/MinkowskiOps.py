"""Joining tensors on one map, and conversions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from sparseconv import from_dense
from sparseconv.backends import checks
from sparseconv.minkowski._base import Tensor
from sparseconv.minkowski._common import MinkowskiModuleBase, require
from sparseconv.minkowski._nonlinearity import MinkowskiLinear
from sparseconv.minkowski._tensors import SparseTensor, TensorField, on_map
from sparseconv.tensor import sparse_tensor as native

__all__ = [
    "MinkowskiLinear",
    "MinkowskiStackCat",
    "MinkowskiStackMean",
    "MinkowskiStackSum",
    "MinkowskiStackVar",
    "MinkowskiToDenseTensor",
    "MinkowskiToFeature",
    "MinkowskiToSparseTensor",
    "SparseTensor",
    "TensorField",
    "_sum",
    "cat",
    "dense_coordinates",
    "mean",
    "to_sparse",
    "to_sparse_all",
    "var",
]


def _operands(op: str, arguments: Sequence[Any]) -> Sequence[Any]:
    """Tensors or fields on one map, given one by one or as a list."""
    listed = len(arguments) == 1 and isinstance(arguments[0], list | tuple)
    tensors = arguments[0] if listed else arguments
    if not tensors:
        raise ValueError(f"{op}: expected one or more tensors, got none")
    require(f"{op}: each operand", tensors[0], Tensor)
    for other in tensors[1:]:
        tensors[0]._require_key(op, other)
    return tensors if isinstance(tensors[0], SparseTensor) else [x._averaging() for x in tensors]


def cat(*sparse_tensors: Any) -> Any:
    """Join the channels."""
    tensors = _operands("cat", sparse_tensors)
    first = tensors[0]
    if isinstance(first, SparseTensor):
        return on_map(native.cat([x._x for x in tensors]), first.coordinate_map_key, first._manager)
    return first._with(torch.cat([x._F for x in tensors], 1))


def _sum(*sparse_tensors: Any) -> Any:
    return functools.reduce(operator.add, _operands("sum", sparse_tensors))


def mean(*sparse_tensors: Any) -> Any:
    tensors = _operands("mean", sparse_tensors)
    return _sum(tensors) / len(tensors)


def var(*sparse_tensors: Any) -> Any:
    """The biased variance."""
    tensors = _operands("var", sparse_tensors)
    centre = mean(tensors)
    return mean([(x - centre) ** 2 for x in tensors])


def dense_coordinates(shape: Sequence[int]) -> torch.Tensor:
    """Every site of a tensor [B, C, ...], in row-major order: int32 [N, 1 + D]."""
    if len(shape) < 3:
        raise ValueError(f"shape must be [B, C] and spatial sizes, got {list(shape)}")
    axes = (torch.arange(size, dtype=torch.int32) for size in (shape[0], *shape[2:]))
    return torch.cartesian_prod(*axes)


def to_sparse(
    x: torch.Tensor,
    format: str | None = None,
    coordinates: None = None,
    device: Any = None,
) -> SparseTensor:
    """The sites of ``x`` that have a non-zero channel. ``format`` is like "BCHW" or "BXXC"."""
    checks.tensor("to_sparse: x", x)
    if coordinates is not None:
        raise ValueError("to_sparse finds the coordinates itself; to_sparse_all takes given ones")
    if format is not None:
        if len(format) != x.ndim or format.rfind("B") != 0 or format.count("C") != 1:
            raise ValueError(
                f"format must be B, then one C among {x.ndim - 2} other letters for a tensor "
                f"{list(x.shape)}; got {format!r}"
            )
        x = x.movedim(format.index("C"), 1)
    found = from_dense(x)
    return SparseTensor(found.features, found.coords, device=device)


def to_sparse_all(
    dense_tensor: torch.Tensor, coordinates: torch.Tensor | None = None
) -> SparseTensor:
    """Every site of ``dense_tensor`` [B, C, ...], at `dense_coordinates` by default."""
    checks.tensor("to_sparse_all: dense_tensor", dense_tensor)
    coordinates = dense_coordinates(dense_tensor.shape) if coordinates is None else coordinates
    features = dense_tensor.movedim(1, -1).flatten(0, -2)
    return SparseTensor(features, coordinates, device=dense_tensor.device)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """Voxelizes a field, or converts a dense tensor.

    It does what MinkowskiEngine does, which is not what that documents: zeros are removed only if
    ``remove_zeros`` is true and ``coordinates`` are given.
    """

    def __init__(self, remove_zeros: bool = True, coordinates: torch.Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: TensorField | torch.Tensor) -> SparseTensor:
        require("MinkowskiToSparseTensor: the input", input, TensorField, torch.Tensor)
        if isinstance(input, TensorField):
            return input.sparse()
        if self.coordinates is None or not self.remove_zeros:
            return to_sparse_all(input, self.coordinates)
        return to_sparse(input)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    def __init__(self, shape: torch.Size | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> torch.Tensor:
        require("MinkowskiToDenseTensor: the input", input, SparseTensor)
        return input.dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    def forward(self, x: Tensor) -> torch.Tensor:
        require("MinkowskiToFeature: the input", x, Tensor)
        return x._F


class _Stack(nn.Sequential):
    """Gives the input to each of its modules, and joins their outputs."""

    _join: Any

    def forward(self, x: Tensor) -> Tensor:
        return self._join([module(x) for module in self])


class MinkowskiStackCat(_Stack):
    _join = staticmethod(cat)


class MinkowskiStackSum(_Stack):
    _join = staticmethod(_sum)


class MinkowskiStackMean(_Stack):
    _join = staticmethod(mean)


class MinkowskiStackVar(_Stack):
    _join = staticmethod(var)
