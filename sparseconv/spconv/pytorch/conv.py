"""Convolutions. Each ``weight`` is [out_channels, *kernel_size, in_channels]."""

from __future__ import annotations

import math
import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparseconv.backends import checks
from sparseconv.backends.torch_internals import before_loading, is_under_compile, weight_and_bias
from sparseconv.functional import convolution, pointwise, recording
from sparseconv.functional.recording import Operand
from sparseconv.spconv.core import ConvAlgo
from sparseconv.spconv.cumm.tensorview.gemm import Activation
from sparseconv.spconv.pytorch._graphs import outside_graph
from sparseconv.spconv.pytorch._keys import Form
from sparseconv.spconv.pytorch._windowed import Windowed
from sparseconv.spconv.pytorch.core import SparseConvTensor, fitting, require_tensor
from sparseconv.tensor import operations
from sparseconv.tensor.sparse_tensor import on_grid

_NO_ACTIVATION = Activation.None_


class SparseConvolution(Windowed):
    """``act(conv(x) + bias + add_input)``. The base of every convolution."""

    _is_convolution = True
    bias: nn.Parameter | None

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Any = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        act_type: Activation = _NO_ACTIVATION,
        act_alpha: float = 0,
        act_beta: float = 0,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if groups != 1:
            raise ValueError(
                f"{type(self).__name__}: groups must be 1, as in spconv, got {groups}; "
                "the layers of sparseconv.nn have groups"
            )
        vars(self).update(transposed=transposed, inverse=inverse)
        window = kernel_size, stride, padding, dilation, output_padding
        super().__init__(ndim, window, subm, indice_key, algo, record_voxel_count, name, device)
        self.in_channels = checks.positive("in_channels", in_channels)
        self.out_channels = checks.positive("out_channels", out_channels)
        self.groups, self.fp32_accum = groups, fp32_accum
        self.act_type, self.act_alpha, self.act_beta = act_type, act_alpha, act_beta
        if self.conv1x1:
            self._refuse_padding(type(self).__name__)
        weight = torch.empty(self.weight_shape, device=device, dtype=dtype)
        self.weight = nn.Parameter(weight)
        self.register_parameter(
            "bias", nn.Parameter(weight.new_empty(len(weight))) if bias else None
        )
        self.reset_parameters()
        before_loading(self, _convert_layout)

    @property
    def weight_shape(self) -> list[int]:
        return [self.out_channels, *self.kernel_size, self.in_channels]

    @property
    def conv1x1(self) -> bool:
        """Whether the layer is pointwise: it then reads its weight's memory as [in, out]."""
        return max(self.kernel_size) == 1 and (self.subm or max(self.stride) == 1)

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    def reset_parameters(self) -> None:
        bound = (self.in_channels * math.prod(self.kernel_size)) ** -0.5
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        if is_under_compile():
            return outside_graph(SparseConvolution.forward, self, input, add_input)
        op, (weight, bias) = type(self).__name__, weight_and_bias(self)
        require_tensor(op, input)
        if weight.shape != (self.out_channels, *self.kernel_size, self.in_channels):
            raise ValueError(f"{op}: weight must be {self.weight_shape}, got {list(weight.shape)}")
        if bias is not None:
            operations.check_bias(op, bias, weight, self.out_channels)
        feats = convolution.operand(op, input._matrix(op), weight, self.in_channels)
        if (form := self._current_form(op)).is_pointwise:
            out = input._holding(self._pointwise(op, feats, weight, bias))
        else:
            out = self._convolve(op, input, form, feats, weight, bias)
        if add_input is None and self.act_type is _NO_ACTIVATION:
            return out
        return out._holding(self._finished(op, out._values._operand(), add_input))

    def _convolve(
        self,
        op: str,
        x: SparseConvTensor,
        form: Form,
        feats: Operand,
        weight: Tensor,
        bias: Tensor | None,
    ) -> SparseConvTensor:
        record = self._record(op, x, form)
        geometry, source, target = form.geometry, record._source, record._target
        if self.inverse:
            geometry, source, target = record._form.inverse, target, source
        feats = fitting(op, feats, source.grid)
        if source.repeats is not None:
            if self.subm:
                feats = source.repeats.convolve(feats, weight, bias, geometry)
                return self._output(x, on_grid(feats, target.grid), record)
            feats = source.repeats.summed(feats)
        out = operations.convolve(
            feats, weight, bias, geometry, source.sites, target.sites, 1, True
        )
        if target.repeats is not None:
            out = on_grid(target.repeats.copied(out._operand()), target.grid)
        return self._output(x, out, record)

    def _refuse_padding(self, op: str) -> None:
        if not self.subm and any(self.padding):
            raise ValueError(f"{op}: size 1 at stride 1 takes no padding, got {self.padding}")

    def _pointwise(self, op: str, feats: Operand, weight: Tensor, bias: Tensor | None) -> Operand:
        self._refuse_padding(op)
        # A program reads the parameter where it lies, and would have to copy a view of it.
        recorder = recording.recorder_of(feats)
        if recorder is not None and (out := recorder.linear(feats, weight, bias, False)):
            return out
        matrix = weight.reshape(self.in_channels, self.out_channels)
        return pointwise.linear(recording.computed(feats), matrix, bias, False)

    def _finished(self, op: str, feats: Operand, add_input: SparseConvTensor | None) -> Operand:
        if add_input is not None:
            require_tensor(f"{op}: add_input", add_input)
            feats = pointwise.add(feats, _addend(op, add_input._values._operand(), feats))
        if self.act_type is _NO_ACTIVATION:
            return feats
        if not isinstance(self.act_type, Activation):
            raise TypeError(
                f"{op}: act_type must be an Activation of sparseconv.spconv.cumm.tensorview.gemm, "
                f"got {self.act_type!r}"
            )
        if self.training:
            raise ValueError(f"{op}: act_type is for eval mode, got {self.act_type} in training")
        if self.act_type is Activation.ReLU:
            return pointwise.relu(feats)
        if self.act_type is Activation.Sigmoid:
            return recording.as_tensor(feats).sigmoid()
        return F.leaky_relu(recording.as_tensor(feats), self.act_alpha)

    def extra_repr(self) -> str:
        bias = ", bias=False" * (self.bias is None)
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}{bias}"


def _addend(op: str, added: Operand, feats: Operand) -> Operand:
    """``added``, checked against ``feats`` and in their type. Deferred ones have no count yet."""
    rows = {added.shape[0], feats.shape[0]} - {None}
    if added.shape[1:] != feats.shape[1:] or len(rows) > 1:
        shapes = [list(recording.computed(each).shape) for each in (feats, added)]
        raise ValueError(f"{op}: the output is {shapes[0]}, but add_input is {shapes[1]}")
    return added.to(feats.dtype)


def _convert_layout(layer: SparseConvolution, state_dict: Any, prefix: str, *_: Any) -> None:
    """spconv 1 saved [*size, in, out], which is RSCK. 2.0 and 2.1 could save [*size, out, in]."""
    layout, key = os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT") or "KRSC", f"{prefix}weight"
    if layout not in ("KRSC", "RSKC", "RSCK"):
        raise ValueError(f"SPCONV_SAVED_WEIGHT_LAYOUT must be KRSC, RSKC or RSCK, got {layout!r}")
    if layout == "KRSC" or key not in state_dict:
        return
    saved, channels = state_dict[key], [layer.out_channels, layer.in_channels]
    shape = layer.kernel_size + (channels if layout == "RSKC" else channels[::-1])
    if list(saved.shape) != shape:
        raise ValueError(
            f"{key}: SPCONV_SAVED_WEIGHT_LAYOUT={layout} means the shape {shape}, "
            f"got {list(saved.shape)}"
        )
    if layer.conv1x1:
        state_dict[key] = saved.reshape(layer.weight_shape)
    else:
        state_dict[key] = saved.movedim(-2 if layout == "RSKC" else -1, 0).contiguous()


class _SubMConv(SparseConvolution):
    """Its output has the input's rows. It ignores ``stride`` and ``padding``."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        super().__init__(
            self.ndim,
            *sizes,
            bias,
            True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
        )


class _SparseConv(SparseConvolution):
    """Its output has every site of a dense layer's that reads some input."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        super().__init__(
            self.ndim,
            *sizes,
            bias,
            transposed=self.transposed,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            record_voxel_count=record_voxel_count,
            name=name,
        )


class _SparseConvTranspose(_SparseConv):
    transposed = True


class _SparseInverseConv(SparseConvolution):
    """It goes back along the pairs of its key, to the rows that those came from."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        indice_key: Any,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size
        super().__init__(
            self.ndim,
            *sizes,
            bias=bias,
            inverse=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
        )


class SubMConv1d(_SubMConv):
    ndim = 1


class SubMConv2d(_SubMConv):
    ndim = 2


class SubMConv3d(_SubMConv):
    ndim = 3


class SubMConv4d(_SubMConv):
    ndim = 4


class SparseConv1d(_SparseConv):
    ndim = 1


class SparseConv2d(_SparseConv):
    ndim = 2


class SparseConv3d(_SparseConv):
    ndim = 3


class SparseConv4d(_SparseConv):
    ndim = 4


class SparseConvTranspose1d(_SparseConvTranspose):
    ndim = 1


class SparseConvTranspose2d(_SparseConvTranspose):
    ndim = 2


class SparseConvTranspose3d(_SparseConvTranspose):
    ndim = 3


class SparseConvTranspose4d(_SparseConvTranspose):
    ndim = 4


class SparseInverseConv1d(_SparseInverseConv):
    ndim = 1


class SparseInverseConv2d(_SparseInverseConv):
    ndim = 2


class SparseInverseConv3d(_SparseInverseConv):
    ndim = 3


class SparseInverseConv4d(_SparseInverseConv):
    ndim = 4
