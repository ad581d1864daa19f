"""Passes over a program. Each follows from its data flow alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sparseconv.program.operations import (
    Activate,
    AddArrays,
    Cat,
    Convolve,
    Map,
    NormAgain,
    Normalise,
    Transpose,
)
from sparseconv.program.program import ABSENT, Builder, Kind, Program, Step, Type


def fuse(program: Program) -> Program:
    """Each step takes in the one before it, where nothing else reads that and one kernel does both.

    If that one's result is an output, it runs as well, and so no bit depends on what is asked for.
    """
    readers = Counter(value for step in program.steps for value in step.inputs)
    makers: dict[int, Step] = {}
    steps: list[Step] = []

    def maker(value: int) -> Step | None:
        step = makers.get(value) if readers[value] == 1 else None
        if step is None or not isinstance(step.operation, Normalise):
            return step
        if value in program.outputs:  # two steps cannot both give its statistics
            return None
        return step

    for step in program.steps:
        absorb = _ABSORBERS.get(type(step.operation))
        if absorb is not None and (found := absorb(program, step, maker)) is not None:
            earlier, step = found
            if earlier.outputs[0] not in program.outputs:
                steps.remove(earlier)
        makers[step.outputs[0]] = step
        steps.append(step)
    return program._replace(steps=tuple(steps))


def _with_inputs(step: Step, place: int, *values: int) -> tuple[int, ...]:
    return (*step.inputs[:place], *values, *step.inputs[place + len(values) :])


def _has_epilogue(program: Program, step: Step | None) -> bool:
    """Whether its kernel can do more. That of a depthwise convolution would need another pass."""
    if step is None or not isinstance(step.operation, Convolve | Normalise) or step.operation.relu:
        return False
    groups = getattr(step.operation, "groups", 1)
    widths = (program.types[value].size for value in (step.inputs[1], step.outputs[0]))
    return groups == 1 or groups not in widths


def _absorb_in_norm(program: Program, step: Step, maker: Any) -> tuple[Step, Step] | None:
    earlier = maker(step.inputs[0])
    if (
        step.inputs[Normalise.MEAN] == ABSENT
        or program.types[step.outputs[0]].needs_gradient
        or not _has_epilogue(program, earlier)
        or not isinstance(earlier.operation, Convolve)
        or earlier.inputs[Convolve.NORM] != ABSENT
        or earlier.inputs[Convolve.RESIDUAL] != ABSENT
    ):
        return None
    inputs = _with_inputs(earlier, Convolve.NORM, *step.inputs[Normalise.MEAN :])
    return earlier, Step(
        replace(earlier.operation, eps=step.operation.eps), inputs, step.outputs[:1]
    )


def _absorb_in_activation(program: Program, step: Step, maker: Any) -> tuple[Step, Step] | None:
    (left, right), function = step.inputs, step.operation.function
    needs_gradient = program.types[step.outputs[0]].needs_gradient
    # The later operand of a sum first, whose buffer would otherwise be the shorter-lived.
    for value, other in sorted([(left, right), (right, left)], reverse=True):
        earlier = maker(value)
        if earlier is None:
            continue
        operation, outputs = earlier.operation, (step.outputs[0], *earlier.outputs[1:])
        # Only a ReLU's slope follows from its result, so that the sum need not be kept.
        can_follow_sum = other == ABSENT and (function == "relu" or not needs_gradient)
        if operation == Activate("none") and can_follow_sum:
            return earlier, Step(step.operation, earlier.inputs, outputs)
        if not _has_epilogue(program, earlier):
            continue
        has_fixed_norm = isinstance(operation, Convolve) and earlier.inputs[Convolve.NORM] != ABSENT
        if needs_gradient and has_fixed_norm:  # which a convolution's gradient does not undo
            continue
        if function == "relu" and other == ABSENT:
            return earlier, Step(replace(operation, relu=True), earlier.inputs, outputs)
        if function == "none" and earlier.inputs[operation.RESIDUAL] == ABSENT:
            return earlier, Step(
                operation, _with_inputs(earlier, operation.RESIDUAL, other), outputs
            )
    return None


_ABSORBERS = {Normalise: _absorb_in_norm, Activate: _absorb_in_activation}


class _Backward(Builder):
    def __init__(self, forward: Program) -> None:
        super().__init__(forward.types)
        self.gradients: dict[int, int] = {}
        self._maps = {
            step.outputs[0]: step for step in forward.steps if isinstance(step.operation, Map)
        }
        self._cheap: dict[int, Step] = {}
        for step in forward.steps:
            is_norm = isinstance(step.operation, Normalise)
            # Or one step would have to make the whole chain of residuals before it.
            if is_norm and step.inputs[Normalise.RESIDUAL] in self._cheap:
                continue
            if is_norm or isinstance(step.operation, Cat):
                self._cheap[step.outputs[0]] = step
        self._recomputed: dict[int, int] = {}
        self._transposes: dict[int, int] = {}
        for step in forward.steps:
            if isinstance(step.operation, Transpose):
                (kmap,), (transposed,) = step.inputs, step.outputs
                self._transposes |= {kmap: transposed, transposed: kmap}

    def add(self, operation: Any, inputs: Sequence[int], *types: Type | None) -> tuple[int, ...]:
        return super().add(operation, [*map(self._recalled, inputs)], *types)

    def _recalled(self, value: int) -> int:
        """What one pass makes from values that are kept anyway is not kept, but made again."""
        waiting = [value]
        while waiting:  # a chain of cats may be longer than Python's stack
            step = self._cheap.get(waiting[-1])
            if step is None:
                waiting.pop()
            elif lacking := [each for each in step.inputs if each in self._cheap]:
                waiting += lacking
            else:
                operation, inputs, (out, *statistics) = self._cheap.pop(waiting.pop())
                inputs = tuple(self._recomputed.get(each, each) for each in inputs)
                if statistics:
                    operation, inputs = NormAgain(operation.relu), (*inputs[:2], *statistics)
                (self._recomputed[out],) = super().add(operation, inputs, self.like(out))
        return self._recomputed.get(value, value)

    def like(self, value: int) -> Type:
        return self.types[value]._replace(needs_gradient=False)

    def needs(self, value: int) -> bool:
        return value != ABSENT and self.types[value].needs_gradient

    def give(self, value: int, gradient: int) -> None:
        if not self.needs(value):
            return
        if (earlier := self.gradients.get(value)) is not None:
            add = AddArrays() if self.types[value].kind is Kind.ARRAY else Activate("none")
            (gradient,) = self.add(add, (gradient, earlier), self.like(gradient))
        self.gradients[value] = gradient

    def derive(self, value: int, operation: Any, *inputs: int) -> None:
        """`give` the result of a step, which is added only if ``value`` needs it."""
        if self.needs(value):
            self.give(value, *self.add(operation, inputs, self.like(value)))

    def transposed(self, kmap: int) -> int:
        if kmap not in self._transposes:
            step = self._maps[kmap]
            kind = self.types[kmap]._replace(grid=step.inputs[0])
            (self._transposes[kmap],) = self.add(Transpose(step.operation.symmetric), (kmap,), kind)
        return self._transposes[kmap]


def differentiable_inputs(program: Program) -> list[int]:
    """One that only a norm's statistics follow from gets no gradient."""
    types = program.types
    sources = program.sources_of(value for value in program.outputs if types[value].needs_gradient)
    return [value for value in program.inputs if types[value].needs_gradient and value in sources]


def differentiate(forward: Program) -> Program:
    """The backward pass, which may read any value of ``forward``.

    Its inputs are the gradients of the outputs that need one, and its outputs those of
    `differentiable_inputs`.
    """
    backward = _Backward(forward)
    given = {
        out: backward.value(backward.like(out)) for out in filter(backward.needs, forward.outputs)
    }
    backward.gradients |= given
    for step in reversed(forward.steps):
        if (grad := backward.gradients.pop(step.outputs[0], None)) is not None:
            step.operation.differentiate(backward, step, grad)
    found = [backward.gradients[value] for value in differentiable_inputs(forward)]
    return fuse(backward.finish(list(given.values()), found))
