"""torch's activations and dropout, on the features."""

from __future__ import annotations

from typing import Any

from torch import nn

from sparseconv.tensor.sparse_tensor import on_grid, require_sparse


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


class Softmax(_OnFeatures, nn.Softmax):
    """The softmax over each site's channels."""

    def __init__(self) -> None:
        super().__init__(dim=1)
