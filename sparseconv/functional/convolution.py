"""Convolution and its derivatives.

The op is bilinear, so its two gradients and itself form a closed set: derivatives of any order
come from the same two kernels.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from sparseconv.backends import checks
from sparseconv.backends.autograd import Function, apply
from sparseconv.backends.contract import Backend, Epilogue, accumulator
from sparseconv.functional import recording
from sparseconv.functional.recording import Operand
from sparseconv.geometry.kernel_map import KernelMap

_PLAIN = Epilogue()


def operand(op: str, feats: Operand, weight: Tensor, channels: int) -> Operand:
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
    if dtype is weight.dtype:
        return feats
    if not recording.converts_to(weight.dtype):
        raise TypeError(f"{op}: features are {dtype}, but weight is {weight.dtype}")
    return feats.to(weight.dtype)


def matrices(weight: Tensor, offsets: int, inputs: int, out_first: bool) -> Tensor:
    """[K, C_in, C_out], from a weight of any shape in that order, or in [C_out, K, C_in]."""
    if out_first:
        if type(weight) is Parameter and weight.is_contiguous() and not torch.is_grad_enabled():
            size = offsets * inputs  # one view takes half as long as two
            return weight.as_strided((offsets, inputs, weight.numel() // size), (inputs, 1, size))
        return weight.reshape(-1, offsets, inputs).permute(1, 2, 0)
    return weight if weight.shape[:-1] == (offsets, inputs) else weight.reshape(offsets, inputs, -1)


def convolve(
    backend: Backend,
    feats: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kmap: KernelMap,
    groups: int,
    transposed: bool = False,
) -> Tensor:
    """Convolve ``feats`` [N, C_in] with ``weight`` [K, C_in / groups, C_out]; returns [M, C_out].

    A backward pass keeps to the ``backend`` of its forward pass.
    """
    return apply(_Convolve, backend, feats, weight, bias, kmap, groups, transposed)


def gradients(
    backend: Backend,
    feats: Tensor,
    weight: Tensor,
    kmap: KernelMap,
    groups: int,
    transposed: bool,
    grad: Tensor,
    needs: tuple[bool, ...],
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of ``feats`` and ``weight``, as far as the first two ``needs`` ask."""
    for_feats = for_weight = None
    if needs[0]:
        for_feats = convolve(backend, grad, weight, None, kmap.T, groups, not transposed)
    if needs[1]:
        operands = (grad, feats, kmap.T) if transposed else (feats, grad, kmap)
        out_first = not backend.is_traced and weight.stride(2) > 1
        for_weight = apply(_WeightGradient, backend, *operands, groups, weight.dtype, out_first)
    return for_feats, for_weight


class _Convolve(Function):
    @staticmethod
    def forward(
        backend: Backend,
        feats: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        kmap: KernelMap,
        groups: int,
        transposed: bool,
    ) -> Tensor:
        epilogue = _PLAIN if bias is None else Epilogue(bias)
        return backend.convolve(feats, weight, kmap.links, epilogue, groups, transposed)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        backend, feats, weight, _, kmap, groups, transposed = inputs
        ctx.save_for_backward(feats if ctx.needs_input_grad[2] else None, weight)
        ctx.backend, ctx.route = backend, (kmap, groups, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (feats, weight), needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        for_bias = grad.sum(0, dtype=accumulator(grad.dtype)) if needs[2] else None
        kmap, groups, transposed = ctx.route
        found = gradients(ctx.backend, feats, weight, kmap, groups, transposed, grad, needs)
        return None, *found, for_bias, None, None, None


class _WeightGradient(Function):
    @staticmethod
    def forward(
        backend: Backend,
        feats: Tensor,
        grad: Tensor,
        kmap: KernelMap,
        groups: int,
        dtype: torch.dtype,
        out_first: bool,
    ) -> Tensor:
        return backend.weight_gradient(feats, grad, kmap.links, groups, dtype, out_first)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.backend, feats, grad, ctx.kmap, ctx.groups, _, _ = inputs
        ctx.save_for_backward(feats, grad)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        feats, grad = ctx.saved_tensors
        for_feats = for_grad = None
        if ctx.needs_input_grad[1]:
            for_feats = convolve(ctx.backend, grad, weight, None, ctx.kmap.T, ctx.groups, True)
        if ctx.needs_input_grad[2]:
            for_grad = convolve(ctx.backend, feats, weight, None, ctx.kmap, ctx.groups)
        return None, for_feats, for_grad, None, None, None, None
