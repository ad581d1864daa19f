"""Collects the nodes of an ONNX graph. A tensor is known by its name."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

INT32, INT64, BOOL = TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL
Operand = Any  # a name, an array, or integers that become a constant of int64
Body = Callable[..., tuple[str | None, Sequence[str]]]


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._integers: dict[Any, str] = {}
        self._names = (f"t{number}" for number in itertools.count())

    def __call__(self, operator: str, *inputs: Operand, **attributes: Any) -> str:
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, count: int, operator: str, *inputs: Operand, **attributes: Any) -> list[str]:
        names, outputs = [*map(self.name_of, inputs)], [*itertools.islice(self._names, count)]
        self.nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def name_of(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        if isinstance(operand, np.ndarray | np.generic):
            self.constants.append(numpy_helper.from_array(np.asarray(operand), next(self._names)))
            return self.constants[-1].name
        if (key := repr(operand)) not in self._integers:
            self._integers[key] = self.name_of(np.array(operand, np.int64))
        return self._integers[key]

    def output(self, name: str, tensor: str, dtype: int, shape: Sequence[Any]) -> Any:
        self.nodes.append(helper.make_node("Identity", [tensor], [name]))
        return helper.make_tensor_value_info(name, dtype, shape)

    def loop(self, turns: int | None, state: Sequence[tuple[str, int]], body: Body) -> list[str]:
        """``state`` has tensors and their types. ``body(turn, *state)`` gives the next ones.

        It gives them after whether to go on, which may be None if there is a number of ``turns``.
        """
        outer, self.nodes, dtypes = self.nodes, [], [dtype for _, dtype in state]
        turn, goes_on, *names = itertools.islice(self._names, 2 + len(state))
        condition, results = body(turn, *names)
        ends = [self("Identity", each) for each in (condition or goes_on, *results)]

        def described(tensors: Sequence[str], types: Sequence[int], scalars: int) -> list[Any]:
            shapes: list[Any] = [[]] * scalars + [None] * len(state)
            return [*map(helper.make_tensor_value_info, tensors, types, shapes)]

        inputs = described([turn, goes_on, *names], [INT64, BOOL, *dtypes], 2)
        inner = helper.make_graph(self.nodes, turn, inputs, described(ends, [BOOL, *dtypes], 1))
        self.nodes, count = outer, "" if turns is None else turns
        firsts = (name for name, _ in state)
        return self.several(len(state), "Loop", count, np.True_, *firsts, body=inner)

    def length(self, tensor: str, axis: int = 0) -> str:
        """int64 [1]."""
        return self("Shape", tensor, start=axis, end=axis + 1)

    def range(self, first: int, count: str) -> str:
        """``count`` [1] integers from ``first``."""
        return self("Range", first, self("Add", self("Squeeze", count), first), 1)

    def filled(self, value: np.generic, *sizes: Operand) -> str:
        """Each of ``sizes`` is int64 [1]."""
        one = numpy_helper.from_array(np.array([value]))
        return self("ConstantOfShape", self("Concat", *sizes, axis=0), value=one)

    def reshaped(self, tensor: str, *sizes: Operand) -> str:
        return self("Reshape", tensor, self("Concat", *sizes, axis=0), allowzero=1)

    def every(self, mask: str, columns: int) -> str:
        """Whether each row of a boolean matrix is all true."""
        found = [self("Gather", mask, column, axis=1) for column in range(columns)]
        while len(found) > 1:
            found.append(self("And", found.pop(), found.pop()))
        return found[0]
