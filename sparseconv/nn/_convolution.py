"""Convolution layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from sparseconv.backends import checks
from sparseconv.backends.checks import PerAxis
from sparseconv.backends.torch_internals import weight_and_bias
from sparseconv.functional import convolution
from sparseconv.functional.recording import Operand
from sparseconv.geometry.grid import Grid
from sparseconv.nn._kernel import Kernel
from sparseconv.nn._windowed import Windowed
from sparseconv.tensor import operations
from sparseconv.tensor.sparse_tensor import SparseTensor


class Convolution(Windowed):
    """``weight`` is [K, in_channels / groups, out_channels], the first spatial axis fastest."""

    bias: nn.Parameter | None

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
        bias: bool = True,
        expand: bool = False,
        dims: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, expand, padding, dims)
        self.in_channels = checks.positive("in_channels", in_channels)
        self.out_channels = checks.positive("out_channels", out_channels)
        self.groups = checks.positive("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups must divide in_channels and out_channels, "
                f"got {groups} for {in_channels} and {out_channels}"
            )
        shape = self._geometry.window.volume, in_channels // groups, out_channels
        self.weight = nn.Parameter(weight := torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(weight.new_empty(shape[2])) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Uniform within one over the root of the fan-in, as torch's dense layers are."""
        bound = (self.weight.shape[0] * self.weight.shape[1]) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: SparseTensor, onto: SparseTensor | Grid | None = None) -> SparseTensor:
        """Convolve ``x``. ``onto`` sets the output's sites and their order."""
        inputs, outputs = self._grids(x, onto)
        feats, weight, bias = self._operands(x._operand())
        geometry, groups = self._geometry, self.groups
        return operations.convolve(feats, weight, bias, geometry, inputs, outputs, groups)

    def _operands(self, feats: Operand) -> tuple[Operand, Tensor, Tensor | None]:
        """The features, weight and bias, checked."""
        name, (weight, bias) = type(self).__name__, weight_and_bias(self)
        shape = self._geometry.window.volume, self.in_channels // self.groups, self.out_channels
        if weight.shape != shape:
            raise ValueError(f"{name}: weight must be {list(shape)}, got {list(weight.shape)}")
        if bias is not None:
            operations.check_bias(name, bias, weight, shape[2])
        return convolution.operand(name, feats, weight, self.in_channels), weight, bias

    def extra_repr(self) -> str:
        parts = [f"{self.in_channels}, {self.out_channels}", super().extra_repr()]
        parts += [f"groups={self.groups}"] * (self.groups > 1)
        parts += ["bias=False"] * (self.bias is None) + ["expand=True"] * self.expand
        return ", ".join(parts)


class Conv(Convolution):
    """``y[q] = bias + sum over k of x[q + offset k] @ weight[k]``, in ``dims`` dimensions.

    At stride 1 the output has the input's sites; otherwise, the cells that they fall in.
    With ``expand`` it has every site that a dense layer would reach. Its tensor stride is the
    input's times ``stride``. ``weight`` is [K, in_channels / groups, out_channels].
    """


class ConvTranspose(Convolution):
    """``y[q] = bias + sum over k of x[q - offset k] @ weight[k]``, in ``dims`` dimensions.

    The output lands on the grid that the input was strided from. With ``expand`` it has every
    site that a dense layer would reach instead. Its tensor stride is the input's over ``stride``.
    """

    _is_transposed = True
