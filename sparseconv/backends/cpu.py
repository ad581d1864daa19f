"""The native CPU back end.

Its kernels work in fp32 and fp64, and half types are widened here. Only a convolution and its
weight gradient read bfloat16 as it is, on a processor with dot-product instructions.
"""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends._options import chosen
from sparseconv.backends.contract import (
    Backend,
    Epilogue,
    FusedNorm,
    Links,
    Norm,
    Pattern,
    accumulator,
    batch_of,
    check_entries,
    resolved,
)
from sparseconv.backends.cpu_memory import Pool
from sparseconv.backends.cpu_norm import CpuNorm
from sparseconv.backends.native import Native


class Cpu(Native):
    name = "cpu"

    def __init__(self, core: ModuleType, device: torch.device) -> None:
        super().__init__(core, device)
        # The native module lists the best first.
        self._indices = {"auto": 0} | {name: i for i, name in enumerate(core.instruction_sets)}
        self._pool = Pool()

    def __str__(self) -> str:
        index, threads = self.stream()
        names = self.core.instruction_sets
        note = "" if self.core.has_openmp else " (built without OpenMP)"
        return (
            f"{names[index]} (of {', '.join(names)}), {threads} thread{'s' * (threads > 1)}{note}"
        )

    def stream(self) -> tuple[int, int]:
        index = self._indices.get(wanted := chosen["instruction_set"])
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
        if mixed or torch._C._are_functorch_transforms_active():  # they cannot follow `out=`
            return super().cat(parts)
        return _Cat.apply(self, *parts)

    def convolve(self, feats: Tensor, weight: Tensor, links: Links, epilogue: Epilogue) -> Tensor:
        dtype, wide, stream = feats.dtype, accumulator(feats.dtype), self.stream()
        multiple = self.core.bfloat16_channels[stream[0]] if dtype is torch.bfloat16 else 0
        feats = _pad_axis(feats, multiple).contiguous() if multiple else self.operand(feats)
        kept = {} if epilogue.kept is None else epilogue.kept
        key = dtype, links.mirrored, stream[0]
        if key not in kept:
            source = _paired(weight, multiple) if multiple else weight.to(wide)
            packed = self.workspace(self.core.packed_bytes(source, stream))
            self.core.pack_weights(source, links.mirrored, packed, stream)
            kept[key] = packed
        out = self.empty(links.table.shape[1], weight.shape[2], dtype=wide)
        workspace = self.workspace(self.core.convolve_workspace_bytes(feats, out, stream))
        epilogue = self._widened(epilogue, wide)
        self.core.convolve(feats, kept[key], links, epilogue, out, workspace, stream)
        return self._as(out, dtype)

    def weight_gradient(
        self, feats: Tensor, grad: Tensor, links: Links, dtype: torch.dtype
    ) -> Tensor:
        wide, stream = accumulator(feats.dtype), self.stream()
        narrow = feats.dtype is grad.dtype is torch.bfloat16
        read_as = feats.dtype if narrow and self.core.bfloat16_channels[stream[0]] else wide
        feats, grad = self._as(feats, read_as), self._as(grad, read_as)
        out = self.empty(links.table.shape[0], feats.shape[1], grad.shape[1], dtype=wide)
        size = self.core.weight_gradient_workspace_bytes(feats, grad, links, stream)
        self.core.weight_gradient(feats, grad, links, out, self.workspace(size), stream)
        return self._as(out, dtype)

    def fused_norm(self, feats: Tensor) -> FusedNorm | None:
        return CpuNorm(self) if feats.dtype is accumulator(feats.dtype) else None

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
        return self._as(matrix, accumulator(matrix.dtype))

    def _as(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """``tensor``, contiguous and in ``dtype``."""
        if tensor.dtype is dtype and tensor.is_contiguous():
            return tensor
        return self.empty(*tensor.shape, dtype=dtype).copy_(tensor)

    def _widened(self, epilogue: Epilogue, dtype: torch.dtype) -> Epilogue:
        def widen(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else self._as(tensor, dtype)

        norm = epilogue.norm
        if norm is not None:
            mean, var = self._as(norm.mean, dtype), self._as(norm.var, dtype)
            norm = Norm(mean, var, widen(norm.weight), widen(norm.bias), norm.eps)
        return Epilogue(widen(epilogue.bias), norm, widen(epilogue.residual), epilogue.relu)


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


def _pad_axis(tensor: Tensor, multiple: int) -> Tensor:
    """With zeros that fill its second axis, the input channels, to a ``multiple``."""
    missing = -tensor.shape[1] % multiple
    padding = (0, 0) * (tensor.ndim - 2) + (0, missing)
    return torch.nn.functional.pad(tensor, padding) if missing else tensor


def _paired(weight: Tensor, multiple: int) -> Tensor:
    """[K, C_in / 2, C_out], with two input channels' bfloat16 weights in the bits of each float."""
    narrow = _pad_axis(weight.detach().bfloat16(), multiple)
    return torch.stack((narrow[:, ::2], narrow[:, 1::2]), 3).view(torch.float32)[..., 0]


def load(device: torch.device) -> Backend:
    """Raises ImportError if the native module was not built."""
    return Cpu(import_module("sparseconv.backends._cpu"), device)
