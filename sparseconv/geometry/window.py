"""The offsets that a kernel covers."""

from __future__ import annotations

import itertools
import math
import operator
from functools import lru_cache
from typing import NamedTuple

import torch

from sparseconv.backends.contract import Offsets

MAX_VOLUME = 2**15
_BEYOND_INT32 = 2**33  # no site is this far from another, and sums with it stay in int64


class Window(NamedTuple):
    """A box of offsets. An odd size is centred, unless ``cell``; an even one starts at zero.

    With ``units``, those are the offsets, in steps of the tensor stride times the dilation.
    """

    size: tuple[int, ...]
    dilation: tuple[int, ...]
    cell: bool = False
    units: Offsets | None = None

    @property
    def volume(self) -> int:
        return math.prod(self.size) if self.units is None else len(self.units)

    @property
    def symmetric(self) -> bool:
        """Whether reversing the order of the offsets negates them."""
        if self.units is not None:
            return self.units[::-1] == tuple(tuple(-step for step in unit) for unit in self.units)
        return all(size == 1 or (size % 2 and not self.cell) for size in self.size)

    def checked(self) -> Window:
        if self.volume > MAX_VOLUME:
            raise ValueError(f"a kernel may have {MAX_VOLUME} offsets, got size {self.size}")
        return self

    def offsets(self, tensor_stride: tuple[int, ...]) -> Offsets:
        """The offsets in input units, with the first axis varying fastest."""
        return (_offsets if torch.compiler.is_compiling() else _known_offsets)(self, tensor_stride)


def _offsets(window: Window, tensor_stride: tuple[int, ...]) -> Offsets:
    units = window.units
    if units is None:
        firsts = (-(size // 2) if size % 2 and not window.cell else 0 for size in window.size)
        axes = [range(first, first + size) for first, size in zip(firsts, window.size, strict=True)]
        units = tuple(unit[::-1] for unit in itertools.product(*axes[::-1]))
    steps = [dilation * t for dilation, t in zip(window.dilation, tensor_stride, strict=True)]
    scaled = (map(operator.mul, unit, steps) for unit in units)
    return tuple(tuple(max(-_BEYOND_INT32, min(o, _BEYOND_INT32)) for o in row) for row in scaled)


_known_offsets = lru_cache(maxsize=256)(_offsets)
