"""From features to a dense tensor. It and its transpose are each other's derivatives."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from sparseconv import backends
from sparseconv.backends.autograd import Function, apply
from sparseconv.backends.checks import FLOATS
from sparseconv.backends.contract import Backend, DenseLayout
from sparseconv.geometry.grid import Grid


def to_dense(feats: Tensor, grid: Grid, layout: DenseLayout) -> Tensor:
    """``feats`` [N, C] at the places of their sites, which callers have checked, among zeros."""
    backend = backends.select(feats)
    if backend.is_traced or feats.dtype not in FLOATS:
        return Backend.to_dense(backend, feats, grid._sites, layout)
    return apply(_ToDense, backend, feats, grid, layout)


def _remember_places(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.backend, _, ctx.grid, ctx.layout = inputs


class _ToDense(Function):
    setup_context = staticmethod(_remember_places)

    @staticmethod
    def forward(backend: Backend, feats: Tensor, grid: Grid, layout: DenseLayout) -> Tensor:
        return backend.to_dense(feats, grid._sites, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, apply(_FromDense, ctx.backend, grad, ctx.grid, ctx.layout), None, None


class _FromDense(Function):
    setup_context = staticmethod(_remember_places)

    @staticmethod
    def forward(backend: Backend, dense: Tensor, grid: Grid, layout: DenseLayout) -> Tensor:
        return backend.from_dense(dense, grid._sites, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, apply(_ToDense, ctx.backend, grad, ctx.grid, ctx.layout), None, None
