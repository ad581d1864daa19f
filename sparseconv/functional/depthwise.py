"""Convolution of each channel by itself. As in `convolution`, two kernels give all derivatives."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends.contract import Backend, accumulator
from sparseconv.geometry.kernel_map import KernelMap


def depthwise(feats: Tensor, weight: Tensor, bias: Tensor | None, kmap: KernelMap) -> Tensor:
    """Convolve ``feats`` [N, C] with ``weight`` [K, C]; returns [M, C]."""
    wide = accumulator(feats.dtype)
    bias = None if bias is None else bias.to(wide)
    return _Depthwise.apply(feats, weight.to(wide), bias, kmap, backends.select(feats))


def depthwise_groups(feats: Tensor, weight: Tensor, bias: Tensor | None, kmap: KernelMap) -> Tensor:
    """`depthwise` with ``weight`` [K, 1, C_out], where C_out may be a multiple of C."""
    copies = weight.shape[2] // feats.shape[1]
    feats = feats if copies == 1 else feats[:, :, None].expand(-1, -1, copies).flatten(1)
    return depthwise(feats, weight[:, 0], bias, kmap)


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        feats: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        kmap: KernelMap,
        backend: Backend,
    ) -> Tensor:
        ctx.save_for_backward(feats, weight)
        ctx.route = kmap, backend
        return backend.depthwise(feats, weight, bias, kmap.links)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (feats, weight), (kmap, backend), needs = ctx.saved_tensors, ctx.route, ctx.needs_input_grad
        return (
            _Depthwise.apply(grad, weight, None, kmap.T, backend) if needs[0] else None,
            _Gradient.apply(feats, grad, kmap, backend) if needs[1] else None,
            grad.sum(0, dtype=weight.dtype) if needs[2] else None,
            None,
            None,
        )


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, feats: Tensor, grad: Tensor, kmap: KernelMap, backend: Backend) -> Tensor:
        ctx.save_for_backward(feats, grad)
        ctx.route = kmap, backend
        by_row = backend.depthwise_gradient(feats, grad, kmap.links)
        return by_row.flip(0) if kmap.links.mirrored else by_row

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        (feats, grad), (kmap, backend), needs = ctx.saved_tensors, ctx.route, ctx.needs_input_grad
        return (
            _Depthwise.apply(grad, weight, None, kmap.T, backend) if needs[0] else None,
            _Depthwise.apply(feats, weight, None, kmap, backend) if needs[1] else None,
            None,
            None,
        )
