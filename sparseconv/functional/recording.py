"""How operations meet a recorder. `sparseconv.program` has the one that there is.

While an optimised model runs, features may be `Deferred`: known by their type and width, and not
yet computed. An operation offers itself to the recorder first, and otherwise runs at once.
"""

from __future__ import annotations

import threading
from typing import Any, TypeAlias

from torch import Tensor

# A tensor, or deferred features. Those have a tensor's `dtype`, `device`, `is_cuda`, `shape[1]`,
# `requires_grad` and `to(dtype)`.
Operand: TypeAlias = Any


class Deferred:
    """Features that a recorder has yet to compute, or their stand-in among torch's tensors."""

    __slots__ = ()
    is_computed: bool
    is_operand: bool  # or else the stand-in

    def as_operand(self) -> Operand:
        """For our own operations: the tensor if it is known by now."""
        raise NotImplementedError

    def as_tensor(self) -> Tensor:
        """For torch's operations: the tensor, or a stand-in that records those."""
        raise NotImplementedError

    def computed(self) -> Tensor:
        raise NotImplementedError

    def recorder(self) -> Any:
        """The recorder, if it takes one more operation on these features."""
        raise NotImplementedError


class _Thread(threading.local):
    recorder: Any = None


this_thread = _Thread()
running: list[Any] = []  # the recorders of all threads. With none, there is nothing to look up.


def current() -> Any:
    """This thread's recorder, if it takes operations now."""
    if running and (recorder := this_thread.recorder) is not None and recorder.is_open():
        return recorder
    return None


def recorder_of(*operands: Operand) -> Any:
    """The recorder for an operation that is worth recording only on deferred features."""
    for operand in operands:
        if isinstance(operand, Deferred) and (recorder := operand.recorder()) is not None:
            return recorder
    return None


def computed(operand: Operand) -> Tensor:
    return operand.computed() if isinstance(operand, Deferred) else operand


def as_tensor(operand: Operand) -> Tensor:
    return operand.as_tensor() if isinstance(operand, Deferred) else operand


def converts_to(dtype: object) -> bool:
    """Whether the running model was given ``dtype``, for features of any type to be taken to."""
    return bool(running) and getattr(this_thread.recorder, "dtype", None) is dtype
