"""Reuses the memory of large results.

The C library hands such blocks back to the system at once, and faulting them in again takes as
long as a narrow layer's arithmetic.
"""

from __future__ import annotations

import bisect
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
# An arena has room for several of the request that opened it. Pages cost nothing until touched.
_LEAST_ARENA, _ARENA_GROWTH = 2**28, 4
_PATIENCE = 4096  # free memory is given back after this many requests that had no use for it
_IDLE_SECONDS = 10.0  # and all of it after this long with no request


class _Arena:
    """One mapping. Blocks go in the lowest gap that fits, so the same pages serve every size."""

    def __init__(self, size: int) -> None:
        self.memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):  # a system without huge pages only loses time
            self.memory.madvise(mmap.MADV_HUGEPAGE)
        self._gaps = [(0, size)]  # in order, and none touches the next
        self._reach = 0  # the end of the highest block taken since the last trim

    @property
    def is_free(self) -> bool:
        return self._gaps == [(0, len(self.memory))]

    def take(self, size: int) -> int | None:
        for i, (begin, end) in enumerate(self._gaps):
            if begin + size <= end:
                self._gaps[i : i + 1] = [(begin + size, end)] if begin + size < end else []
                self._reach = max(self._reach, begin + size)
                return begin
        return None

    def put_back(self, begin: int, end: int) -> None:
        i = bisect.bisect(self._gaps, (begin, end))
        if i < len(self._gaps) and self._gaps[i][0] == end:
            end = self._gaps.pop(i)[1]
        if i > 0 and self._gaps[i - 1][1] == begin:
            i -= 1
            begin = self._gaps.pop(i)[0]
        self._gaps.insert(i, (begin, end))

    def trim(self, keep_recent: bool) -> bool:
        """Give the system the free pages. False if the arena itself is of no more use."""
        kept, self._reach = self._reach if keep_recent else 0, 0
        for begin, end in self._gaps:
            if (begin := max(begin, kept)) < end:
                with suppress(AttributeError, OSError):
                    self.memory.madvise(mmap.MADV_DONTNEED, begin, end - begin)
        return kept > 0 or not self.is_free


class Pool:
    """Holds about what its tensors once needed together, and nothing spare once it is idle.

    Marking free blocks with MADV_FREE instead would cost a training step about a twentieth.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._arenas: list[_Arena] = []
        # A tensor can die on any thread, at any time.
        self._returned: deque[tuple[_Arena, int, int]] = deque()
        self._requests = 0
        self._watcher: threading.Thread | None = None

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        size = count * dtype.itemsize
        # Never waits: a forked child may have inherited the lock from a thread that it lacks.
        if size >= LEAST_BYTES and self._lock.acquire(blocking=False):
            try:
                size += -size % mmap.PAGESIZE
                found = self._take(size)
                self._watch()
            finally:
                self._lock.release()
            if found is not None:
                arena, begin = found
                lease = memoryview(arena.memory)[begin : begin + size]
                block = arena, begin, begin + size
                weakref.finalize(lease, self._returned.append, block).atexit = False
                return torch.frombuffer(lease, dtype=dtype, count=count).resize_(shape)
        return torch.empty(shape, dtype=dtype, device="cpu")

    def _take(self, size: int) -> tuple[_Arena, int] | None:
        """None if the system has no more, which leaves the request or the error to torch."""
        self._collect()
        self._requests += 1
        if self._requests % _PATIENCE == 0:
            self._trim(keep_recent=True)
        for arena in self._arenas:
            if (begin := arena.take(size)) is not None:
                return arena, begin
        self._trim(keep_recent=False)
        for room in (max(_ARENA_GROWTH * size, _LEAST_ARENA), size):
            with suppress(OSError, OverflowError):
                arena = _Arena(room)
                self._arenas.append(arena)
                arena.take(size)
                return arena, 0
        return None

    def _collect(self) -> None:
        while self._returned:
            arena, begin, end = self._returned.popleft()
            arena.put_back(begin, end)

    def _trim(self, keep_recent: bool) -> None:
        self._arenas = [arena for arena in self._arenas if arena.trim(keep_recent)]

    def _watch(self) -> None:
        if self._watcher is None or not self._watcher.is_alive():  # as after a fork
            self._watcher = threading.Thread(target=self._trim_when_idle, daemon=True)
            with suppress(RuntimeError):  # with no thread to be had, the next request tries again
                self._watcher.start()

    def _trim_when_idle(self) -> None:
        while True:
            seen = self._requests
            time.sleep(_IDLE_SECONDS)
            with self._lock:
                if self._requests == seen:
                    self._collect()
                    self._trim(keep_recent=False)
                    if not self._arenas:
                        self._watcher = None
                        return
