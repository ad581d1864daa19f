"""Attention among the sites of a grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends import checks
from sparseconv.backends.attention import attend
from sparseconv.backends.autograd import Function, apply
from sparseconv.backends.checks import PerAxis
from sparseconv.backends.contract import Backend
from sparseconv.geometry.grid import Grid, require_grid
from sparseconv.geometry.partition import Partition, Scope


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Grid,
    *,
    window: PerAxis | None = None,
    shift: PerAxis = 0,
    patch: int | None = None,
    curve: str = "z",
    axes: Sequence[int] | None = None,
    scale: float | None = None,
) -> Tensor:
    """``softmax(scale * q @ k.T) @ v`` for each head, on [N, heads, width] in the grid's row order.

    With ``window``, sites attend within ``(coords // stride + shift) // window``. With ``patch``,
    they attend within runs of that many along ``grid.order(curve, axes)``, and a sample's last run
    may be shorter. With neither, they attend within their sample. Samples never mix.

    ``v`` may have another width, which the result has too. ``scale`` defaults to ``width ** -0.5``.
    """
    require_grid("attention", grid)
    operands = _checked({"q": q, "k": k, "v": v}, grid._sites.coords)
    groups = Scope(window, shift, patch, curve, axes).partition("attention", grid)
    q, k, v = (permuted(x.flatten(1), groups.rows).view(x.shape) for x in operands)
    out = within(groups, q, k, v, scale)
    return permuted(out.flatten(1), groups.rows, undoes=True).view(out.shape)


def _checked(operands: dict[str, Tensor], coords: Tensor) -> list[Tensor]:
    """In the type that autocast asks for."""
    for name, x in operands.items():
        checks.tensor(f"attention: {name}", x)
        checks.floating("attention", x)
        checks.same_device("attention", f"{name} is", x, "the grid is", coords)
        if x.ndim != 3 or x.shape[0] != coords.shape[0] or not x.shape[1] * x.shape[2]:
            raise ValueError(
                f"attention: {name} must be [{coords.shape[0]}, heads, width] to match the grid, "
                f"got {list(x.shape)}"
            )
    q, k, v = operands.values()
    if k.shape != q.shape or v.shape[1] != q.shape[1]:
        raise ValueError(
            f"attention: k must have the shape of q, and v its heads; got q {list(q.shape)}, "
            f"k {list(k.shape)} and v {list(v.shape)}"
        )
    if torch.is_autocast_enabled(q.device.type):
        wanted = torch.get_autocast_dtype(q.device.type)
        q, k, v = (x if x.dtype is torch.float64 else x.to(wanted) for x in (q, k, v))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"attention: q is {q.dtype}, but k is {k.dtype} and v {v.dtype}")
    return [q, k, v]


def within(groups: Partition, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """Attention on checked operands whose rows are in the order of ``groups.rows``."""
    if scale is not None and not 0 < scale < math.inf:  # which the fused kernels rely on
        raise ValueError(f"attention: scale must be positive and finite, got {scale}")
    scale = q.shape[2] ** -0.5 if scale is None else float(scale)
    if backends.select(q).is_traced:
        return torch.ops.sparseconv.attend(q, k, v, groups.runs.labels, groups.runs.longest, scale)
    return attend(q, k, v, groups.runs, scale)


def permuted(feats: Tensor, order: Tensor, undoes: bool = False) -> Tensor:
    """`Backend.permute`, with gradients."""
    backend = backends.select(feats)
    if backend.is_traced:
        return backend.permute(feats, order, undoes)
    return apply(_Permute, backend, feats, order, undoes)


class _Permute(Function):
    """Its gradient is one more permutation, where torch's would clear a tensor and add to it."""

    @staticmethod
    def forward(backend: Backend, feats: Tensor, order: Tensor, undoes: bool) -> Tensor:
        return backend.permute(feats, order, undoes)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.backend, _, ctx.order, ctx.undoes = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, apply(_Permute, ctx.backend, grad, ctx.order, not ctx.undoes), None, None
