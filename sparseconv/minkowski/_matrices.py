"""Products with a matrix given by its entries."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from sparseconv import blas
from sparseconv.backends import checks
from sparseconv.blas import _arguments
from sparseconv.blas._build import checked_structure
from sparseconv.blas._matrix import fixed
from sparseconv.blas._structure import Structure
from sparseconv.functional.pooling import pool
from sparseconv.minkowski._common import Operation


def _indices(given: Tensor) -> Tensor:
    """MinkowskiEngine casts indices of any type."""
    checks.tensor("indices", given)
    return given if given.dtype is torch.int32 else given.long()


def _structure(op: str, rows: Tensor, cols: Tensor, size: Sequence[int], mat: Tensor) -> Structure:
    checks.tensor(f"{op}: mat", mat)
    checks.floating(op, mat)
    if len(size) != 2 or mat.ndim != 2 or len(mat) != size[1]:
        raise ValueError(f"{op}: cannot multiply size {list(size)} by {list(mat.shape)}")
    structure = checked_structure(op, _indices(rows), _indices(cols), _arguments.shape(op, size))
    checks.same_device(op, "rows are", rows, "mat is", mat)
    return structure


def spmm(
    rows: Tensor,
    cols: Tensor,
    vals: Tensor,
    size: Sequence[int],
    mat: Tensor,
    is_sorted: bool = False,
    cuda_spmm_alg: int = 1,
) -> Tensor:
    """The COO matrix of ``size`` times ``mat``, with a gradient for ``mat`` alone.

    ``vals`` is [n] or [n, 1], and repeated entries add up. The last two arguments are hints, with
    no effect.
    """
    entries = _structure("spmm", rows, cols, size, mat)
    checks.tensor("spmm: vals", vals)
    if vals.shape not in (rows.shape, (*rows.shape, 1)):
        raise ValueError(f"spmm: rows are {list(rows.shape)}, but vals {list(vals.shape)}")
    checks.same_device("spmm", "vals are", vals, "mat is", mat)
    return fixed(entries.rows, entries.cols, entries.shape, weights=vals.flatten())._multiply(mat)


def spmm_average(
    rows: Tensor, cols: Tensor, size: Sequence[int], mat: Tensor, cuda_spmm_alg: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's mean of ``mat[cols]``, then the matrix's entries [2, n] and their values."""
    out, matrix = blas.spmm_average(_indices(rows), _indices(cols), size, mat)
    return out, torch.stack([matrix.rows, matrix.cols]).long(), matrix.values


class MinkowskiSPMMFunction(Operation):
    @classmethod
    def apply(
        cls,
        rows: Tensor,
        cols: Tensor,
        vals: Tensor,
        size: Sequence[int],
        mat: Tensor,
        cuda_spmm_alg: int = 1,
    ) -> Tensor:
        return spmm(rows, cols, vals, size, mat)


class MinkowskiSPMMAverageFunction(Operation):
    @classmethod
    def apply(
        cls, rows: Tensor, cols: Tensor, size: Sequence[int], mat: Tensor, cuda_spmm_alg: int = 1
    ) -> Tensor:
        return spmm_average(rows, cols, size, mat)[0]


class MinkowskiDirectMaxPoolingFunction(Operation):
    @classmethod
    def apply(
        cls,
        in_map: Tensor,
        out_map: Tensor,
        in_feat: Tensor,
        out_nrows: int,
        is_sorted: bool = False,
    ) -> Tensor:
        """Row r is the maximum of ``in_feat[in_map[out_map == r]]``, or zero."""
        shape = int(out_nrows), len(in_feat)
        # A repeated entry would receive the gradient twice.
        entries = _structure("max pooling", out_map, in_map, shape, in_feat).merged.structure
        return pool(in_feat, fixed(entries.rows, entries.cols, shape, is_sorted=True), "max")
