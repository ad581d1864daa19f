"""What keeps deferred steps right while a model does other things between them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends import torch_internals as internals
from sparseconv.functional import recording
from sparseconv.program import torch_functions  # noqa: F401  It registers them.
from sparseconv.program.pending import Proxy
from sparseconv.program.tape import Tape

_lock = threading.Lock()


class _Hazards(internals.DispatchMode):  # type: ignore[misc]
    """Runs the tape before torch writes to what a step reads, or looks at what one will write."""

    supports_higher_order_operators = True

    def __init__(self, tape: Tape, storages: set[int], on_write: Callable[[], None]) -> None:
        super().__init__()
        self._tape, self._storages, self._on_write = tape, storages, on_write

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler

    def before_kernel(self) -> None:
        """One of our own kernels is about to read its operands' memory."""
        self._tape.flush()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tape = kwargs or {}, self._tape
        tape.dispatched += 1
        if not hasattr(func, "_schema"):  # an operator that takes functions
            tape.flush()
            return func(*args, **kwargs)
        written = _storages(internals.written_arguments(func, args, kwargs))
        changes_weight = not written.isdisjoint(self._storages)
        if (
            changes_weight
            or not written.isdisjoint(tape.read)
            or (tape.guarded and not tape.guarded.isdisjoint(_storages([*args, *kwargs.values()])))
        ):
            tape.flush()
        if changes_weight:
            self._on_write()
        return func(*args, **kwargs)


def _storages(arguments: list[Any]) -> set[int]:
    found = set()
    for each in arguments:
        if isinstance(each, list | tuple):
            found |= _storages(list(each))
        elif isinstance(each, Tensor) and type(each) is not Proxy and each.layout is torch.strided:
            found.add(internals.storage_of(each))
    return found


@contextmanager
def paused() -> Iterator[None]:
    """Run what this thread has recorded, and record nothing until the block ends."""
    tape = recording.this_thread.recorder
    if tape is None or tape.is_paused:
        yield
        return
    tape.flush()
    tape.is_paused = True
    try:
        yield
    finally:
        tape.is_paused = False


def _call_custom_function(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """An autograd function reads its arguments in C++, where no stand-in could intervene."""
    with paused():
        return apply(*args, **kwargs)


def can_record() -> bool:
    """False where a tool of torch's has to see each operation as it happens."""
    return not (
        internals.saved_tensor_hooks(True) is not None
        or internals.is_transforming()
        or internals.is_forward_mode()
        or internals.is_jit_tracing()
        or not all(isinstance(mode, _Hazards) for mode in internals.dispatch_modes())
    )


@contextmanager
def recording_on(tape: Tape, storages: set[int], on_write: Callable[[], None]) -> Iterator[None]:
    """``on_write`` is called when the block writes to one of the weights' ``storages``."""
    thread, keys = recording.this_thread, internals.dispatch_keys()
    with paused(), _Hazards(tape, storages, on_write):
        with _lock:
            if not recording.running:
                internals.wrap_custom_functions(_call_custom_function)
            recording.running.append(tape)
        outer, thread.recorder = thread.recorder, tape
        try:
            tape.begin(keys)
            try:
                yield
            finally:
                tape.flush()
        finally:
            tape.is_paused, thread.recorder = True, outer
            with _lock:
                recording.running.remove(tape)
                if not recording.running:
                    internals.wrap_custom_functions(None)
