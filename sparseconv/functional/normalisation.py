"""Batch norm, with the residual and the ReLU that usually follow it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparseconv import backends
from sparseconv.backends import checks
from sparseconv.backends.contract import Epilogue, Norm, accumulator
from sparseconv.backends.torch_internals import hooked, weight_and_bias
from sparseconv.functional import convolution
from sparseconv.functional.batch_statistics import Stage, fused, track_batch, unfused
from sparseconv.functional.sync_norm import sync_batch_norm
from sparseconv.geometry.kernel_map import KernelMap


def state_of(bn: Any, feats: Tensor, channels: int) -> Norm:
    """The layer's tensors, checked against ``channels`` channels like those of ``feats``.

    The mean and variance are None if it tracks none.
    """
    buffers, (weight, bias) = bn._buffers, weight_and_bias(bn)
    mean, var, dtype = buffers["running_mean"], buffers["running_var"], feats.dtype
    state = mean if weight is None else weight
    for vector in (mean, var, weight, bias):  # pruning tools replace these, and not num_features
        if vector is not None and vector.numel() != channels:
            raise ValueError(f"BatchNorm: expected {vector.numel()} channels, got {channels}")
    if state is None and channels != bn.num_features:
        raise ValueError(f"BatchNorm: expected {bn.num_features} channels, got {channels}")
    if dtype not in checks.FLOATS:
        checks.floating("BatchNorm", feats)
    if state is not None:
        checks.same_device("BatchNorm", "features are", feats, "the layer is", state)
        if state.dtype is not dtype and state.dtype is not accumulator(dtype):
            raise TypeError(f"BatchNorm: features are {dtype}, the layer is {state.dtype}")
    return Norm(mean, var, weight, bias, bn.eps)


def is_fixed(bn: nn.Module) -> bool:
    """Whether the layer would now use its running statistics."""
    return not bn.training and bn._buffers["running_mean"] is not None


def is_plain(bn: nn.Module) -> bool:
    """Whether nothing would be missed by doing the layer's work without calling it."""
    return type(bn) is nn.BatchNorm1d and not hooked(bn)


def batch_norm(
    feats: Tensor, bn: nn.Module, residual: Tensor | None = None, relu: bool = False
) -> Tensor:
    """``relu(bn(feats) + residual)`` for any number of rows.

    Fewer than two rows say nothing of the variance, and leave the running statistics alone.
    """
    rows, channels = feats.shape
    norm = state_of(bn, feats, channels)
    if torch.compiler.is_compiling():
        # torch's own op would need to know how many rows there are.
        if is_fixed(bn):
            wide = feats.to(accumulator(feats.dtype))
            return Epilogue(None, norm, residual, relu).apply(wide).to(feats.dtype)
        if is_plain(bn):
            if bn.training and norm.mean is not None:
                track_batch(bn, feats)
            return unfused(feats, norm.weight, norm.bias, norm.eps, residual, relu)
    elif not is_fixed(bn) and is_plain(bn):
        if rows < 2:
            return unfused(feats, norm.weight, norm.bias, norm.eps, residual, relu)
        backend = backends.select(feats)
        if (kernels := backend.fused_norm(feats)) is not None:
            return fused(backend, kernels, [Stage(None, None, bn, norm, relu)], feats, residual)
    elif type(bn) is nn.SyncBatchNorm and bn.training:
        return sync_batch_norm(feats, bn, residual, relu)
    if is_plain(bn) and is_fixed(bn):  # the same op as the layer's, without its Python
        state = norm.weight, norm.bias, norm.mean, norm.var
        out = torch.batch_norm(feats, *state, False, 0.0, norm.eps, torch._C._get_cudnn_enabled())
    else:
        out = bn(feats)
    out = out if residual is None else out + residual
    return out.relu() if relu else out


def convolve_and_norm(
    feats: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    kmap: KernelMap,
    bn: nn.Module,
    residual: Tensor | None,
    relu: bool,
) -> Tensor:
    """`batch_norm` of a convolution, in as few passes as the mode and the back end allow."""
    if not torch.is_grad_enabled() and is_plain(bn) and is_fixed(bn):
        epilogue = Epilogue(bias, state_of(bn, feats, kernel.shape[2]), residual, relu)
        return backends.select(feats).convolve(feats, kernel, kmap.links, epilogue)
    out = train_in_series(feats, [(kernel, bias, kmap, bn, relu)], residual)
    if out is None:
        out = batch_norm(convolution.convolve(feats, kernel, bias, kmap), bn, residual, relu)
    return out


def train_in_series(
    feats: Tensor,
    units: Sequence[tuple[Tensor, Tensor | None, KernelMap, nn.Module, bool]],
    residual: Tensor | None,
) -> Tensor | None:
    """Several `convolve_and_norm` on the batch's statistics, fused. None if they cannot be."""
    backend, stages = backends.select(feats), []
    kernels = backend.fused_norm(feats)
    if kernels is None:
        return None
    for kernel, bias, kmap, bn, relu in units:
        if bias is not None or not is_plain(bn) or is_fixed(bn) or kmap.links.table.shape[1] < 2:
            return None
        stages.append(Stage(kernel, kmap, bn, state_of(bn, feats, kernel.shape[2]), relu))
    return fused(backend, kernels, stages, feats, residual)


def apply(module: nn.Module, feats: Tensor) -> Tensor:
    """``module(feats)``, by way of `batch_norm` if it is one of torch's."""
    if type(module) is nn.BatchNorm1d or type(module) is nn.SyncBatchNorm:
        return batch_norm(feats, module)
    return module(feats)
