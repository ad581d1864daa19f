"""A program is plain data: operations on numbered values, with no module and no cloud in it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch

ABSENT = -1  # in place of an optional value


class Kind(IntEnum):
    GRID = 0
    MAP = 1
    FEATURES = 2
    ARRAY = 3  # a weight, or anything else whose size no cloud changes


class Type(NamedTuple):
    """``size`` counts a grid's columns, a map's offsets, channels, or an array's elements.

    ``grid`` is the value whose sites are the rows of a map or of features.
    """

    kind: Kind
    dtype: torch.dtype
    size: int
    grid: int = ABSENT
    needs_gradient: bool = False


class Step(NamedTuple):
    operation: Any  # one of `operations`, which holds the step's attributes
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Program(NamedTuple):
    """Each value is an input or is made by one step, and steps come after those that they read."""

    types: tuple[Type, ...]
    inputs: tuple[int, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @property
    def needs_gradient(self) -> bool:
        return any(self.types[value].needs_gradient for value in self.outputs)

    def sources_of(self, values: Iterable[int]) -> set[int]:
        """``values``, and all that they are computed from."""
        needed = set(values) - {ABSENT}
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                needed.update(step.inputs, [self.types[step.outputs[0]].grid])
                needed.discard(ABSENT)
        return needed


class Builder:
    """Collects the steps of a new program."""

    def __init__(self, types: Sequence[Type] = ()) -> None:
        self.types = list(types)
        self.steps: list[Step] = []

    def value(self, kind: Type | None) -> int:
        if kind is None:
            return ABSENT
        self.types.append(kind)
        return len(self.types) - 1

    def add(self, operation: Any, inputs: Sequence[int], *types: Type | None) -> tuple[int, ...]:
        """Add a step, and return its outputs."""
        self.steps.append(Step(operation, tuple(inputs), tuple(map(self.value, types))))
        return self.steps[-1].outputs

    def finish(self, inputs: Sequence[int], outputs: Sequence[int]) -> Program:
        return Program(tuple(self.types), tuple(inputs), tuple(self.steps), tuple(outputs))
