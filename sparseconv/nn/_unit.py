"""A convolution, its batch norm, a residual and a ReLU, as one layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparseconv.backends.checks import PerAxis
from sparseconv.backends.contract import Epilogue
from sparseconv.backends.torch_internals import hooked
from sparseconv.functional.normalisation import convolve_and_norm, train_in_series
from sparseconv.geometry.grid import Grid
from sparseconv.nn._convolution import Conv, Convolution, ConvTranspose
from sparseconv.nn._pointwise import BatchNorm
from sparseconv.tensor.sparse_tensor import SparseTensor, aligned, on_grid, require_sparse


class ConvNormAct(nn.Module):
    """``relu(norm(conv(x)) + residual)``, in as few passes over the features as it can.

    In eval mode without gradients it is one kernel. A part that has hooks, or that was replaced
    by another kind of module, is called as usual.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        *,
        dilation: PerAxis = 1,
        transposed: bool = False,
        activation: bool = True,
        dims: int = 3,
    ) -> None:
        super().__init__()
        self.conv: Convolution = (ConvTranspose if transposed else Conv)(
            in_channels, out_channels, kernel_size, stride, dilation=dilation, bias=False, dims=dims
        )
        self.norm = BatchNorm(out_channels)
        self.activation = activation

    def forward(
        self,
        x: SparseTensor,
        onto: SparseTensor | Grid | None = None,
        *,
        residual: SparseTensor | None = None,
    ) -> SparseTensor:
        """``residual`` must have the output's sites and channels."""
        parts: Any = self._modules  # as attributes, they take several times as long
        conv, norm = parts["conv"], parts["norm"]
        if _are_plain(conv, norm):
            feats, weight, bias, kmap, grid = conv._prepare(x, onto)
            added = residual_features(residual, grid, conv.out_channels, feats.dtype)
            bn: Any = norm._modules["bn"]
            relu = self.activation
            return on_grid(convolve_and_norm(feats, weight, bias, kmap, bn, added, relu), grid)
        y: SparseTensor = norm(conv(x, onto))
        added = residual_features(residual, y.grid, y.features.shape[1], y.dtype)
        return on_grid(Epilogue(None, None, added, self.activation).apply(y.features), y.grid)

    def extra_repr(self) -> str:
        return f"activation={self.activation}"


def _are_plain(conv: Convolution, norm: nn.Module) -> bool:
    return (
        type(conv).forward is Convolution.forward
        and type(norm) is BatchNorm
        and conv.groups == 1
        and not (hooked(conv) or hooked(norm))
    )


def in_series(units: Sequence[Any], x: SparseTensor, residual: SparseTensor) -> SparseTensor:
    """Each of the `ConvNormAct` ``units`` in turn, and the last with ``residual``.

    In training, the results between them then take no memory.
    """
    if units[0].training and (y := _fused_series(units, x, residual)) is not None:
        return y
    for unit in units[:-1]:
        x = unit(x)
    return units[-1](x, residual=residual)


def _fused_series(
    units: Sequence[Any], x: SparseTensor, residual: SparseTensor
) -> SparseTensor | None:
    prepared, operands = [], []
    for unit in units:
        if type(unit) is not ConvNormAct or hooked(unit):
            return None
        parts: Any = unit._modules
        conv, norm = parts["conv"], parts["norm"]
        if not _are_plain(conv, norm):
            return None
        feats, weight, bias, kmap, grid = conv._prepare(x)
        operands.append(feats)
        prepared.append((weight, bias, kmap, norm._modules["bn"], unit.activation))
        x = on_grid(feats.new_empty(0, conv.out_channels), grid)  # enough for the next checks
    added = residual_features(residual, grid, conv.out_channels, feats.dtype)
    out = train_in_series(operands[0], prepared, added)
    return None if out is None else on_grid(out, grid)


def residual_features(
    residual: SparseTensor | None, grid: Grid, channels: int, dtype: torch.dtype
) -> Tensor | None:
    if residual is None:
        return None
    require_sparse("ConvNormAct: residual", residual)
    same = residual._grid._store is grid._store
    feats = residual._features if same else aligned("ConvNormAct: residual", residual, grid)
    if feats.shape[1] != channels:
        raise ValueError(
            f"ConvNormAct: the output has {channels} channels, the residual {feats.shape[1]}"
        )
    if feats.dtype is dtype:
        return feats
    if not torch.is_autocast_enabled(feats.device.type):
        raise TypeError(f"ConvNormAct: the output is {dtype}, the residual {feats.dtype}")
    return feats.to(dtype)
