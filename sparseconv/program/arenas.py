"""The memory in which plans run. It is free between runs, so the plans of one model share it."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from sparseconv.backends.native import Native

_PATIENCE = 1024  # a free arena is given back after this many requests that had no use for it


class Arena:
    def __init__(self, backend: Native, size: int) -> None:
        self.memory, self.size, self.last_used = backend.empty(size, dtype=torch.uint8), size, 0
        self.executors: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by plan
        self._holder: Any = None
        self._stream = backend.stream()

    @property
    def is_free(self) -> bool:
        return self._holder is None or self._holder() is None

    def lend(self, holder: object, stream: tuple[int, int]) -> None:
        """It is free again when ``holder`` is gone."""
        self._holder = weakref.ref(holder)
        if self.memory.is_cuda and stream != self._stream:
            # The earlier stream is known only by its number, and may have been destroyed.
            torch.cuda.synchronize(self.memory.device)
            self.memory.record_stream(torch.cuda.current_stream(self.memory.device))
            self._stream = stream


class Arenas:
    """One for inference. In training, each forward pass holds one until its backward pass."""

    def __init__(self) -> None:
        self._arenas: list[Arena] = []  # by rising size
        self._requests = 0

    def bound_to(self, plan: Any) -> Arena | None:
        """One that is free, and in which ``plan`` has run."""
        for arena in self._arenas:
            if arena.is_free and plan in arena.executors:
                return arena
        return None

    def with_room(self, backend: Native, size: int) -> Arena:
        """One that is free."""
        free = [a for a in self._arenas if a.is_free and a.memory.device == backend.device]
        if (arena := next((a for a in free if a.size >= size), None)) is not None:
            return arena
        if free:  # the new one takes over from the largest
            self._arenas.remove(free.pop())
        if backend.device.type == "cuda":  # or torch would keep blocks that nothing else fits
            torch.cuda.empty_cache()
        arena = Arena(backend, size)
        self._arenas = sorted([*self._arenas, arena], key=lambda each: each.size)
        return arena

    def note_use(self, arena: Arena) -> None:
        self._requests = arena.last_used = self._requests + 1
        if self._requests % _PATIENCE == 0:
            oldest = self._requests - _PATIENCE
            self._arenas = [a for a in self._arenas if a.last_used >= oldest or not a.is_free]
