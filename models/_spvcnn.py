"""Sparse point-voxel convolution (Tang, Liu, Zhao, Lin, Lin, Wang and Han, ECCV 2020)."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from sparseconv.functional import normalisation
from sparseconv.functional.recording import computed
from sparseconv.models._blocks import stage
from sparseconv.nn import ConvNormAct, Dropout
from sparseconv.tensor.sparse_tensor import SparseTensor, cat, require_sparse
from sparseconv.tensor.voxelize import Array, interpolate, voxelize

_LEVELS = 4


class SPVCNN(nn.Module):
    """A residual U-Net of four levels, beside a branch that keeps a row for each point.

    The two meet at the bottom, halfway up and at the end. ``planes`` has the width of the stem, of
    four stages down and of four stages up, and each stage has ``depth`` blocks. The paper trains
    with ``dropout=0.3``.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        planes: Sequence[int] = (32, 32, 64, 128, 256, 256, 128, 96, 96),
        depth: int = 2,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if len(planes) != 2 * _LEVELS + 1 or depth < 1:
            raise ValueError(
                f"expected {2 * _LEVELS + 1} planes and a depth of 1 or more, "
                f"got {len(planes)} and {depth}"
            )
        width = planes[0]
        self.stem = nn.Sequential(ConvNormAct(in_channels, width, 3), ConvNormAct(width, width, 3))
        self.encoders, self.ups, self.decoders = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for fine, coarse in itertools.pairwise(planes[: _LEVELS + 1]):
            down = ConvNormAct(fine, fine, 2, 2)
            self.encoders.append(nn.Sequential(down, stage(fine, coarse, depth, False)[0]))
        for level in range(_LEVELS):
            coarse, fine, skip = *planes[_LEVELS + level :][:2], planes[_LEVELS - 1 - level]
            self.ups.append(ConvNormAct(coarse, fine, 2, 2, transposed=True))
            self.decoders.append(stage(fine + skip, fine, depth, False)[0])
        met = [planes[index] for index in (0, _LEVELS, _LEVELS + 2, 2 * _LEVELS)]
        self.branch = nn.ModuleList(map(_PointLayer, met, met[1:]))
        self.dropout, self.head = Dropout(dropout), nn.Linear(planes[-1], num_classes)

    def forward(
        self,
        x: SparseTensor,
        points: Array | None = None,
        voxel_size: float | Sequence[float] | None = None,
        *,
        batch: Array | None = None,
    ) -> Any:
        """A sparse tensor of logits at the sites of ``x``, whose centres stand for the points.

        Given the ``points``, ``voxel_size`` and ``batch`` that ``x`` was voxelised from, it gives
        logits [P, num_classes] for those instead.
        """
        require_sparse("SPVCNN", x)
        if (points is None) != (voxel_size is None) or (points is None and batch is not None):
            raise TypeError("SPVCNN: points and voxel_size go together, and batch needs both")
        x._stride_ahead(_LEVELS)
        stem, at_sites = self.stem(x), points is None
        if points is None or voxel_size is None:
            coords, voxel_size = stem.coords, 2.0  # in half voxels, the centres are integers
            points = 2 * coords[:, 1:].long() + coords.new_tensor(x.stride)
            batch = coords[:, 0]

        def to_points(y: SparseTensor) -> Tensor:
            if at_sites and y.stride == x.stride:
                return y.features
            return interpolate(y, points, voxel_size, batch=batch)

        def to_voxels(feats: Tensor, y: SparseTensor) -> SparseTensor:
            if at_sites and y.stride == x.stride:
                return y.with_features(feats)
            return voxelize(points, feats, voxel_size, batch=batch, onto=y).tensor

        feats, skips = to_points(stem), []
        y = to_voxels(feats, stem)
        for encoder in self.encoders:
            skips.append(y)
            y = encoder(y)
        for level, (up, decoder) in enumerate(zip(self.ups, self.decoders, strict=True)):
            if level % 2 == 0:
                feats = to_points(y) + self.branch[level // 2](feats)
                y = self.dropout(to_voxels(feats, y))
            y = decoder(cat([up(y), skips.pop()]))
        logits = self.head(to_points(y) + self.branch[-1](feats))
        return y.with_features(logits) if at_sites else logits


class _PointLayer(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(in_channels, out_channels), nn.BatchNorm1d(out_channels)

    def forward(self, feats: Tensor) -> Tensor:
        # torch's own norm would refuse a single point.
        return normalisation.apply(self.norm, computed(self.linear(feats))).relu()
