"""Which back end serves a tensor."""

from __future__ import annotations

import warnings
from functools import cache
from importlib import import_module

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sparseconv.backends._options import chosen
from sparseconv.backends.contract import Backend
from sparseconv.backends.portable import Portable
from sparseconv.backends.traced import Traced

_PORTABLE = Portable()
_PROXY, _FAKE = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE
_REMEDY = {
    "cpu": "Reinstall sparseconv with a C++ compiler on the PATH",
    "cuda": "Reinstall sparseconv with nvcc on the PATH, or with SPARSECONV_CUDA=wheels set",
    "rocm": "Reinstall sparseconv with rocSPARSE's headers under ROCM_PATH",
}


def select(tensor: Tensor) -> Backend:
    """The back end for work on ``tensor``, under the current `options`."""
    if torch.compiler.is_compiling():
        return _TRACED
    if torch._C._is_tracing() or torch._C._len_torch_dispatch_stack():
        _refuse_tracers()
    if forward_ad._current_level >= 0:  # a native kernel would drop the tangents without a word
        raise NotImplementedError("sparseconv has no forward-mode derivatives; use reverse mode")
    wanted = chosen["backend"]
    if wanted == "auto":
        return _automatic(tensor.device)
    if wanted == "portable":
        return _PORTABLE
    if tensor.device.type != wanted:
        raise ValueError(f"the {wanted} back end was asked for, but a tensor is on {tensor.device}")
    return _native(tensor.device)


_TRACED = Traced(select)


def _refuse_tracers() -> None:
    if torch._C._is_tracing() or torch._C._get_dispatch_mode(_PROXY) is not None:
        raise RuntimeError(
            "torch.jit.trace and make_fx would freeze this cloud's sites and kernel maps into the "
            "graph; use torch.export or torch.compile"
        )
    if torch._C._get_dispatch_mode(_FAKE) is not None:
        raise RuntimeError(
            "the sizes of sparse results depend on coordinates, which have no values under "
            "FakeTensorMode; use torch.export or torch.compile"
        )


def _name(device: torch.device) -> str:
    """A ROCm build of torch calls its devices "cuda" too."""
    return "rocm" if device.type == "cuda" and torch.version.hip else device.type


@cache
def _native(device: torch.device) -> Backend:
    backend: Backend = import_module(f"sparseconv.backends.{_name(device)}").load(device)
    return backend


@cache
def _automatic(device: torch.device) -> Backend:
    if _name(device) not in _REMEDY:
        return _PORTABLE
    try:
        return _native(device)
    except ImportError as error:
        warnings.warn(
            f"sparseconv's {_name(device)} back end is not available ({error}), so the slower "
            f"portable one is used. {_REMEDY[_name(device)]}.",
            stacklevel=2,
        )
        return _PORTABLE


def describe() -> dict[str, str]:
    """A line about each back end, for people."""

    def line(device: torch.device) -> str:
        try:
            return str(_native(device))
        except ImportError as error:
            return f"not available ({error}). {_REMEDY[_name(device)]}."

    lines = {"cpu back end": line(torch.device("cpu"))}
    gpus = torch.cuda.device_count()
    for index in range(gpus):
        lines[f"cuda:{index} back end"] = line(torch.device("cuda", index))
    if not gpus:
        lines["cuda back end"] = "not in use: torch sees no GPU"
    return lines | {"portable back end": "available"}
