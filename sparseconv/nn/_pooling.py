"""Pooling layers. A window or a sample with no site gives zeros."""

from __future__ import annotations

import torch
from torch import nn

from sparseconv.backends import checks
from sparseconv.backends.checks import PerAxis
from sparseconv.backends.contract import Sites
from sparseconv.functional import pooling
from sparseconv.geometry.grid import Grid
from sparseconv.nn._kernel import Kernel
from sparseconv.nn._windowed import Windowed
from sparseconv.tensor.sparse_tensor import SparseTensor, on_grid, require_sparse


class _Pooling(Windowed):
    """The sites and windows are a convolution's; ``stride`` defaults to ``kernel_size``.

    Where the two are equal on every axis, the window is the output's own cell.
    """

    def __init__(
        self,
        kernel_size: PerAxis | Kernel,
        stride: PerAxis | None = None,
        *,
        dilation: PerAxis = 1,
        dims: int | None = None,
    ) -> None:
        if stride is None:
            if isinstance(kernel_size, Kernel):
                raise ValueError(f"{type(self).__name__}: a Kernel needs a stride, got None")
            stride = kernel_size
        super().__init__(kernel_size, stride, dilation, dims)
        if self.kernel_size == self.stride and any(size % 2 for size in self.kernel_size):
            self._window = self._window._replace(cell=True)


class _Pool(_Pooling):
    _reduce: str

    def forward(self, x: SparseTensor, onto: SparseTensor | Grid | None = None) -> SparseTensor:
        inputs = self._input_grid(x)
        checks.floating(type(self).__name__, x.features)
        outputs = inputs._strided(self.stride) if onto is None else self._target_grid(inputs, onto)
        matrix = pooling.window_matrix(inputs, outputs, self._window)
        return on_grid(pooling.pool(x.features, matrix, self._reduce), outputs)


class SumPool(_Pool):
    """The sum over each window, in ``dims`` dimensions."""

    _reduce = "sum"


class AvgPool(_Pool):
    """The mean over the sites that are present in each window, in ``dims`` dimensions."""

    _reduce = "mean"


class MaxPool(_Pool):
    """The maximum over the sites that are present in each window, in ``dims`` dimensions."""

    _reduce = "max"


class Unpool(_Pooling):
    """The transpose of `SumPool`: each site sums the inputs whose window it lies in.

    By default that copies each cell to the sites in it. The output lands on the grid that the
    input was strided from; with ``expand``, on every site of the windows.
    """

    def __init__(
        self,
        kernel_size: PerAxis | Kernel,
        stride: PerAxis | None = None,
        *,
        dilation: PerAxis = 1,
        expand: bool = False,
        dims: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation=dilation, dims=dims)
        self.expand = expand

    def forward(self, x: SparseTensor, onto: SparseTensor | Grid | None = None) -> SparseTensor:
        inputs = self._input_grid(x)
        checks.floating(type(self).__name__, x.features)
        if onto is None:
            outputs = self._finer_grid(inputs, self.expand)
        else:
            outputs = self._target_grid(inputs, onto)
        matrix = pooling.window_matrix(outputs, inputs, self._window)
        return on_grid(matrix._multiply(x.features, transposed=True), outputs)

    def extra_repr(self) -> str:
        return super().extra_repr() + ", expand=True" * self.expand


class _GlobalPool(nn.Module):
    """Gives ``batch_size`` rows, in order, each at its sample's origin."""

    _reduce: str

    def forward(self, x: SparseTensor) -> SparseTensor:
        require_sparse(type(self).__name__, x)
        checks.floating(type(self).__name__, x.features)
        batch_size, dims = x.batch_size, len(x.stride)
        samples = torch.arange(batch_size, dtype=torch.int32, device=x.device)
        origins = Sites(nn.functional.pad(samples[:, None], (0, dims)))
        matrix = pooling.group_matrix(x.coords[:, 0], batch_size)
        pooled = pooling.pool(x.features, matrix, self._reduce)
        return on_grid(pooled, Grid._of(origins, (1,) * dims, batch_size))


class GlobalSumPool(_GlobalPool):
    """The sum over each sample."""

    _reduce = "sum"


class GlobalAvgPool(_GlobalPool):
    """The mean over each sample."""

    _reduce = "mean"


class GlobalMaxPool(_GlobalPool):
    """The maximum over each sample."""

    _reduce = "max"
