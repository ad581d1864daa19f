"""The back end for NVIDIA GPUs."""

from __future__ import annotations

from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends._modules import UnavailableError, import_native
from sparseconv.backends._options import CONVOLUTIONS, chosen
from sparseconv.backends.checks import PLAIN
from sparseconv.backends.contract import Backend, FusedNorm, Pattern, Sites, VendorLibrary
from sparseconv.backends.cusparse import Cusparse
from sparseconv.backends.native import Native
from sparseconv.backends.torch_internals import allows_tf32, current_stream, raw_stream

_MOST_KEPT_BYTES = 20 << 20
_MOST_SMALL_WEIGHTS = 1 << 17


def _rounded(size: int) -> int:
    """A large ``size``, raised by a sixteenth or less to one of a few steps.

    Each cloud has another size, and torch's allocator cannot reuse a block for a slightly larger
    one.
    """
    return size + -size % (1 << size.bit_length() - 5)


class Cuda(Native):
    name = "cuda"
    large_bytes = 10 << 20  # from here on, torch gives a tensor a block of its own size

    def __init__(self, core: ModuleType, device: torch.device) -> None:
        super().__init__(core, device)
        self._index = device.index
        self._cusparse = Cusparse(core, partial(current_stream, device.index))
        self._settings = cache(
            lambda target, tf32, name: core.Settings(target, tf32, CONVOLUTIONS.index(name))
        )
        self._scratch: dict[int, Tensor] = {}
        # The kernels of an older target run too, which is how tests reach them.
        self.target: int = core.target(self.stream())
        # torch's own streams come from a pool of 32, and so are shared.
        self._quiet = torch.cuda.ExternalStream(core.new_stream(0, self.stream()), device)

    def __str__(self) -> str:
        major, minor = torch.cuda.get_device_capability(self.device)
        return (
            f"{torch.cuda.get_device_name(self.device)} (compute capability {major}.{minor}), "
            f"sm_{self.target} kernels, cuSPARSE {self.core.cusparse_version()}"
        )

    def stream(self) -> tuple[int, int]:
        return self._index, raw_stream(self._index)

    def settings(self, dtype: torch.dtype) -> Any:
        if dtype is torch.bfloat16 and self.target < 80:
            raise TypeError(
                f"bfloat16 needs an Ampere or later GPU and kernels built for it, but "
                f"{self.device} runs those for sm_{self.target}"
            )
        tf32 = dtype is torch.float32 and allows_tf32()
        return self._settings(self.target, tf32, chosen().convolution)

    def workspace(self, size: int) -> Tensor:
        return super().workspace(_rounded(size) if size >= self.large_bytes else size)

    def matrix(self, like: Tensor, rows: int, cols: int) -> Tensor:
        if rows * cols * like.itemsize < self.large_bytes:
            return like.new_empty(rows, cols)
        return like.new_empty(_rounded(rows * cols)).resize_(rows, cols)

    def scratch(self, stream: tuple[int, int], size: int) -> Tensor:
        """Allocating would cost as much as the call, so each stream keeps its own.

        Launches hold the GIL, so threads that share a stream take turns with it.
        """
        # A graph may be replayed on any stream, so it needs memory of its own. The default
        # stream cannot be captured.
        if size > _MOST_KEPT_BYTES or (stream[1] and torch.cuda.is_current_stream_capturing()):
            return self.workspace(size)
        memory = self._scratch.get(stream[1])
        if memory is None or memory.numel() < size:
            # On the current stream it would be cut from some large freed block, and keep all of it.
            with torch.cuda.stream(self._quiet):
                self._scratch[stream[1]] = memory = self.workspace(size)
            memory.record_stream(torch.cuda.current_stream(self.device))
        return memory

    def operand(self, matrix: Tensor) -> Tensor:
        """Contiguous from a 16-byte boundary."""
        if matrix.is_contiguous() and not matrix.data_ptr() % 16:
            return matrix
        return matrix.clone(memory_format=torch.contiguous_format)

    def pyramid(self, sites: Sites, strides: list[tuple[int, ...]]) -> list[Sites]:
        """With one read-back for all levels. Until then, each one's count stays in its status."""
        statuses, levels = self.empty(len(strides), 3), []
        for stride, status in zip(strides, statuses.unbind(), strict=True):
            coords = torch.empty_like(sites.coords)
            workspace = self.workspace(self.core.cells_workspace_bytes(len(coords)))
            self.core.cells(sites, stride, coords, None, status, workspace, self.stream())
            sites = Sites(coords, status)
            levels.append(coords)
        return list(map(self.found, levels, statuses.tolist(), strides))

    def linear(self, feats: Tensor, weight: Tensor, bias: Tensor | None, out_first: bool) -> Tensor:
        """cuBLAS takes the host three times as long, which is what a small layer waits for."""
        is_small = type(weight) in PLAIN and 0 < weight.numel() <= _MOST_SMALL_WEIGHTS
        if (
            not is_small
            or self.target < 80
            or feats.dtype is torch.float64
            or type(feats) is not Tensor
        ):
            return super().linear(feats, weight, bias, out_first)
        return self.core.linear(self, feats, weight, out_first, bias, self.settings(feats.dtype))

    def fused_norm(self, feats: Tensor) -> FusedNorm | None:
        return None if feats.dtype is torch.float64 else self

    def multiply(self, pattern: Pattern, values: Tensor, dense: Tensor, out: Tensor) -> None:
        self.core.spmm(self, pattern, values, dense, out, self.any_settings)

    def library(self, algorithm: str | None) -> VendorLibrary | None:
        return self._cusparse if algorithm or chosen().spmm == "cusparse" else None


def _targets(core: ModuleType) -> str:
    """CMake's list of them, in nvcc's words: sm is machine code, and compute is PTX."""
    names = []
    for architecture in core.architectures.split():
        number, _, kind = architecture.partition("-")
        names += [f"sm_{number}"] * (kind != "virtual") + [f"compute_{number}"] * (kind != "real")
    return ", ".join(names)


def describe_module() -> str:
    try:
        core = import_native("cuda")
    except UnavailableError as error:
        return f"not available ({error.reason})"
    return f"built with CUDA {core.toolkit} for {_targets(core)}"


def _explain(error: RuntimeError, core: ModuleType, device: torch.device) -> UnavailableError:
    """Why the first kernel could not be loaded, from the CUDA runtime's words."""
    target = "{}{}".format(*torch.cuda.get_device_capability(device))
    if int(target) < 75:
        return UnavailableError(
            f"{device} is sm_{target}", "The kernels need sm_75 (Turing) or later"
        )
    if "no kernel image" in str(error) or "invalid device function" in str(error):
        return UnavailableError(
            f"{device} is sm_{target}, but the module has code for {_targets(core)} only",
            f"Reinstall sparseconv with SPARSECONV_CUDA_ARCHS={target}",
        )
    return UnavailableError(
        f"its build with CUDA {core.toolkit} does not run on {device}: {error}",
        f"Install a driver for CUDA {core.toolkit}, or build sparseconv with an nvcc that suits "
        f"this one and SPARSECONV_CUDA_ARCHS={target}",
    )


def load(device: torch.device) -> Backend:
    """Raises UnavailableError if the module is not built, or does not run on this card."""
    core = import_native("cuda")
    try:
        return Cuda(core, device)
    except RuntimeError as error:
        raise _explain(error, core, device) from error
