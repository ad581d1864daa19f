"""The box of a bounded grid."""

from __future__ import annotations

from typing import NamedTuple

LARGEST = 2**31  # cells along an axis
Sizes = tuple[int, ...]
Resize = tuple[Sizes, Sizes, Sizes]  # along each axis, n becomes (n * first + second) // third


class Shape(NamedTuple):
    """``sizes`` counts cells from the origin. It follows from ``root`` by the ``resizes``.

    A program holds those and takes the root as an input, so one program serves every shape.
    """

    sizes: Sizes
    root: Sizes
    resizes: tuple[Resize, ...] = ()

    @classmethod
    def of(cls, sizes: Sizes) -> Shape:
        return cls(sizes, sizes)

    def resized(self, op: str, resize: Resize) -> Shape:
        sizes = tuple([(n * a + b) // c for n, a, b, c in zip(self.sizes, *resize, strict=True)])
        if min(sizes) < 1 or max(sizes) > LARGEST:
            raise ValueError(
                f"{op}: the shape {list(self.sizes)} would become {list(sizes)}, but each axis "
                f"must have from 1 to {LARGEST} cells"
            )
        return Shape(sizes, self.root, (*self.resizes, resize))

    def coarser(self, op: str, factor: Sizes) -> Shape:
        """That of the cells which cover this one."""
        return self.resized(op, ((1,) * len(factor), tuple([f - 1 for f in factor]), factor))
