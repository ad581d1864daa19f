"""SpMM and SDDMM on a structure. Each one's derivatives are made of the two.

Values are [nnz] or [B, nnz], in the entries' order and the accumulator's type. Dense operands are
[N, C] or [B, N, C]. A batch of one is shared, like an operand with no batch.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends.autograd import Function, apply
from sparseconv.backends.cache import Cache
from sparseconv.backends.contract import Backend, VendorLibrary, accumulator
from sparseconv.blas._structure import Structure


class Engine(NamedTuple):
    """What runs a product, and later its derivatives: a vendor's library, or else the back end."""

    backend: Backend
    library: VendorLibrary | None = None
    algorithm: str | None = None

    @classmethod
    def of(cls, tensor: Tensor, algorithm: str | None = None) -> Engine:
        backend = backends.select(tensor)
        return cls(backend, backend.library(algorithm), algorithm)


class Constant:
    """Real values that never change, so that each order of them is made only once."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.orders = values, Cache()


def needs_gradient(*operands: Tensor | Constant) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(operand, Tensor) and operand.requires_grad for operand in operands
    )


def multiply(
    structure: Structure, values: Tensor | Constant, dense: Tensor, engine: Engine
) -> Tensor:
    """The matrix times ``dense``, in the type of ``dense``."""
    if needs_gradient(values, dense) or engine.backend.is_transformed:
        return apply(_Multiply, engine.backend, values, dense, structure, engine)
    return _multiply(structure, values, dense, engine)


def sampled_product(structure: Structure, left: Tensor, right: Tensor, engine: Engine) -> Tensor:
    """``left @ right.mT`` at the entries, as values."""
    if needs_gradient(left, right) or engine.backend.is_transformed:
        return apply(_SampledProduct, engine.backend, left, right, structure, engine)
    return _sampled_product(structure, left, right, engine)


def segment_sum(groups: Structure, values: Tensor) -> Tensor:
    """For each row of ``groups``, the sum of the ``values`` that its columns name."""
    ones = Constant(values.new_ones(groups.rows.shape))
    return multiply(groups, ones, values[..., None], Engine(backends.select(values)))[..., 0]


def merge(structure: Structure, values: Tensor) -> Tensor:
    """The values of ``structure.merged``."""
    groups = structure.merged.groups
    if groups.shape[0] == groups.shape[1]:
        return values.index_select(-1, groups.cols)
    return segment_sum(groups, values)


def in_order(structure: Structure, values: Tensor | Constant, merged: bool) -> Tensor:
    """The values at each place of the pattern, or of the ``merged`` structure's."""
    if isinstance(values, Constant):
        key, tensor = (structure.is_transposed, merged), values.values
        return values.orders.get(key, lambda: in_order(structure, tensor, merged))
    if merged:
        return merge(structure, values)
    order = structure.order
    return values if order is None else values.index_select(-1, order)


def _multiply(
    structure: Structure, values: Tensor | Constant, dense: Tensor, engine: Engine
) -> Tensor:
    values = in_order(structure, values, engine.library is not None)
    if engine.library is None:
        return engine.backend.spmm(structure.pattern, values, dense)
    pattern = structure.merged.structure.pattern
    return engine.library.spmm(pattern, values, dense, engine.algorithm, structure.plans)


def _sampled_product(structure: Structure, left: Tensor, right: Tensor, engine: Engine) -> Tensor:
    if engine.library is None:
        values, order = engine.backend.sddmm(structure.pattern, left, right), structure.order
    else:
        distinct, groups = structure.merged
        values = engine.library.sddmm(distinct.pattern, left, right, structure.plans)
        values, order = values.index_select(-1, groups.rows), groups.cols.long()
    return values if order is None else torch.empty_like(values).index_copy_(-1, order, values)


def _gradient(
    structure: Structure,
    values: Tensor | Constant,
    dense: Tensor,
    batch: tuple[int, ...],
    engine: Engine,
) -> Tensor:
    """The product, as the gradient of an operand whose ``batch`` shape may be shared."""
    is_batch = dense.ndim == 3 or (isinstance(values, Tensor) and values.ndim == 2)
    if not is_batch or (batch and batch[0] != 1):
        return multiply(structure, values, dense, engine)
    wide = dense.to(accumulator(dense.dtype))
    return multiply(structure, values, wide, engine).sum(0, keepdim=bool(batch)).to(dense.dtype)


class _Multiply(Function):
    @staticmethod
    def forward(
        _: Backend, values: Tensor | Constant, dense: Tensor, structure: Structure, engine: Engine
    ) -> Tensor:
        structure.mention_shape()
        return _multiply(structure, values, dense, engine)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, values, dense, structure, engine = inputs
        ctx.constant = values if isinstance(values, Constant) else None
        ctx.structure, ctx.engine, ctx.batch = structure, engine, tuple(dense.shape[:-2])
        if isinstance(values, Tensor):
            ctx.save_for_backward(values, dense if ctx.needs_input_grad[1] else None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, by_values, by_dense = ctx.constant, None, None
        if values is None:
            values, dense = ctx.saved_tensors
            if ctx.needs_input_grad[1]:
                by_values = sampled_product(ctx.structure, grad, dense.conj(), ctx.engine)
                by_values = by_values.sum_to_size(values.shape)
            values = values.conj()
        if ctx.needs_input_grad[2]:
            by_dense = _gradient(ctx.structure.T, values, grad, ctx.batch, ctx.engine)
        return None, by_values, by_dense, None, None


class _SampledProduct(Function):
    @staticmethod
    def forward(
        _: Backend, left: Tensor, right: Tensor, structure: Structure, engine: Engine
    ) -> Tensor:
        structure.mention_shape()
        return _sampled_product(structure, left, right, engine)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, left, right, ctx.structure, ctx.engine = inputs
        ctx.save_for_backward(left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), by_left, by_right = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[1]:
            by_left = _gradient(ctx.structure, grad, right.conj(), left.shape[:-2], ctx.engine)
        if ctx.needs_input_grad[2]:
            by_right = _gradient(ctx.structure.T, grad, left.conj(), right.shape[:-2], ctx.engine)
        return None, by_left, by_right, None, None
