"""Kernels that are not boxes."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from sparseconv.backends import checks
from sparseconv.backends.checks import PerAxis
from sparseconv.backends.contract import Offsets
from sparseconv.geometry.window import Window


@dataclass(frozen=True, init=False)
class Kernel:
    """Distinct integer ``offsets`` [K, D], to pass in place of a layer's ``kernel_size``.

    They count steps of the tensor stride times the dilation. ``weight[k]`` goes with offset k.
    The layer then takes no ``padding``.
    """

    offsets: Offsets

    def __init__(self, offsets: Iterable[Iterable[int]]) -> None:
        try:
            rows = tuple(tuple(map(operator.index, offset)) for offset in offsets)
        except TypeError:
            raise TypeError(f"Kernel: offsets must be integers [K, D], got {offsets!r}") from None
        lengths = sorted({len(row) for row in rows})
        if len(lengths) != 1 or not 1 <= lengths[0] <= checks.MAX_DIMS:
            raise ValueError(
                f"Kernel: expected one or more offsets of one length from 1 to {checks.MAX_DIMS}, "
                f"got {len(rows)} of lengths {lengths}"
            )
        commonest, count = Counter(rows).most_common(1)[0]
        if count > 1:
            raise ValueError(f"Kernel: offsets must be distinct, got {commonest} {count} times")
        object.__setattr__(self, "offsets", rows)

    @classmethod
    def cross(cls, size: PerAxis, dims: int = 3) -> Kernel:
        """The centre, then axis by axis +1 ... +r and -r ... -1, for odd sizes 2 r + 1."""
        sizes = checks.per_axis("size", size, checks.positive("dims", dims))
        if not all(each % 2 for each in sizes):
            raise ValueError(f"a cross-shaped kernel must have odd sizes, got {sizes}")
        offsets = [[0] * dims]
        for axis, each in enumerate(sizes):
            for step in (*range(1, each // 2 + 1), *range(-(each // 2), 0)):
                offsets.append([step * (other == axis) for other in range(dims)])
        return cls(offsets)

    def _window(self, dilation: tuple[int, ...]) -> Window:
        if len(self.offsets[0]) != len(dilation):
            raise ValueError(
                f"the layer has {len(dilation)} spatial axes, its kernel {len(self.offsets[0])}"
            )
        return Window.listing(self.offsets, dilation)
