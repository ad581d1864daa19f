"""What stands in for the parts of torch that its older versions lack.

`torch_internals` takes each only where torch has none of its own. The headings name the first
version that needs none.
"""

from __future__ import annotations

import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C
_autograd: Any = _C._autograd
_F = typing.TypeVar("_F", bound=Callable[..., Any])

# 2.5


def forget_unless_retained(ctx: Any, name: str) -> None:
    """Once the backward pass has ended, saved tensors are gone unless its graph was retained."""

    def check() -> None:
        try:
            _ = ctx.saved_tensors
        except RuntimeError:
            setattr(ctx, name, None)

    torch.autograd.Variable._execution_engine.queue_callback(check)


# 2.6


def lerp_each(starts: list[Tensor], ends: list[Tensor], shares: list[float]) -> None:
    """One call takes one share."""
    for share in set(shares):
        places = [place for place, each in enumerate(shares) if each == share]
        torch._foreach_lerp_([starts[i] for i in places], [ends[i] for i in places], share)


# 2.7


def with_older_annotations(function: Callable[..., Any]) -> Callable[..., Any]:
    """`custom_op` reads a schema from them, but not from strings or from ``list[int]``."""
    older: Any = typing.List  # noqa: UP006
    function.__annotations__ = {
        name: older[hint.__args__] if typing.get_origin(hint) is list else hint
        for name, hint in typing.get_type_hints(function).items()
    }
    return function


def is_exporting() -> bool:
    """True under ``strict=False``. A strict export cannot be told from `torch.compile`."""
    return torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling()


# 2.8


def saved_tensor_hooks(_: bool) -> Any:
    """None unless hooks on saved tensors are in force, in which case they cannot be disabled."""
    if not _autograd._saved_tensors_hooks_is_enabled():
        return None
    try:
        _autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        _autograd._saved_tensors_hooks_enable()
    return None


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), tensor._version


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    tensor, version = packed
    if tensor._version != version:  # under hooks, torch leaves this check out
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: {list(tensor.shape)} is at version {tensor._version}; expected {version}"
        )
    return tensor


@contextmanager
def dispatching_as(keys: tuple[Any, Any]) -> Iterator[None]:
    """Hooks that were taken off could not be put back, so cover them with some that do nothing."""
    has_hooks = saved_tensor_hooks(True) is not None
    cover = torch.autograd.graph.saved_tensors_hooks(_pack, _unpack) if has_hooks else nullcontext()
    with cover, _C._ForceDispatchKeyGuard(*keys), _C._DisableAutocast():
        yield


# 2.9


@contextmanager
def using_tf32(allowed: bool) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.backends.cuda.matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


# Tools whose older versions cannot follow sparse tensors

FIRST_VERSIONS = {"torch.func": "2.5", "torch.compile": "2.8", "torch.export": "2.8"}
LACKING = frozenset(tool for tool, first in FIRST_VERSIONS.items() if torch.__version__ < first)


def _require(tool: str) -> None:
    if tool in LACKING:
        raise RuntimeError(
            f"{tool} on sparse tensors needs torch {FIRST_VERSIONS[tool]} or later, "
            f"and this is {torch.__version__}"
        )


def _require_compiler(is_dynamo: bool) -> None:
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")
    is_compile = is_dynamo and dynamo and not dynamo.InstructionTranslator.current_tx().export
    _require("torch.compile" if is_compile else "torch.export")


# Dynamo then calls it, where it would trace it. The public decorator imports the compiler.
vars(_require_compiler)["_dynamo_marked_constant"] = True


def refusing_older_tools(function: _F) -> _F:
    """For the functions that a tool meets first. A recent torch gets ``function`` itself."""
    if not LACKING:
        return function

    @wraps(function)
    def checked(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            _require_compiler(torch.compiler.is_dynamo_compiling())
        elif _C._are_functorch_transforms_active():
            _require("torch.func")
        return function(*args)

    return typing.cast(_F, checked)
