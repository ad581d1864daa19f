"""Convolution layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from sparseconv.backends import checks
from sparseconv.backends.torch_internals import weight_and_bias
from sparseconv.functional import convolution, pointwise
from sparseconv.minkowski._common import MinkowskiModuleBase, Operation, StrideType, require
from sparseconv.minkowski._enums import ConvolutionMode
from sparseconv.minkowski._kernel import KernelGenerator, layer_generator
from sparseconv.minkowski._key import CoordinateMapKey
from sparseconv.minkowski._manager import CoordinateManager
from sparseconv.minkowski._maps import is_set
from sparseconv.minkowski._tensors import SparseTensor, from_arguments, on_map
from sparseconv.tensor import operations
from sparseconv.tensor.sparse_tensor import on_grid

Sites = torch.Tensor | CoordinateMapKey | SparseTensor | None
_Operands = tuple[Any, torch.Tensor, torch.Tensor | None]


def output_key(
    x: SparseTensor, generator: KernelGenerator, transposed: bool, sites: Sites = None
) -> CoordinateMapKey:
    """The map of a layer's output. ``sites`` is the layer's second argument."""
    manager, key = x._manager, x.coordinate_map_key
    if sites is None or isinstance(sites, torch.Tensor):
        return manager._output(key, generator, transposed, sites)
    require("coordinates", sites, torch.Tensor, CoordinateMapKey, SparseTensor)
    manager._check_axes(generator)
    if isinstance(sites, SparseTensor):
        return key_of(sites, manager)
    if not is_set(sites):
        return manager._report(sites, manager._output(key, generator, transposed))
    return manager._map(sites).key


def key_of(output: SparseTensor, manager: CoordinateManager) -> CoordinateMapKey:
    """The key of the tensor that sets a layer's sites. In another manager it would name others."""
    if output._manager is not manager:
        raise ValueError("the input and the output's tensor must share a coordinate manager")
    return output.coordinate_map_key


def _operands(
    name: str, x: SparseTensor, kernel: torch.Tensor, bias: Any, shape: tuple[int, ...], inputs: int
) -> _Operands:
    """The features, kernel and bias, checked. ``shape`` is the kernel's."""
    if kernel.shape != shape:
        raise ValueError(f"{name}: kernel must be {list(shape)}, got {list(kernel.shape)}")
    if bias is not None:
        operations.check_bias(name, bias, kernel, shape[-1])
    return convolution.operand(name, x._x._operand(), kernel, inputs), kernel, bias


def _over_window(
    operands: _Operands,
    x: SparseTensor,
    key: CoordinateMapKey,
    generator: KernelGenerator,
    transposed: bool,
    groups: int = 1,
) -> SparseTensor:
    inputs, manager, geometry = x._x._grid, x._manager, generator._geometries[transposed]
    outputs = inputs if key is x.coordinate_map_key else manager._grid(key)
    feats, kernel, bias = operands
    out = operations.convolve(feats, kernel, bias, geometry, inputs, outputs, groups)
    return on_map(out, key, manager)


def _uniform(layer: nn.Module, fan: int) -> None:
    for parameter in (layer.kernel, layer.bias):
        if isinstance(parameter, torch.Tensor):
            nn.init.uniform_(parameter, -(fan**-0.5), fan**-0.5)


class MinkowskiConvolutionBase(MinkowskiModuleBase):
    """``kernel`` is [K, in, out], or [in, out] if K and all strides are 1. ``bias`` is [1, out]."""

    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: StrideType = -1,
        stride: StrideType = 1,
        dilation: StrideType = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = -1,
    ) -> None:
        super().__init__()
        geometry = kernel_size, stride, dilation
        generator = layer_generator(kernel_generator, geometry, dimension, expand_coordinates)
        self.kernel_generator, self.dimension = generator, generator.dimension
        self.is_transpose, self.convolution_mode = is_transpose, convolution_mode
        self.conv = (
            MinkowskiConvolutionTransposeFunction if is_transpose else MinkowskiConvolutionFunction
        )
        offsets = generator._geometries[0].window.offsets(generator._stride)
        centre = (0,) * self.dimension
        self.use_mm = generator._unit_stride and offsets == (centre,)
        self.in_channels = checks.positive("in_channels", in_channels)
        unused_head = self.use_mm and not is_transpose and out_channels == 0
        self.out_channels = 0 if unused_head else checks.positive("out_channels", out_channels)
        shape = self._kernel_shape((self.in_channels, self.out_channels))
        self.kernel = nn.Parameter(torch.empty(shape))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(1, out_channels)) if bias else None
        )
        if is_transpose:
            self.reset_parameters(True)
        else:  # a subclass's own version need not take the argument
            self.reset_parameters()

    def _kernel_shape(self, channels: tuple[int, ...]) -> tuple[int, ...]:
        return channels if self.use_mm else (self.kernel_generator.kernel_volume, *channels)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        channels = self.out_channels if is_transpose else self.in_channels
        _uniform(self, channels * self.kernel_generator.kernel_volume)

    def forward(self, input: SparseTensor, coordinates: Sites = None) -> SparseTensor:
        """``coordinates`` sets the output's sites, unless the kernel is a matrix."""
        name, generator = type(self).__name__, self.kernel_generator
        if not isinstance(input, SparseTensor) or self.dimension != input._manager.D:
            require(f"{name}: the input", input, SparseTensor)
            raise ValueError(
                f"{name}: expected {self.dimension} spatial axes, but the input has {input.D}"
            )
        key, transposed = input.coordinate_map_key, self.is_transpose
        kernel, bias = weight_and_bias(self, "kernel")
        shape = self._kernel_shape(kernel.shape[-2:])  # users assign kernels of other widths
        operands = _operands(name, input, kernel, bias, shape, shape[-2])
        if self.use_mm:
            out = pointwise.linear(*operands, out_first=False)
            return on_map(on_grid(out, input._x._grid), key, input._manager)
        keeps_sites = generator._unit_stride and not (transposed or generator.expand_coordinates)
        if coordinates is not None or not keeps_sites:
            key = output_key(input, generator, transposed, coordinates)
        return _over_window(operands, input, key, generator, transposed)

    def extra_repr(self) -> str:
        return (
            f"in={self.in_channels}, out={self.out_channels}, {self.kernel_generator._describe()}"
        )


class MinkowskiConvolution(MinkowskiConvolutionBase):
    """``y[q] = bias + sum over k of x[q + offset k] @ kernel[k]``.

    With ``expand_coordinates`` the output has every ``p + offset`` that lies on its grid.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: StrideType = -1,
        stride: StrideType = 1,
        dilation: StrideType = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        shape = in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator
        MinkowskiConvolutionBase.__init__(
            self, *shape, False, expand_coordinates, convolution_mode, dimension
        )


class MinkowskiConvolutionTranspose(MinkowskiConvolutionBase):
    """``y[q] = bias + sum over k of x[q - offset k] @ kernel[k]``.

    It lands on the first map of the finer stride. If there is none, or with
    ``expand_coordinates``, it makes every ``p + offset``.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: StrideType = -1,
        stride: StrideType = 1,
        dilation: StrideType = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        shape = in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator
        MinkowskiConvolutionBase.__init__(
            self, *shape, True, expand_coordinates, convolution_mode, dimension
        )


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """A transposed convolution that always makes every ``p + offset``."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: StrideType = -1,
        stride: StrideType = 1,
        dilation: StrideType = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        shape = in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator
        MinkowskiConvolutionBase.__init__(self, *shape, True, True, convolution_mode, dimension)


class MinkowskiChannelwiseConvolution(MinkowskiModuleBase):
    """A depthwise convolution. ``kernel`` is [K, in] and ``bias`` [1, in]."""

    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        kernel_size: StrideType = -1,
        stride: StrideType = 1,
        dilation: StrideType = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        generator = layer_generator(kernel_generator, (kernel_size, stride, dilation), dimension)
        self.in_channels = checks.positive("in_channels", in_channels)
        self.kernel_generator, self.dimension = generator, generator.dimension
        self.kernel_shape = generator._geometries[0].window.volume, self.in_channels
        self.kernel = nn.Parameter(torch.empty(self.kernel_shape))
        self.register_parameter("bias", nn.Parameter(torch.empty(1, in_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self, is_transpose: bool = False) -> None:
        _uniform(self, self.kernel.numel())

    def forward(self, input: SparseTensor, coords: Sites = None) -> SparseTensor:
        """As in MinkowskiEngine, ``coords`` has no effect."""
        name, generator, kernel = type(self).__name__, self.kernel_generator, self.kernel
        require(f"{name}: the input", input, SparseTensor)
        shape = generator.kernel_volume, kernel.shape[-1]
        operands = _operands(name, input, kernel, self.bias, shape, shape[-1])
        key = output_key(input, generator, False)
        return _over_window(operands, input, key, generator, False, groups=shape[-1])

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, {self.kernel_generator._describe()}"


class _ConvolutionFunction(Operation):
    _transposed: bool

    @classmethod
    def apply(
        cls,
        input_features: torch.Tensor,
        kernel_weights: torch.Tensor,
        kernel_generator: KernelGenerator,
        convolution_mode: ConvolutionMode,
        in_coordinate_map_key: CoordinateMapKey,
        out_coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
    ) -> torch.Tensor:
        name, kernel, generator = cls.__name__, kernel_weights, kernel_generator
        x = from_arguments(input_features, in_coordinate_map_key, coordinate_manager)
        shape = generator.kernel_volume, *kernel.shape[-2:]
        operands = _operands(name, x, kernel, None, shape, shape[-2])
        key = output_key(x, generator, cls._transposed, out_coordinate_map_key)
        return _over_window(operands, x, key, generator, cls._transposed)._F


class MinkowskiConvolutionFunction(_ConvolutionFunction):
    _transposed = False


class MinkowskiConvolutionTransposeFunction(_ConvolutionFunction):
    _transposed = True
