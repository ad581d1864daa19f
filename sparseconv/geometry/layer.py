"""Which sites a layer makes, and which pairs it joins. Every front end translates to this."""

from __future__ import annotations

import operator
from typing import Literal, NamedTuple

import torch

from sparseconv.geometry.grid import Grid
from sparseconv.geometry.kernel_map import KernelMap
from sparseconv.geometry.rules import Reach
from sparseconv.geometry.shape import Shape
from sparseconv.geometry.window import Window


class Geometry(NamedTuple):
    """Output q reads the input at ``q + offset``, or if ``transposed`` at ``q - offset``.

    Offsets count steps of the finer tensor stride. Padding is the window's start. ``sites`` is the
    rule for the outputs:

    - "cells": those that the inputs fall in, or if transposed, the grid that they came from;
    - "reached": all that read some input, as in a dense layer;
    - "offset": every input plus an offset, which is how MinkowskiEngine expands.

    From a bounded grid, "reached" gives a dense layer's shape and only the sites inside it. A
    transposed one adds any ``output_padding`` to that shape. The map of a ``transient`` layer is
    not kept where no gradient needs it.
    """

    window: Window
    stride: tuple[int, ...]
    transposed: bool = False
    sites: Literal["cells", "reached", "offset"] = "cells"
    output_padding: tuple[int, ...] = ()
    transient: bool = False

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
            shape = None if inputs._shape is None else self._output_shape(op, inputs._shape)
            rule = self._reach(op, inputs._stride, stride, shape)
            return inputs._derived(rule, stride, parent, shape)
        if above is None or not is_level:
            raise ValueError(
                f"{op}: the input, at tensor stride {inputs.stride}, has no parent grid at "
                f"{stride} to land on; pass onto=, or build the layer with expand=True"
            )
        return above

    def _output_shape(self, op: str, shape: Shape) -> Shape:
        steps = self.stride
        if self.window.scale:
            steps = tuple(map(operator.mul, steps, self.window.scale))
        ones, excess = (1,) * len(steps), zip(self.window.skew, steps, strict=True)
        terms = tuple([skew + 1 - step for skew, step in excess])
        if not self.transposed:
            return shape.resized(op, (ones, tuple([-term for term in terms]), steps))
        if self.output_padding:
            terms = tuple(map(operator.add, terms, self.output_padding))
        return shape.resized(op, (steps, terms, ones))

    def _reach(
        self, op: str, before: tuple[int, ...], after: tuple[int, ...], shape: Shape | None
    ) -> Reach:
        window, ones = self.window, (1,) * len(after)
        if shape is not None and after != ones:
            shape = shape.resized(op, (after, (0,) * len(after), ones))
        if self.transposed:
            return Reach(window, after, ones, shape, window.scale)
        if self.sites == "offset":
            return Reach(window, before, after, shape)
        backwards = tuple([-step for step in before])
        if window.scale:
            return Reach(window, backwards, window.scale, shape, divides=True)
        return Reach(window, backwards, ones if after == before else after, shape)

    def kernel_map(self, inputs: Grid, outputs: Grid) -> KernelMap:
        keeps = not self.transient or torch.is_grad_enabled()
        if self.transposed:
            return outputs._kernel_map(inputs, self.window, keeps).T
        return inputs._kernel_map(outputs, self.window, keeps)
