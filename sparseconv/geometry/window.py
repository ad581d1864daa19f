"""The offsets that a kernel covers."""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

import torch

from sparseconv.backends.contract import Offsets

MAX_VOLUME = 2**15
_BEYOND_INT32 = 2**33  # no site is this far from another, and sums with it stay in int64


class Window(NamedTuple):
    """Along each axis, ``start + tap * dilation`` steps of the tensor stride, for ``size`` taps.

    The first axis varies fastest, unless the window is ``row_major``. With ``taps``, those take the
    place of the box. With a ``scale``, each level counts its own cells: the window of site q is
    around ``q * scale``, and the tensor stride stays as it is.
    """

    size: tuple[int, ...]
    dilation: tuple[int, ...]
    start: tuple[int, ...]
    taps: Offsets | None = None
    row_major: bool = False
    scale: tuple[int, ...] = ()

    @classmethod
    def box(
        cls, size: tuple[int, ...], dilation: tuple[int, ...], cell: tuple[int, ...] | None = None
    ) -> Window:
        """An odd size is centred, and an even one starts at zero.

        Along an axis where it is large enough, it then moves up until it covers the ``cell``.
        """
        firsts = [-(k // 2) if k % 2 else 0 for k in size]
        if cell is not None:
            axes = zip(firsts, size, cell, strict=True)
            firsts = [max(first, s - k) if k >= s else first for first, k, s in axes]
        return cls(size, dilation, tuple(f * d for f, d in zip(firsts, dilation, strict=True)))

    @classmethod
    def padded(
        cls, size: tuple[int, ...], dilation: tuple[int, ...], padding: tuple[int, ...]
    ) -> Window:
        """That of a dense layer."""
        return cls(size, dilation, tuple(-each for each in padding))

    @classmethod
    def listing(cls, taps: Offsets, dilation: tuple[int, ...]) -> Window:
        size = tuple(max(axis) - min(axis) + 1 for axis in zip(*taps, strict=True))
        return cls(size, dilation, (0,) * len(size), taps)

    @property
    def volume(self) -> int:
        return math.prod(self.size) if self.taps is None else len(self.taps)

    @property
    def symmetric(self) -> bool:
        """Whether reversing the order of the offsets negates them."""
        if self.scale:
            return False
        if self.taps is not None:
            negated = tuple(tuple(-step for step in tap) for tap in self.taps)
            return not any(self.start) and self.taps[::-1] == negated
        axes = zip(self.size, self.dilation, self.start, strict=True)
        return all(2 * start + (size - 1) * dilation == 0 for size, dilation, start in axes)

    @property
    def skew(self) -> tuple[int, ...]:
        """Along each axis, the least offset plus the largest. A centred window has none."""
        ends = [size - 1 for size in self.size]
        if self.taps is not None:
            ends = [min(axis) + max(axis) for axis in zip(*self.taps, strict=True)]
        axes = zip(self.start, ends, self.dilation, strict=True)
        return tuple([2 * start + end * dilation for start, end, dilation in axes])

    def checked(self) -> Window:
        if self.volume > MAX_VOLUME:
            raise ValueError(f"a kernel may have {MAX_VOLUME} offsets, got size {self.size}")
        return self

    def all_taps(self) -> Offsets:
        if self.taps is not None:
            return self.taps
        order = 1 if self.row_major else -1
        return tuple(tap[::order] for tap in itertools.product(*map(range, self.size[::order])))

    def offsets(self, units: tuple[int, ...]) -> Offsets:
        """The offsets where a step is ``units`` long, which is usually the tensor stride."""
        return (_offsets if torch.compiler.is_compiling() else _known_offsets)(self, units)


def _offsets(window: Window, units: tuple[int, ...]) -> Offsets:
    def offset(tap: tuple[int, ...]) -> tuple[int, ...]:
        axes = zip(window.start, tap, window.dilation, units, strict=True)
        exact = ((start + t * dilation) * unit for start, t, dilation, unit in axes)
        return tuple(max(-_BEYOND_INT32, min(step, _BEYOND_INT32)) for step in exact)

    return tuple(offset(tap) for tap in window.all_taps())


_known_offsets = lru_cache(maxsize=256)(_offsets)


class StoredWindow:
    """Opens the window in a pickle of version 0.1, as the same offsets."""

    def __new__(  # type: ignore[misc]
        cls, size: tuple[int, ...], dilation: tuple[int, ...], is_cell: bool, taps: Offsets | None
    ) -> Window:
        if taps is not None:
            return Window.listing(taps, dilation)
        return Window.box(size, dilation, size if is_cell else None)
