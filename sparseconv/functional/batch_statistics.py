"""Batch norm on the batch's own statistics, with the convolution before it and what follows.

A series of these is one node of the autograd graph, since a node costs the host as much as its
kernels' launches. The node keeps no result that passes between its stages: making one again from
the sums that the norm needs anyway takes one pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparseconv.backends.contract import Backend, Epilogue, Norm, Tracking, accumulator
from sparseconv.backends.torch_internals import quick_apply
from sparseconv.functional import convolution


def unfused(
    feats: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """The definition. It keeps no running statistics."""
    wide = feats.to(accumulator(feats.dtype))
    norm = Norm(*_moments(wide), weight, bias, eps)
    return Epilogue(None, norm, residual, relu).apply(wide).to(feats.dtype)


def _moments(wide: Tensor) -> tuple[Tensor, Tensor]:
    rows = _rows(wide).clamp(min=1)
    mean = wide.sum(0) / rows
    return mean, (wide - mean).square().sum(0) / rows


def _rows(feats: Tensor) -> Tensor:
    """As a tensor, since a compiled graph cannot branch on the size of a strided grid."""
    return feats.new_ones(feats.shape[0], dtype=torch.int32).sum()


def track_batch(norm: Norm, tracking: Tracking, feats: Tensor) -> None:
    """`track` the statistics of ``feats``."""
    wide = feats.detach().to(accumulator(feats.dtype))
    (mean, var), rows = _moments(wide), _rows(wide)
    track(norm, tracking, mean, var * rows / (rows - 1).clamp(min=1), rows > 1)


def track(norm: Norm, tracking: Tracking, mean: Tensor, var: Tensor, enough_rows: Tensor) -> None:
    """Update the running statistics. ``enough_rows`` stays on the device, so nothing waits."""
    batches, momentum = tracking
    if batches is not None:
        batches.add_(enough_rows)
    average = 0 if batches is None else 1 / batches.clamp(min=1).to(mean)
    share = enough_rows.to(mean) * (average if momentum is None else momentum)
    for running, found in ((norm.mean, mean), (norm.var, var)):
        running.copy_(running.to(found).lerp(found, share))


class Stage(NamedTuple):
    """A convolution if there is a ``kernel``, then a norm, and maybe a ReLU."""

    kernel: Tensor | None
    kmap: Any
    groups: int
    norm: Norm
    tracking: Tracking
    relu: bool


def fused(
    backend: Backend, stages: Sequence[Stage], feats: Tensor, residual: Tensor | None
) -> Tensor | None:
    """Each stage in turn. The last adds ``residual`` before its ReLU.

    None if the back end has no kernels for them, or a stage has fewer than two rows.
    """
    kernels = backend.fused_norm(feats)
    if kernels is None:
        return None
    weights: list[Tensor | None] = []
    for kernel, kmap, _, (mean, var, weight, bias, _), _, _ in stages:
        if (feats.shape[0] if kernel is None else kmap.links.table.shape[1]) < 2:
            return None
        if mean is not None and not (mean.is_contiguous() and var.is_contiguous()):
            return None  # the kernel would update a copy
        weights += kernel, weight, bias
    return _apply_fused((backend, kernels, stages), residual, feats, *weights)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: Any, residual: Tensor | None, feats: Tensor, *weights: Tensor | None
    ) -> Tensor:
        backend, kernels, stages = ctx.settings = settings
        out = feats
        kept: list[Tensor] = []
        for index, (kernel, kmap, groups, norm, tracking, relu) in enumerate(stages, 1):
            if kernel is not None:
                out = convolution.convolve(backend, out, kernel, None, kmap, groups)
            sums, added = out, residual if index == len(stages) else None
            out, statistics = kernels.batch_norm(sums, norm, tracking, added, relu)
            kept += sums, statistics
        # Without a residual, where the ReLU cut follows from the sums.
        gate = out if relu and residual is not None else None
        ctx.save_for_backward(gate, feats, *weights, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, kernels, stages = ctx.settings
        gate, feats, *saved = ctx.saved_tensors
        weights, kept = saved[: 3 * len(stages)], saved[3 * len(stages) :]
        needs = ctx.needs_input_grad[1:]
        if torch.is_grad_enabled():
            found = _differentiable(backend, stages, gate, [feats, *weights], grad)
        else:
            found = []
            for index in reversed(range(len(stages))):
                stage, kernel = stages[index], weights[3 * index]
                statistics, sums = kept.pop(), kept.pop()
                grad, *affine, passed = kernels.batch_norm_backward(
                    sums, gate, statistics, grad, stage.relu
                )
                if not found:
                    for_residual, gate = passed, None
                for_kernel = None
                if kernel is not None:
                    source = feats
                    if index:
                        source = kernels.batch_norm_again(*kept[-2:], stages[index - 1].relu)
                    wanted = index > 0 or needs[1], needs[2 + 3 * index]
                    grad, for_kernel = convolution.gradients(  # type: ignore[assignment]
                        backend, source, kernel, stage.kmap, stage.groups, False, grad, wanted
                    )
                    del source
                found[:0] = for_kernel, *affine
            found[:0] = for_residual, grad
        return None, *(each if need else None for each, need in zip(found, needs, strict=True))


_apply_fused = quick_apply(_Fused)


def _differentiable(
    backend: Backend, stages: Sequence[Stage], gate: Tensor | None, inputs: list[Any], grad: Tensor
) -> list[Any]:
    """The gradients of the residual and ``inputs`` by unfused ops, for a second derivative."""
    # Views of their own: otherwise a weight that also made the features would count twice.
    inputs = [x if x is None else x.view_as(x) for x in inputs]
    out = inputs[0]
    for index, stage in enumerate(stages):
        kernel, weight, bias = inputs[1 + 3 * index : 4 + 3 * index]
        out = out.relu() if index and stages[index - 1].relu else out
        if kernel is not None:
            out = convolution.convolve(backend, out, kernel, None, stage.kmap, stage.groups)
        out = unfused(out, weight, bias, stage.norm.eps)
    if stages[-1].relu:
        grad = torch.where((out if gate is None else gate) <= 0, 0, grad)
    wanted = {i: x for i, x in enumerate(inputs) if x is not None and x.requires_grad}
    found = torch.autograd.grad(out, [*wanted.values()], grad, create_graph=True) if wanted else ()
    return [grad, *map(dict(zip(wanted, found, strict=True)).get, range(len(inputs)))]
