"""The public products. They check their operands, and bring batches and factors into shape."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from sparseconv.backends import checks
from sparseconv.backends.contract import accumulator
from sparseconv.blas import _arguments
from sparseconv.blas._build import checked_structure, from_torch
from sparseconv.blas._matrix import SparseMatrix
from sparseconv.blas._products import Constant, Engine, multiply, sampled_product
from sparseconv.blas._sparse_product import sparse_product, sparse_sum
from sparseconv.blas._structure import Structure

Sparse = SparseMatrix | Tensor


def spmm(
    a: Sparse,
    b: Tensor,
    alpha: complex = 1,
    beta: complex = 0,
    c: Tensor | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    algorithm: str | None = None,
) -> Tensor:
    """``alpha * a @ b + beta * c`` for a sparse ``a`` [M, K] and a dense ``b`` [K, N].

    Any operand may be a batch. ``c`` is not written to, and is not read if ``beta`` is zero.
    ``algorithm`` is one of `ALGORITHMS`, and runs the product on the GPU vendor's library.
    """
    a, b = _sparse("spmm", "a", a, transpose_a), _dense("spmm", "b", b, transpose_b)
    c = None if c is None else _dense("spmm", "c", c)
    return _spmm("spmm", a, b, alpha, beta, c, ("b", "c"), _arguments.algorithm(algorithm))


def spmv(
    a: Sparse,
    x: Tensor,
    alpha: complex = 1,
    beta: complex = 0,
    y: Tensor | None = None,
    transpose_a: bool = False,
) -> Tensor:
    """``alpha * a @ x + beta * y`` for a vector ``x`` [K], or a batch of them [B, K]."""
    a, x = _sparse("spmv", "a", a, transpose_a), _column("x", x)
    y = None if y is None else _column("y", y)
    return _spmm("spmv", a, x, alpha, beta, y, ("x", "y"), None).squeeze(-1)


def spmm_average(
    rows: Tensor, cols: Tensor, shape: Sequence[int], b: Tensor
) -> tuple[Tensor, SparseMatrix]:
    """Each row's mean of ``b[cols]``, or zeros where it has no entry. Repeated entries count.

    Also returns the matrix that gives this product, sorted by row and then column.
    """
    op = "spmm_average"
    sizes, b = _arguments.shape(op, shape), _dense(op, "b", b)
    given = checked_structure(op, rows, cols, sizes)
    checks.same_device(op, "indices are", rows, "b is", b)
    _arguments.inner_sizes(op, sizes, b.shape)
    order = given.keys().argsort()
    structure = Structure(given.rows[order], given.cols[order], given.shape, is_sorted=True)
    ones = b.new_ones(()).expand(rows.shape)
    matrix = SparseMatrix(structure, ones, sizes, "coo", cols.dtype, rows.ndim == 2)
    weights = matrix._constant(accumulator(b.dtype), average=True)
    out = _multiply(matrix, weights, b, _batch(op, a=matrix, b=b), None)
    return out, matrix.with_values(weights.values.to(b.dtype, copy=True).view(rows.shape))


def sddmm(
    a: Tensor,
    b: Tensor,
    pattern: Sparse,
    alpha: complex = 1,
    beta: complex = 0,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> SparseMatrix:
    """``alpha * a @ b + beta * pattern`` at the entries of ``pattern`` [M, N], in their order.

    ``a`` [M, K] and ``b`` [K, N] are dense. Any operand may be a batch.
    """
    op = "sddmm"
    a, b = _dense(op, "a", a, transpose_a), _dense(op, "b", b, transpose_b)
    pattern = _sparse(op, "pattern", pattern)
    addend = pattern._wide(op)
    _arguments.same_kind(op, "a", a, "b", b)
    _arguments.same_kind(op, "a", a, "pattern", pattern.values)
    _arguments.factors(op, a.dtype, alpha=alpha, beta=beta)
    _arguments.inner_sizes(op, a.shape, b.shape)
    size = _result_size(op, a.shape, b.shape, "pattern", pattern.shape)
    batch, dtype = _batch(op, a=a, b=b, pattern=pattern), torch.promote_types(a.dtype, b.dtype)
    left, right = a.to(dtype), b.mT.to(dtype)
    if pattern._is_stacked:
        left, right = _stacked_rows(left, batch), _stacked_rows(right, batch)
    values = _scaled(sampled_product(pattern._structure, left, right, Engine.of(a)), alpha)
    if beta != 0:
        values = torch.add(values, addend, alpha=beta)
    if pattern._is_stacked:
        values = values.view(pattern.values.shape)
    else:
        values = _repeated(values, (*batch, pattern.nnz))
    return pattern._with(pattern._structure, values.to(dtype), (*batch, *size), pattern.layout)


def spgemm(
    a: Sparse,
    b: Sparse,
    alpha: complex = 1,
    beta: complex = 0,
    c: Sparse | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> SparseMatrix:
    """``alpha * a @ b + beta * c`` for sparse operands, in CSR layout.

    An entry whose terms cancel stays, as a zero. Any operand may be a batch.
    """
    op = "spgemm"
    a, b = _sparse(op, "a", a, transpose_a), _sparse(op, "b", b, transpose_b)
    operands = {"a": a, "b": b} | ({} if c is None else {"c": _sparse(op, "c", c)})
    for name, other in operands.items():
        _arguments.same_kind(op, "a", a.values, name, other.values)
    _arguments.factors(op, a.dtype, alpha=alpha, beta=beta)
    _arguments.inner_sizes(op, a.shape, b.shape)
    size = _result_size(op, a.shape, b.shape, "c", None if c is None else c.shape, beta)
    batch, matrices = _batch(op, **operands), list(operands.values())
    if is_stacked := any(matrix._is_stacked for matrix in matrices):
        matrices = [matrix._stacked(*batch) for matrix in matrices]
    left, right, *addend = ((matrix._structure, matrix._wide(op)) for matrix in matrices)
    structure, values = sparse_product(left, right, Engine.of(a.values))
    values = _scaled(values, alpha)
    if beta != 0:
        ((entries, more),) = addend
        structure, values = sparse_sum((structure, values), (entries, _scaled(more, beta)))
    if not is_stacked:
        values = _repeated(values, (*batch, values.shape[-1]))
    values = values.to(torch.promote_types(a.dtype, b.dtype))
    return SparseMatrix(structure, values, (*batch, *size), "csr", a._index_dtype, is_stacked)


def matmul(a: Sparse, b: Sparse) -> Sparse:
    """``a @ b``, of which at least one is a `SparseMatrix`."""
    if not isinstance(a, SparseMatrix | Tensor) or not isinstance(b, SparseMatrix | Tensor):
        return NotImplemented
    if isinstance(b, Tensor) and b.layout is torch.strided:
        return spmv(a, b) if b.ndim == 1 else spmm(a, b)
    if isinstance(a, Tensor) and a.layout is torch.strided:
        if a.ndim == 1:
            return spmv(b, a, transpose_a=True)
        return spmm(b, a, transpose_a=True, transpose_b=True).mT
    return spgemm(a, b)


SparseMatrix.__matmul__ = matmul
SparseMatrix.__rmatmul__ = lambda b, a: matmul(a, b)


def _spmm(
    op: str,
    a: SparseMatrix,
    b: Tensor,
    alpha: complex,
    beta: complex,
    c: Tensor | None,
    names: tuple[str, str],
    algorithm: str | None,
) -> Tensor:
    values = a._wide(op)
    dense = {names[0]: b} | ({} if c is None else {names[1]: c})
    for name, operand in dense.items():
        _arguments.same_kind(op, "a", a.values, name, operand)
    _arguments.factors(op, b.dtype, alpha=alpha, beta=beta)
    _arguments.inner_sizes(op, a.shape, b.shape)
    _result_size(op, a.shape, b.shape, names[1], None if c is None else c.shape, beta)
    batch, values = _batch(op, a=a, **dense), _scaled(values, alpha)
    if c is None or beta == 0:
        return _multiply(a, values, b, batch, algorithm)
    # Widened, so that a 16-bit result is rounded once.
    product = _multiply(a, values, b.to(values.dtype), batch, algorithm)
    return product.add_(c, alpha=beta).to(b.dtype)


def _multiply(
    a: SparseMatrix,
    values: Tensor | Constant,
    b: Tensor,
    batch: tuple[int, ...],
    algorithm: str | None,
) -> Tensor:
    engine, shape = Engine.of(b, algorithm), (*batch, a.shape[-2], b.shape[-1])
    if a._is_stacked:
        return multiply(a._structure, values, _stacked_rows(b, batch), engine).view(shape)
    return _repeated(multiply(a._structure, values, b, engine), shape)


def _sparse(op: str, name: str, matrix: Sparse, transpose: bool = False) -> SparseMatrix:
    if isinstance(matrix, Tensor) and matrix.layout is not torch.strided:
        matrix = from_torch(matrix)
    if not isinstance(matrix, SparseMatrix):
        kind = "a dense tensor" if isinstance(matrix, Tensor) else type(matrix).__name__
        raise TypeError(f"{op}: {name} must be a SparseMatrix or a torch sparse tensor, got {kind}")
    return matrix.T if transpose else matrix


def _dense(op: str, name: str, matrix: Tensor, transpose: bool = False) -> Tensor:
    _arguments.numbers(op, name, matrix)
    if matrix.ndim not in (2, 3):
        raise ValueError(f"{op}: {name} must be a matrix or a batch, got {list(matrix.shape)}")
    return matrix.mT if transpose else matrix


def _column(name: str, vector: Tensor) -> Tensor:
    _arguments.numbers("spmv", name, vector)
    if vector.ndim not in (1, 2):
        raise ValueError(f"spmv: {name} must be a vector or a batch, got {list(vector.shape)}")
    return vector[..., None]


def _result_size(
    op: str, a: torch.Size, b: torch.Size, name: str, addend: torch.Size | None, beta: complex = 0
) -> tuple[int, int]:
    """The rows and columns of the product, which the operand that is added must have too."""
    size = a[-2], b[-1]
    if addend is None and beta != 0:
        raise ValueError(f"{op}: beta is {beta}, but there is no {name} for it to scale")
    if addend is not None and addend[-2:] != size:
        raise ValueError(f"{op}: the product is {list(size)}, but {name} is {list(addend)}")
    return size


def _batch(op: str, **operands: Sparse) -> tuple[int, ...]:
    batch = _arguments.batch(op, **{name: operand.shape for name, operand in operands.items()})
    for name, matrix in operands.items():
        if isinstance(matrix, SparseMatrix) and matrix._is_stacked and matrix.shape[:1] != batch:
            raise ValueError(
                f"{op}: {name} has indices for a batch of one, but the batch is {batch[0]}; "
                "give it indices of one axis to share it"
            )
    return batch


def _scaled(values: Tensor, factor: complex) -> Tensor:
    return values if factor == 1 else values * factor


def _stacked_rows(dense: Tensor, batch: tuple[int, ...]) -> Tensor:
    """The operand of a stacked structure: the batch's matrices, one below another."""
    return dense.expand(*batch, *dense.shape[-2:]).flatten(0, 1)


def _repeated(result: Tensor, shape: tuple[int, ...]) -> Tensor:
    """``result`` for each product of a batch that shares all that went into it."""
    return result if result.shape == shape else result.expand(shape).clone()
