"""Checks on the arguments of `sparseconv.blas`. No kernel runs before they have passed."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from numbers import Complex, Real

import torch
from torch import Tensor

from sparseconv.backends import checks
from sparseconv.backends.contract import ALGORITHMS, INT32
from sparseconv.backends.torch_internals import to_list

_TYPES = (*checks.FLOATS, torch.complex64, torch.complex128)
_AUTOCAST_TYPES = {torch.float16, torch.bfloat16, torch.float32}


def matrix_size(name: str, rows: int, cols: int) -> tuple[int, int]:
    if max(rows, cols) >= INT32.max:
        raise ValueError(
            f"{name} may have {INT32.max - 1} rows and as many columns, got {[rows, cols]}"
        )
    return rows, cols


def shape(op: str, sizes: Sequence[int]) -> tuple[int, ...]:
    try:
        whole = tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(f"{op}: shape must be a sequence of integers, got {sizes!r}") from None
    if len(whole) not in (2, 3) or min(whole) < 0:
        raise ValueError(f"{op}: shape must be (M, N) or (B, M, N), none negative, got {whole}")
    matrix_size(f"{op}: a matrix", *whole[-2:])
    return whole


def strided(op: str, name: str, tensor: Tensor) -> None:
    checks.tensor(f"{op}: {name}", tensor)
    if tensor.layout is not torch.strided:
        raise TypeError(f"{op}: {name} must be dense, got a tensor of layout {tensor.layout}")


def numbers(op: str, name: str, tensor: Tensor) -> None:
    strided(op, name, tensor)
    if tensor.dtype not in _TYPES:
        raise TypeError(
            f"{op}: {name} must be float16, bfloat16, float32, float64, complex64 or complex128, "
            f"got {tensor.dtype}"
        )


def values(op: str, tensor: Tensor, indices: Tensor) -> None:
    numbers(op, "values", tensor)
    checks.same_device(op, "values are", tensor, "indices are", indices)


def indices(op: str, name: str, tensor: Tensor, sizes: tuple[int, ...]) -> None:
    """Raise unless ``tensor`` is a list of indices, or one for each matrix of a batch."""
    strided(op, name, tensor)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{op}: {name} must be int32 or int64, got {tensor.dtype}")
    if tensor.ndim == 0 or tensor.shape[:-1] not in ((), sizes[:-2]):
        raise ValueError(
            f"{op}: {name} must have one axis, or two in a batch; "
            f"got {list(tensor.shape)} for shape {list(sizes)}"
        )


def in_range(op: str, limits: dict[str, tuple[Tensor, int]], *flags: Tensor) -> list[int]:
    """Raise unless each index is below its limit. Returns ``flags``, from the same read-back."""
    filled = {name: pair for name, pair in limits.items() if pair[0].numel()}
    found = [*(end for index, _ in filled.values() for end in index.aminmax()), *flags]
    read = to_list(torch.stack([number.long() for number in found])) if found else []
    for name, (index, limit) in filled.items():
        least, largest, *read = read
        if least < 0 or largest >= limit:
            wrong = int(index[(index.long() < 0) | (index.long() >= limit)][0])
            raise ValueError(f"{op}: {name} must be from 0 to {limit - 1}, got {wrong}")
    return read


def same_kind(op: str, name: str, a: Tensor, other_name: str, b: Tensor) -> None:
    """Raise unless both have one device and one type. Autocast may mix the types that it makes."""
    checks.same_device(op, f"{name} is", a, f"{other_name} is", b)
    if a.dtype is not b.dtype and not (
        {a.dtype, b.dtype} <= _AUTOCAST_TYPES and torch.is_autocast_enabled(a.device.type)
    ):
        raise TypeError(f"{op}: {name} is {a.dtype}, but {other_name} is {b.dtype}")


def batch(op: str, **shapes: Sequence[int]) -> tuple[int, ...]:
    """The batch of these matrices' product, as () or (B,). A batch of one is shared."""
    counts = {name: sizes[0] for name, sizes in shapes.items() if len(sizes) == 3}
    own = {count for count in counts.values() if count != 1}
    if len(own) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise ValueError(f"{op}: the batches differ in size: {listed}")
    return tuple(own or set(counts.values()))


def inner_sizes(op: str, left: Sequence[int], right: Sequence[int]) -> None:
    if left[-1] != right[-2]:
        raise ValueError(f"{op}: cannot multiply {list(left)} by {list(right)}")


def factors(op: str, dtype: torch.dtype, **named: complex) -> None:
    kind = Complex if dtype.is_complex else Real
    for name, factor in named.items():
        if not isinstance(factor, int | float | kind):
            wanted = "a number" if dtype.is_complex else f"a real number for {dtype}"
            raise TypeError(f"{op}: {name} must be {wanted}, got {factor!r}")


def algorithm(name: str | None) -> str | None:
    """``name`` as `ALGORITHMS` spells it. cuSPARSE's own spelling is accepted too."""
    if name is None:
        return None
    short = str(name).lower().removeprefix("cusparse_spmm_")
    if short not in ALGORITHMS:
        raise ValueError(f"spmm: algorithm must be None or one of {ALGORITHMS}, got {name!r}")
    return short
