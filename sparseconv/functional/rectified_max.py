"""Max pooling as spconv has it: zero takes part, and each row that ties gets the whole gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends.autograd import Function, apply
from sparseconv.backends.contract import Backend
from sparseconv.blas._matrix import SparseMatrix
from sparseconv.functional.pooling import group_matrix, pool


def rectified_max(feats: Tensor, matrix: SparseMatrix) -> Tensor:
    """The largest of zero and each matrix row's ``feats``."""
    return apply(_RectifiedMax, backends.select(feats), feats, matrix)


class _RectifiedMax(Function):
    @staticmethod
    def forward(backend: Backend, feats: Tensor, matrix: SparseMatrix) -> Tensor:
        return pool(feats, matrix, "max").relu()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, feats, ctx.matrix = inputs
        ctx.save_for_backward(feats)  # and not the output, which the next layer may overwrite

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        feats = ctx.saved_tensors[0].detach()
        outputs, inputs, _ = ctx.matrix._structure.pattern
        ties = feats[inputs] == pool(feats, ctx.matrix, "max").relu()[outputs]
        by_entry = group_matrix(outputs, len(grad))._multiply(grad, transposed=True)
        by_row = group_matrix(inputs, len(feats))
        return None, pool(torch.where(ties, by_entry, 0), by_row, "sum"), None
