"""The native CPU back end."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends._modules import import_native
from sparseconv.backends._options import chosen
from sparseconv.backends.contract import (
    Backend,
    Pattern,
    accumulator,
    batch_of,
    check_entries,
    resolved,
)
from sparseconv.backends.cpu_memory import LEAST_BYTES, Pool
from sparseconv.backends.native import Native
from sparseconv.backends.torch_internals import is_transforming


class Cpu(Native):
    name = "cpu"
    large_bytes = LEAST_BYTES

    def __init__(self, core: ModuleType, device: torch.device) -> None:
        super().__init__(core, device)
        # The native module lists the best first.
        self._indices = {"auto": 0} | {name: i for i, name in enumerate(core.instruction_sets)}
        self._pool = Pool()

    def __str__(self) -> str:
        index, threads = self.stream()
        names = self.core.instruction_sets
        note = "" if self.core.has_openmp else " (torch has no OpenMP)"
        return (
            f"{names[index]} (of {', '.join(names)}), {threads} thread{'s' * (threads > 1)}{note}"
        )

    def stream(self) -> tuple[int, int]:
        index = self._indices.get(wanted := chosen().instruction_set)
        if index is None:
            raise ValueError(
                f"the instruction set {wanted!r} was asked for, but this processor and build have "
                f"only {', '.join(self.core.instruction_sets)}"
            )
        return index, torch.get_num_threads() if self.core.has_openmp else 1

    def empty(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return self._pool.empty(shape, dtype)

    def workspace(self, size: int) -> Tensor:
        return self.empty(size, dtype=torch.uint8)

    def cat(self, parts: Sequence[Tensor]) -> Tensor:
        mixed = any(part.dtype is not parts[0].dtype for part in parts)
        if mixed or is_transforming():  # they cannot follow `out=`
            return super().cat(parts)
        return _Cat.apply(self, *parts)

    def multiply(self, pattern: Pattern, values: Tensor, dense: Tensor, out: Tensor) -> None:
        self.core.spmm(pattern, values, dense, out, self.stream())

    def spgemm(
        self, a: Pattern, a_values: Tensor, b: Pattern, b_values: Tensor, cols: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        if cols > len(b.cols):  # the kernel's memory grows with the columns, so leave out the empty
            used, places = b.cols.unique(return_inverse=True)
            b = b._replace(cols=places.int())
            rows, places, values = self.spgemm(a, a_values, b, b_values, len(used))
            return rows, used[places], values
        counts, stream = torch.zeros_like(a.row_offsets), self.stream()
        self.core.count_product(a, b, cols, counts[1:], stream)
        offsets = counts.cumsum(0)
        check_entries(entries := int(offsets[-1]))
        left, right = self.operand(resolved(a_values)), self.operand(resolved(b_values))
        out_cols, batch = self.empty(entries), batch_of(left.shape[:-1], right.shape[:-1])
        values = self.empty(*batch, entries, dtype=left.dtype)
        self.core.spgemm(a, left, b, right, cols, offsets.int(), out_cols, values, stream)
        return torch.repeat_interleave(counts[1:], output_size=entries), out_cols, values

    def operand(self, matrix: Tensor) -> Tensor:
        wide = accumulator(matrix.dtype)
        if matrix.dtype is wide and matrix.is_contiguous():
            return matrix
        return self.empty(*matrix.shape, dtype=wide).copy_(matrix)


class _Cat(torch.autograd.Function):
    """Into the pool's memory, which autograd does not let `torch.cat` be given."""

    @staticmethod
    def forward(ctx: Any, backend: Cpu, *parts: Tensor) -> Tensor:
        ctx.widths = [part.shape[1] for part in parts]
        out = backend.empty(len(parts[0]), sum(ctx.widths), dtype=parts[0].dtype)
        return torch.cat(parts, 1, out=out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *grad.split(ctx.widths, 1)


def load(device: torch.device) -> Backend:
    """Raises UnavailableError if the native module was not built."""
    return Cpu(import_native("cpu"), device)
