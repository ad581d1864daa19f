"""Which back end serves a tensor."""

from __future__ import annotations

import warnings
from functools import cache
from importlib import import_module
from typing import cast

import torch
from torch import Tensor

from sparseconv.backends import torch_internals
from sparseconv.backends._modules import UnavailableError
from sparseconv.backends._options import chosen
from sparseconv.backends.contract import Backend
from sparseconv.backends.portable import Portable
from sparseconv.backends.torch_internals import is_watched
from sparseconv.backends.torch_older import refusing_older_tools
from sparseconv.backends.traced import Traced
from sparseconv.backends.watched import Watched, count_flops_in

_PORTABLE = Portable()
_NATIVE = ("cpu", "cuda", "rocm")


@refusing_older_tools
def select(tensor: Tensor) -> Backend:
    """The back end for work on ``tensor``, under the current `options`."""
    if torch.compiler.is_compiling():
        return _TRACED
    return _watched(tensor) if is_watched() else backend_for(tensor.device)


def backend_for(device: torch.device) -> Backend:
    """The one that does the work in the end, whichever tools of torch's are in use."""
    wanted = chosen().backend
    if wanted == "auto":
        return _automatic(device)
    if wanted == "portable":
        return _PORTABLE
    if device.type != wanted:
        raise ValueError(f"the {wanted} back end was asked for, but a tensor is on {device}")
    return _native(device)


_TRACED = Traced(select)


def _watched(tensor: Tensor) -> Backend:
    _refuse_tracers()
    operators = None
    for mode in torch_internals.dispatch_modes():
        if not hasattr(mode, "before_kernel"):
            operators = _TRACED
            count_flops_in(mode)
        elif tensor.is_floating_point() or tensor.is_complex():
            mode.before_kernel()  # an optimised model's own, which cannot see a native call
    backend, is_transformed = backend_for(tensor.device), torch_internals.is_transforming()
    if operators or is_transformed or torch_internals.is_profiling():
        return cast(Backend, Watched(backend, operators, is_transformed))
    return backend


def _refuse_tracers() -> None:
    if torch_internals.is_forward_mode():  # a native kernel would drop the tangents without a word
        raise NotImplementedError("sparseconv has no forward-mode derivatives; use reverse mode")
    if torch_internals.is_jit_tracing() or torch_internals.is_make_fx():
        raise RuntimeError(
            "torch.jit.trace and make_fx would freeze this cloud's sites and kernel maps into the "
            "graph; use torch.export or torch.compile"
        )
    if torch_internals.is_fake_mode():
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
    if _name(device) not in _NATIVE:
        return _PORTABLE
    try:
        return _native(device)
    except UnavailableError as error:
        warnings.warn(
            f"sparseconv's {_name(device)} back end is not available ({error.reason}), so the "
            f"slower portable one is used. {error.remedy}.",
            stacklevel=2,
        )
        return _PORTABLE


def describe() -> dict[str, str]:
    """A line about each back end, for people."""

    def line(device: torch.device) -> str:
        try:
            return str(_native(device))
        except UnavailableError as error:
            return f"not available ({error.reason}). {error.remedy}."

    lines = {"cpu back end": line(torch.device("cpu"))}
    gpus = torch.cuda.device_count()
    for index in range(gpus):
        lines[f"cuda:{index} back end"] = line(torch.device("cuda", index))
    if not gpus:
        lines["cuda back end"] = "not in use: torch sees no GPU"
    if not torch.version.hip:
        lines["cuda module"] = import_module("sparseconv.backends.cuda").describe_module()
    return lines | {"portable back end": "available"}
