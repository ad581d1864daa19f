"""What layers with a kernel have in common: their geometry."""

from __future__ import annotations

from torch import nn

from sparseconv.backends import checks
from sparseconv.backends.checks import PerAxis
from sparseconv.geometry.grid import Grid, finer_stride
from sparseconv.geometry.window import Window
from sparseconv.nn._kernel import Kernel
from sparseconv.tensor.sparse_tensor import SparseTensor, require_sparse


def window_of(kernel_size: PerAxis | Kernel, dilation: tuple[int, ...]) -> Window:
    if isinstance(kernel_size, Kernel):
        return kernel_size._window(dilation)
    return Window(checks.per_axis("kernel_size", kernel_size, len(dilation)), dilation)


class Windowed(nn.Module):
    """``dims`` is the number of spatial axes, which a class such as `Conv3d` fixes."""

    dims: int

    def __init__(
        self, kernel_size: PerAxis | Kernel, stride: PerAxis, dilation: PerAxis, dims: int | None
    ) -> None:
        super().__init__()
        name, fixed = type(self).__name__, getattr(self, "dims", None)
        dims = fixed if dims is None else dims
        if dims is None or not 1 <= dims <= checks.MAX_DIMS or fixed not in (None, dims):
            allowed = fixed or f"from 1 to {checks.MAX_DIMS}"
            raise ValueError(f"{name}: dims must be {allowed}, got {dims}")
        self.dims = dims
        self.stride = checks.per_axis("stride", stride, dims)
        self.dilation = checks.per_axis("dilation", dilation, dims)
        self._window = window_of(kernel_size, self.dilation).checked()
        self.kernel_size = self._window.size

    def _input_grid(self, x: SparseTensor) -> Grid:
        require_sparse(type(self).__name__, x)
        return self._in_my_dims("the input", x._grid)

    def _target_grid(self, inputs: Grid, onto: SparseTensor | Grid) -> Grid:
        name = type(self).__name__
        grid = onto.grid if isinstance(onto, SparseTensor) else onto
        if not isinstance(grid, Grid):
            raise TypeError(
                f"{name}: onto must be a SparseTensor or a Grid, got {type(onto).__name__}"
            )
        if grid.device != inputs.device:
            raise ValueError(f"{name}: the input is on {inputs.device}, but onto on {grid.device}")
        return self._in_my_dims("onto", grid)

    def _finer_grid(self, inputs: Grid, expand: bool) -> Grid:
        """Where a transposed layer lands."""
        name = type(self).__name__
        stride = finer_stride(name, inputs._stride, self.stride)
        if expand:
            return inputs._expanded(self._window, stride, transposed=True)
        outputs = inputs._ancestor(stride)
        if outputs is None or outputs._stride != stride:
            raise ValueError(
                f"{name}: the input, at tensor stride {inputs.stride}, has no parent grid at "
                f"{stride} to land on; pass onto=, or build the layer with expand=True"
            )
        return outputs

    def _in_my_dims(self, what: str, grid: Grid) -> Grid:
        if len(grid._stride) != self.dims:
            raise ValueError(
                f"{type(self).__name__}: expected {self.dims} spatial axes, "
                f"but {what} has {len(grid._stride)}"
            )
        return grid

    def extra_repr(self) -> str:
        dilation = f", dilation={self.dilation}" if max(self.dilation) > 1 else ""
        offsets = "" if self._window.units is None else f", offsets={self._window.volume}"
        return f"kernel_size={self.kernel_size}{offsets}, stride={self.stride}{dilation}"
