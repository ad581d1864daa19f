"""Pooling: a sparse matrix names the input rows that each output row reduces."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends.autograd import Function, apply
from sparseconv.backends.contract import Backend
from sparseconv.backends.torch_internals import is_transforming
from sparseconv.blas._matrix import SparseMatrix, fixed
from sparseconv.geometry.kernel_map import KernelMap


def window_matrix(kmap: KernelMap, by_row: bool = False) -> SparseMatrix:
    """Ones where an input lies in an output's window, in the order of offsets, or ``by_row``."""
    matrix: SparseMatrix | None = kmap.views.get(by_row)
    if matrix is None:
        table = kmap.links.table
        table = table.sort(0).values if by_row else table.flip(0) if kmap.links.mirrored else table
        shape = table.shape[1], kmap.inputs.coords.shape[0]
        matrix = fixed(*backends.select(table).entries(table), shape, is_sorted=True)
        # It could not leave a compiled graph, nor a transform.
        if not (torch.compiler.is_dynamo_compiling() or is_transforming()):
            kmap.views[by_row] = matrix
    return matrix


def group_matrix(groups: Tensor, num_groups: int) -> SparseMatrix:
    """Ones where input n belongs to group ``groups[n]``."""
    members = torch.arange(groups.shape[0], dtype=torch.int32, device=groups.device)
    return fixed(groups, members, (num_groups, groups.shape[0]))


def pool(feats: Tensor, matrix: SparseMatrix, reduce: str) -> Tensor:
    """The "sum", "mean" or "max" of each matrix row's ``feats``; zero where it has none."""
    if reduce != "max":
        return matrix._multiply(feats, average=reduce == "mean")
    backend = backends.select(feats)
    if backend.is_transformed:
        winners = _Winners.apply(backend, feats.detach(), matrix)
    else:
        winners = _Winners.forward(backend, feats.detach(), matrix)
    return apply(_Pick, backend, feats, winners, matrix)


def pool_windows(feats: Tensor, kmap: KernelMap, reduce: str) -> Tensor:
    """`pool` over a kernel map. Under "max_by_row" the earliest row wins a tie, not offset."""
    by_row = reduce == "max_by_row"
    return pool(feats, window_matrix(kmap, by_row), "max" if by_row else reduce)


class _Winners(Function):
    @staticmethod
    def forward(backend: Backend, feats: Tensor, matrix: SparseMatrix) -> Tensor:
        return backend.row_argmax(matrix._structure.pattern, feats)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.mark_non_differentiable(output)


def _remember_choice(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.backend, _, winners, ctx.matrix = inputs
    ctx.save_for_backward(winners)


class _Pick(Function):
    """Read the winning rows. Its transpose is `_Route`, which needs no atomics."""

    setup_context = staticmethod(_remember_choice)

    @staticmethod
    def forward(backend: Backend, feats: Tensor, winners: Tensor, matrix: SparseMatrix) -> Tensor:
        matrix._structure.mention_shape()
        zero_first = torch.nn.functional.pad(feats, (0, 0, 1, 0))
        return zero_first.gather(0, winners.long() + 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, apply(_Route, ctx.backend, grad, *ctx.saved_tensors, ctx.matrix), None, None


class _Route(Function):
    setup_context = staticmethod(_remember_choice)

    @staticmethod
    def forward(backend: Backend, grad: Tensor, winners: Tensor, matrix: SparseMatrix) -> Tensor:
        return backend.route(matrix._structure.T.pattern, winners, grad)

    @staticmethod
    def backward(ctx: Any, feats: Tensor) -> tuple[Tensor | None, ...]:
        return None, apply(_Pick, ctx.backend, feats, *ctx.saved_tensors, ctx.matrix), None, None
