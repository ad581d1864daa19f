"""Batch norm, with the residual and the ReLU that usually follow it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from sparseconv import backends
from sparseconv.backends import checks
from sparseconv.backends.contract import Epilogue, Norm, Tracking, accumulator
from sparseconv.backends.torch_internals import hooked, norm_vectors, uses_cudnn
from sparseconv.functional import batch_statistics
from sparseconv.functional.batch_statistics import Stage
from sparseconv.functional.recording import Deferred, Operand, as_tensor, computed, converts_to
from sparseconv.functional.sync_norm import SyncBatchNorm1d, sync_batch_norm

_SYNCHRONISED = nn.SyncBatchNorm.forward, SyncBatchNorm1d.forward


def is_plain(bn: nn.Module) -> bool:
    """Whether `normalise` does all that calling the layer would."""
    forward = type(bn).forward  # torch.export makes a subclass for a layer that is used twice
    is_local = forward is nn.BatchNorm1d.forward or (forward in _SYNCHRONISED and not bn.training)
    return is_local and not hooked(bn)


def state_of(bn: Any, feats: Operand, channels: int) -> tuple[Norm, Tracking | None]:
    """What the layer would now do, checked against so many ``channels`` like ``feats``."""
    (mean, var, weight, bias), dtype = norm_vectors(bn), feats.dtype
    state = mean if weight is None else weight
    for vector in (mean, var, weight, bias):  # pruning tools replace these, and not num_features
        if vector is not None and vector.numel() != channels:
            raise ValueError(f"BatchNorm: expected {vector.numel()} channels, got {channels}")
    if dtype not in checks.FLOATS:
        checks.floating("BatchNorm", feats)
    if state is None:
        if channels != bn.num_features:
            raise ValueError(f"BatchNorm: expected {bn.num_features} channels, got {channels}")
    elif state.device != feats.device:
        checks.same_device("BatchNorm", "features are", feats, "the layer is", state)
    elif state.dtype is not dtype and state.dtype is not accumulator(dtype):
        raise TypeError(f"BatchNorm: features are {dtype}, the layer is {state.dtype}")
    if mean is not None and not bn.training:
        return Norm(mean, var, weight, bias, bn.eps), None
    batches = bn._buffers["num_batches_tracked"]
    if mean is None or not bn.track_running_stats:
        mean = var = batches = None
    return Norm(mean, var, weight, bias, bn.eps), Tracking(batches, bn.momentum)


def batch_norm(
    feats: Operand, bn: Any, residual: Tensor | None = None, relu: bool = False
) -> Operand:
    """``relu(bn(feats) + residual)`` for any number of rows.

    Fewer than two rows say nothing of the variance, and leave the running statistics alone.
    """
    if isinstance(feats, Deferred) and residual is None and not relu and is_plain(bn):
        recorder = feats.recorder()
        if recorder is not None and (out := recorder.batch_norm(feats, bn)) is not None:
            return out
    try:
        norm, tracking = state_of(bn, feats, feats.shape[1])
    except TypeError:
        state = bn.running_mean if bn.weight is None else bn.weight
        if state is None or feats.dtype not in checks.FLOATS or not converts_to(state.dtype):
            raise
        return batch_norm(feats.to(state.dtype), bn, residual, relu)
    if is_plain(bn):
        return normalise(computed(feats), norm, tracking, residual, relu)
    if type(bn) is nn.SyncBatchNorm and bn.training and not torch.compiler.is_compiling():
        return sync_batch_norm(computed(feats), bn, residual, relu)
    return Epilogue(None, None, residual, relu).apply(bn(as_tensor(feats)))


def normalise(
    feats: Tensor, norm: Norm, tracking: Tracking | None, residual: Tensor | None, relu: bool
) -> Tensor:
    """On the statistics in ``norm``, or with ``tracking`` on those of ``feats``."""
    backend = backends.select(feats)
    if tracking is not None:
        stage = Stage(None, None, 1, norm, tracking, relu)
        if (out := batch_statistics.fused(backend, [stage], feats, residual)) is not None:
            return out
        if norm.mean is not None:
            batch_statistics.track_batch(norm, tracking, feats)
        return batch_statistics.unfused(feats, norm.weight, norm.bias, norm.eps, residual, relu)
    if not torch.is_grad_enabled() and (kernels := backend.fused_norm(feats)) is not None:
        return kernels.normalise(feats, norm, residual, relu)
    if backend.is_traced:  # torch's own op would need to know how many rows there are
        wide = feats.to(accumulator(feats.dtype))
        return Epilogue(None, norm, residual, relu).apply(wide).to(feats.dtype)
    state = norm.weight, norm.bias, norm.mean, norm.var
    out = torch.batch_norm(feats, *state, False, 0.0, norm.eps, uses_cudnn())
    return Epilogue(None, None, residual, relu).apply(out)


def apply(module: nn.Module, feats: Operand) -> Operand:
    """``module(feats)``, by way of `batch_norm` if it is one of torch's."""
    if type(module) is nn.BatchNorm1d or type(module) is nn.SyncBatchNorm:
        return batch_norm(feats, module)
    return module(as_tensor(feats))
