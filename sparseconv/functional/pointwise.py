"""Operations on each row by itself. A recorder takes them where an operand is deferred."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends import contract
from sparseconv.backends.torch_internals import is_forward_grad_enabled
from sparseconv.functional.recording import Deferred, Operand, computed, recorder_of


def relu(feats: Operand, in_place: bool = False) -> Operand:
    if isinstance(feats, Deferred):
        if (recorder := feats.recorder()) is not None:
            return recorder.activate(feats, "relu", 0.0, in_place)
        feats = feats.computed()
    return feats.relu_() if in_place else feats.relu()


def add(left: Operand, right: Operand, in_place: bool = False) -> Operand:
    """torch's own sum, of matrices with the same rows."""
    if isinstance(left, Deferred) or isinstance(right, Deferred):
        recorder = recorder_of(left) if in_place else recorder_of(left, right)
        is_recorded = recorder is not None and left.shape[1] == right.shape[1]
        if is_recorded and (out := recorder.add(left, right, in_place)):
            return out
        left, right = computed(left), computed(right)
    return left.add_(right) if in_place else left + right


def cat(parts: Sequence[Operand]) -> Operand:
    if (recorder := recorder_of(*parts)) is not None and (out := recorder.cat(parts)) is not None:
        return out
    parts = [computed(part) for part in parts]
    return backends.select(parts[0]).cat(parts)


def linear(feats: Operand, weight: Tensor, bias: Tensor | None, out_first: bool = True) -> Operand:
    """``weight`` is [C_out, C_in] as in torch, or else [C_in, C_out]. Callers check the shapes."""
    if isinstance(feats, Deferred):
        recorder = feats.recorder() if weight.numel() else None
        if recorder is not None and (out := recorder.linear(feats, weight, bias, out_first)):
            return out
        feats = feats.computed()
    if feats.is_cuda and _is_final():
        return backends.select(feats).linear(feats, weight, bias, out_first)
    return contract.linear(feats, weight, bias, out_first)


def _is_final() -> bool:
    """No gradient is needed, nor could a checkpoint need the same bits again with gradients."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return is_forward_grad_enabled() or torch.is_inference_mode_enabled()
