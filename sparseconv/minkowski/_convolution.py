"""Convolution layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from sparseconv.backends import checks
from sparseconv.backends.torch_internals import weight_and_bias
from sparseconv.functional import convolution
from sparseconv.functional.depthwise import depthwise
from sparseconv.inference._adapters import Adapter
from sparseconv.minkowski._common import MinkowskiModuleBase, Operation, StrideType, require
from sparseconv.minkowski._enums import ConvolutionMode
from sparseconv.minkowski._kernel import KernelGenerator, layer_generator
from sparseconv.minkowski._key import CoordinateMapKey
from sparseconv.minkowski._manager import CoordinateManager
from sparseconv.minkowski._maps import is_set, kernel_map
from sparseconv.minkowski._sparse_tensor import SparseTensor, from_arguments, on_map
from sparseconv.nn import Conv, ConvTranspose
from sparseconv.tensor.sparse_tensor import on_grid

Sites = torch.Tensor | CoordinateMapKey | SparseTensor | None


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
    name: str, x: SparseTensor, kernel: torch.Tensor, bias: Any, shape: tuple[int, ...]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The checked features, and the bias as a vector. ``shape`` is the kernel's."""
    if kernel.shape != shape:
        raise ValueError(f"{name}: kernel must be {list(shape)}, got {list(kernel.shape)}")
    if bias is None:
        return x._x._features, None
    if bias.numel() != shape[-1]:
        raise ValueError(f"{name}: bias must be [1, {shape[-1]}], got {list(bias.shape)}")
    checks.same_device(name, "kernel is", kernel, "bias is", bias)
    return x._x._features, bias.reshape(-1)


def _over_window(
    op: Any,
    operands: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None],
    x: SparseTensor,
    key: CoordinateMapKey,
    generator: KernelGenerator,
    transposed: bool,
) -> SparseTensor:
    inputs, manager = x._x._grid, x._manager
    outputs = inputs if key is x.coordinate_map_key else manager._grid(key)
    out = op(*operands, kernel_map(inputs, outputs, generator, transposed))
    return on_map(on_grid(out, outputs), key, manager)


def _uniform(layer: nn.Module, fan: int) -> None:
    for parameter in (layer.kernel, layer.bias):
        if isinstance(parameter, torch.Tensor):
            nn.init.uniform_(parameter, -(fan**-0.5), fan**-0.5)


class MinkowskiConvolutionBase(MinkowskiModuleBase, Adapter):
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
        offsets, centre = generator._window.offsets(generator._stride), (0,) * self.dimension
        self.use_mm = generator._unit_stride and offsets == (centre,)
        self.in_channels = checks.positive("in_channels", in_channels)
        unused_head = self.use_mm and not is_transpose and out_channels == 0
        self.out_channels = 0 if unused_head else checks.positive("out_channels", out_channels)
        shape = self._kernel_shape(self.in_channels, self.out_channels)
        self.kernel = nn.Parameter(torch.empty(shape))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(1, out_channels)) if bias else None
        )
        if is_transpose:
            self.reset_parameters(True)
        else:  # a subclass's own version need not take the argument
            self.reset_parameters()

    def _kernel_shape(self, *channels: int) -> tuple[int, ...]:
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
        keeps_sites = generator._unit_stride and not (transposed or generator.expand_coordinates)
        if self.use_mm or (keeps_sites and coordinates is None):
            if self._recorder is not None:
                return on_map(self._recorder(input._x), key, input._manager)
        else:
            key = output_key(input, generator, transposed, coordinates)
            if (y := self._recorded(input, coordinates, key)) is not None:
                return y

        kernel, bias = weight_and_bias(self, "kernel")
        shape = self._kernel_shape(*kernel.shape[-2:])  # users assign kernels of other widths
        feats, bias = _operands(name, input, kernel, bias, shape)
        feats = convolution.operand(name, feats, kernel, shape[-2])
        if self.use_mm:
            out = feats.mm(kernel) if bias is None else torch.addmm(bias, feats, kernel)
            return on_map(on_grid(out, input._x._grid), key, input._manager)
        operands = feats, kernel, bias
        return _over_window(convolution.convolve, operands, input, key, generator, transposed)

    def _recorded(
        self, x: SparseTensor, sites: Sites, key: CoordinateMapKey
    ) -> SparseTensor | None:
        """The native layer's result, where that would land on the map ``key`` too."""
        if self._recorder is None:
            return None
        manager, source = x._manager, x.coordinate_map_key
        if isinstance(sites, SparseTensor):
            return on_map(self._recorder(x._x, sites._x), key, manager)
        if self.is_transpose:
            agrees = manager._descends(source, key)
        else:
            agrees = key is source or manager._map(key).parent is manager._map(source)
        return on_map(self._recorder(x._x), key, manager) if agrees and sites is None else None

    def _native(self) -> nn.Module | None:
        generator = self.kernel_generator
        if type(self).forward is not MinkowskiConvolutionBase.forward or not self.kernel.numel():
            return None
        with torch.device("meta"):
            layer = (ConvTranspose if self.is_transpose else Conv)(
                self.kernel.shape[-2],
                self.kernel.shape[-1],
                generator._kernel,
                generator._stride,
                dilation=generator._window.dilation,
                bias=False,
                dims=self.dimension,
            )
        layer.weight = nn.Parameter(self.kernel.detach().reshape(layer.weight.shape), False)
        if self.bias is not None:
            layer.bias = nn.Parameter(self.bias.detach().reshape(-1), False)
        return layer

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
        self.kernel_shape = generator._window.volume, self.in_channels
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
        feats, bias = _operands(name, input, kernel, self.bias, shape)
        operands = convolution.operand(name, feats, kernel, shape[-1]), kernel, bias
        key = output_key(input, generator, False)
        return _over_window(depthwise, operands, input, key, generator, False)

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
        feats, _ = _operands(name, x, kernel, None, (generator.kernel_volume, *kernel.shape[-2:]))
        operands = convolution.operand(name, feats, kernel, kernel.shape[1]), kernel, None
        key = output_key(x, generator, cls._transposed, out_coordinate_map_key)
        return _over_window(convolution.convolve, operands, x, key, generator, cls._transposed)._F


class MinkowskiConvolutionFunction(_ConvolutionFunction):
    _transposed = False


class MinkowskiConvolutionTransposeFunction(_ConvolutionFunction):
    _transposed = True
