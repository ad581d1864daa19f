"""What each step of a program does, and its gradient.

An operation's fields are its attributes. `run` is the Python twin, on torch's autograd, and its
arguments name the step's inputs. src/runtime has the native version under the same ``name``.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from sparseconv.backends.contract import (
    DenseLayout,
    Epilogue,
    Norm,
    Tracking,
    accumulator,
    flattened,
    most_on_lattice,
)
from sparseconv.backends.native import STATISTICS
from sparseconv.functional import convolution, dense, normalisation, pointwise, pooling
from sparseconv.functional.rectified_max import rectified_max
from sparseconv.functional.unit import unit
from sparseconv.geometry import rules
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.kernel_map import KernelMap
from sparseconv.geometry.shape import Shape
from sparseconv.geometry.window import Window
from sparseconv.program.program import ABSENT, Kind, Step, Type


class Backward(Protocol):
    """The backward program, while an operation adds its part."""

    types: list[Type]

    def add(self, operation: Any, inputs: Any, *types: Type | None) -> tuple[int, ...]: ...
    def like(self, value: int) -> Type: ...
    def needs(self, value: int) -> bool: ...
    def give(self, value: int, gradient: int) -> None: ...
    def derive(self, value: int, operation: Any, *inputs: int) -> None: ...
    def transposed(self, kmap: int) -> int: ...


class Operation:
    name: ClassVar[str]

    def attributes(self) -> dict[str, Any]:
        """As the native executor reads them: numbers, texts and lists of integers."""
        return dict(vars(self))

    def second_output(self, first: Type) -> Type | None:
        return None

    def differentiate(self, backward: Backward, step: Step, grad: int) -> None:
        """Give the step's inputs their gradients, from that of its first output."""
        raise NotImplementedError


# Sites


@dataclass(frozen=True)
class Derive(Operation):
    """A grid at a tensor ``stride``, by a ``rule`` from another.

    The bounds of a `Reach` have their resizes alone. Its second input is their root: an array of
    int64, in the halves that a program's types can name.
    """

    rule: rules.Rule
    stride: tuple[int, ...]

    @property
    def name(self) -> str:  # type: ignore[override]
        return type(self.rule).__name__.lower()

    def attributes(self) -> dict[str, Any]:
        if not isinstance(self.rule, rules.Reach):
            return self.rule._asdict()
        offsets, lattice, _, scale, divides = self.rule.expansion()
        resizes = () if self.rule.bounds is None else self.rule.bounds.resizes
        return {
            "offsets": flattened(offsets),
            "most": most_on_lattice(offsets, lattice),
            "lattice": lattice,
            "scale": scale,
            "divides": divides,
            "resizes": [number for resize in resizes for number in flattened(resize)],
        }

    def run(self, source: Grid, root: Tensor | None = None) -> Grid:
        rule: Any = self.rule
        if root is not None:
            bounds = Shape.of(tuple(root.view(torch.int64).tolist()))
            for resize in rule.bounds.resizes:
                bounds = bounds.resized(self.name, resize)
            rule = rule._replace(bounds=bounds)
        return source._derived(rule, self.stride, None)


@dataclass(frozen=True)
class Map(Operation):
    """The kernel map by which one grid reads another, which is at a tensor ``stride``."""

    name = "map"
    window: Window
    stride: tuple[int, ...]
    symmetric: bool  # whether its transpose is the same table with the offsets mirrored

    def attributes(self) -> dict[str, Any]:
        offsets = flattened(self.window.offsets(self.stride))
        return {"offsets": offsets, "scale": self.window.scale, "symmetric": self.symmetric}

    def run(self, inputs: Grid, outputs: Grid) -> KernelMap:
        return inputs._kernel_map(outputs, self.window)


@dataclass(frozen=True)
class Transpose(Operation):
    name = "transpose"
    symmetric: bool

    def run(self, kmap: KernelMap) -> KernelMap:
        return kmap.T


# Features


@dataclass(frozen=True)
class Convolve(Operation):
    """The unit, on the columns of ``feats`` and ``more``. The norm's statistics are known."""

    name = "convolve"
    FEATS, MORE, RESIDUAL, WEIGHT, BIAS, NORM, INPUTS = 1, 2, 3, 4, 5, 6, 10  # places of inputs
    groups: int
    out_first: bool  # the weight's order is [C_out, K, C_in], and not [K, C_in, C_out]
    transposed: bool = False
    eps: float = 0.0
    relu: bool = False

    def run(
        self,
        kmap: KernelMap,
        feats: Tensor,
        more: None,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        mean: Tensor | None,
        var: Tensor,
        scale: Tensor | None,
        shift: Tensor | None,
    ) -> Tensor:
        offsets, inputs = kmap.links.table.shape[0], feats.shape[1] // self.groups
        weight = convolution.matrices(weight, offsets, inputs, self.out_first)
        norm = None if mean is None else Norm(mean, var, scale, shift, self.eps)
        epilogue = Epilogue(bias if bias is None else bias.flatten(), norm, residual, self.relu)
        return unit(feats, weight, kmap, self.groups, epilogue)

    def differentiate(self, backward: Backward, step: Step, grad: int) -> None:
        kmap, feats, _, residual, weight, bias = step.inputs[: self.NORM]
        if self.relu:
            out = step.outputs[0]
            (grad,) = backward.add(ActivateBackward("relu", 0.0), (out, grad), backward.like(out))
        backward.give(residual, grad)
        if backward.needs(bias):
            wide = backward.like(bias)._replace(dtype=accumulator(backward.like(grad).dtype))
            backward.give(bias, *backward.add(SumRows(), (grad,), wide))
        for_weight = WeightGradient(self.groups, self.out_first)
        backward.derive(weight, for_weight, kmap, feats, ABSENT, grad, ABSENT, ABSENT)
        if backward.needs(feats):
            inputs = backward.transposed(kmap), grad, ABSENT, ABSENT, weight, *[ABSENT] * 5
            backward.derive(feats, Convolve(self.groups, self.out_first, True), *inputs)


@dataclass(frozen=True)
class Normalise(Operation):
    """Batch norm, a residual and a ReLU. With no ``mean``, on the statistics of the batch.

    Its second output has those, as a native norm keeps them. It changes no running statistics.
    """

    name = "norm"
    RESIDUAL, MEAN = 1, 2
    eps: float
    relu: bool = False

    def second_output(self, first: Type) -> Type:
        return Type(Kind.ARRAY, accumulator(first.dtype), STATISTICS * first.size)

    def run(
        self,
        feats: Tensor,
        residual: Tensor | None,
        mean: Tensor | None,
        var: Any,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> tuple[Tensor, Any]:
        found = tracking = None
        if mean is None:  # at a momentum of one, running statistics become the batch's
            wide, tracking = accumulator(feats.dtype), Tracking(None, 1.0)
            mean, var = found = [feats.new_zeros(feats.shape[1], dtype=wide) for _ in range(2)]
        norm = Norm(mean, var, weight, bias, self.eps)
        return normalisation.normalise(feats, norm, tracking, residual, self.relu), found

    def differentiate(self, backward: Backward, step: Step, grad: int) -> None:
        (feats, residual, mean, _, weight, bias), (out, statistics) = step.inputs, step.outputs
        # Without a residual, where the ReLU cut follows from the features.
        is_gated, matrix = self.relu and residual != ABSENT, backward.like(feats)
        vector = Type(Kind.ARRAY, accumulator(matrix.dtype), matrix.size)
        inputs = feats, out if is_gated else ABSENT, statistics, grad
        types = matrix, vector, vector, matrix if is_gated else None
        *found, gated = backward.add(NormBackward(self.relu, mean != ABSENT), inputs, *types)
        for value, gradient in zip((feats, weight, bias), found, strict=True):
            backward.give(value, gradient)
        backward.give(residual, gated if is_gated else grad)


_FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "none": lambda feats, _: feats,
    "relu": lambda feats, _: feats.relu(),
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "gelu": lambda feats, _: F.gelu(feats),
    "silu": lambda feats, _: F.silu(feats),
    "sigmoid": lambda feats, _: feats.sigmoid(),
    "tanh": lambda feats, _: feats.tanh(),
}


@dataclass(frozen=True)
class Activate(Operation):
    """``function(left + right)``, where ``right`` may be absent. ``slope`` is also ELU's alpha."""

    name = "activate"
    function: str
    slope: float = 0.0

    def run(self, left: Tensor, right: Tensor | None) -> Tensor:
        return _FUNCTIONS[self.function](left if right is None else left + right, self.slope)

    def differentiate(self, backward: Backward, step: Step, grad: int) -> None:
        if self.function != "none":
            at = step.outputs[0] if self.function == "relu" else step.inputs[0]
            slope = ActivateBackward(self.function, self.slope)
            (grad,) = backward.add(slope, (at, grad), backward.like(grad))
        for value in step.inputs:
            backward.give(value, grad)


@dataclass(frozen=True)
class Cat(Operation):
    name = "cat"

    def run(self, *parts: Tensor) -> Tensor:
        return pointwise.cat(parts)

    def differentiate(self, backward: Backward, step: Step, grad: int) -> None:
        first = 0
        for part in step.inputs:
            backward.derive(part, Columns(first, backward.like(part).dtype), grad)
            first += backward.like(part).size


@dataclass(frozen=True)
class Columns(Operation):
    """As many columns from ``first`` as its output has, in ``dtype``. Layers record all of them."""

    name = "columns"
    first: int
    dtype: torch.dtype

    def attributes(self) -> dict[str, Any]:
        return {"first": self.first}

    def run(self, feats: Tensor) -> Tensor:
        return feats.to(self.dtype)

    def differentiate(self, backward: Backward, step: Step, grad: int) -> None:
        backward.derive(step.inputs[0], Columns(0, backward.like(step.inputs[0]).dtype), grad)


@dataclass(frozen=True)
class Pool(Operation):
    """Over the windows of a map, or over each of the ``samples`` of a grid.

    Its second output is what the gradient needs: each mean's count, or each maximum's row.
    """

    name = "pool"
    reduction: str
    samples: int = 0

    def second_output(self, first: Type) -> Type | None:
        if not first.needs_gradient or self.reduction == "sum":
            return None
        width = 1 if self.reduction == "mean" else first.size
        return Type(Kind.FEATURES, torch.int32, width, first.grid)

    def run(self, over: KernelMap | Grid, feats: Tensor) -> Tensor:
        if isinstance(over, KernelMap):
            return pooling.pool_windows(feats, over, self.reduction)
        samples = pooling.group_matrix(over._sites.coords[:, 0], self.samples)
        return pooling.pool(feats, samples, self.reduction)

    def differentiate(self, backward: Backward, step: Step, grad: int) -> None:
        over, feats = step.inputs
        over = backward.transposed(over) if backward.types[over].kind is Kind.MAP else over
        backward.derive(feats, PoolBackward(self.reduction), over, grad, step.outputs[1])


@dataclass(frozen=True)
class RectifiedMax(Operation):
    """The largest of zero and each window. Every row that equals it gets the whole gradient."""

    name = "rectified_max"

    def run(self, kmap: KernelMap, feats: Tensor) -> Tensor:
        return rectified_max(feats, pooling.window_matrix(kmap))

    def differentiate(self, backward: Backward, step: Step, grad: int) -> None:
        kmap, feats = step.inputs
        inputs = backward.transposed(kmap), feats, step.outputs[0], grad
        backward.derive(feats, RectifiedMaxBackward(), *inputs)


@dataclass(frozen=True)
class Dense(Operation):
    """A dense tensor, as features with a row for each sample. It is recorded with no gradient."""

    name = "dense"
    layout: DenseLayout

    def attributes(self) -> dict[str, Any]:
        return self.layout._asdict()

    def run(self, grid: Grid, feats: Tensor) -> Tensor:
        return dense.to_dense(feats, grid, self.layout).flatten(1)


# Only backward programs have these, and the twin needs none of those.


@dataclass(frozen=True)
class WeightGradient(Operation):
    """Of a map, ``feats`` and ``more`` as in `Convolve`, the gradient, and two norms' statistics.

    A plan may put what a `NormAgain` reads in place of either part. It then fills in that part's
    statistics and ReLU.
    """

    name = "weight_gradient"
    groups: int
    out_first: bool
    feats_relu: bool = False
    more_relu: bool = False


@dataclass(frozen=True)
class NormAgain(Operation):
    """The result of `Normalise`, from its features, its residual and its second output."""

    name = "norm_again"
    relu: bool


@dataclass(frozen=True)
class NormBackward(Operation):
    """From features, output, statistics and gradient: for features, weight, bias and residual.

    A plan may put what a `Columns` reads in place of the gradient, and fill in ``first``.
    """

    name = "norm_backward"
    relu: bool
    is_fixed: bool
    first: int = 0


@dataclass(frozen=True)
class ActivateBackward(Operation):
    """Of the function's argument, or a ReLU's result, and the gradient."""

    name = "activate_backward"
    function: str
    slope: float


@dataclass(frozen=True)
class PoolBackward(Operation):
    """Of the transposed map or the grid, the gradient, and the second output of `Pool`."""

    name = "pool_backward"
    reduction: str


@dataclass(frozen=True)
class RectifiedMaxBackward(Operation):
    """Of the transposed map, the features, their maxima and the gradient."""

    name = "rectified_max_backward"


@dataclass(frozen=True)
class SumRows(Operation):
    name = "sum_rows"


@dataclass(frozen=True)
class AddArrays(Operation):
    name = "add_arrays"
