"""A program with each convolution fused to the norm, sum and ReLU that follow it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends.contract import Epilogue, accumulator
from sparseconv.functional import convolution, normalisation
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.kernel_map import KernelMap
from sparseconv.geometry.window import Window
from sparseconv.inference._program import ADD_INTO, ADD_ROWS, Kind, Op, Program, Step
from sparseconv.nn import Linear
from sparseconv.nn._unit import residual_features
from sparseconv.tensor.sparse_tensor import SparseTensor, cat, on_grid

_FOLLOWERS = ({Kind.NORM}, {Kind.ADD, Kind.RESIDUAL}, {Kind.RELU})


@dataclass
class Unit:
    """A step, with what was fused into it. It gives the program's value ``result``."""

    step: Step
    result: int
    norm: Op | None = None
    sum: Step | None = None
    added: int | None = None  # the sum's other operand
    relu: bool = False
    virtual: bool = False  # a `cat` of two that only convolutions read, as their input
    last_reads: tuple[int, ...] = ()  # values that nothing needs afterwards

    @property
    def reads(self) -> tuple[int, ...]:
        return self.step.args if self.added is None else (*self.step.args, self.added)


class _Joined(SparseTensor):
    """Two tensors' channels, not copied together. Its features have only their shape and type."""

    __slots__ = ("parts",)
    parts: tuple[Tensor, Tensor]

    @classmethod
    def of(cls, *operands: SparseTensor) -> _Joined | None:
        a, b = operands
        parts = a.features, b.features
        alike = a.grid._store is b.grid._store and a.dtype is b.dtype
        if not (alike and backends.select(a.features).reads_joined(parts)):
            return None
        x = object.__new__(cls)
        x.parts, x._grid = parts, a.grid
        x._features = parts[0][:, :1].expand(-1, parts[0].shape[1] + parts[1].shape[1])
        return x


class Plan:
    def __init__(self, program: Program) -> None:
        self.outputs = program.outputs
        steps = [Step(*fields) for fields in program.steps]
        self.inputs = [i for i, step in enumerate(steps) if step.op.kind is Kind.INPUT]
        self.units = _fuse(steps, program.outputs)
        whole = set(program.outputs).union(
            *(unit.reads[unit.step.op.kind is Kind.CONV :] for unit in self.units)
        )
        needed = set(program.outputs)
        for unit in reversed(self.units):
            unit.last_reads = tuple(set(unit.reads) - needed)
            needed.update(unit.reads)
            is_pair = unit.step.op.kind is Kind.CAT and len(unit.reads) == 2
            unit.virtual = is_pair and unit.result not in whole

    def run(
        self,
        inputs: Sequence[SparseTensor],
        before: Callable[[Unit], None] | None = None,
        sizes: list[int] | None = None,
    ) -> list[SparseTensor]:
        """``sizes`` is given the bytes of features that are alive after each unit."""
        values = dict(zip(self.inputs, inputs, strict=True))
        device_type = inputs[0].device.type
        with torch.no_grad(), torch.autocast(device_type, enabled=False):
            for unit in self.units:
                if before is not None:
                    before(unit)
                if unit.step.autocast is None:
                    values[unit.result] = _run(unit, values)
                else:
                    with torch.autocast(device_type, unit.step.autocast):
                        values[unit.result] = _run(unit, values)
                if sizes is not None:
                    sizes.append(_bytes(values.values()))
                for value in unit.last_reads:
                    del values[value]
        return [values[value] for value in self.outputs]

    def grids(self, inputs: Sequence[Grid]) -> dict[int, Grid] | None:
        """Each value's grid, or None if some step would have to compare or create sites."""
        grids = dict(zip(self.inputs, inputs, strict=True))
        for unit in self.units:
            layer: Any = unit.step.op.layer
            grid, *others = (grids[value] for value in unit.step.args)
            if unit.step.op.kind is Kind.CONV and not isinstance(layer, Linear):
                if layer.expand and not others:
                    return None
                grid = layer._in_my_dims("the input", grid)
                grid = (
                    layer._target_grid(grid, others.pop()) if others else layer._output_grid(grid)
                )
            others += [] if unit.added is None else [grids[unit.added]]
            if any(other._store is not grid._store for other in others):
                return None
            grids[unit.result] = grid
        return grids


def _bytes(values: Iterable[SparseTensor]) -> int:
    matrices = (m for x in values for m in (x.parts if isinstance(x, _Joined) else [x.features]))
    return sum({m.data_ptr(): m.untyped_storage().nbytes() for m in matrices}.values())


def window_of(layer: Any, inputs: Grid) -> Window:
    ones = (1,) * len(inputs.stride)
    return Window(ones, ones) if isinstance(layer, Linear) else layer._window


def kernel_map(layer: Any, inputs: Grid, outputs: Grid) -> KernelMap:
    if isinstance(layer, Linear):
        return inputs._kernel_map(inputs, window_of(layer, inputs))
    return layer._kernel_map(inputs, outputs)


def _fuse(steps: Sequence[Step], outputs: Sequence[int]) -> list[Unit]:
    """The units that the outputs need. Each runs where its last step did."""
    uses, reader = Counter(outputs), {}
    for index in reversed(range(len(steps))):
        for value in steps[index].args if uses[index] else ():
            uses[value] += 1
            reader[value] = index

    units, taken = [], set()
    for index, step in enumerate(steps):
        if step.op.kind is Kind.INPUT or index in taken or not uses[index]:
            continue
        unit = Unit(step, index)
        for kinds in _FOLLOWERS if step.op.kind is Kind.CONV else ():
            after = reader.get(unit.result)
            if after is None or uses[unit.result] > 1 or after in taken:
                break
            follower = steps[after]
            if follower.op.kind not in kinds or follower.autocast != step.autocast:
                continue
            if follower.op.kind is Kind.NORM:
                unit.norm = follower.op
            elif follower.op.kind is Kind.RELU:
                unit.relu = True
            else:
                (unit.added,) = set(follower.args) - {unit.result}
                unit.sum = follower
            unit.result = after
            taken.add(after)
        units.append(unit)
    return sorted(units, key=lambda unit: unit.result)


def _run(unit: Unit, values: dict[int, SparseTensor]) -> SparseTensor:
    op, operands = unit.step.op, [values[value] for value in unit.step.args]
    if unit.virtual and (joined := _Joined.of(*operands)) is not None:
        return joined
    if op.kind is not Kind.CONV:
        return _run_alone(op, operands)
    layer: Any = op.layer
    if isinstance(layer, Linear):
        weight, bias, grid = layer.weight.T[None], layer.bias, operands[0].grid
        feats = convolution.operand("Linear", operands[0].features, weight, layer.in_features)
        kmap = kernel_map(layer, grid, grid)
    else:
        feats, weight, bias, kmap, grid = layer._prepare(*operands)

    norm = None
    if unit.norm is not None:
        norm = normalisation.state_of(unit.norm.layer, feats, weight.shape[2])
    added = None if unit.added is None else values[unit.added]
    fits = added is None or (
        added.grid._store is grid._store
        and (added.dtype, added.features.shape[1]) == (feats.dtype, weight.shape[2])
    )
    residual = added.features if added is not None and fits else None
    kept = op.kept.setdefault(unit.norm, {})
    epilogue = Epilogue(bias, norm, residual, unit.relu and fits, kept)
    backend = backends.select(feats)
    if isinstance(operands[0], _Joined):
        left, right = (part.to(feats.dtype) for part in operands[0].parts)
        y = on_grid(backend.convolve_joined((left, right), weight, kmap.links, epilogue), grid)
    else:
        y = on_grid(backend.convolve(feats, weight, kmap.links, epilogue), grid)
    if fits:
        return y
    assert unit.sum is not None
    y = _run_alone(unit.sum.op, [values[v] if v == unit.added else y for v in unit.sum.args])
    return on_grid(y.features.relu(), y.grid) if unit.relu else y


def _run_alone(op: Op, operands: list[SparseTensor]) -> SparseTensor:
    x = operands[0]
    if op.kind is Kind.CAT:
        return cat(operands)
    if op is ADD_ROWS or op is ADD_INTO:
        left = on_grid(x.features.clone(), x.grid) if op is ADD_INTO else x
        return left._add_rows(operands[1], in_place=op is ADD_INTO)
    if op.kind is Kind.ADD:
        return x + operands[1]
    if op.kind is Kind.RESIDUAL:
        added = residual_features(operands[1], x.grid, x.features.shape[1], x.dtype)
        return on_grid(Epilogue(residual=added).apply(x.features), x.grid)
    return on_grid(x.features.relu() if op.kind is Kind.RELU else _norm(op, x.features), x.grid)


def _norm(op: Op, feats: Tensor) -> Tensor:
    """As one product and sum. torch's own op picks its kernel, and so its bits, by size."""
    bn: Any = op.layer
    normalisation.state_of(bn, feats, feats.shape[1])
    wide = accumulator(feats.dtype)
    if wide not in op.kept:
        scale = torch.rsqrt(bn.running_var.to(wide) + bn.eps) * (bn.weight if bn.affine else 1)
        op.kept[wide] = (0 if bn.bias is None else bn.bias) - bn.running_mean * scale, scale
    shift, scale = op.kept[wide]
    return torch.addcmul(shift, feats, scale, out=torch.empty_like(feats))
