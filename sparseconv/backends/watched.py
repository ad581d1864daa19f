"""A back end while the profiler, a dispatch mode or `torch.func` follows its calls."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends import torch_internals
from sparseconv.backends.contract import Backend, Sites, linear
from sparseconv.backends.traced import FLOPS

# The arithmetic, which a dispatch mode gets to see as operators.
_DISPATCHED = ("convolve", "weight_gradient", "spmm", "sddmm")
_PASSED_ON = ("cat", "library", "settings", "stream")  # these call no kernel of ours


class Watched:
    """Has every method of ``backend``. Each call is a range in the profiler's trace.

    With ``operators``, the arithmetic goes through those. If it ``is_transformed``, the kernels get
    the plain tensors inside `torch.func`'s wrappers.
    """

    is_traced = False

    def __init__(self, backend: Backend, operators: Backend | None, is_transformed: bool) -> None:
        self._backend, self._operators, self.is_transformed = backend, operators, is_transformed

    def fused_norm(self, feats: Tensor) -> Watched | None:
        return None if self.is_transformed or self._backend.fused_norm(feats) is None else self

    def linear(self, *operands: Any) -> Tensor:
        is_followed = self._operators is not None or self.is_transformed
        return (linear if is_followed else self._watching("linear", self._backend.linear))(
            *operands
        )

    def __getattr__(self, name: str) -> Any:
        is_dispatched = self._operators is not None and name in _DISPATCHED
        method = getattr(self._operators if is_dispatched else self._backend, name)
        return (
            self._watching(name, method) if callable(method) and name not in _PASSED_ON else method
        )

    def _watching(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            plainly = torch_internals.without_transforms if self.is_transformed else nullcontext
            with torch_internals.profiler_range(f"sparseconv::{name}"), plainly():
                return method(*(map(_plain, args) if self.is_transformed else args))

        return call


def _plain(value: Any) -> Any:
    if isinstance(value, Sites):  # a grid keeps these, and may outlive the transform
        value.coords = _plain(value.coords)
    elif isinstance(value, Tensor):
        if value.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError("torch.func cannot differentiate this operation")
        return torch_internals.unwrapped(value)
    elif hasattr(value, "_make"):
        return value._make(map(_plain, value))
    return value


def count_flops_in(mode: Any) -> None:
    if (formulas := torch_internals.flop_formulas(mode)) is not None:
        for operator, formula in FLOPS.items():
            formulas.setdefault(operator, formula)
