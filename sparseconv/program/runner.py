"""Runs records. It remembers their pieces, and starts the one that it expects ahead of time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends import torch_internals
from sparseconv.backends.contract import Norm, Tracking
from sparseconv.backends.native import Native
from sparseconv.functional.batch_statistics import track
from sparseconv.program.arenas import Arena, Arenas
from sparseconv.program.compiled import Compiled, Plan, Run
from sparseconv.program.operations import Activate, Pool
from sparseconv.program.pieces import Entry, Piece, split
from sparseconv.program.program import ABSENT, Kind, Step

LEAST_STEPS = 6  # a shorter piece gains less from the executor than copying in and out costs
_MOST_RECORDS = 256


@dataclass
class Update:
    """The running statistics that the norm at entry ``number`` has yet to be added to."""

    number: int
    norm: Norm
    tracking: Tracking

    @cached_property
    def running(self) -> tuple[Tensor, Tensor]:
        """Writes to these are not counted. Nor are those of torch's kernel, which saves them for a
        gradient that does not read them."""
        return self.norm.mean.data, self.norm.var.data


class Runner:
    """All records share their ``first`` entries. If ``is_frozen``, residents never change."""

    def __init__(self, first: int, is_frozen: bool, max_voxels: int | None) -> None:
        self._first, self._is_frozen, self._max_voxels = first, is_frozen, max_voxels
        self._schedules: dict[Any, list[Piece | Compiled]] = {}  # the latest used comes last
        self._latest: tuple[Any, list[Piece | Compiled]] = None, []  # comparing beats hashing
        self._expected: dict[Any, Compiled] = {}  # by the entries up to a record's first step
        self._arenas = Arenas()
        self.first: Compiled | None = None  # what the last call began with, if it can start early

    @property
    def pieces(self) -> list[Piece | Compiled]:
        return [piece for schedule in self._schedules.values() for piece in schedule]

    def thaw(self) -> None:
        """The model has written to a weight, so none is taken for constant any more."""
        if self._is_frozen:
            self._is_frozen, self._schedules, self._expected = False, {}, {}
            self._latest, self.first = (None, []), None

    def start(
        self, opening: Sequence[Entry], values: Sequence[Any], device: torch.device
    ) -> Run | None:
        """Start what the last record that opened so went on to.

        A GPU then works while Python finds out whether this record is the same.
        """
        compiled = self._expected.get((tuple(opening[self._first :]), _form(device)))
        return None if compiled is None else self.start_on(compiled, values)

    def start_on(self, compiled: Compiled, values: Any) -> Run | None:
        """None unless its graph is ready. ``values`` need only have its inputs."""
        if not (self._is_frozen or compiled.has_its_weights()):
            return None
        plan = compiled.fitting(compiled.input_rows(values))
        if plan is None or (arena := self._arenas.bound_to(plan)) is None:
            return None
        return self._begin(compiled, plan, values, arena)

    def _begin(
        self, compiled: Compiled, plan: Plan, values: Any, arena: Arena | None = None
    ) -> Run:
        arena = arena or self._arenas.bound_to(plan)
        arena = arena or self._arenas.with_room(compiled.backend, plan.native.arena_bytes)
        run = Run(compiled, plan, arena, values)
        self._arenas.note_use(arena)
        return run

    def run(
        self,
        record: Sequence[Entry],
        opening: int,
        values: list[Any],
        wanted: Sequence[int],
        updates: Sequence[Update],
        device: torch.device,
        started: list[Run],
        is_first: bool,
        is_replayed: bool,
    ) -> None:
        """Put the ``wanted`` features into ``values``. It takes the run out of ``started``.

        The record that ``is_first`` in a call may be all of it, and so what a saved program holds.
        """
        form, tracked = _form(device), tuple(update.number for update in updates)
        key = tuple(record[self._first :]), tuple(wanted), tracked, form, is_first
        if key != self._latest[0]:
            schedule = self._schedules.pop(key, None)
            if schedule is None:
                pieces = split(record, wanted, tracked)
                schedule = [self._prepared(piece, values, device, is_first) for piece in pieces]
            self._schedules[key], self._latest = schedule, (key, schedule)
            if len(self._schedules) > _MOST_RECORDS:
                self._expected.clear()
                del self._schedules[next(iter(self._schedules))]

        schedule = self._latest[1]
        for piece in () if is_replayed else schedule:  # then none of the model's code has run
            _check_residents(piece if isinstance(piece, Piece) else piece.piece, values)
        if not (started and schedule and started[0].compiled is schedule[0]):
            started.clear()
            start = tuple(record[self._first : opening]), form
            self._expected.pop(start, None)
            if schedule and _can_start(schedule[0], opening):
                self._expected[start] = schedule[0]  # type: ignore[assignment]
            if is_first:
                self.first = self._expected.get(start)
        elif is_first:
            self.first = started[0].compiled
        for piece in schedule:
            if isinstance(piece, Piece):
                found = _interpret(piece, values)
            else:
                found = self._execute(piece, values, started)
            if found:
                with torch_internals.without_dispatch_modes():  # which would see each `.data`
                    _commit(updates, found)

    def _prepared(
        self, piece: Piece, values: Sequence[Any], device: torch.device, is_first: bool
    ) -> Piece | Compiled:
        backend, types = backends.backend_for(device), piece.program.types
        steps = [s for s in piece.program.steps if types[s.outputs[0]].kind is Kind.FEATURES]
        dtypes = {types[step.outputs[0]].dtype for step in steps}
        needs_its_bits = is_first and self._is_frozen and any(map(_twin_rounds_otherwise, steps))
        if not isinstance(backend, Native) or (len(steps) < LEAST_STEPS and not needs_its_bits):
            return piece
        if any(backend.fused_norm(torch.empty(0, dtype=dtype)) is None for dtype in dtypes):
            return piece
        for dtype in dtypes:
            backend.settings(dtype)  # which refuses a type that the device lacks
        settings = backend.settings(torch.float32)
        return Compiled(piece, values, backend, settings, self._is_frozen, self._max_voxels)

    def _execute(self, compiled: Compiled, values: list[Any], started: list[Run]) -> dict[int, Any]:
        """Returns the statistics of the batch norms that had any."""
        run = started.pop() if started else self._begin(compiled, compiled.plan_for(values), values)
        while not run.fits():
            outgrown = run.plan
            del run  # which frees its arena
            run = self._begin(compiled, compiled.plan_for(values, outgrown), values)
        entries = compiled.piece.entries
        for value, result in zip(compiled.results, run.finish(values), strict=True):
            values[entries[value]] = result
        found = run.bound.statistics
        if found and min(run.rows.values()) < 2:
            grids = {n: compiled.types[v].grid for v, n in entries.items() if n in found}
            found = {number: each for number, each in found.items() if run.rows[grids[number]] > 1}
        return found


def _twin_rounds_otherwise(step: Step) -> bool:
    if isinstance(step.operation, Activate):
        return step.operation.function not in ("none", "relu")
    return isinstance(step.operation, Pool) and step.operation.reduction in ("sum", "mean")


def _check_residents(piece: Piece, values: Sequence[Any]) -> None:
    found = map(Tensor.data_ptr, map(values.__getitem__, piece.addresses))
    if [*found] != [*piece.addresses.values()]:
        raise RuntimeError(
            "an optimised model's forward replaced the memory of a weight after a layer had used "
            "it, and before that layer had run"
        )


def _form(device: torch.device) -> Any:
    """All that a plan is fixed to, besides its program."""
    backend = backends.backend_for(device)
    if not isinstance(backend, Native):
        return backend
    return backend, backend.settings(torch.float32), device.type == "cpu" and backend.stream()


def _can_start(piece: Piece | Compiled, opening: int) -> bool:
    """Whether all that it reads is known by then. A CPU could not work beside Python."""
    if isinstance(piece, Piece) or piece.backend.name != "cuda":
        return False
    return all(piece.piece.entries[value] < opening for value in piece.inputs)


def _interpret(piece: Piece, values: list[Any]) -> dict[int, Any]:
    """The executor's twin in Python. Returns the statistics of the batch norms that had any."""
    program = piece.program
    known: dict[int, Any] = {value: values[piece.entries[value]] for value in program.inputs}
    last_reader = {value: step for step in program.steps for value in step.inputs}
    found, norms = {}, {value: number for number, value in piece.statistics.items()}
    for step in program.steps:
        with torch.set_grad_enabled(program.types[step.outputs[0]].needs_gradient):
            result = step.operation.run(*map(known.get, step.inputs))
        if isinstance(result, tuple):
            result, statistics = result
            if step.outputs[1] in norms and len(result) > 1:
                found[norms[step.outputs[1]]] = statistics
        known[step.outputs[0]] = result
        for value in step.inputs:
            if value != ABSENT and last_reader[value] is step and value not in program.outputs:
                known.pop(value, None)
    for value in program.outputs:
        if value not in norms:
            values[piece.entries[value]] = known[value]
    return found


def _commit(updates: Sequence[Update], found: Mapping[int, Sequence[Tensor]]) -> None:
    """Add each norm's mean and variance to its running ones, with few kernels for all."""
    running: list[Tensor] = []
    batch: list[Tensor] = []
    shares: list[float] = []
    counters: list[Tensor] = []
    slow: list[Any] = []
    seen = set()
    for update in updates:
        if (statistics := found.get(update.number)) is None:
            continue
        (mean, var), (batches, momentum) = update.running, update.tracking
        is_first = id(update.norm.mean) not in seen
        seen.add(id(update.norm.mean))
        if is_first and momentum is not None and mean.dtype is statistics[0].dtype:
            running += mean, var
            batch += statistics
            shares += momentum, momentum
            counters += () if batches is None else (batches,)
        else:
            norm = update.norm._replace(mean=mean, var=var)
            slow.append((norm, update.tracking, *statistics, mean.new_ones((), dtype=torch.bool)))
    if running:
        torch_internals.lerp_each(running, batch, shares)
    if counters:
        torch_internals.add_each(counters, 1)
    for arguments in slow:
        track(*arguments)
