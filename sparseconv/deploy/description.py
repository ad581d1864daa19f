"""From a program to a file's values. docs/deployment.md defines them, and src/saved reads them.

Only what is listed here is ever written, so a change to the executor cannot change the format.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparseconv.geometry import rules
from sparseconv.geometry.grid import Grid
from sparseconv.program import operations as ops
from sparseconv.program.program import ABSENT, Kind, Program, Step

FORMAT, VERSION = "sparseconv-program", 1
# In the order of the native numbers.
DTYPES = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32", torch.float64: "F64"}
SITES, FEATURES = 0, 1  # the values of the input
SAVED = (
    *(ops.Convolve, ops.Normalise, ops.Activate, ops.Cat, ops.Columns),
    *(ops.Pool, ops.RectifiedMax, ops.Dense),
)
_ATTRIBUTES = {
    "cells": ("stride",),
    "reach": ("offsets", "lattice", "scale", "divides", "resizes"),
    "map": ("offsets", "scale", "symmetric"),
    "transpose": (),
    "convolve": ("groups", "out_first", "eps", "relu"),
    "norm": ("eps", "relu"),
    "activate": ("function", "slope"),
    "cat": (),
    "pool": ("reduction",),
    "dense": ("shape", "origin", "stride", "channels_last"),
}
Value = dict[str, Any]


class Values:
    """``known`` has the grids and the arrays of ``program``, and ``names`` some arrays' by id.

    ``shape`` is the input's. The input's own two values come before those of ``listed``.
    """

    def __init__(
        self,
        program: Program,
        known: Mapping[int, Any],
        names: Mapping[int, str],
        shape: tuple[int, ...],
    ) -> None:
        self._types, self._known, self._names, self._shape = program.types, known, names, shape
        self.listed: list[Value] = []
        self.weights: dict[str, Tensor] = {}
        self.samples: set[int] = set()  # of the grids that have a site for each
        firsts = {Kind.GRID: SITES, Kind.FEATURES: FEATURES}
        self.numbers = {ABSENT: ABSENT} | {
            value: firsts[kind]
            for value in program.inputs
            if (kind := program.types[value].kind) in firsts
        }
        for step in program.steps:
            self._add(step.outputs[0], self._step(step))

    def _add(self, value: int, fields: Value) -> None:
        self.numbers[value] = FEATURES + 1 + len(self.listed)
        self.listed.append(fields)

    def _number(self, value: int) -> int:
        if value not in self.numbers:
            self._add(value, self._array(self._known[value]))
        return self.numbers[value]

    def _array(self, array: Tensor) -> Value:
        if array.dtype is torch.int32:
            sizes = tuple(array.view(torch.int64).tolist())
            return {"operation": "shape", "sizes": [] if sizes == self._shape else [*sizes]}
        name = self._names.get(id(array))
        if name is None or name in self.weights:
            name = f"#{len(self.weights)}"
        self.weights[name] = array
        shape, dtype = [*array.shape], DTYPES[array.dtype]
        return {"operation": "weight", "tensor": name, "dtype": dtype, "shape": shape}

    def _step(self, step: Step) -> Value:
        operation, inputs, made = step.operation, [*step.inputs], self._types[step.outputs[0]]
        name, given = operation.name, operation.attributes()
        fields = {key: _plain(given[key]) for key in _ATTRIBUTES.get(name, ())}
        if name == "origins":
            self.samples.add(given["samples"])
            return {"operation": name}
        if name == "convolve":
            fields["channels"] = made.size
            del inputs[ops.Convolve.MORE]
        elif name == "columns":
            name, fields = "convert", {"dtype": DTYPES[made.dtype]}
        elif name == "rectified_max":
            name, fields = "pool", {"reduction": name}
        elif name == "pool" and self._types[inputs[0]].kind is Kind.GRID:
            name, inputs[0] = "pool_samples", made.grid
        elif name == "dense":
            fields["checks_sites"] = not _is_inside(self._known[inputs[0]], operation.layout)
            inputs[0] = made.grid
        return {"operation": name, "inputs": [*map(self._number, inputs)], **fields}


def _plain(value: Any) -> Any:
    """A setting may be one of NumPy's numbers, which JSON lacks."""
    return np.asarray(value).tolist()


def _is_inside(grid: Grid, layout: Any) -> bool:
    """Whether the rule that makes the sites leaves out all that have no place in ``layout``."""
    rule = None if grid._origin is None else grid._origin[1]
    if not isinstance(rule, rules.Reach) or rule.bounds is None:
        return False
    axes = zip(rule.bounds.sizes, layout.origin, layout.shape, layout.stride, strict=True)
    return all(first <= 0 and end <= first + size * step for end, first, size, step in axes)
