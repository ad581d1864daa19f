"""Convolution layers."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from sparseconv.backends import checks
from sparseconv.backends.checks import PerAxis
from sparseconv.backends.torch_internals import weight_and_bias
from sparseconv.functional import convolution
from sparseconv.functional.depthwise import depthwise_groups
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.kernel_map import KernelMap
from sparseconv.nn._kernel import Kernel
from sparseconv.nn._windowed import Windowed
from sparseconv.tensor.sparse_tensor import SparseTensor, on_grid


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
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        expand: bool = False,
        dims: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, dims)
        self.in_channels = checks.positive("in_channels", in_channels)
        self.out_channels = checks.positive("out_channels", out_channels)
        self.groups, self.expand = checks.positive("groups", groups), expand
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups must divide in_channels and out_channels, "
                f"got {groups} for {in_channels} and {out_channels}"
            )
        shape = self._window.volume, in_channels // groups, out_channels
        self.weight = nn.Parameter(torch.empty(shape))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Uniform within one over the root of the fan-in, as torch's dense layers are."""
        bound = (self.weight.shape[0] * self.weight.shape[1]) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: SparseTensor, onto: SparseTensor | Grid | None = None) -> SparseTensor:
        """Convolve ``x``. ``onto`` sets the output's sites and their order."""
        feats, weight, bias, kmap, grid = self._prepare(x, onto)
        if self.groups == 1:
            op = convolution.convolve
        else:
            op = depthwise_groups if weight.shape[1] == 1 else convolution.convolve_groups
        return on_grid(op(feats, weight, bias, kmap), grid)

    def _prepare(
        self, x: SparseTensor, onto: SparseTensor | Grid | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None, KernelMap, Grid]:
        """The checked operands, the kernel map and the output's grid."""
        name, inputs = type(self).__name__, self._input_grid(x)
        weight, bias = weight_and_bias(self)
        shape = self._window.volume, self.in_channels // self.groups, self.out_channels
        if weight.shape != shape:
            raise ValueError(f"{name}: weight must be {list(shape)}, got {list(weight.shape)}")
        feats = convolution.operand(name, x._features, weight, self.in_channels)
        if bias is not None:
            checks.same_device(name, "weight is", weight, "bias is", bias)
            if bias.shape != shape[2:]:
                raise ValueError(f"{name}: bias must be [{shape[2]}], got {list(bias.shape)}")
        outputs = self._output_grid(inputs) if onto is None else self._target_grid(inputs, onto)
        return feats, weight, bias, self._kernel_map(inputs, outputs), outputs

    def _output_grid(self, inputs: Grid) -> Grid:
        raise NotImplementedError

    def _kernel_map(self, inputs: Grid, outputs: Grid) -> KernelMap:
        raise NotImplementedError

    def extra_repr(self) -> str:
        parts = [f"{self.in_channels}, {self.out_channels}", super().extra_repr()]
        parts += [f"groups={self.groups}"] * (self.groups > 1)
        parts += ["bias=False"] * (self.bias is None) + ["expand=True"] * self.expand
        return ", ".join(parts)


class Conv(Convolution):
    """``y[q] = bias + sum over k of x[q + offset k] @ weight[k]``, in ``dims`` dimensions.

    At stride 1 the output has the input's sites; otherwise, the cells that they fall in.
    With ``expand`` it has every site that a dense layer would reach.
    """

    def _output_grid(self, inputs: Grid) -> Grid:
        if self.expand:
            return inputs._expanded(self._window, inputs._coarser(self.stride), transposed=False)
        return inputs if max(self.stride) == 1 else inputs._strided(self.stride)

    def _kernel_map(self, inputs: Grid, outputs: Grid) -> KernelMap:
        return inputs._kernel_map(outputs, self._window)


class ConvTranspose(Convolution):
    """``y[q] = bias + sum over k of x[q - offset k] @ weight[k]``, in ``dims`` dimensions.

    The output lands on the grid that the input was strided from. With ``expand`` it has every
    site that a dense layer would reach instead.
    """

    def _output_grid(self, inputs: Grid) -> Grid:
        return self._finer_grid(inputs, self.expand)

    def _kernel_map(self, inputs: Grid, outputs: Grid) -> KernelMap:
        return outputs._kernel_map(inputs, self._window).T
