"""A sample's row, as global pooling makes it, at each of the sample's voxels or points."""

from __future__ import annotations

import torch
from torch import nn

from sparseconv.backends import checks
from sparseconv.geometry.grid import Grid
from sparseconv.minkowski._base import Tensor
from sparseconv.minkowski._common import MinkowskiModuleBase, Operation, require
from sparseconv.minkowski._enums import BroadcastMode
from sparseconv.minkowski._key import CoordinateMapKey
from sparseconv.minkowski._manager import CoordinateManager
from sparseconv.minkowski._tensors import SparseTensor, from_arguments, tensor_on
from sparseconv.tensor import sampling


def _at_origin(summary: SparseTensor) -> Grid:
    """The summary's sites, moved to where global pooling puts them."""
    whole = (0,) * summary.D
    origins, repeats = sampling.merge_sites(sampling.cells_of(summary._x.coords, whole), whole)
    if repeats is not None:
        raise ValueError(
            f"broadcast: expected one site a sample, got {len(summary)} for {len(origins)} samples"
        )
    return origins


def _copies(x: Tensor, summary: SparseTensor) -> torch.Tensor:
    require("broadcast: the input", x, Tensor)
    require("broadcast: input_glob", summary, SparseTensor)
    checks.same_device("broadcast", "the input is", x._F, "input_glob is", summary._F)
    manager = x._manager
    if summary._manager is manager and not any(summary.tensor_stride):
        matrix = manager._membership(x.coordinate_key, summary.coordinate_map_key)
    else:
        matrix = sampling.sample_membership(_at_origin(summary), manager._rows(x.coordinate_key))
    return sampling.copy_rows(summary._F, matrix)


def _combine(x: Tensor, summary: SparseTensor, mode: BroadcastMode) -> Tensor:
    require("operation_type", mode, BroadcastMode)
    copies, own = _copies(x, summary), x._F
    if copies.shape[1] != own.shape[1]:
        raise ValueError(
            f"broadcast: the input has {own.shape[1]} channels, input_glob {copies.shape[1]}"
        )
    return x._with(own + copies if mode == BroadcastMode.ELEMENTWISE_ADDITON else own * copies)


class MinkowskiBroadcastBase(MinkowskiModuleBase):
    def __init__(self, operation_type: BroadcastMode) -> None:
        super().__init__()
        self.operation_type, self.broadcast = operation_type, MinkowskiBroadcastFunction

    def forward(self, input: Tensor, input_glob: SparseTensor) -> Tensor:
        return _combine(input, input_glob, self.operation_type)


class MinkowskiBroadcastAddition(MinkowskiBroadcastBase):
    def __init__(self) -> None:
        super().__init__(BroadcastMode.ELEMENTWISE_ADDITON)


class MinkowskiBroadcastMultiplication(MinkowskiBroadcastBase):
    def __init__(self) -> None:
        super().__init__(BroadcastMode.ELEMENTWISE_MULTIPLICATION)


class MinkowskiBroadcast(nn.Module):
    """Replaces the input's features."""

    def forward(self, input: Tensor, input_glob: SparseTensor) -> Tensor:
        copies = _copies(input, input_glob)
        return input._with(copies)


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    """Appends to the input's channels."""

    def forward(self, input: Tensor, input_glob: SparseTensor) -> Tensor:
        copies = _copies(input, input_glob)
        return input._with(torch.cat([input._F, copies], 1))


class MinkowskiBroadcastFunction(Operation):
    @classmethod
    def apply(
        cls,
        input_features: torch.Tensor,
        input_features_global: torch.Tensor,
        operation_type: BroadcastMode,
        in_coords_key: CoordinateMapKey,
        glob_coords_key: CoordinateMapKey,
        coords_manager: CoordinateManager,
    ) -> torch.Tensor:
        x = tensor_on(input_features, in_coords_key, coords_manager)
        summary = from_arguments(input_features_global, glob_coords_key, coords_manager)
        return _combine(x, summary, operation_type)._F
