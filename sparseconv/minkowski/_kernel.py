"""The geometry of a layer."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from sparseconv.backends import checks
from sparseconv.geometry.layer import Geometry
from sparseconv.geometry.window import Window
from sparseconv.minkowski._common import StrideType, convert_to_int_list, require
from sparseconv.minkowski._enums import RegionType
from sparseconv.nn import Kernel

_GEOMETRY = ("kernel_size", "kernel_stride", "kernel_dilation", "region_type", "region_offsets")


class _Axes(list[int]):
    """A generator's list, whose items can be assigned too."""

    def __init__(self, values: Sequence[int], generator: KernelGenerator) -> None:
        super().__init__(values)
        self._generator = weakref.ref(generator)

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        if (generator := self._generator()) is not None:
            generator._derive()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ([*self],)


class KernelGenerator:
    """A kernel's shape, stride and dilation.

    With `RegionType.CUSTOM`, ``region_offsets`` [K, D] counts steps of the tensor stride times the
    dilation, and ``kernel_size`` may be left out. Whether a kernel is transposed, and whether a
    convolution expands, is up to the layer that uses it.
    """

    def __init__(
        self,
        kernel_size: StrideType = -1,
        stride: StrideType = 1,
        dilation: StrideType = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: torch.Tensor | None = None,
        expand_coordinates: bool = False,
        axis_types: Sequence[RegionType] | None = None,
        dimension: int = -1,
    ) -> None:
        if dimension is None or not 1 <= dimension <= checks.MAX_DIMS:
            raise ValueError(f"dimension must be from 1 to {checks.MAX_DIMS}, got {dimension}")
        require("region_type", region_type, RegionType)
        if axis_types is not None and any(kind != region_type for kind in axis_types):
            raise ValueError(
                f"axis_types must be None or all {region_type.name}, got {axis_types}; "
                "give a mixed kernel as region_offsets, with RegionType.CUSTOM"
            )
        self.kernel_size = convert_to_int_list(kernel_size, dimension)
        self.kernel_stride = convert_to_int_list(stride, dimension)
        self.kernel_dilation = convert_to_int_list(dilation, dimension)
        self.region_type, self.axis_types, self.dimension = region_type, axis_types, dimension
        self.region_offsets = torch.IntTensor() if region_offsets is None else region_offsets
        self.expand_coordinates = expand_coordinates
        self._derive()

    def __setattr__(self, name: str, value: Any) -> None:
        """MinkowskiEngine's layers read the geometry at every call, so users may assign to it."""
        is_list = name in _GEOMETRY and isinstance(value, list)
        super().__setattr__(name, _Axes(value, self) if is_list else value)
        if name in _GEOMETRY and hasattr(self, "_region"):
            self._derive()

    def __setstate__(self, state: dict[str, Any]) -> None:
        lists = [name for name in _GEOMETRY if isinstance(state[name], list)]
        vars(self).update(state | {name: _Axes(state[name], self) for name in lists})

    def _derive(self) -> None:
        size, stride, dilation = (
            convert_to_int_list(each, self.dimension)
            for each in (self.kernel_size, self.kernel_stride, self.kernel_dilation)
        )
        self._stride = checks.per_axis("stride", stride, self.dimension)
        self._region = _region(_kernel(self.region_type, size, self.region_offsets), dilation)
        vars(self).pop("_geometries", None)
        # Whether a pooling window is the output's cell.
        self._pools_cells = self.region_type != RegionType.CUSTOM and size == stride
        self._unit_stride = max(self._stride) == 1
        self.kernel_volume = self._region.volume
        self.requires_strided_coordinates = self._unit_stride  # the name is MinkowskiEngine's

    @cached_property
    def _geometries(self) -> tuple[Geometry, Geometry]:
        """A layer's and a transposed one's, where one kernel map can hold the region."""
        window = self._region.checked()
        return Geometry(window, self._stride), Geometry(window, self._stride, True)

    def get_kernel(
        self, tensor_stride: Sequence[int], is_transpose: bool
    ) -> tuple[RegionType, torch.Tensor, int]:
        """The region's type, its custom offsets and its volume, which no stride changes."""
        convert_to_int_list(tensor_stride, self.dimension)
        return self.region_type, self.region_offsets, self.kernel_volume

    def __repr__(self) -> str:
        return (
            f"KernelGenerator({self._describe()}, region_type={self.region_type.name}, "
            f"expand_coordinates={self.expand_coordinates}, dimension={self.dimension})"
        )

    def _describe(self) -> str:
        return (
            f"kernel_size={self.kernel_size}, stride={self.kernel_stride}, "
            f"dilation={self.kernel_dilation}"
        )


def _kernel(region_type: RegionType, size: list[int], offsets: Any) -> Kernel | tuple[int, ...]:
    offsets = torch.as_tensor(offsets)
    if region_type == RegionType.CUSTOM:
        return Kernel(offsets.tolist())
    if offsets.numel():
        raise ValueError(f"region_offsets needs RegionType.CUSTOM, got {region_type.name}")
    return Kernel.cross(size, len(size)) if region_type == RegionType.HYPER_CROSS else tuple(size)


def _region(kernel: Kernel | tuple[int, ...], dilation: list[int]) -> Window:
    dims = len(dilation)
    if isinstance(kernel, Kernel):
        return kernel._window(checks.per_axis("dilation", dilation, dims))
    size = checks.per_axis("kernel_size", kernel, dims)
    # A box takes any dilation along an axis of size 1.
    steps = [step if each > 1 else 1 for each, step in zip(size, dilation, strict=True)]
    return Window.box(size, checks.per_axis("dilation", steps, dims))


def layer_generator(
    given: KernelGenerator | None,
    geometry: tuple[StrideType, StrideType, StrideType],
    dimension: Any,
    expand: bool = False,
) -> KernelGenerator:
    """A layer's own generator: a copy of ``given``, or one of this size, stride and dilation."""
    if given is None:
        return KernelGenerator(*geometry, expand_coordinates=expand, dimension=dimension)
    require("kernel_generator", given, KernelGenerator)
    if dimension not in (None, -1, given.dimension):
        raise ValueError(f"dimension is {dimension}, but kernel_generator has {given.dimension}")
    own = copy.copy(given)
    own.expand_coordinates = expand
    return own


class KernelRegion(NamedTuple):
    kernel_size: StrideType
    kernel_stride: StrideType
    kernel_dilation: StrideType
    region_type: RegionType
    offset: torch.Tensor | None
    D: int


def get_kernel_volume(
    region_type: RegionType,
    kernel_size: StrideType,
    region_offset: torch.Tensor | None,
    axis_types: Sequence[RegionType] | None,
    dimension: int,
) -> int:
    region = region_type, region_offset, False, axis_types, dimension
    return KernelGenerator(kernel_size, 1, 1, False, *region).kernel_volume


def convert_region_type(
    region_type: RegionType,
    tensor_stride: StrideType,
    kernel_size: StrideType,
    up_stride: StrideType,
    dilation: StrideType,
    region_offset: torch.Tensor | None,
    axis_types: Sequence[RegionType] | None,
    dimension: int,
    center: bool = True,
) -> tuple[RegionType, torch.Tensor, int]:
    """See `KernelGenerator.get_kernel`."""
    if not center:
        raise ValueError("center must be True, got False; give other offsets as a CUSTOM region")
    region = region_type, region_offset, False, axis_types, dimension
    generator = KernelGenerator(kernel_size, up_stride, dilation, False, *region)
    return generator.get_kernel(convert_to_int_list(tensor_stride, dimension), False)
