"""Reuses the memory of large results.

The C library hands such blocks back to the system at once, and faulting them in again takes as
long as a narrow layer's arithmetic.
"""

from __future__ import annotations

import math
import mmap
import threading
import time
import weakref
from collections import deque
from contextlib import suppress

import torch
from torch import Tensor

LEAST_BYTES = 2**20
_HUGE_PAGE = 2**21
_LOOSEST_FIT = 1.5
_PATIENCE = 4096  # a free block is dropped after this many requests that had no use for it
_IDLE_SECONDS = 10.0  # and all are dropped after this long with no request


class Pool:
    """Holds no more than its tensors once needed together, and nothing spare once it is idle.

    Marking free blocks with MADV_FREE instead would cost a training step about a twentieth.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._returned: deque[mmap.mmap] = deque()  # a tensor can die on any thread, at any time
        self._free: dict[mmap.mmap, int] = {}  # the oldest first, with the request that freed it
        self._requests = self._in_use = self._most_in_use = 0
        self._watcher: threading.Thread | None = None

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        size = count * dtype.itemsize
        # Never waits: a forked child may have inherited the lock from a thread that it lacks.
        if size >= LEAST_BYTES and self._lock.acquire(blocking=False):
            try:
                block = self._take(size)
                self._watch()
            finally:
                self._lock.release()
            if block is not None:
                lease = memoryview(block)
                weakref.finalize(lease, self._returned.append, block).atexit = False
                return torch.frombuffer(lease, dtype=dtype, count=count).resize_(shape)
        return torch.empty(shape, dtype=dtype, device="cpu")

    def _watch(self) -> None:
        if self._watcher is None or not self._watcher.is_alive():  # as after a fork
            self._watcher = threading.Thread(target=self._drop_when_idle, daemon=True)
            with suppress(RuntimeError):  # with no thread to be had, the next request tries again
                self._watcher.start()

    def _drop_when_idle(self) -> None:
        while True:
            seen = self._requests
            time.sleep(_IDLE_SECONDS)
            with self._lock:
                if self._requests == seen:
                    self._collect()
                    self._trim(0)
                    if not self._in_use:
                        self._watcher = None
                        return

    def _collect(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            self._free[block] = self._requests
            self._in_use -= len(block)

    def _take(self, size: int) -> mmap.mmap | None:
        """None if the system has no more, which leaves the error to torch."""
        self._requests += 1
        self._collect()
        size += -size % _HUGE_PAGE
        fitting = (block for block in self._free if size <= len(block) <= _LOOSEST_FIT * size)
        best = min(fitting, key=len, default=None)
        if best is not None:
            del self._free[best]
            size = len(best)
        most_in_use = max(self._most_in_use, self._in_use + size)
        self._trim(most_in_use - self._in_use - size)
        if best is None:
            try:
                best = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            except (OSError, OverflowError):
                self._trim(0)
                return None
            with suppress(AttributeError, OSError):  # a system without huge pages only loses time
                best.madvise(mmap.MADV_HUGEPAGE)
        self._in_use, self._most_in_use = self._in_use + size, most_in_use
        return best

    def _trim(self, allowed: int) -> None:
        held = sum(map(len, self._free))
        for block, freed in list(self._free.items()):
            if held <= allowed and self._requests - freed < _PATIENCE:
                break
            held -= len(block)
            del self._free[block]
