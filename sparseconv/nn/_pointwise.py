"""Layers that leave the sites as they are."""

from __future__ import annotations

from typing import Any

from torch import nn

from sparseconv.functional import convolution, normalisation
from sparseconv.tensor.sparse_tensor import SparseTensor, on_grid, require_sparse


def _of_bn(name: str) -> Any:
    return property(lambda self: getattr(self.bn, name), doc=f"``bn.{name}``.")


class BatchNorm(nn.Module):
    """Batch norm over all sites of all samples.

    Its state is in ``bn``, a `torch.nn.BatchNorm1d`, where torch's own tools look for it.
    """

    weight, bias = _of_bn("weight"), _of_bn("bias")
    running_mean, running_var = _of_bn("running_mean"), _of_bn("running_var")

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

    def forward(self, x: SparseTensor) -> SparseTensor:
        require_sparse("BatchNorm", x)
        return on_grid(normalisation.batch_norm(x.features, self.bn), x._grid)


class ReLU(nn.ReLU):
    """`torch.nn.ReLU` on the features."""

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        require_sparse("ReLU", x)
        return on_grid(super().forward(x.features), x._grid)


class Linear(nn.Linear):
    """`torch.nn.Linear` on the features."""

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        require_sparse("Linear", x)
        feats = convolution.operand("Linear", x.features, self.weight, self.in_features)
        return on_grid(super().forward(feats), x._grid)
