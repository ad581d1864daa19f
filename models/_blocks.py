"""Residual blocks (He, Zhang, Ren and Sun, CVPR 2016)."""

from __future__ import annotations

from typing import Any

from torch import nn

from sparseconv.nn import ConvNormAct
from sparseconv.nn._unit import in_series
from sparseconv.tensor.sparse_tensor import SparseTensor


class ResidualBlock(nn.Module):
    """Two 3x3x3 convolutions, or as a bottleneck one between two pointwise ones.

    The first 3x3x3 one has the ``stride``.
    """

    def __init__(self, in_channels: int, planes: int, bottleneck: bool, stride: int = 1) -> None:
        super().__init__()
        self.out_channels = 4 * planes if bottleneck else planes
        self.first = ConvNormAct(in_channels, planes, *((1, 1) if bottleneck else (3, stride)))
        self.middle = ConvNormAct(planes, planes, 3, stride) if bottleneck else None
        self.last = ConvNormAct(planes, self.out_channels, 1 if bottleneck else 3)
        self.shortcut = None
        if in_channels != self.out_channels or stride > 1:
            # With a stride, a kernel of size 1 would miss each voxel that is not its cell's first.
            self.shortcut = ConvNormAct(
                in_channels, self.out_channels, stride, stride, activation=False
            )

    def forward(self, x: SparseTensor) -> SparseTensor:
        parts: Any = self._modules  # as attributes, they take several times as long
        units = [parts[name] for name in ("first", "middle", "last") if name in parts]
        return in_series(units, x, parts["shortcut"](x) if "shortcut" in parts else x)


def stage(
    width: int, planes: int, depth: int, bottleneck: bool, stride: int = 1
) -> tuple[nn.Sequential, int]:
    """``depth`` blocks on ``width`` channels, the first with ``stride``, and their width."""
    blocks = []
    for index in range(depth):
        blocks.append(ResidualBlock(width, planes, bottleneck, 1 if index else stride))
        width = blocks[-1].out_channels
    return nn.Sequential(*blocks), width
