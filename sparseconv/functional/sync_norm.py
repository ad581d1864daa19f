"""Batch norm over the rows of all processes. Unlike torch's, it also runs on the CPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed, nn

from sparseconv.backends.contract import Epilogue, Norm, Tracking, accumulator
from sparseconv.functional.batch_statistics import track


class SyncBatchNorm1d(nn.BatchNorm1d):
    """Not torch's `SyncBatchNorm`, which `DistributedDataParallel` refuses on the CPU."""

    process_group: Any = None

    def forward(self, input: Tensor) -> Tensor:
        return sync_batch_norm(input, self) if self.training else super().forward(input)


def sync_batch_norm(
    feats: Tensor, bn: Any, residual: Tensor | None = None, relu: bool = False
) -> Tensor:
    """``relu(bn(feats) + residual)`` in training, with one exchange in each direction.

    Every process of ``bn.process_group`` must call it, also one that has no rows.
    """
    wide, rows = feats.to(accumulator(feats.dtype)), len(feats)
    own_mean = wide.sum(0) / max(rows, 1)
    own_spread = (wide - own_mean).square().sum(0)
    own = torch.stack([torch.full_like(own_mean, rows), own_mean, own_spread])

    # Joining means and spreads, unlike sums of squares, loses nothing far from zero.
    counts, means, spreads = _of_all_processes(own, bn.process_group).unbind(1)
    total = counts.detach().sum(0)
    mean = (counts * means).sum(0) / total.clamp(min=1)
    spread = (spreads + counts * (means - mean).square()).sum(0)
    if bn.track_running_stats and bn.running_mean is not None:
        running = Norm(bn.running_mean, bn.running_var, None, None, bn.eps)
        found = mean.detach(), spread.detach() / (total - 1).clamp(min=1)
        track(running, Tracking(bn.num_batches_tracked, bn.momentum), *found, total[0] > 1)
    norm = Norm(mean, spread / total.clamp(min=1), bn.weight, bn.bias, bn.eps)
    return Epilogue(None, norm, residual, relu).apply(wide).to(feats.dtype)


def _of_all_processes(own: Tensor, group: Any) -> Tensor:
    """Each process's ``own``, stacked. As a sum of places it is its own derivative."""
    joined = distributed.is_available() and distributed.is_initialized()
    size = distributed.get_world_size(group) if joined else 1
    if size < 2:
        return own[None]
    rank = distributed.get_rank(group)
    placed = torch.nn.functional.pad(own[None], (0, 0, 0, 0, rank, size - 1 - rank))
    return _AllReduce.apply(placed, group)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group, sums = group, values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(sums, group=group)
        return sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(grad, ctx.group), None
