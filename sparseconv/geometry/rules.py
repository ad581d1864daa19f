"""The rules by which a grid's sites follow from another's."""

from __future__ import annotations

from typing import NamedTuple

from sparseconv import backends
from sparseconv.backends.contract import Sites
from sparseconv.geometry.window import Window


class Cells(NamedTuple):
    """The cells at a tensor ``stride`` that hold a site."""

    stride: tuple[int, ...]

    def apply(self, sites: Sites) -> Sites:
        return backends.select(sites.coords).cells(sites, self.stride)[0]


class Reach(NamedTuple):
    """Every site plus an offset of ``window``, in steps of ``units``, that is on the ``lattice``.

    With ``bounds``, only those from zero to below them. All are in the units of coordinates.
    """

    window: Window
    units: tuple[int, ...]
    lattice: tuple[int, ...]
    bounds: tuple[int, ...]

    def apply(self, sites: Sites) -> Sites:
        offsets = self.window.offsets(self.units)
        return backends.select(sites.coords).reach(sites, offsets, self.lattice, self.bounds)


class Origins(NamedTuple):
    """A site for each sample, at its origin."""

    samples: int

    def apply(self, sites: Sites) -> Sites:
        coords = sites.coords.new_zeros(self.samples, sites.coords.shape[1])
        coords[:, 0] = coords.new_ones(self.samples).cumsum(0) - 1
        return Sites(coords)


Rule = Cells | Reach | Origins
