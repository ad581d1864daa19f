"""Convolution and its derivatives.

The op is bilinear, so its two gradients and itself form a closed set: derivatives of any order
come from the same two kernels.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends import checks
from sparseconv.backends.contract import Backend, Epilogue, accumulator
from sparseconv.geometry.kernel_map import KernelMap

_PLAIN = Epilogue()


def operand(op: str, feats: Tensor, weight: Tensor, channels: int) -> Tensor:
    """Check ``feats`` against a layer's weight, and give it the type that autocast asks for.

    Under autocast the weight keeps its own type, which saves a copy of it.
    """
    if feats.shape[1] != channels:
        raise ValueError(f"{op}: expected {channels} input channels, got {feats.shape[1]}")
    dtype, device = feats.dtype, feats.device
    if dtype not in checks.FLOATS or device != weight.device:
        checks.floating(op, feats)
        checks.same_device(op, "features are", feats, "weight is", weight)
    kind = "cuda" if feats.is_cuda else device.type  # the latter builds a string each time
    if torch.is_autocast_enabled(kind) and torch.float64 not in (dtype, weight.dtype):
        wanted = torch.get_autocast_dtype(kind)
        return feats if dtype is wanted else feats.to(wanted)
    if dtype is not weight.dtype:
        raise TypeError(f"{op}: features are {dtype}, but weight is {weight.dtype}")
    return feats


def convolve(feats: Tensor, weight: Tensor, bias: Tensor | None, kmap: KernelMap) -> Tensor:
    """Convolve ``feats`` [N, C_in] with ``weight`` [K, C_in, C_out]; returns [M, C_out]."""
    return using(backends.select(feats), feats, weight, bias, kmap)


def convolve_groups(feats: Tensor, weight: Tensor, bias: Tensor | None, kmap: KernelMap) -> Tensor:
    """`convolve` with ``weight`` [K, C_in / groups, C_out]."""
    groups = feats.shape[1] // weight.shape[1]
    biases = [None] * groups if bias is None else bias.chunk(groups)
    parts = zip(feats.chunk(groups, 1), weight.chunk(groups, 2), biases, strict=True)
    return torch.cat([convolve(*part, kmap) for part in parts], 1)


def using(
    backend: Backend, feats: Tensor, weight: Tensor, bias: Tensor | None, kmap: KernelMap
) -> Tensor:
    """`convolve` on a given back end. A backward pass keeps to its forward pass's."""
    if torch.is_grad_enabled():
        return _Convolve.apply(feats, weight, bias, kmap, backend)
    return backend.convolve(feats, weight, kmap.links, _PLAIN if bias is None else Epilogue(bias))


def gradients(
    backend: Backend,
    feats: Tensor,
    weight: Tensor,
    kmap: KernelMap,
    grad: Tensor,
    needs: tuple[bool, ...],
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of ``feats`` and ``weight``, as far as the first two ``needs`` ask."""
    return (
        using(backend, grad, weight.mT, None, kmap.T) if needs[0] else None,
        _weight_gradient(feats, grad, kmap, weight.dtype, backend) if needs[1] else None,
    )


def _weight_gradient(
    feats: Tensor, grad: Tensor, kmap: KernelMap, dtype: torch.dtype, backend: Backend
) -> Tensor:
    if torch.is_grad_enabled():
        return _WeightGradient.apply(feats, grad, kmap, dtype, backend)
    links = kmap.links
    gradient = backend.weight_gradient(feats, grad, links, dtype)
    return gradient.flip(0) if links.mirrored else gradient


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        feats: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        kmap: KernelMap,
        backend: Backend,
    ) -> Tensor:
        ctx.save_for_backward(feats if ctx.needs_input_grad[1] else None, weight)
        ctx.kmap, ctx.backend = kmap, backend
        return using(backend, feats, weight, bias, kmap)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        feats, weight = ctx.saved_tensors
        needs = ctx.needs_input_grad
        for_bias = grad.sum(0, dtype=accumulator(grad.dtype)) if needs[2] else None
        return *gradients(ctx.backend, feats, weight, ctx.kmap, grad, needs), for_bias, None, None


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, feats: Tensor, grad: Tensor, kmap: KernelMap, dtype: torch.dtype, backend: Backend
    ) -> Tensor:
        ctx.save_for_backward(feats, grad)
        ctx.kmap, ctx.backend = kmap, backend
        return _weight_gradient(feats, grad, kmap, dtype, backend)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        feats, grad = ctx.saved_tensors
        for_feats = for_grad = None
        if ctx.needs_input_grad[0]:
            for_feats = using(ctx.backend, grad, weight.mT, None, ctx.kmap.T)
        if ctx.needs_input_grad[1]:
            for_grad = using(ctx.backend, feats, weight, None, ctx.kmap)
        return for_feats, for_grad, None, None, None
