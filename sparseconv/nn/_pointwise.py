"""Layers that leave the sites as they are."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from sparseconv.backends.torch_internals import weight_and_bias
from sparseconv.functional import convolution, normalisation, pointwise
from sparseconv.tensor.operations import check_bias
from sparseconv.tensor.sparse_tensor import SparseTensor, on_grid, require_sparse

_SETTINGS = "num_features", "eps", "momentum", "affine", "track_running_stats", "process_group"
_TENSORS = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"


class HoldsNorm(nn.Module):
    """The settings of ``bn`` are read and assigned through this layer too."""

    bn: Any
    _forwarded: tuple[str, ...] = _SETTINGS

    def __getattr__(self, name: str) -> Any:
        return getattr(self.bn, name) if name in self._forwarded else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._forwarded and "bn" in vars(self).get("_modules", ()):
            setattr(self.bn, name, value)
        if name not in self._forwarded or "bn" not in self._modules or name in vars(self):
            super().__setattr__(name, value)


class BatchNorm(HoldsNorm):
    """Batch norm over all sites of all samples.

    Its state is in ``bn``, a `torch.nn.BatchNorm1d`, where torch's own tools look for it.
    """

    _forwarded = _SETTINGS + _TENSORS
    _kind: type[nn.BatchNorm1d] = nn.BatchNorm1d

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.bn = self._kind(
            num_features, eps, momentum, affine, track_running_stats, device, dtype
        )

    def forward(self, x: SparseTensor) -> SparseTensor:
        require_sparse("BatchNorm", x)
        return on_grid(normalisation.batch_norm(x._operand(), self._modules["bn"]), x._grid)


class ReLU(nn.ReLU):
    """`torch.nn.ReLU` on the features."""

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        require_sparse("ReLU", x)
        return on_grid(pointwise.relu(x._operand(), self.inplace), x._grid)


class Linear(nn.Linear):
    """`torch.nn.Linear` on the features."""

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        require_sparse("Linear", x)
        return on_grid(linear("Linear", x._operand(), self), x._grid)


def linear(op: str, feats: Any, layer: nn.Linear) -> Any:
    """What torch's ``layer`` computes, with our checks."""
    weight, bias = weight_and_bias(layer)
    outputs, inputs = weight.shape
    if bias is not None:
        check_bias(op, bias, weight, outputs)
    return pointwise.linear(convolution.operand(op, feats, weight, inputs), weight, bias)
