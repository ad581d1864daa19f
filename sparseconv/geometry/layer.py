"""Which sites a layer makes, and which pairs it joins. Every front end translates to this."""

from __future__ import annotations

import operator
from typing import Literal, NamedTuple

from sparseconv.geometry.grid import Grid
from sparseconv.geometry.kernel_map import KernelMap
from sparseconv.geometry.rules import Reach
from sparseconv.geometry.window import Window


class Geometry(NamedTuple):
    """Output q reads the input at ``q + offset``, or if ``transposed`` at ``q - offset``.

    Offsets count steps of the finer tensor stride. Padding is the window's start. ``sites`` is the
    rule for the outputs:

    - "cells": those that the inputs fall in, or if transposed, the grid that they came from;
    - "reached": all that read some input, as in a dense layer;
    - "offset": every input plus an offset, which is how MinkowskiEngine expands.

    ``bounds`` holds the last two to a box from the origin, of so many cells of the output.
    """

    window: Window
    stride: tuple[int, ...]
    transposed: bool = False
    sites: Literal["cells", "reached", "offset"] = "cells"
    bounds: tuple[int, ...] = ()

    def output_stride(self, op: str, stride: tuple[int, ...]) -> tuple[int, ...]:
        if not self.transposed:
            return tuple(map(operator.mul, stride, self.stride))
        if any(map(operator.mod, stride, self.stride)):
            raise ValueError(
                f"{op}: stride {self.stride} does not divide the tensor stride {stride}"
            )
        return tuple(map(operator.floordiv, stride, self.stride))

    def output_grid(self, op: str, inputs: Grid) -> Grid:
        if self.sites == "cells" and not self.transposed:
            return inputs if max(self.stride) == 1 else inputs._strided(self.stride)
        stride = self.output_stride(op, inputs._stride)
        above = inputs._ancestor(stride)
        is_level = above is not None and above._stride == stride
        if self.sites != "cells":
            parent = above._parent if above is not None and is_level else above
            return inputs._derived(self._reach(inputs._stride, stride), stride, parent)
        if above is None or not is_level:
            raise ValueError(
                f"{op}: the input, at tensor stride {inputs.stride}, has no parent grid at "
                f"{stride} to land on; pass onto=, or build the layer with expand=True"
            )
        return above

    def _reach(self, before: tuple[int, ...], after: tuple[int, ...]) -> Reach:
        bounds, anywhere = tuple(map(operator.mul, self.bounds, after)), (1,) * len(after)
        if self.transposed:
            return Reach(self.window, after, anywhere, bounds)
        if self.sites == "offset":
            return Reach(self.window, before, after, bounds)
        backwards = tuple(-step for step in before)
        return Reach(self.window, backwards, anywhere if after == before else after, bounds)

    def kernel_map(self, inputs: Grid, outputs: Grid) -> KernelMap:
        if self.transposed:
            return outputs._kernel_map(inputs, self.window).T
        return inputs._kernel_map(outputs, self.window)
