"""Shape completion by generating and pruning voxels (Gwak, Choy and Savarese, ECCV 2020)."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sparseconv.geometry.grid import Grid
from sparseconv.models._blocks import ResidualBlock
from sparseconv.nn import BatchNorm, Conv3d, ConvNormAct, ConvTranspose3d, Linear, ReLU
from sparseconv.tensor.sparse_tensor import SparseTensor, grid_of, prune, require_sparse


class Completion(NamedTuple):
    """The completed ``shape``, and the logit of each voxel that was proposed, coarsest first."""

    shape: SparseTensor
    logits: list[SparseTensor]

    def loss(self, target: SparseTensor | Grid) -> Tensor:
        """The binary cross-entropy against the true shape's voxels, averaged over the levels."""
        total = self.logits[0].features.new_zeros((), dtype=torch.float32)
        for logits in self.logits:
            values = logits.features[:, 0].to(torch.promote_types(logits.dtype, total.dtype))
            truth = logits.grid.holds(grid_of("loss", target, "target")).to(values.dtype)
            losses = nn.functional.binary_cross_entropy_with_logits(values, truth, reduction="sum")
            total = total + losses / max(len(values), 1)
        return total / len(self.logits)


class CompletionNet(nn.Module):
    """A U-Net whose decoder splits each voxel in eight, and keeps those it takes for occupied.

    ``planes`` has the width of each level, finest first. The coarsest grows by one voxel on every
    side, so the shape can reach ``2 ** (len(planes) - 1)`` voxels or more beyond its input.
    """

    def __init__(self, in_channels: int, planes: Sequence[int] = (16, 32, 64, 128, 256)) -> None:
        super().__init__()
        if len(planes) < 2:
            raise ValueError(f"planes must have two or more widths, got {planes}")
        steps, last = list(itertools.pairwise(planes)), planes[-1]
        self.stem = ConvNormAct(in_channels, planes[0], 3)
        self.encoders = nn.ModuleList(
            nn.Sequential(ConvNormAct(fine, coarse, 2, 2), ConvNormAct(coarse, coarse, 3))
            for fine, coarse in steps
        )
        self.grow = _unit(Conv3d(last, last, 3, bias=False, expand=True))
        self.ups = nn.ModuleList(
            _unit(ConvTranspose3d(coarse, fine, 2, 2, bias=False, expand=True))
            for fine, coarse in reversed(steps)
        )
        self.decoders = nn.ModuleList(ResidualBlock(width, width, False) for width in planes[::-1])
        self.heads = nn.ModuleList(Linear(width, 1) for width in planes[::-1])

    def forward(self, x: SparseTensor, target: SparseTensor | Grid | None = None) -> Completion:
        """In training, the voxels of ``target`` are kept too, so that every level has some."""
        require_sparse(type(self).__name__, x)
        skips = [self.stem(x)]
        for encoder in self.encoders:
            skips.append(encoder(skips[-1]))
        x, logits = skips[-1], []
        for up, decoder, head in zip(
            [self.grow, *self.ups], self.decoders, self.heads, strict=True
        ):
            x = decoder(up(x) + skips.pop())
            logits.append(head(x))
            keep = logits[-1].features[:, 0] > 0
            if target is not None and self.training:
                keep |= x.grid.holds(grid_of("CompletionNet", target, "target"))
            x = prune(x, keep)
        return Completion(x, logits)


def _unit(conv: Conv3d | ConvTranspose3d) -> nn.Sequential:
    return nn.Sequential(conv, BatchNorm(conv.out_channels), ReLU())
