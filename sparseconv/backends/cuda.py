"""The back end for NVIDIA GPUs."""

from __future__ import annotations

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
    Pattern,
    Sites,
    VendorLibrary,
    accumulator,
)
from sparseconv.backends.cuda_memory import LARGE_BYTES, Queue, new_matrix, padded, rounded
from sparseconv.backends.cuda_norm import CudaNorm
from sparseconv.backends.cusparse import Cusparse
from sparseconv.backends.native import Native

# Sorting a map's rows pays for itself from about this many multiply-adds, counting empty ones.
_WORTH_SORTING = 2**34
# Pair lists take 8 bytes for each row and offset, so a large kernel's are made a few at a time.
_MOST_LISTED = 32
# A kernel too large to sort multiplies every absent neighbour. Past this many weights an offset,
# gather-GEMM-scatter is faster.
_WIDEST_UNSORTED = 256 * 256


class Cuda(Native):
    name = "cuda"

    def __init__(self, core: ModuleType, device: torch.device) -> None:
        super().__init__(core, device)
        self._queue = Queue(core, device)
        self._norm = CudaNorm(core, self._queue)
        self._cusparse = Cusparse(core, self._queue.stream)
        self._most_sorted: int = core.MAX_SORTED_OFFSETS
        self.use_target(core.target(self.stream()))

    def use_target(self, target: int) -> None:
        """Run the kernels written for ``target``. Tests reach older cards' kernels this way."""
        self.target = target
        self._exact, self._tf32 = self.core.Math(target, False), self.core.Math(target, True)

    def __str__(self) -> str:
        major, minor = torch.cuda.get_device_capability(self.device)
        return (
            f"{torch.cuda.get_device_name(self.device)} (compute capability {major}.{minor}), "
            f"sm_{self.target} kernels, cuSPARSE {self.core.cusparse_version()}"
        )

    def stream(self) -> tuple[int, int]:
        return self._queue.stream()

    def new_stream(self, priority: int = 0) -> torch.cuda.Stream:
        return self._queue.new_stream(priority)

    def table(self, offsets: int, sites: Sites) -> Tensor:
        return new_matrix(sites.coords, offsets, sites.coords.shape[0])

    def operand(self, matrix: Tensor) -> Tensor:
        return padded(matrix, 1)

    def pyramid(self, sites: Sites, strides: list[tuple[int, ...]]) -> list[Sites]:
        """With one read-back for all levels."""
        status, levels = self.empty(len(strides), 3), []
        for stride, row in zip(strides, status.unbind(), strict=True):
            sites = self.cells_within(sites, stride, sites.coords.shape[0], row)
            levels.append(sites.coords)
        return list(map(self.found, levels, status.tolist(), strides))

    def cells_within(
        self, sites: Sites, stride: tuple[int, ...], capacity: int, status: Tensor
    ) -> Sites:
        """`cells` with no read-back. Their count stays in ``status``, which `found` explains."""
        rows, width = sites.coords.shape
        coords = sites.coords.new_empty(capacity, width)
        workspace = self.workspace(self.core.cells_workspace_bytes(rows))
        self.core.cells(sites, stride, coords, None, status, workspace, self.stream())
        return Sites(coords, status)

    def fused_norm(self, feats: Tensor) -> FusedNorm | None:
        return None if feats.dtype is torch.float64 else self._norm

    def multiply(self, pattern: Pattern, values: Tensor, dense: Tensor, out: Tensor) -> None:
        self._queue.run(self.core.spmm, pattern, values, dense, out)

    def library(self, algorithm: str | None) -> VendorLibrary | None:
        return self._cusparse if algorithm or chosen["spmm"] == "cusparse" else None

    def convolve(self, feats: Tensor, weight: Tensor, links: Links, epilogue: Epilogue) -> Tensor:
        math = self._math(feats.dtype)
        if self._is_implicit(feats.dtype, math) and not self._scatter_wins(weight):
            return self._implicit_gemm(padded(feats), None, weight, links, epilogue, math)
        return self._gather_gemm_scatter(padded(feats), weight, links, epilogue, math)

    def convolve_joined(
        self, parts: tuple[Tensor, Tensor], weight: Tensor, links: Links, epilogue: Epilogue
    ) -> Tensor:
        if not self.reads_joined(parts) or self._scatter_wins(weight):
            return super().convolve_joined(parts, weight, links, epilogue)
        feats, more = map(padded, parts)
        return self._implicit_gemm(feats, more, weight, links, epilogue, self._math(feats.dtype))

    def reads_joined(self, parts: tuple[Tensor, Tensor]) -> bool:
        dtype = parts[0].dtype
        whole = all(part.shape[1] and not part.shape[1] * dtype.itemsize % 16 for part in parts)
        return whole and self._is_implicit(dtype, self._math(dtype))

    def _scatter_wins(self, weight: Tensor) -> bool:
        offsets, in_channels, channels = weight.shape
        large = offsets > self._most_sorted and in_channels * channels > _WIDEST_UNSORTED
        return large and chosen["convolution"] == "auto"

    def _is_implicit(self, dtype: torch.dtype, math: Any) -> bool:
        possible = self.target >= 80 and (dtype.itemsize == 2 or math is self._tf32)
        algorithm = chosen["convolution"]
        if algorithm == "implicit_gemm" and not possible:
            raise ValueError(
                "the implicit GEMM needs float16, bfloat16 or TF32 on an Ampere or later GPU; "
                f"got {dtype} on sm_{self.target}"
            )
        return possible and algorithm != "gather_gemm_scatter"

    def weight_gradient(
        self, feats: Tensor, grad: Tensor, links: Links, dtype: torch.dtype
    ) -> Tensor:
        offsets, math = links.table.shape[0], self._math(feats.dtype)
        out = feats.new_empty(offsets, feats.shape[1], grad.shape[1], dtype=dtype)
        feats, grad, op = padded(feats), padded(grad), self.core.weight_gradient
        if offsets <= _MOST_LISTED:
            self._queue.run(op, feats, grad, links, self.view(links, "pairs"), out, math)
            return out
        for table, part in zip(
            links.table.split(_MOST_LISTED), out.split(_MOST_LISTED), strict=True
        ):
            some = Links(table, links.count)
            self._queue.run(op, feats, grad, some, self.view(some, "pairs"), part, math)
        return out

    def _math(self, dtype: torch.dtype) -> Any:
        if dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            return self._tf32
        if dtype is torch.bfloat16 and self.target < 80:
            raise TypeError(f"bfloat16 needs an Ampere or later GPU, got sm_{self.target}")
        return self._exact

    def view(self, links: Links, name: str) -> Tensor:
        """The map as "pairs", a list for each offset, or as sorted "tiles" of output rows."""
        view: Tensor | None = links.views.get(name)
        if view is None:
            if name == "pairs":
                view = self._buffer(self.core.pairs_bytes(links))
                self.core.list_pairs(links, view, self.stream())
            else:
                view = self._buffer(self.core.tiles_bytes(links))
                self._queue.run(self.core.sort_tiles, links, view)
            links.views[name] = view
        return view

    def _buffer(self, size: int) -> Tensor:
        return self.workspace(rounded(size) if size >= LARGE_BYTES else size)

    def _gather_gemm_scatter(
        self, feats: Tensor, weight: Tensor, links: Links, epilogue: Epilogue, math: Any
    ) -> Tensor:
        rows, channels, stream = links.table.shape[1], weight.shape[2], self.stream()
        weight = weight.to(feats.dtype)
        if weight.shape[1] < feats.shape[1]:
            weight = torch.nn.functional.pad(weight, (0, 0, 0, feats.shape[1] - weight.shape[1]))
        weight = padded(weight)
        sums = self.empty(rows, weight.shape[2], dtype=accumulator(feats.dtype))
        self.core.gather_gemm_scatter(
            feats, weight, links, self.view(links, "pairs"), sums, math, stream
        )
        same = sums.dtype is feats.dtype and weight.shape[2] == channels
        out = sums if same else self.empty(rows, channels, dtype=feats.dtype)
        self.core.apply_epilogue(sums, links, epilogue, out, stream)
        return out

    def _implicit_gemm(
        self,
        feats: Tensor,
        more: Tensor | None,
        weight: Tensor,
        links: Links,
        epilogue: Epilogue,
        math: Any,
    ) -> Tensor:
        offsets, rows = links.table.shape
        _, in_channels, channels = weight.shape
        tiles = links.views.get("tiles")
        if tiles is None and rows and 1 < offsets <= self._most_sorted:
            # Where each offset fills whole MMAs, skipping one changes no bit. Only then may the
            # choice depend on the number of rows.
            optional = offsets <= 8 and in_channels * feats.itemsize % 32 == 0
            if not optional or rows * offsets * in_channels * channels >= _WORTH_SORTING:
                tiles = self.view(links, "tiles")
        residual, kept = epilogue.residual, epilogue.kept
        if residual is not None and (whole := padded(residual, 8)) is not residual:
            epilogue = epilogue._replace(residual=whole)
        out = new_matrix(feats, rows, channels + -channels % 8)
        op, args = self.core.implicit_gemm, (feats, more, weight, links, tiles, epilogue, out, math)
        if kept is None:
            self._queue.run(op, *args, False)
        else:
            stream = self.stream()
            key = feats.dtype, links.mirrored, self.core.tile_width(links, channels, math, stream)
            packed = kept.get(key)
            if needed := op(*args, True, packed, stream):
                packed = self._queue.lasting(needed)
                op(*args, False, packed, stream)
                kept[key] = packed
        if channels % 8:  # never a view, which autograd would not let an in-place ReLU write to
            return out[:, :channels].clone(memory_format=torch.contiguous_format)
        return out


def load(device: torch.device) -> Backend:
    """Raises ImportError if the module is not built, or has no code for this card."""
    core = import_module("sparseconv.backends._cuda")
    try:
        return Cuda(core, device)
    except RuntimeError as error:
        raise ImportError(f"its build does not run on {device}: {error}") from error
