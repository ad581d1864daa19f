"""Pooling: a sparse matrix names the input rows that each output row reduces."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends.contract import Backend
from sparseconv.blas._matrix import SparseMatrix, fixed
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.window import Window


def window_matrix(inputs: Grid, outputs: Grid, window: Window) -> SparseMatrix:
    """Ones where an input lies in an output's window."""
    kmap = inputs._kernel_map(outputs, window)
    matrix: SparseMatrix | None = kmap.views.get("matrix")
    if matrix is None:
        table = kmap.links.table
        shape = table.shape[1], inputs.coords.shape[0]
        matrix = fixed(*backends.select(table).entries(table), shape, is_sorted=True)
        if not torch.compiler.is_dynamo_compiling():  # it could not leave the graph
            kmap.views["matrix"] = matrix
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
    return _Pick.apply(
        feats, backend.row_argmax(matrix._structure.pattern, feats.detach()), matrix, backend
    )


class _Pick(torch.autograd.Function):
    """Read the winning rows. Its transpose is `_Route`, which needs no atomics."""

    @staticmethod
    def forward(
        ctx: Any, feats: Tensor, winners: Tensor, matrix: SparseMatrix, backend: Backend
    ) -> Tensor:
        ctx.choice = winners, matrix, backend
        zero_first = torch.nn.functional.pad(feats, (0, 0, 1, 0))
        return zero_first.gather(0, winners.long() + 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Route.apply(grad, *ctx.choice), None, None, None


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, grad: Tensor, winners: Tensor, matrix: SparseMatrix, backend: Backend
    ) -> Tensor:
        ctx.choice = winners, matrix, backend
        return backend.route(matrix._structure.T.pattern, winners, grad)

    @staticmethod
    def backward(ctx: Any, feats: Tensor) -> tuple[Tensor | None, ...]:
        return _Pick.apply(feats, *ctx.choice), None, None, None
