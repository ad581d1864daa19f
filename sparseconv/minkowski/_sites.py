"""Pruning, union and interpolation."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from sparseconv.backends import checks
from sparseconv.minkowski._common import MinkowskiModuleBase, Operation, require
from sparseconv.minkowski._key import CoordinateMapKey
from sparseconv.minkowski._manager import CoordinateManager
from sparseconv.minkowski._tensors import SparseTensor, from_arguments, in_manager, on_map
from sparseconv.tensor.sparse_tensor import placed, prune


def _prune(x: SparseTensor, mask: torch.Tensor) -> SparseTensor:
    require("pruning: the input", x, SparseTensor)
    checks.tensor("mask", mask)
    # MinkowskiEngine takes bytes as well, and code for it often leaves the mask on the CPU.
    mask = (mask.bool() if mask.dtype is torch.uint8 else mask).to(x.device)
    manager, kept = x._manager, prune(x._x, mask)
    key = manager._add_labelled(kept.grid, manager._samples(x.coordinate_map_key), "pruned")
    return on_map(kept, key, manager)


def _union(inputs: Sequence[SparseTensor]) -> SparseTensor:
    if len(inputs) < 2:
        raise ValueError(f"a union needs two or more tensors, got {len(inputs)}")
    for x in inputs:
        require("union: each input", x, SparseTensor)
        inputs[0]._shares_key("union", x)
    channels, manager = [x._F.shape[1] for x in inputs], inputs[0]._manager
    if len(set(channels)) > 1:
        raise ValueError(f"union: the inputs must have the same channels, got {channels}")
    key, rows = manager._union([x.coordinate_map_key for x in inputs])
    terms = (placed(x._F, at, manager._grid(key)) for x, at in zip(inputs, rows, strict=True))
    return in_manager(functools.reduce(operator.add, terms), key, manager)


class MinkowskiPruning(MinkowskiModuleBase):
    """Keeps the rows where ``mask`` [N] is true, in their order."""

    def __init__(self) -> None:
        super().__init__()
        self.pruning = MinkowskiPruningFunction

    def forward(self, input: SparseTensor, mask: torch.Tensor) -> SparseTensor:
        return _prune(input, mask)


class MinkowskiUnion(MinkowskiModuleBase):
    """The sum on the union of the sites."""

    def __init__(self) -> None:
        super().__init__()
        self.union = MinkowskiUnionFunction

    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        return _union(inputs)


class MinkowskiInterpolation(MinkowskiModuleBase):
    """`SparseTensor.features_at_coordinates`, with the (site, query) pairs and their weights."""

    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights
        self.interp = MinkowskiInterpolationFunction

    def forward(self, input: SparseTensor, tfield: torch.Tensor) -> Any:
        require("interpolation: the input", input, SparseTensor)
        out = input.features_at_coordinates(tfield)
        if not self.return_kernel_map and not self.return_weights:
            return out
        *pairs, weights = input._manager.interpolation_map_weight(input.coordinate_map_key, tfield)
        if not self.return_weights:
            return out, tuple(pairs)
        return (out, tuple(pairs), weights) if self.return_kernel_map else (out, weights)


class MinkowskiPruningFunction(Operation):
    @classmethod
    def apply(
        cls,
        in_feat: torch.Tensor,
        mask: torch.Tensor,
        in_coords_key: CoordinateMapKey,
        out_coords_key: CoordinateMapKey | None = None,
        coords_manager: CoordinateManager | None = None,
    ) -> torch.Tensor:
        y = _prune(from_arguments(in_feat, in_coords_key, coords_manager), mask)
        y._manager._report(out_coords_key, y.coordinate_map_key)
        return y._F


class MinkowskiUnionFunction(Operation):
    @classmethod
    def apply(
        cls,
        in_coords_keys: Sequence[CoordinateMapKey],
        out_coords_key: CoordinateMapKey | None,
        coordinate_manager: CoordinateManager,
        *in_feats: torch.Tensor,
    ) -> torch.Tensor:
        if len(in_feats) != len(in_coords_keys):
            raise ValueError(f"union: {len(in_coords_keys)} keys, but {len(in_feats)} matrices")
        pairs = zip(in_feats, in_coords_keys, strict=True)
        y = _union([from_arguments(*pair, coordinate_manager) for pair in pairs])
        y._manager._report(out_coords_key, y.coordinate_map_key)
        return y._F


class MinkowskiInterpolationFunction(Operation):
    @classmethod
    def apply(
        cls,
        input_features: torch.Tensor,
        tfield: torch.Tensor,
        in_coordinate_map_key: CoordinateMapKey,
        coordinate_manager: CoordinateManager | None = None,
    ) -> tuple[torch.Tensor, ...]:
        """The features, then the sites, queries and weights."""
        x = from_arguments(input_features, in_coordinate_map_key, coordinate_manager)
        entries = x._manager.interpolation_map_weight(in_coordinate_map_key, tfield)
        return x.features_at_coordinates(tfield), *entries
