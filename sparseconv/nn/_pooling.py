"""Pooling layers. A window or a sample with no site gives zeros."""

from __future__ import annotations

from torch import nn

from sparseconv.backends.checks import PerAxis
from sparseconv.geometry.grid import Grid
from sparseconv.nn._kernel import Kernel
from sparseconv.nn._windowed import Windowed
from sparseconv.tensor import operations
from sparseconv.tensor.sparse_tensor import SparseTensor, require_sparse


class _Pool(Windowed):
    """The sites and windows are a convolution's; ``stride`` defaults to ``kernel_size``."""

    _reduce: str

    def __init__(
        self,
        kernel_size: PerAxis | Kernel,
        stride: PerAxis | None = None,
        *,
        padding: PerAxis | None = None,
        dilation: PerAxis = 1,
        expand: bool = False,
        dims: int | None = None,
    ) -> None:
        if stride is None:
            if isinstance(kernel_size, Kernel):
                raise ValueError(f"{type(self).__name__}: a Kernel needs a stride, got None")
            stride = kernel_size
        super().__init__(kernel_size, stride, dilation, expand, padding, dims)

    def forward(self, x: SparseTensor, onto: SparseTensor | Grid | None = None) -> SparseTensor:
        """Pool ``x``. ``onto`` sets the output's sites and their order."""
        outputs = self._grids(x, onto)[1]
        return operations.pool(type(self).__name__, x, self._reduce, self._geometry, outputs)

    def extra_repr(self) -> str:
        return super().extra_repr() + ", expand=True" * self.expand


class SumPool(_Pool):
    """The sum over each window, in ``dims`` dimensions."""

    _reduce = "sum"


class AvgPool(_Pool):
    """The mean over the sites that are present in each window, in ``dims`` dimensions."""

    _reduce = "mean"


class MaxPool(_Pool):
    """The maximum over the sites that are present in each window, in ``dims`` dimensions."""

    _reduce = "max"


class Unpool(_Pool):
    """The transpose of `SumPool`: each site sums the inputs whose window it lies in.

    By default that copies each cell to the sites in it. The output lands on the grid that the
    input was strided from; with ``expand``, on every site of the windows.
    """

    _reduce, _is_transposed = "sum", True


class _GlobalPool(nn.Module):
    """Gives ``batch_size`` rows, in order, each at its sample's origin."""

    _reduce: str

    def forward(self, x: SparseTensor) -> SparseTensor:
        require_sparse(type(self).__name__, x)
        origins = x._grid._origins(x.batch_size, (1,) * len(x.stride))
        return operations.pool_samples(type(self).__name__, x, self._reduce, origins)


class GlobalSumPool(_GlobalPool):
    """The sum over each sample."""

    _reduce = "sum"


class GlobalAvgPool(_GlobalPool):
    """The mean over each sample."""

    _reduce = "mean"


class GlobalMaxPool(_GlobalPool):
    """The maximum over each sample."""

    _reduce = "max"
