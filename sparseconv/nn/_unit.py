"""A convolution, its batch norm, a residual and a ReLU, as one layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from sparseconv import backends
from sparseconv.backends.checks import PerAxis
from sparseconv.backends.contract import Epilogue
from sparseconv.backends.torch_internals import hooked
from sparseconv.functional import batch_statistics, normalisation, pointwise, recording
from sparseconv.functional.batch_statistics import Stage
from sparseconv.functional.recording import Operand, computed
from sparseconv.functional.unit import unit
from sparseconv.geometry.grid import Grid
from sparseconv.nn._convolution import Conv, Convolution, ConvTranspose
from sparseconv.nn._kernel import Kernel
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
        kernel_size: PerAxis | Kernel,
        stride: PerAxis = 1,
        *,
        padding: PerAxis | None = None,
        dilation: PerAxis = 1,
        groups: int = 1,
        transposed: bool = False,
        expand: bool = False,
        activation: bool = True,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        dims: int = 3,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.conv: Convolution = (ConvTranspose if transposed else Conv)(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            bias=False,
            expand=expand,
            dims=dims,
            device=device,
            dtype=dtype,
        )
        self.norm = BatchNorm(out_channels, eps, momentum, device=device, dtype=dtype)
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
        if not _are_plain(conv, norm):
            y = norm(conv(x, onto))
            return self._finished(y._operand(), y._grid, residual)
        bn, (inputs, outputs) = norm._modules["bn"], conv._grids(x, onto)
        feats, weight, bias = conv._operands(x._operand())
        if (recorder := recording.current()) is not None:  # whose passes fuse the steps again
            route = conv._geometry, inputs, outputs, conv.groups, False
            if (sums := recorder.convolve(feats, weight, bias, *route)) is not None:
                return self._recorded(recorder, sums, bn, residual)
        feats, kmap = computed(feats), conv._geometry.kernel_map(inputs, outputs)
        added = computed(_residual(residual, outputs, conv.out_channels, feats.dtype))
        if not normalisation.is_plain(bn):
            sums = unit(feats, weight, kmap, conv.groups, Epilogue(bias))
            return on_grid(normalisation.batch_norm(sums, bn, added, self.activation), outputs)
        state, tracking = normalisation.state_of(bn, feats, conv.out_channels)
        epilogue = Epilogue(bias, state, added, self.activation)
        return on_grid(unit(feats, weight, kmap, conv.groups, epilogue, tracking), outputs)

    def _recorded(
        self, recorder: Any, sums: Operand, bn: Any, residual: SparseTensor | None
    ) -> SparseTensor:
        """Nothing else has ``sums``, so each step can take their place."""
        grid = sums.grid
        if not normalisation.is_plain(bn) or recorder.batch_norm(sums, bn, True) is None:
            return self._finished(normalisation.batch_norm(sums, bn), grid, residual)
        if residual is not None:
            return self._finished(sums, grid, residual)
        if self.activation:
            recorder.activate(sums, "relu", 0.0, True)
        return on_grid(sums, grid)

    def _finished(self, feats: Operand, grid: Grid, residual: SparseTensor | None) -> SparseTensor:
        if residual is not None:
            feats = pointwise.add(feats, _residual(residual, grid, feats.shape[1], feats.dtype))
        return on_grid(pointwise.relu(feats) if self.activation else feats, grid)

    def extra_repr(self) -> str:
        return f"activation={self.activation}"


def _are_plain(conv: Convolution, norm: nn.Module) -> bool:
    return (
        type(conv).forward is Convolution.forward
        and type(norm) is BatchNorm
        and not (hooked(conv) or hooked(norm))
    )


def in_series(units: Sequence[Any], x: SparseTensor, residual: SparseTensor) -> SparseTensor:
    """Each of the `ConvNormAct` ``units`` in turn, and the last with ``residual``.

    In training, the results between them then take no memory.
    """
    if units[0].training and (y := _fused_series(units, x, residual)) is not None:
        return y
    for layer in units[:-1]:
        x = layer(x)
    return units[-1](x, residual=residual)


def _fused_series(
    units: Sequence[Any], x: SparseTensor, residual: SparseTensor
) -> SparseTensor | None:
    if recording.current() is not None:
        return None
    stages: list[Stage] = []
    first: Any = None
    for layer in units:
        if type(layer) is not ConvNormAct or hooked(layer):
            return None
        parts: Any = layer._modules
        conv, norm = parts["conv"], parts["norm"]
        if not _are_plain(conv, norm) or not normalisation.is_plain(bn := norm._modules["bn"]):
            return None
        inputs, outputs = conv._grids(x, None)
        feats, weight, bias = conv._operands(computed(x._operand()))
        state, tracking = normalisation.state_of(bn, feats, conv.out_channels)
        if bias is not None or tracking is None:
            return None
        first, kmap = feats if first is None else first, conv._geometry.kernel_map(inputs, outputs)
        stages.append(Stage(weight, kmap, conv.groups, state, tracking, layer.activation))
        x = on_grid(feats.new_empty(0, conv.out_channels), outputs)  # enough for the next checks
    added = computed(_residual(residual, outputs, conv.out_channels, feats.dtype))
    out = batch_statistics.fused(backends.select(feats), stages, first, added)
    return None if out is None else on_grid(out, outputs)


def _residual(
    residual: SparseTensor | None, grid: Grid, channels: int, dtype: torch.dtype
) -> Operand:
    if residual is None:
        return None
    require_sparse("ConvNormAct: residual", residual)
    feats = aligned("ConvNormAct: residual", residual, grid)
    if feats.shape[1] != channels:
        raise ValueError(
            f"ConvNormAct: the output has {channels} channels, the residual {feats.shape[1]}"
        )
    if feats.dtype is dtype:
        return feats
    if not (torch.is_autocast_enabled(feats.device.type) or recording.converts_to(dtype)):
        raise TypeError(f"ConvNormAct: the output is {dtype}, the residual {feats.dtype}")
    return feats.to(dtype)
