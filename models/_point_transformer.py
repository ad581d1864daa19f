"""Point Transformer V3 (Wu, Jiang, Wang, Liu, Liu, Qiao, Ouyang, He and Zhao, CVPR 2024)."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from sparseconv.backends import checks
from sparseconv.nn import (
    GELU,
    Attention,
    BatchNorm,
    Conv3d,
    DropPath,
    LayerNorm,
    Linear,
    MaxPool3d,
    Unpool3d,
)
from sparseconv.tensor.sparse_tensor import SparseTensor, require_sparse

# Each curve, and then each with x and y exchanged.
_CURVES = [
    {"curve": curve, "axes": axes} for axes in ((0, 1, 2), (1, 0, 2)) for curve in ("z", "hilbert")
]
_MLP_RATIO = 4


class PointTransformerV3(nn.Module):
    """A U-Net of patch attention, which gives ``num_classes`` logits at each input site.

    ``planes`` and ``depths`` have the width and the number of blocks of each encoder level, finest
    first. The decoder has one level fewer. The blocks take four curves in turn; in training,
    ``shuffle`` draws their order anew for each call. ``drop_path`` is the rate of stochastic depth
    in the deepest blocks. The paper trains with ``drop_path=0.3, shuffle=True``.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        planes: Sequence[int] = (32, 64, 128, 256, 512),
        depths: Sequence[int] = (2, 2, 2, 6, 2),
        decoder_planes: Sequence[int] = (64, 64, 128, 256),
        decoder_depths: Sequence[int] = (2, 2, 2, 2),
        head_width: int = 16,
        patch: int = 1024,
        drop_path: float = 0.0,
        shuffle: bool = False,
    ) -> None:
        super().__init__()
        lengths = [len(each) for each in (planes, depths, decoder_planes, decoder_depths)]
        if lengths != [len(planes)] * 2 + [len(planes) - 1] * 2:
            raise ValueError(
                "planes and depths must have one length, and decoder_planes and decoder_depths one "
                f"less; got the lengths {lengths}"
            )
        checks.positive("head_width", head_width)
        if any(width % head_width for width in (*planes, *decoder_planes)):
            raise ValueError(
                f"head_width must divide every width, got {head_width} for {tuple(planes)} and "
                f"{tuple(decoder_planes)}"
            )
        self.shuffle = shuffle

        def stages(widths: Sequence[int], counts: Sequence[int]) -> nn.ModuleList:
            last = max(sum(counts) - 1, 1)
            rates = (drop_path * index / last for index in itertools.count())
            return nn.ModuleList(
                nn.ModuleList(
                    _Block(width, width // head_width, patch, next(rates)) for _ in range(count)
                )
                for width, count in zip(widths, counts, strict=True)
            )

        self.stem = _normalised(planes[0], Conv3d(in_channels, planes[0], 5, bias=False))
        self.downs = nn.ModuleList(
            _normalised(coarse, Linear(fine, coarse), MaxPool3d(2))
            for fine, coarse in itertools.pairwise(planes)
        )
        self.encoders = stages(planes, depths)
        widths = [*decoder_planes, planes[-1]]
        self.ups = nn.ModuleList(
            _Up(widths[level + 1], planes[level], width)
            for level, width in enumerate(decoder_planes)
        )
        self.decoders = stages(decoder_planes, decoder_depths)
        self.head = Linear(widths[0], num_classes)

    def forward(self, x: SparseTensor) -> SparseTensor:
        require_sparse(type(self).__name__, x)
        if len(self.downs):
            x._stride_ahead(len(self.downs))
        turns: Any = range(len(_CURVES))
        if self.shuffle and self.training:
            turns = torch.randperm(len(_CURVES), device="cpu").tolist()
        curves = [_CURVES[turn] for turn in turns]
        x, skips = _through(self.encoders[0], self.stem(x), curves), []
        for down, blocks in zip(self.downs, self.encoders[1:], strict=True):
            skips.append(x)
            x = _through(blocks, down(x), curves)
        for up, blocks in zip(self.ups[::-1], self.decoders[::-1], strict=True):
            x = _through(blocks, up(x, skips.pop()), curves)
        return self.head(x)


def _through(blocks: Any, x: SparseTensor, curves: list[Any]) -> SparseTensor:
    """Each block takes the first of ``curves``, which then goes to the end."""
    for block in blocks:
        x = block(x, **curves[0])
        curves.append(curves.pop(0))
    return x


def _normalised(width: int, *layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(*layers, BatchNorm(width, eps=1e-3), GELU())


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, patch: int, drop_path: float) -> None:
        super().__init__()
        hidden = _MLP_RATIO * width
        self.position = nn.Sequential(
            Conv3d(width, width, 3), Linear(width, width), LayerNorm(width)
        )
        self.norm, self.attention = LayerNorm(width), Attention(width, heads, patch=patch)
        self.mlp = nn.Sequential(
            LayerNorm(width), Linear(width, hidden), GELU(), Linear(hidden, width)
        )
        self.drop = DropPath(drop_path, per_site=True)

    def forward(self, x: SparseTensor, curve: str, axes: Sequence[int]) -> SparseTensor:
        x = x + self.position(x)
        x = x + self.drop(self.attention(self.norm(x), curve=curve, axes=axes))
        return x + self.drop(self.mlp(x))


class _Up(nn.Module):
    def __init__(self, coarse: int, skip: int, width: int) -> None:
        super().__init__()
        self.coarse = _normalised(width, Linear(coarse, width))
        self.skip = _normalised(width, Linear(skip, width))
        self.unpool = Unpool3d(2)

    def forward(self, x: SparseTensor, skip: SparseTensor) -> SparseTensor:
        return self.skip(skip) + self.unpool(self.coarse(x))
