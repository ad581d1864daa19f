"""Norms other than the plain batch norm."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from sparseconv.backends import checks
from sparseconv.functional import pooling, sample_norm
from sparseconv.functional.recording import computed
from sparseconv.functional.sync_norm import SyncBatchNorm1d  # pickles look for it here
from sparseconv.nn._pointwise import BatchNorm
from sparseconv.tensor.sparse_tensor import SparseTensor, on_grid, require_sparse


class SyncBatchNorm(BatchNorm):
    """`BatchNorm` over the sites of all processes in ``process_group``, by default the world.

    `torch.nn.SyncBatchNorm.convert_sync_batchnorm` has the same effect on a whole model.
    """

    _kind = SyncBatchNorm1d

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.bn.process_group = process_group


class GroupNorm(nn.GroupNorm):
    """Normalises each group of channels over the sites of each sample."""

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        return norm_samples(self, self.num_groups, self.num_channels, x)


def norm_samples(layer: Any, groups: int, channels: int, x: SparseTensor) -> SparseTensor:
    """Group norm of each sample, with the ``eps``, ``weight`` and ``bias`` of ``layer``."""
    name = type(layer).__name__
    require_sparse(name, x)
    feats, weight = computed(x._operand()), layer.weight
    sample_norm.check(name, feats, channels, weight)
    samples = pooling.group_matrix(x.coords[:, 0], x.batch_size)
    out = sample_norm.group_norm(feats, samples, groups, layer.eps, weight, layer.bias)
    return on_grid(out, x._grid)


class InstanceNorm(GroupNorm):
    """Normalises each channel over the sites of each sample."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        groups = checks.positive("num_features", num_features)
        super().__init__(groups, num_features, eps, affine, device, dtype)


class LayerNorm(nn.LayerNorm):
    """Normalises the channels of each site, and keeps the type of the features."""

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        require_sparse("LayerNorm", x)
        feats, weight = x.features, self.weight
        if len(self.normalized_shape) != 1:
            raise ValueError(f"LayerNorm: expected one size, got {self.normalized_shape}")
        sample_norm.check("LayerNorm", feats, self.normalized_shape[0], weight)
        with torch.autocast(feats.device.type, enabled=False):
            out = super().forward(feats if weight is None else feats.to(weight.dtype))
        return on_grid(out.to(feats.dtype), x._grid)
