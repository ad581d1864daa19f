"""Making a matrix from its entries, or from another library's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends import checks
from sparseconv.blas import _arguments
from sparseconv.blas._matrix import SparseMatrix, stack
from sparseconv.blas._structure import Structure


def coo(
    rows: Tensor, cols: Tensor, values: Tensor, shape: Sequence[int], *, is_sorted: bool = False
) -> SparseMatrix:
    """``values`` [nnz] at ``rows`` and ``cols`` [nnz], in any order. Repeated entries add up.

    With a ``shape`` of (B, M, N), ``values`` may be [B, nnz], and then the indices may be too.
    ``is_sorted`` says that the rows never decrease, and raises if they do.
    """
    sizes = _arguments.shape("coo", shape)
    structure = checked_structure("coo", rows, cols, sizes, is_sorted)
    _check_values("coo", values, cols, sizes)
    return SparseMatrix(structure, values, sizes, "coo", cols.dtype, cols.ndim == 2)


def csr(row_offsets: Tensor, cols: Tensor, values: Tensor, shape: Sequence[int]) -> SparseMatrix:
    """Row r has the ``cols`` and ``values`` from ``row_offsets[r]`` to ``row_offsets[r + 1]``.

    Batches are as in `coo`. A row's columns may come in any order, and may repeat.
    """
    sizes = _arguments.shape("csr", shape)
    _arguments.indices("csr", "row_offsets", row_offsets, sizes)
    _arguments.indices("csr", "cols", cols, sizes)
    checks.same_device("csr", "row_offsets are", row_offsets, "cols are", cols)
    _check_values("csr", values, cols, sizes)
    expected, count = (*cols.shape[:-1], sizes[-2] + 1), cols.shape[-1]
    if row_offsets.shape != expected:
        raise ValueError(
            f"csr: row_offsets must be {list(expected)} for shape {list(sizes)}, "
            f"got {list(row_offsets.shape)}"
        )
    wrong_ends = ((row_offsets[..., 0] != 0) | (row_offsets[..., -1] != count)).any()
    if any(
        _arguments.in_range("csr", {"cols": (cols, sizes[-1])}, wrong_ends, _decreases(row_offsets))
    ):
        raise ValueError(
            f"csr: row_offsets must run from 0 to the {count} entries and never decrease, "
            f"got {row_offsets}"
        )
    places = torch.arange(count, device=cols.device).expand(cols.shape).contiguous()
    rows = torch.searchsorted(row_offsets.long().contiguous(), places, right=True) - 1
    structure = _structure(rows, cols, sizes, is_sorted=True)
    return SparseMatrix(structure, values, sizes, "csr", cols.dtype, cols.ndim == 2)


def from_torch(tensor: Tensor) -> SparseMatrix:
    """A COO, CSR or CSC tensor with two or three axes. Gradients flow back to it."""
    checks.tensor("from_torch: tensor", tensor)
    layouts = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
    if tensor.layout not in layouts or tensor.dense_dim():
        raise TypeError(
            "from_torch: expected a COO, CSR or CSC tensor of scalars, got layout "
            f"{tensor.layout} with {tensor.dense_dim()} dense axes"
        )
    sizes = _arguments.shape("from_torch", tensor.shape)
    if tensor.layout is torch.sparse_csr:
        return csr(tensor.crow_indices(), tensor.col_indices(), tensor.values(), sizes)
    if tensor.layout is torch.sparse_csc:
        swapped = *sizes[:-2], sizes[-1], sizes[-2]
        return csr(tensor.ccol_indices(), tensor.row_indices(), tensor.values(), swapped).T
    # torch does not check its indices, and coalescing would fold a wrong one into a right one.
    names = ("batch indices", "rows", "cols")[-len(sizes) :]
    limits = zip(tensor._indices(), sizes, strict=True)
    *batch, rows, _ = tensor._indices()
    stacked_rows = rows + batch[0] * sizes[-2] if batch else rows
    (is_unsorted,) = _arguments.in_range(
        "from_torch", dict(zip(names, limits, strict=True)), _decreases(stacked_rows)
    )
    if tensor.requires_grad and not tensor.is_coalesced():
        tensor, is_unsorted = tensor.coalesce(), False
    values = tensor.values() if tensor.requires_grad else tensor._values()
    *batch, rows, cols = tensor._indices()
    _arguments.values("from_torch", values, rows)
    if batch:
        structure = stack(batch[0], rows, cols, sizes, not is_unsorted)
    else:
        structure = _structure(rows, cols, sizes, not is_unsorted)
    return SparseMatrix(structure, values, sizes, is_stacked=bool(batch))


def from_scipy(matrix: Any, device: torch.device | str | None = None) -> SparseMatrix:
    """A copy of a SciPy sparse matrix or array. CSR stays CSR, and any other format becomes COO."""
    if not hasattr(matrix, "tocoo"):
        raise TypeError(f"from_scipy: expected a SciPy sparse matrix, got {type(matrix).__name__}")
    if len(matrix.shape) != 2:
        raise ValueError(f"from_scipy: expected two axes, got shape {list(matrix.shape)}")

    def copy(array: Any) -> Tensor:
        return torch.from_numpy(array.copy()).to(device)

    if matrix.format == "csr":
        return csr(copy(matrix.indptr), copy(matrix.indices), copy(matrix.data), matrix.shape)
    matrix = matrix.tocoo()
    return coo(copy(matrix.row), copy(matrix.col), copy(matrix.data), matrix.shape)


def checked_structure(
    op: str, rows: Tensor, cols: Tensor, sizes: tuple[int, ...], is_sorted: bool = False
) -> Structure:
    """The structure of a user's COO indices. Checking them waits for the device once."""
    _arguments.indices(op, "rows", rows, sizes)
    _arguments.indices(op, "cols", cols, sizes)
    if rows.shape != cols.shape:
        raise ValueError(f"{op}: rows are {list(rows.shape)}, but cols {list(cols.shape)}")
    checks.same_device(op, "rows are", rows, "cols are", cols)
    limits = {"rows": (rows, sizes[-2]), "cols": (cols, sizes[-1])}
    (is_unsorted,) = _arguments.in_range(op, limits, _decreases(rows))
    if is_sorted and is_unsorted:
        raise ValueError(f"{op}: is_sorted is set, but the rows decrease somewhere")
    return _structure(rows, cols, sizes, not is_unsorted)


def _decreases(indices: Tensor) -> Tensor:
    return (indices[..., 1:] < indices[..., :-1]).any()


def _structure(rows: Tensor, cols: Tensor, sizes: tuple[int, ...], is_sorted: bool) -> Structure:
    """It has its own copy of the indices, which therefore stay as they were checked."""
    if rows.ndim == 2:
        matrices = torch.arange(len(rows), device=rows.device)[:, None]
        return stack(matrices, rows, cols, sizes, is_sorted)
    rows, cols = rows.to(torch.int32, copy=True), cols.to(torch.int32, copy=True)
    return Structure(rows, cols, (sizes[-2], sizes[-1]), is_sorted)


def _check_values(op: str, values: Tensor, cols: Tensor, sizes: tuple[int, ...]) -> None:
    _arguments.values(op, values, cols)
    if values.shape not in (cols.shape, (*sizes[:-2], cols.shape[-1])):
        raise ValueError(
            f"{op}: the indices are {list(cols.shape)} and the shape {list(sizes)}, "
            f"but values {list(values.shape)}"
        )
