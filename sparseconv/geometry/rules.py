"""The rules by which a grid's sites follow from another's."""

from __future__ import annotations

from typing import NamedTuple

from sparseconv import backends
from sparseconv.backends.contract import Expansion, Sites
from sparseconv.geometry.shape import Shape
from sparseconv.geometry.window import Window


class Cells(NamedTuple):
    """The cells at a tensor ``stride`` that hold a site."""

    stride: tuple[int, ...]

    def apply(self, sites: Sites) -> Sites:
        return backends.select(sites.coords).cells(sites, self.stride)[0]


class Reach(NamedTuple):
    """An `Expansion` by the offsets of ``window``, in steps of ``units``.

    The ``bounds`` count the units of coordinates.
    """

    window: Window
    units: tuple[int, ...]
    lattice: tuple[int, ...]
    bounds: Shape | None = None
    scale: tuple[int, ...] = ()
    divides: bool = False

    def expansion(self) -> Expansion:
        bounds = () if self.bounds is None else self.bounds.sizes
        offsets = self.window.offsets(self.units)
        return Expansion(offsets, self.lattice, bounds, self.scale, self.divides)

    def apply(self, sites: Sites) -> Sites:
        return backends.select(sites.coords).reach(sites, self.expansion())


class Origins(NamedTuple):
    """A site for each sample, at its origin."""

    samples: int

    def apply(self, sites: Sites) -> Sites:
        coords = sites.coords.new_zeros(self.samples, sites.coords.shape[1])
        coords[:, 0] = coords.new_ones(self.samples).cumsum(0) - 1
        return Sites(coords)


Rule = Cells | Reach | Origins
