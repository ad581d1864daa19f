"""torch's activations and dropout, on the features."""

from __future__ import annotations

from typing import Any

from torch import nn

from sparseconv.tensor.sparse_tensor import SparseTensor, on_grid, require_sparse


class _OnFeatures(nn.Module):
    def forward(self, x: Any) -> Any:
        require_sparse(type(self).__name__, x)
        return on_grid(super().forward(x.features), x._grid)


class ELU(_OnFeatures, nn.ELU):
    """`torch.nn.ELU` on the features."""


class GELU(_OnFeatures, nn.GELU):
    """`torch.nn.GELU` on the features."""


class LeakyReLU(_OnFeatures, nn.LeakyReLU):
    """`torch.nn.LeakyReLU` on the features."""


class PReLU(_OnFeatures, nn.PReLU):
    """`torch.nn.PReLU` on the features."""


class SiLU(_OnFeatures, nn.SiLU):
    """`torch.nn.SiLU` on the features."""


class Sigmoid(_OnFeatures, nn.Sigmoid):
    """`torch.nn.Sigmoid` on the features."""


class Tanh(_OnFeatures, nn.Tanh):
    """`torch.nn.Tanh` on the features."""


class Dropout(_OnFeatures, nn.Dropout):
    """`torch.nn.Dropout` on the features."""


class DropPath(nn.Module):
    """Stochastic depth: in training, zeroes each sample with probability ``p``, or each site.

    The others are divided by ``1 - p``.
    """

    def __init__(self, p: float = 0.0, per_site: bool = False) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"DropPath: p must be from 0 to 1, got {p}")
        self.p, self.per_site = p, per_site

    def forward(self, x: SparseTensor) -> SparseTensor:
        require_sparse("DropPath", x)
        if not (self.training and self.p):
            return x
        feats = x.features
        rows = feats.shape[0] if self.per_site else x.batch_size
        gates = nn.functional.dropout(feats.new_ones(rows, 1), self.p)
        return on_grid(feats * gates, x._grid) if self.per_site else x * gates

    def extra_repr(self) -> str:
        return f"p={self.p}" + ", per_site=True" * self.per_site


class Softmax(_OnFeatures, nn.Softmax):
    """The softmax over each site's channels."""

    def __init__(self) -> None:
        super().__init__(dim=1)
