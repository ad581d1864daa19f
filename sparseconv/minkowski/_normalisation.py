"""Batch and instance norm."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from sparseconv.functional import normalisation, sample_norm
from sparseconv.functional.recording import computed
from sparseconv.minkowski._base import Tensor
from sparseconv.minkowski._common import MinkowskiModuleBase, Operation, require
from sparseconv.minkowski._enums import PoolingMode
from sparseconv.minkowski._key import CoordinateMapKey
from sparseconv.minkowski._manager import CoordinateManager
from sparseconv.minkowski._tensors import SparseTensor, on_map, tensor_on
from sparseconv.nn._pointwise import HoldsNorm
from sparseconv.tensor.sparse_tensor import on_grid


class MinkowskiBatchNorm(HoldsNorm):
    """Applies ``bn``, a `torch.nn.BatchNorm1d`, to the features of a tensor or a field."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: Tensor) -> Tensor:
        bn: Any = self._modules["bn"]
        if not isinstance(input, SparseTensor):
            require(f"{type(self).__name__}: the input", input, Tensor)
            return input._with(normalisation.apply(bn, input._F))
        x = input._x
        x = on_grid(normalisation.apply(bn, x._operand()), x._grid)
        return on_map(x, input.coordinate_map_key, input._manager)


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    """Batch norm over all processes. ``bn`` is torch's `SyncBatchNorm`, run by our own code."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
    ) -> None:
        nn.Module.__init__(self)
        settings = eps, momentum, affine, track_running_stats, process_group
        self.bn = nn.SyncBatchNorm(num_features, *settings)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """``module``, with each `MinkowskiBatchNorm` replaced. They keep their parameters."""
        if not isinstance(module, MinkowskiBatchNorm):
            for name, child in module.named_children():
                module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
            return module
        converted = MinkowskiSyncBatchNorm(1).train(module.training)
        converted.bn = nn.SyncBatchNorm.convert_sync_batchnorm(module.bn, process_group)
        return converted


def _instance_norm(x: Tensor, eps: float, weight: Any = None, bias: Any = None) -> Tensor:
    manager, key, feats = x._manager, x.coordinate_key, computed(x._F)
    channels = feats.shape[1] if weight is None or weight.numel() == 1 else weight.shape[-1]
    sample_norm.check("instance norm", feats, channels, weight)
    samples = manager._membership(key, manager._origin(manager._samples(key)))
    return x._with(sample_norm.group_norm(feats, samples, channels, eps, weight, bias))


class _InstanceNorm(MinkowskiModuleBase):
    """Normalises each channel of each sample. ``weight`` and ``bias`` are [1, C] or [1, 1]."""

    eps: float

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        require(f"{type(self).__name__}: the input", input, Tensor)
        return _instance_norm(input, self.eps, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"nchannels={self.num_features}"


class MinkowskiInstanceNorm(_InstanceNorm):
    eps = 1e-8

    def __init__(self, num_features: int) -> None:
        super().__init__(num_features)
        self.inst_norm = MinkowskiInstanceNormFunction


class MinkowskiStableInstanceNorm(_InstanceNorm):
    eps = 1e-6


class MinkowskiInstanceNormFunction(Operation):
    @classmethod
    def apply(
        cls,
        in_feat: torch.Tensor,
        in_coords_key: CoordinateMapKey,
        glob_coords_key: CoordinateMapKey | None = None,
        coords_manager: CoordinateManager | None = None,
        gpooling_mode: PoolingMode = PoolingMode.GLOBAL_AVG_POOLING_KERNEL,
    ) -> torch.Tensor:
        if not gpooling_mode.name.startswith("GLOBAL_AVG"):
            raise ValueError(f"instance norm needs a global average, got {gpooling_mode.name}")
        x = tensor_on(in_feat, in_coords_key, coords_manager)
        x._manager._report(glob_coords_key, x._manager._origin(x._manager._samples(in_coords_key)))
        return _instance_norm(x, MinkowskiInstanceNorm.eps)._F
