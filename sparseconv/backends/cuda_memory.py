"""Operands, results and workspaces, as the CUDA kernels want them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_MOST_KEPT_BYTES = 20 << 20
LARGE_BYTES = 10 << 20  # from here on, torch gives a tensor a block of its own size


def padded(tensor: Tensor, multiple: int = 0) -> Tensor:
    """Contiguous from a 16-byte boundary, with zeros that fill each row to 16 bytes.

    Or they fill it to a ``multiple`` of columns. It copies only where it has to.
    """
    missing = -tensor.shape[-1] % (multiple or 16 // tensor.itemsize)
    if missing:
        tensor = torch.nn.functional.pad(tensor, (0, missing))
    if tensor.is_contiguous() and not tensor.data_ptr() % 16:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def rounded(size: int) -> int:
    """A large ``size``, raised by a sixteenth or less to one of a few steps.

    Each cloud has another size, and torch's allocator cannot reuse a block for a slightly larger
    one.
    """
    return size + -size % (1 << size.bit_length() - 5)


def new_matrix(like: Tensor, rows: int, cols: int) -> Tensor:
    if rows * cols * like.itemsize < LARGE_BYTES:
        return like.new_empty(rows, cols)
    return like.new_empty(rounded(rows * cols)).resize_(rows, cols)


def current_stream(device: int) -> tuple[int, int]:
    # torch.cuda.current_stream() takes fifty times as long.
    return device, torch._C._cuda_getCurrentRawStream(device)


class Queue:
    """Queues native calls on torch's current stream, and lends them a workspace.

    Allocating one would cost as much as the call, so each stream keeps its own. Calls hold the
    GIL, so threads that share a stream take turns with it.
    """

    def __init__(self, core: ModuleType, device: torch.device) -> None:
        self._core, self._device = core, device
        self.stream = partial(current_stream, device.index)
        self._scratch: dict[int, Tensor] = {}
        self._quiet = self.new_stream()

    def new_stream(self, priority: int = 0) -> torch.cuda.Stream:
        """One that nobody else has. torch's own come from a pool of 32, and so are shared."""
        handle = self._core.new_stream(priority, self.stream())
        return torch.cuda.ExternalStream(handle, self._device)

    def lasting(self, size: int) -> Tensor:
        """Memory that outlives the call, from a stream that does nothing else.

        On the current one it would be cut from some large freed block, and keep all of that.
        """
        with torch.cuda.stream(self._quiet):
            memory = torch.empty(size, dtype=torch.uint8, device=self._device)
        memory.record_stream(torch.cuda.current_stream(self._device))
        return memory

    def run(self, op: Callable[..., int], *args: Any) -> None:
        """``op`` takes a workspace and a stream last, and returns how much it lacked, if any."""
        stream = self.stream()
        # A graph may be replayed on any stream, so it needs memory of its own. The default
        # stream cannot be captured.
        shared = not (stream[1] and torch._C._cuda_isCurrentStreamCapturing())
        needed = op(*args, self._scratch.get(stream[1]) if shared else None, stream)
        if needed:
            if shared and needed <= _MOST_KEPT_BYTES:
                workspace = self._scratch[stream[1]] = self.lasting(needed)
            else:
                workspace = torch.empty(needed, dtype=torch.uint8, device=self._device)
            op(*args, workspace, stream)
