"""A sparse matrix, or a batch of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends.cache import Cache
from sparseconv.backends.contract import accumulator
from sparseconv.blas import _arguments
from sparseconv.blas._products import Constant, Engine, merge, multiply
from sparseconv.blas._structure import Structure


class SparseMatrix:
    """Values at fixed entries, of which repeated ones add up. `coo` and `csr` make one.

    It keeps what its products derive from the entries. It keeps no copy of the values, which may
    therefore be a parameter that changes between calls.
    """

    # `_operations` binds these, since the products are built on this class.
    __matmul__: ClassVar[Callable[[SparseMatrix, Any], Any]]
    __rmatmul__: ClassVar[Callable[[SparseMatrix, Any], Any]]

    def __init__(
        self,
        structure: Structure,
        values: Tensor,
        shape: tuple[int, ...],
        layout: str = "coo",
        index_dtype: torch.dtype = torch.int64,
        is_stacked: bool = False,
    ) -> None:
        # Matrices with entries of their own are stacked along the diagonal of one structure.
        self._structure, self._is_stacked = structure, is_stacked
        self._values, self._values_shape, self._shape = values, values.shape, shape
        self._layout, self._index_dtype, self._constants = layout, index_dtype, Cache()

    @property
    def shape(self) -> torch.Size:
        """(M, N), or (B, M, N)."""
        return torch.Size(self._shape)

    @property
    def layout(self) -> str:
        """Either "coo" or "csr"."""
        return self._layout

    @property
    def values(self) -> Tensor:
        """[nnz], or [B, nnz]."""
        return self._values

    @property
    def dtype(self) -> torch.dtype:
        """That of the values."""
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        """That of the values and the indices."""
        return self._structure.rows.device

    @property
    def nnz(self) -> int:
        """The length of the last axis of `values`."""
        return self._values_shape[-1]

    @property
    def rows(self) -> Tensor:
        """A copy of each entry's row, in the index type that was given."""
        return self._indices(self._structure.rows, self._shape[-2])

    @property
    def cols(self) -> Tensor:
        """A copy of each entry's column."""
        return self._indices(self._structure.cols, self._shape[-1])

    @property
    def batch(self) -> Tensor | None:
        """The matrix that each entry is in, if those of a batch have entries of their own."""
        if not self._is_stacked:
            return None
        matrices = self._structure.rows // max(self._shape[-2], 1)
        return matrices.to(self._index_dtype).view(self._values_shape)

    @property
    def row_offsets(self) -> Tensor:
        """Where each row of a CSR matrix starts: [M + 1], or [B, M + 1] with a `batch`."""
        if self._layout != "csr":
            raise ValueError("row_offsets: this matrix is in COO layout; call to_csr() first")
        offsets = self._structure.pattern.row_offsets.to(self._index_dtype, copy=True)
        if not self._is_stacked:
            return offsets
        count, rows, _ = self._shape
        offsets = offsets.as_strided((count, rows + 1), (rows, 1))
        return offsets - offsets[:, :1]

    @property
    def T(self) -> SparseMatrix:  # noqa: N802
        """Each matrix's transpose, in COO layout. It shares the values and the sorted forms."""
        *batch, rows, cols = self._shape
        return self._with(self._structure.T, self._values, (*batch, cols, rows), "coo")

    def with_values(self, values: Tensor) -> SparseMatrix:
        """Other values at the same entries, which are not checked or sorted again."""
        _arguments.values("with_values", values, self._structure.rows)
        entries = self._values_shape if self._is_stacked else self._values_shape[-1:]
        if entries not in (values.shape, None if self._is_stacked else values.shape[1:]):
            raise ValueError(
                f"with_values: the entries are {list(entries)}, but values {list(values.shape)}"
            )
        shape = self._shape
        if values.shape != entries:
            shape = len(values), *shape[-2:]
        return self._with(self._structure, values, shape, self._layout)

    def to(self, *args: Any, **kwargs: Any) -> SparseMatrix:
        """As `torch.Tensor.to`; a dtype applies to the values alone."""
        values, structure = self._values.to(*args, **kwargs), self._structure
        if values.device != self.device:
            rows, cols = structure.rows.to(values.device), structure.cols.to(values.device)
            structure = Structure(rows, cols, structure.shape, self._layout == "csr")
        _arguments.values("to", values, structure.rows)
        return self._with(structure, values, self._shape, self._layout)

    def to_coo(self) -> SparseMatrix:
        """The same entries in the same order."""
        return self._with(self._structure, self._values, self._shape, "coo")

    def to_csr(self) -> SparseMatrix:
        """The distinct entries, by row and then column."""
        values = merge(self._structure, self._wide("to_csr")).to(self.dtype)
        return self._with(self._structure.merged.structure, values, self._shape, "csr")

    def to_dense(self) -> Tensor:
        """A dense tensor of this shape."""
        merged = self.to_csr()
        values, (*batch, rows, cols) = merged._values, self._shape
        if merged._is_stacked:
            places = merged._structure.rows.long() * cols + merged.cols
            dense = values.new_zeros(batch[0] * rows * cols)
        else:
            places = merged._structure.keys()
            dense = values.new_zeros(*values.shape[:-1], rows * cols)
            if values.ndim <= len(batch):
                dense, values = dense.expand(*batch, -1), values.expand(*batch, -1)
        return dense.index_copy(-1, places, values).view(self._shape)

    def to_torch(self) -> Tensor:
        """A coalesced torch tensor in the same layout.

        torch's batches of CSR matrices have equally many entries each, so other ones become COO.
        So do complex values that need a gradient, which torch's CSR tensors refuse.
        """
        merged = self.to_csr()
        if len(self._shape) == 3:
            merged = merged._stacked(self._shape[0])
        values, cols, batch = merged._values, merged.cols, merged.batch
        if self._layout == "csr" and not (values.is_complex() and values.requires_grad):
            offsets = merged.row_offsets
            counts = [] if batch is None else offsets[:, -1].unique().tolist()
            if batch is None or len(counts) == 1:
                size = *self._shape[:-2], *(counts or [merged.nnz])
                parts = offsets, cols.view(size), values.view(size)
                return torch.sparse_csr_tensor(*parts, self._shape, check_invariants=False)
        indices = torch.stack([*([] if batch is None else [batch]), merged.rows, cols]).long()
        return torch.sparse_coo_tensor(
            indices, values, self._shape, check_invariants=False, is_coalesced=True
        )

    def to_scipy(self) -> Any:
        """A ``coo_array`` or a ``csr_array``. It takes no batch, and widens 16-bit values."""
        from scipy import sparse

        if len(self._shape) == 3:
            raise ValueError(f"to_scipy: expected one matrix, got a batch of {list(self._shape)}")
        values, cols = self._wide("to_scipy").numpy(force=True).copy(), self.cols.cpu().numpy()
        if self._layout == "csr":
            return sparse.csr_array((values, cols, self.row_offsets.cpu().numpy()), self._shape)
        return sparse.coo_array((values, (self.rows.cpu().numpy(), cols)), self._shape)

    def __repr__(self) -> str:
        return (
            f"SparseMatrix(shape={list(self._shape)}, nnz={self.nnz}, layout={self._layout!r}, "
            f"dtype={self.dtype}, device={self.device})"
        )

    def _with(
        self, structure: Structure, values: Tensor, shape: tuple[int, ...], layout: str
    ) -> SparseMatrix:
        return SparseMatrix(structure, values, shape, layout, self._index_dtype, self._is_stacked)

    def _indices(self, indices: Tensor, size: int) -> Tensor:
        if self._is_stacked:
            indices = (indices % max(size, 1)).view(self._values_shape)
        return indices.to(self._index_dtype, copy=True)

    def _wide(self, op: str) -> Tensor:
        """The values as products take them."""
        values = self._values
        # A parameter's data can be swapped, as when its module moves to another device.
        if values.shape != self._values_shape or values.device != self.device:
            raise ValueError(
                f"{op}: the matrix was made with values {list(self._values_shape)} on "
                f"{self.device}, but they are now {list(values.shape)} on {values.device}"
            )
        return (values.flatten() if self._is_stacked else values).to(accumulator(values.dtype))

    def _stacked(self, count: int) -> SparseMatrix:
        """A batch of ``count``, where each matrix has entries of its own."""
        if self._is_stacked:
            return self
        own, shape = self._structure, (count, *self._shape[-2:])
        matrices = torch.arange(count, device=self.device)[:, None]
        structure = stack(matrices, own.rows, own.cols, shape, self._layout == "csr")
        values = self._values.expand(count, -1).flatten().contiguous()
        return SparseMatrix(structure, values, shape, self._layout, self._index_dtype, True)

    def _multiply(
        self, dense: Tensor, *, average: bool = False, transposed: bool = False
    ) -> Tensor:
        """A `fixed` matrix, or its transpose, times ``dense``. It may average each row instead."""
        values = self._constant(accumulator(dense.dtype), average)
        structure = self._structure.T if transposed else self._structure
        return multiply(structure, values, dense, Engine.of(dense))

    def _constant(self, dtype: torch.dtype, average: bool) -> Constant:
        def make() -> Constant:
            if not average:
                return Constant(self._values.to(dtype).contiguous())
            pattern = self._structure.pattern
            real = dtype.to_real() if dtype.is_complex else dtype
            weights = backends.select(pattern.rows).average_weights(pattern, real)
            return Constant(weights.to(dtype))

        return self._constants.get((dtype, average), make)


def stack(
    matrices: Tensor, rows: Tensor, cols: Tensor, shape: tuple[int, ...], is_sorted: bool
) -> Structure:
    """The structure that has a batch's matrices along its diagonal."""
    count, height, width = shape
    size = _arguments.matrix_size("the batch as a whole", count * height, count * width)
    rows, cols = (matrices * height + rows).flatten(), (matrices * width + cols).flatten()
    return Structure(rows, cols, size, is_sorted)


def fixed(
    rows: Tensor,
    cols: Tensor,
    shape: tuple[int, int],
    *,
    weights: Tensor | None = None,
    is_sorted: bool = False,
) -> SparseMatrix:
    """A matrix for pooling: constant ``weights``, or ones, at entries that are trusted."""
    if not is_sorted:
        rows, order = rows.int().sort(stable=True)
        cols, weights = cols[order], None if weights is None else weights[order]
    if weights is None:
        weights = rows.new_ones((), dtype=torch.float32).expand(rows.shape)
    return SparseMatrix(Structure(rows, cols, shape, is_sorted=True), weights.detach(), shape)
