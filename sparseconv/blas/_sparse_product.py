"""SpGEMM on structures: by a kernel where there is one, and otherwise by terms."""

from __future__ import annotations

import torch
from torch import Tensor

from sparseconv.backends.contract import Pattern
from sparseconv.blas._products import Engine, in_order, merge, needs_gradient
from sparseconv.blas._structure import Structure
from sparseconv.blas._terms import differentiable, product_by_terms

Entries = tuple[Structure, Tensor]  # with values as in _products.py


def sparse_product(left: Entries, right: Entries, engine: Engine) -> Entries:
    """``left @ right``, at every entry that has a term, by row and then column."""
    (a, a_values), (b, b_values) = left, right
    merged, kernel = engine.library is not None, (engine.library or engine.backend).spgemm
    with torch.no_grad():
        found = kernel(*_operand(*left, merged), *_operand(*right, merged), b.shape[1])
        rows, cols, values = found or product_by_terms(a, a_values, b, b_values)
    product = Structure(rows, cols, (a.shape[0], b.shape[1]), is_sorted=True)
    if needs_gradient(a_values, b_values):
        values = differentiable((a, b, product), a_values, b_values, values)
    return product, values


def sparse_sum(left: Entries, right: Entries) -> Entries:
    """``left + right``, at the entries of either, by row and then column."""
    (a, a_values), (b, b_values) = left, right
    both = Structure(torch.cat([a.rows, b.rows]), torch.cat([a.cols, b.cols]), a.shape)
    batch = torch.broadcast_shapes(a_values.shape[:-1], b_values.shape[:-1])
    values = torch.cat([a_values.expand(*batch, -1), b_values.expand(*batch, -1)], -1)
    return both.merged.structure, merge(both, values)


def _operand(structure: Structure, values: Tensor, merged: bool) -> tuple[Pattern, Tensor]:
    pattern = (structure.merged.structure if merged else structure).pattern
    return pattern, in_order(structure, values, merged)
