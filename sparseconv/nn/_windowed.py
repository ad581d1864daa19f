"""What layers with a kernel have in common: their geometry."""

from __future__ import annotations

from typing import Any

from torch import nn

from sparseconv.backends import checks
from sparseconv.backends.checks import PerAxis
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.layer import Geometry
from sparseconv.geometry.window import Window
from sparseconv.nn._kernel import Kernel
from sparseconv.tensor.sparse_tensor import SparseTensor, grid_of, require_sparse

_SETTINGS = "kernel_size", "stride", "dilation", "expand", "padding"


class Windowed(nn.Module):
    """``dims`` is the number of spatial axes, which a class such as `Conv3d` fixes.

    ``kernel_size``, ``stride``, ``padding``, ``dilation`` and ``expand`` can be assigned.
    """

    dims: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    expand = False
    padding: tuple[int, ...] | None = None
    _is_transposed = False
    _geometry: Geometry

    def __init__(
        self,
        kernel_size: PerAxis | Kernel,
        stride: PerAxis,
        dilation: PerAxis,
        expand: bool,
        padding: PerAxis | None,
        dims: int | None,
    ) -> None:
        super().__init__()
        name, fixed = type(self).__name__, getattr(self, "dims", None)
        dims = fixed if dims is None else dims
        if dims is None or not 1 <= dims <= checks.MAX_DIMS or fixed not in (None, dims):
            allowed = fixed or f"from 1 to {checks.MAX_DIMS}"
            raise ValueError(f"{name}: dims must be {allowed}, got {dims}")
        self.dims = dims
        self._configure(kernel_size, stride, dilation, expand, padding)

    def _configure(
        self,
        kernel_size: PerAxis | Kernel,
        stride: PerAxis,
        dilation: PerAxis,
        expand: bool,
        padding: PerAxis | None,
    ) -> None:
        stride = checks.per_axis("stride", stride, self.dims)
        dilation = checks.per_axis("dilation", dilation, self.dims)
        padding = None if padding is None else checks.per_axis("padding", padding, self.dims, 0)
        if not isinstance(kernel_size, Kernel):
            size = checks.per_axis("kernel_size", kernel_size, self.dims)
            if padding is None:
                window = Window.box(size, dilation, stride)
            else:
                window = Window.padded(size, dilation, padding)
        elif padding is None:
            window = kernel_size._window(dilation)
        else:
            raise ValueError(
                f"{type(self).__name__}: a Kernel's offsets place it, so it takes no padding; "
                f"got {padding}"
            )
        self._adopt(window.checked(), stride, expand, padding)

    def _adopt(
        self, window: Window, stride: tuple[int, ...], expand: bool, padding: tuple[int, ...] | None
    ) -> None:
        sites: Any = "reached" if expand else "cells"
        geometry = Geometry(window, stride, self._is_transposed, sites, transient=expand)
        values = window.size, stride, window.dilation, expand, padding
        vars(self).update(zip(_SETTINGS, values, strict=True), _geometry=geometry)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS and "_geometry" in vars(self):
            settings = {each: getattr(self, each) for each in _SETTINGS}
            if (taps := self._geometry.window.taps) is not None:
                settings["kernel_size"] = Kernel(taps)
            self._configure(**settings | {name: value})
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A layer that version 0.1 stored keeps the window that it was trained with."""
        super().__setstate__(state)
        if "_window" in state:
            self._adopt(vars(self).pop("_window"), self.stride, self.expand, None)

    def _grids(self, x: SparseTensor, onto: SparseTensor | Grid | None) -> tuple[Grid, Grid]:
        """Those of the input and the output."""
        name = type(self).__name__
        require_sparse(name, x)
        inputs = self._in_my_dims("the input", x._grid)
        if onto is None:
            return inputs, self._geometry.output_grid(name, inputs)
        grid = grid_of(name, onto)
        if grid.device != inputs.device:
            raise ValueError(f"{name}: the input is on {inputs.device}, but onto on {grid.device}")
        return inputs, self._in_my_dims("onto", grid)

    def _in_my_dims(self, what: str, grid: Grid) -> Grid:
        if len(grid._stride) != self.dims:
            raise ValueError(
                f"{type(self).__name__}: expected {self.dims} spatial axes, "
                f"but {what} has {len(grid._stride)}"
            )
        return grid

    def extra_repr(self) -> str:
        window = self._geometry.window
        dilation = f", dilation={self.dilation}" if max(self.dilation) > 1 else ""
        offsets = "" if window.taps is None else f", offsets={window.volume}"
        padding = "" if self.padding is None else f", padding={self.padding}"
        return f"kernel_size={self.kernel_size}{offsets}, stride={self.stride}{padding}{dilation}"
