"""Argument checks that several modules share."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparseconv.backends.contract import INT32, MAX_ROWS
from sparseconv.backends.torch_internals import assert_in_graph
from sparseconv.backends.torch_older import refusing_older_tools

MAX_DIMS = 7
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
PLAIN = Tensor, torch.nn.Parameter  # no subclass, which might redefine an operation
PerAxis = int | Sequence[int]


def positive(name: str, value: int, least: int = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not least <= number <= INT32.max:
        raise ValueError(f"{name} must be from {least} to {INT32.max}, got {value}")
    return number


def per_axis(name: str, value: PerAxis, dims: int, least: int = 1) -> tuple[int, ...]:
    """One integer, no smaller than ``least``, for each of ``dims`` axes."""
    if not isinstance(value, Sequence):
        return (positive(name, value, least),) * dims
    if len(value) != dims:
        raise ValueError(f"{name} must have one value or {dims}, got {value!r}")
    return tuple(positive(name, item, least) for item in value)


def each_axis(value: PerAxis) -> Sequence[int]:
    """Its values, where the number of axes is not known yet."""
    return value if isinstance(value, Sequence) else (value,)


@refusing_older_tools
def tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")


def floating(op: str, feats: Tensor) -> None:
    if feats.dtype not in FLOATS:
        raise TypeError(
            f"{op}: features must be float16, bfloat16, float32 or float64, got {feats.dtype}"
        )


def same_device(op: str, name: str, a: Tensor, other_name: str, b: Tensor) -> None:
    if a.device != b.device:
        raise ValueError(f"{op}: {name} on {a.device}, but {other_name} on {b.device}")


def integer_coords(coords: Tensor) -> None:
    """Raise unless ``coords`` is [N, 1 + D] of some integer type."""
    tensor("coords", coords)
    if coords.is_floating_point() or coords.is_complex() or coords.dtype is torch.bool:
        raise TypeError(
            f"coords must be integers, got {coords.dtype}; "
            "sparseconv.voxelize turns real points into voxels"
        )
    if coords.ndim != 2 or not 2 <= coords.shape[1] <= 1 + MAX_DIMS:
        raise ValueError(
            f"coords must be [N, 1 + D], batch index first, with D from 1 to {MAX_DIMS}; "
            f"got {list(coords.shape)}"
        )
    if not torch.compiler.is_compiling() and coords.shape[0] > MAX_ROWS:
        raise ValueError(f"coords may have at most {MAX_ROWS} rows, got {coords.shape[0]}")


def none_of(wrong: Tensor, rule: str, explain: Callable[[int], str]) -> None:
    """Raise if any of ``wrong`` [N] is true, and ``explain`` the first. A graph cites ``rule``."""
    if torch.compiler.is_compiling():
        assert_in_graph(~wrong.any(), rule)
    elif wrong.any():
        raise ValueError(explain(int(torch.nonzero(wrong)[0])))


def to_int32(name: str, coords: Tensor) -> Tensor:
    """A contiguous int32 copy of whole-numbered ``coords``, which must fit."""
    narrow = coords.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
    if coords.dtype is torch.int32:
        return narrow
    wide = coords if coords.is_floating_point() else coords.long()
    fits = (wide >= (INT32.min if coords.dtype.is_signed else 0)) & (wide <= INT32.max)
    rule = f"{name} must fit in int32"
    none_of(~fits.flatten(), rule, lambda at: f"{rule}, got {wide.flatten()[at].item():.0f}")
    return narrow
