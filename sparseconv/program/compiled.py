"""A piece on the native executor: planned for some capacities, bound to an arena, and run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends import torch_internals
from sparseconv.backends.contract import Sites
from sparseconv.backends.native import STATISTICS, Native
from sparseconv.backends.torch_internals import version_of
from sparseconv.program import capacities, passes
from sparseconv.program.arenas import Arena
from sparseconv.program.capacities import Capacities
from sparseconv.program.pieces import Piece
from sparseconv.program.program import Kind, Program

_FORWARD, _BACKWARD = 0, 1
# The native numbers of the types. An integer counts as a float of its size.
_DTYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.int32: 2, torch.float64: 3}


class Compiled:
    """``values`` has the grids and tensors of a record, from which ``piece`` was cut.

    If ``is_frozen``, the resident weights never change, and are packed once.
    """

    def __init__(
        self,
        piece: Piece,
        values: Sequence[Any],
        backend: Native,
        settings: Any,
        is_frozen: bool,
        max_voxels: int | None,
    ) -> None:
        self.piece, self.backend, self.settings = piece, backend, settings
        self.is_frozen, self.max_voxels = is_frozen, max_voxels
        forward, types = piece.program, piece.program.types
        self.backward = passes.differentiate(forward) if forward.needs_gradient else None
        self.forward, self.types = forward, (self.backward or forward).types

        def among(some: Sequence[int], kind: Kind) -> list[int]:
            return [value for value in some if types[value].kind is kind]

        self.input_grids = among(forward.inputs, Kind.GRID)
        self.input_features = among(forward.inputs, Kind.FEATURES)
        self.staged = [v for v in among(forward.inputs, Kind.ARRAY) if v not in piece.residents]
        self.results = among(forward.outputs, Kind.FEATURES)
        self.result_grids = sorted({types[v].grid for v in self.results} - {*self.input_grids})
        self.inputs = [*self.input_grids, *self.input_features, *self.staged]
        self.input_forms = [(types[value].kind, types[value].size) for value in self.inputs]
        self.differentiable = passes.differentiable_inputs(forward)
        # Aliases keep the memory that a graph reads, whatever becomes of the parameters.
        self.residents = [values[piece.entries[value]].detach() for value in piece.residents]
        self.addresses = list(piece.addresses.values())
        read = {value for step in (self.backward or forward).steps for value in step.inputs}
        self.saved = [value for value in piece.residents if value in read]
        self.plans: list[Plan] = []
        self.times_planned = 0
        self._reached: dict[tuple[bool, ...], list[bool]] = {}

    def has_its_weights(self) -> bool:
        """False once their storage was freed or resized."""
        return [*map(Tensor.data_ptr, self.residents)] == self.addresses

    def input_rows(self, values: Any) -> dict[int, int]:
        entries = self.piece.entries
        return {value: values[entries[value]]._sites.coords.shape[0] for value in self.input_grids}

    def plan_for(self, values: Sequence[Any], outgrown: Plan | None = None) -> Plan:
        """One with room for the input grids, and more than ``outgrown`` had."""
        rows = self.input_rows(values)
        if outgrown is not None:
            self.plans.remove(outgrown)
        elif (plan := self.fitting(rows)) is not None:
            return plan
        entries = self.piece.entries.items()
        grids = {value: values[n] for value, n in entries if self.types[value].kind is Kind.GRID}
        before = None if outgrown is None else outgrown.capacities
        room = capacities.sized_for(self.forward, grids, rows, self.max_voxels, before)
        self.plans = [p for p in self.plans if not capacities.replaces(room, p.capacities, rows)]
        self.plans.append(plan := Plan(self, room))
        self.plans.sort(key=lambda each: each.native.arena_bytes)
        self.times_planned += 1
        return plan

    def fitting(self, rows: dict[int, int]) -> Plan | None:
        fits = (p for p in self.plans if capacities.serves(p.capacities, rows, self.max_voxels))
        return next(fits, None)

    def reached(self, given: tuple[bool, ...]) -> list[bool]:
        """Which differentiable inputs get a gradient, if only the ``given`` results have one."""
        if given not in self._reached:
            results = (value for value, has in zip(self.results, given, strict=True) if has)
            sources = self.forward.sources_of(results)
            self._reached[given] = [value in sources for value in self.differentiable]
        return self._reached[given]


class Plan:
    def __init__(self, compiled: Compiled, room: Capacities) -> None:
        backend, residents = compiled.backend, compiled.piece.residents

        def stage(program: Program, outputs: Sequence[int]) -> Any:
            steps = [(op.name, inputs, made, op.attributes()) for op, inputs, made in program.steps]
            inputs = [value for value in program.inputs if value not in residents]
            return inputs, steps, [*program.outputs, *outputs]

        stages = [stage(compiled.forward, compiled.result_grids)]
        stages += [] if compiled.backward is None else [stage(compiled.backward, ())]
        self.capacities = room
        self.native = backend.core.ProgramPlan(
            [(kind, _DTYPES[dtype], size, grid) for kind, dtype, size, grid, _ in compiled.types],
            stages,
            residents,
            residents if compiled.is_frozen else (),
            [room.get(value, 0) for value in range(len(compiled.types))],
            compiled.settings,
            backend.stream(),
        )
        self.constants = backend.workspace(self.native.constant_bytes)
        self.is_prepared = False


class _Bound:
    """A plan in one arena: its executor, and views of what passes through torch."""

    def __init__(self, compiled: Compiled, plan: Plan, arena: Arena, values: Sequence[Any]) -> None:
        self.executor = compiled.backend.core.Executor(plan.native, arena.memory, plan.constants)
        self.executor.bind(compiled.addresses)
        if not plan.is_prepared:
            self.executor.prepare(compiled.backend.stream())
            plan.is_prepared = True

        def view(value: int, like: int | None = None) -> Tensor:
            kind, dtype, size, grid, _ = compiled.types[value]
            rows = (
                1 if kind is Kind.ARRAY else plan.capacities[value if kind is Kind.GRID else grid]
            )
            first = plan.native.offset(value)
            matrix = arena.memory[first : first + rows * size * dtype.itemsize].view(dtype)
            if kind is not Kind.ARRAY:
                return matrix.view(rows, size)
            return (
                matrix if like is None else matrix.view(values[compiled.piece.entries[like]].shape)
            )

        self.views = {value: view(value) for value in (*compiled.results, *compiled.result_grids)}
        self.staged = [view(value) for value in compiled.staged]
        self.statistics = {
            number: view(value).view(STATISTICS, -1).unbind()[:2]
            for number, value in compiled.piece.statistics.items()
        }
        if (backward := compiled.backward) is not None:
            self.given = [view(value) for value in backward.inputs]
            self.gradients = list(map(view, backward.outputs, compiled.differentiable))


class Run:
    """One forward pass, which starts at once. It holds an arena for as long as it lives."""

    rows: dict[int, int]  # of each grid, once the run is known to fit

    def __init__(self, compiled: Compiled, plan: Plan, arena: Arena, values: Any) -> None:
        self.compiled, self.plan, self._arena, self._is_spent = compiled, plan, arena, False
        entries, stream = compiled.piece.entries, compiled.backend.stream()
        arena.lend(self, stream)
        if (bound := arena.executors.get(plan)) is None:
            bound = arena.executors[plan] = _Bound(compiled, plan, arena, values)
        self.bound = bound

        for value in compiled.input_grids:
            bound.executor.write_sites(value, values[entries[value]]._sites, stream)
        for value in compiled.input_features:
            bound.executor.write_features(value, values[entries[value]], stream)
        if bound.staged:
            staged = [values[entries[value]].reshape(-1) for value in compiled.staged]
            torch_internals.copy_each(bound.staged, staged)
        bound.executor.run(_FORWARD, stream)

    def fits(self) -> bool:
        """Whether every grid had room. It waits for the grids, and not for the features."""
        statuses = self.bound.executor.statuses(self.compiled.backend.stream())
        self.rows = {
            grid: status[0] for grid, status in zip(self.plan.native.grids, statuses, strict=True)
        }
        return not any(found > kept or overflow for kept, found, overflow in statuses)

    def finish(self, values: Sequence[Any]) -> Sequence[Tensor]:
        """Copy out the results, and the sites of their grids."""
        compiled, entries = self.compiled, self.compiled.piece.entries
        for value in compiled.result_grids:
            store = values[entries[value]]._store
            if store.sites is None:
                store.sites = Sites(self.bound.views[value][: self.rows[value]].clone())
        if compiled.backward is None:
            return self.results()
        inputs = [values[entries[value]] for value in compiled.differentiable]
        with torch.enable_grad():
            return _apply(self, [values[entries[value]] for value in compiled.saved], *inputs)

    def results(self) -> tuple[Tensor, ...]:
        return tuple(self._used(self.bound.views[v], v).clone() for v in self.compiled.results)

    def _used(self, view: Tensor, value: int) -> Tensor:
        return view[: self.rows[self.compiled.types[value].grid]]

    def gradients(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Those of the differentiable inputs, from those of the results."""
        compiled, bound, stream = self.compiled, self.bound, self.compiled.backend.stream()
        if self._is_spent:  # a backward pass writes over what the forward pass kept
            bound.executor.run(_FORWARD, stream)
        self._is_spent = True
        given = (
            pair
            for pair in zip(compiled.results, grads, strict=True)
            if compiled.types[pair[0]].needs_gradient
        )
        for view, (value, grad) in zip(bound.given, given, strict=True):
            self._used(view, value).zero_() if grad is None else self._used(view, value).copy_(grad)
        bound.executor.run(_BACKWARD, stream)

        found = bound.gradients.copy()
        for place, value in enumerate(compiled.differentiable):
            if value in compiled.input_features:
                found[place] = self._used(found[place], value)
        copies = torch_internals.scale_each(found, 1)
        reached = compiled.reached(tuple(grad is not None for grad in grads))
        return [
            each if is_reached else None for each, is_reached in zip(copies, reached, strict=True)
        ]


class _Program(torch.autograd.Function):
    """A whole piece is one node of autograd's graph."""

    @staticmethod
    def forward(ctx: Any, run: Run, weights: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.run, results, types = run, run.results(), run.compiled.types
        ctx.weights, ctx.versions = weights, [*map(version_of, weights)]  # saving is much slower
        ctx.set_materialize_grads(False)
        pairs = zip(results, run.compiled.results, strict=True)
        ctx.mark_non_differentiable(
            *(out for out, value in pairs if not types[value].needs_gradient)
        )
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "an optimised model has no second derivatives; use the model itself with "
                "create_graph=True"
            )
        if (run := ctx.run) is None:
            raise RuntimeError(
                "Trying to backward through an optimised model a second time; specify "
                "retain_graph=True the first time"
            )
        if [*map(version_of, ctx.weights)] != ctx.versions:
            raise RuntimeError(
                "one of the weights needed for gradient computation has been modified by an "
                "inplace operation since the optimised model's forward pass"
            )
        torch_internals.forget_unless_retained(ctx, "run")
        return None, None, *run.gradients(grads)


_apply = torch_internals.quick_apply(_Program)
