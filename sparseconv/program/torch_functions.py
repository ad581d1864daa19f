"""torch's own operations that are recorded when they meet deferred features.

Each has the signature of torch's function. It returns None for what it does not know, or would not
accept, and torch then runs the operation or raises its own error.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparseconv.backends.checks import FLOATS
from sparseconv.backends.contract import Norm, Tracking, accumulator
from sparseconv.functional import convolution
from sparseconv.functional.recording import recorder_of
from sparseconv.program.pending import RECORDED, Pending, Proxy


def _records(*functions: Callable[..., Any]) -> Callable[[Any], Any]:
    def register(record: Any) -> Any:
        RECORDED.update(dict.fromkeys(functions, record))
        return record

    return register


def _pending(value: Any) -> Pending | None:
    """The features behind a stand-in, if one more operation on them can be recorded."""
    pending = value._pending if type(value) is Proxy else None
    return pending if pending is not None and pending.recorder() is not None else None


def _activate(input: Any, function: str, slope: Any = 0.0, in_place: bool = False) -> Any:
    if not isinstance(slope, int | float) or (feats := _pending(input)) is None:
        return None
    return feats.tape.activate(feats, function, float(slope), in_place)


def _plain_activation(function: str, in_place: bool) -> Callable[..., Any]:
    def record(input: Any, inplace: bool = in_place, **others: Any) -> Any:
        return None if others else _activate(input, function, 0.0, inplace)

    return record


for _name in ("relu", "sigmoid", "tanh"):
    for _owner in (torch, Tensor):
        RECORDED[getattr(_owner, _name)] = _plain_activation(_name, False)
        RECORDED[getattr(_owner, f"{_name}_")] = _plain_activation(_name, True)
RECORDED[F.relu] = _plain_activation("relu", False)
RECORDED[F.silu] = _plain_activation("silu", False)


@_records(F.leaky_relu)
def _leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    return _activate(input, "leaky_relu", negative_slope, inplace)


@_records(F.elu)
def _elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    return _activate(input, "elu", alpha, inplace)


@_records(F.gelu)
def _gelu(input: Any, approximate: str = "none", **others: Any) -> Any:
    return None if others or approximate != "none" else _activate(input, "gelu")


@_records(F.dropout)
def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return input if 0 <= p <= 1 and not (training and p) else None


@_records(torch.flatten, Tensor.flatten)
def _flatten(input: Any, start_dim: Any = 0, end_dim: Any = -1, *more: Any, **others: Any) -> Any:
    return input if not (more or others) and {start_dim, end_dim} <= {1, -1} else None


def _sum(in_place: bool) -> Callable[..., Any]:
    def record(input: Any, other: Any, *more: Any, **others: Any) -> Any:
        if more or others or not all(isinstance(x, Tensor) and x.ndim == 2 for x in (input, other)):
            return None
        tape = recorder_of(input) if in_place else recorder_of(input, other)
        if tape is None or input.size(1) != other.size(1):
            return None
        left, right = (x._pending if type(x) is Proxy else x for x in (input, other))
        return tape.add(left, right, in_place)

    return record


_records(torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__)(_sum(False))
_records(Tensor.add_, Tensor.__iadd__)(_sum(True))


@_records(torch.cat, torch.concat)
def _cat(tensors: Any, dim: int = 0, **others: Any) -> Any:
    if others or dim not in (1, -1) or (tape := recorder_of(*tensors)) is None:
        return None
    return tape.cat([x._pending if type(x) is Proxy else x for x in tensors])


@_records(F.linear)
def _linear(input: Any, weight: Any, bias: Any = None, **others: Any) -> Any:
    if others or isinstance(weight, Proxy) or isinstance(bias, Proxy):
        return None
    if (feats := _pending(input)) is None or weight.ndim != 2 or not weight.numel():
        return None
    if bias is not None and (bias.shape, bias.device) != (weight.shape[:1], weight.device):
        return None
    try:
        feats = convolution.operand("linear", feats, weight, weight.shape[1])
    except (TypeError, ValueError):
        return None
    return feats.tape.linear(feats, weight, bias, True)


@_records(F.batch_norm)
def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if (feats := _pending(input)) is None or (running_mean is None) != (running_var is None):
        return None
    if running_mean is None and not training:
        return None
    form, dtypes = (feats.shape[1:], feats.device), (feats.dtype, accumulator(feats.dtype))
    for vector in (running_mean, running_var, weight, bias):
        if vector is not None and (
            (vector.shape, vector.device) != form or vector.dtype not in dtypes
        ):
            return None
    norm = Norm(running_mean, running_var, weight, bias, eps)
    return feats.tape.normalise(feats, norm, Tracking(None, momentum) if training else None)


def _conversion(fixed: torch.dtype | None) -> Callable[..., Any]:
    def record(input: Any, dtype: Any = fixed, *more: Any, **others: Any) -> Any:
        if more or others or dtype not in FLOATS or (feats := _pending(input)) is None:
            return None
        return feats.to(dtype)

    return record


RECORDED[Tensor.to] = lambda input, *args, **kwargs: (
    _conversion(None)(input, *args, **kwargs)
    if isinstance((*args, kwargs.get("dtype"))[0], torch.dtype)
    else None
)
for _method, _dtype in zip(("half", "bfloat16", "float", "double"), FLOATS, strict=True):
    RECORDED[getattr(Tensor, _method)] = _conversion(_dtype)
