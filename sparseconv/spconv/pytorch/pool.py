"""Pooling. Its sites and pairs are those of a convolution."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from sparseconv.backends import checks
from sparseconv.backends.torch_internals import is_under_compile
from sparseconv.functional import pooling
from sparseconv.functional.recording import computed
from sparseconv.functional.rectified_max import rectified_max
from sparseconv.spconv.core import ConvAlgo
from sparseconv.spconv.pytorch._graphs import outside_graph
from sparseconv.spconv.pytorch._windowed import Windowed
from sparseconv.spconv.pytorch.core import SparseConvTensor, require_tensor
from sparseconv.spconv.pytorch.modules import SparseModule
from sparseconv.tensor import operations
from sparseconv.tensor.repeats import pair_matrix
from sparseconv.tensor.sparse_tensor import on_grid


class _Pool(Windowed):
    _reduce: str

    def __init__(
        self,
        ndim: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: Any = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        window = kernel_size, kernel_size if stride is None else stride, padding, dilation, 0
        super().__init__(ndim, window, subm, indice_key, algo, record_voxel_count, name)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        if is_under_compile():
            return outside_graph(_Pool.forward, self, input)
        op = type(self).__name__
        require_tensor(op, input)
        record = self._record(op, input, form := self._current_form(op))
        source, outputs = record._source, record._target.grid
        feats = input._operand_on(op, source.grid)
        if source.repeats is None:
            x = on_grid(feats, source.grid)
            out = operations.pool(op, x, self._reduce, form.geometry, outputs)
            return self._output(input, out, record)
        checks.floating(op, feats)
        feats, matrix = computed(feats), pair_matrix(record._row_pairs(), len(outputs))
        is_mean = self._reduce == "mean"
        feats = pooling.pool(feats, matrix, "mean") if is_mean else rectified_max(feats, matrix)
        return self._output(input, on_grid(feats, outputs), record)


class SparseMaxPool(_Pool):
    """The largest of zero and the rows present. Each row that ties gets the whole gradient."""

    _reduce = "rectified_max"


class SparseAvgPool(_Pool):
    """The mean of the rows present."""

    _reduce = "mean"


class _FixedAxes(_Pool):
    """``stride`` defaults to ``kernel_size``."""

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(self.ndim, *window, indice_key, False, algo, record_voxel_count, name)


class SparseGlobalMaxOrAvgPool(SparseModule):
    """Gives a torch tensor [batch_size, C]. A sample with no rows gets zeros."""

    def __init__(self, is_mean: bool, name: str | None = None) -> None:
        super().__init__(name)
        self.is_mean = is_mean

    def forward(self, input: SparseConvTensor) -> Tensor:
        if is_under_compile():
            return outside_graph(SparseGlobalMaxOrAvgPool.forward, self, input)
        op, reduce = type(self).__name__, "mean" if self.is_mean else "max"
        require_tensor(op, input)
        grid, samples = input._located().grid, checks.positive("batch_size", input.batch_size)
        origins = grid._origins(max(samples, grid.batch_size), grid.stride)
        x = on_grid(input._operand_on(op, grid), grid)
        pooled = operations.pool_samples(op, x, reduce, origins).features
        return pooled if origins.batch_size == samples else pooled[:samples]


class SparseGlobalAvgPool(SparseGlobalMaxOrAvgPool):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(True, name)


class SparseGlobalMaxPool(SparseGlobalMaxOrAvgPool):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(False, name)


class SparseMaxPool1d(_FixedAxes, SparseMaxPool):
    ndim = 1


class SparseMaxPool2d(_FixedAxes, SparseMaxPool):
    ndim = 2


class SparseMaxPool3d(_FixedAxes, SparseMaxPool):
    ndim = 3


class SparseMaxPool4d(_FixedAxes, SparseMaxPool):
    ndim = 4


class SparseAvgPool1d(_FixedAxes, SparseAvgPool):
    ndim = 1


class SparseAvgPool2d(_FixedAxes, SparseAvgPool):
    ndim = 2


class SparseAvgPool3d(_FixedAxes, SparseAvgPool):
    ndim = 3
