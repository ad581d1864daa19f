"""Parts of a frozen model that hold no code of the user's are recorded once, and then copied.

Such a part gives the same steps whenever it gets the same kind of input at the same place in a
record. Only one whose result is on its input's sites is replayed.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from sparseconv.backends import torch_internals as internals
from sparseconv.functional import recording
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.rules import Cells
from sparseconv.program import operations as ops
from sparseconv.program.pending import Pending
from sparseconv.program.pieces import Entry
from sparseconv.program.program import Kind
from sparseconv.program.tape import Tape
from sparseconv.tensor.sparse_tensor import HasFeatures

_LIBRARIES = "sparseconv.", "torch.nn.modules."


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """The largest parts that are made of ours and torch's layers alone, and have several."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict) or not all(
        type(each).__module__.startswith(_LIBRARIES) for each in module.modules()
    ):
        for child in module.children():
            yield from parts_of(child)
    elif len(module._modules) > 1:
        yield module


class _Fragment(NamedTuple):
    situation: tuple[Any, ...]
    entries: list[Entry]
    first_step: int  # its place among those
    grids: list[tuple[int, Entry]]  # that it derives
    maps: list[tuple[Any, ...]]  # all that it reads: window, two grids, transposition and number
    result: int


class Replayed:
    """Calls ``part``. Unless that ``is_whole``, the rest of its model may change it at any time."""

    def __init__(self, part: nn.Module, is_whole: bool) -> None:
        self._part, self._is_whole = part, is_whole
        self._fragment: _Fragment | None = None
        self._states: list[dict[str, Any]] = []
        self._snapshots: list[dict[str, Any]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tape: Tape | None = recording.current()
        is_simple = len(args) == 1 and not kwargs and isinstance(args[0], HasFeatures)
        x = args[0]._plain() if is_simple else None
        if tape is None or x is None or not tape._takes(x._operand()):
            return internals.call_usually(self._part, *args, **kwargs)
        given, grid, kind = x._operand(), x._grid, "cuda" if tape.is_cuda else tape.device.type
        number = tape._features(given, grid)  # on a first call too, for the same record
        if not tape.is_steady():
            return internals.call_usually(self._part, *args)
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        place = len(tape._entries), number, tape._entries[number][4:]
        situation = *place, type(args[0]), grid._stride, grid._shape is None, autocast
        fragment = self._fragment
        fits = fragment is not None and fragment.situation == situation and self._is_unchanged()
        if fragment is not None and fits and (feats := _replay(fragment, tape, grid)) is not None:
            return args[0]._holding(feats)
        entries, dispatched = tape._entries, tape.dispatched
        out = internals.call_usually(self._part, *args)
        is_all_recorded = tape._entries is entries and tape.dispatched == dispatched
        is_input_kept = type(given) is not Pending or given.number == number
        self._fragment = None
        if is_all_recorded and is_input_kept and tape.is_steady() and isinstance(out, HasFeatures):
            self._remember(tape, situation, x, out, x is args[0] and grid._shape is None)
        return out

    def _is_unchanged(self) -> bool:
        try:
            return self._states == self._snapshots
        except (RuntimeError, ValueError):  # a tensor or an array was replaced
            return False

    def _remember(self, tape: Tape, situation: Any, x: Any, out: Any, may_derive: bool) -> None:
        y, (start, number, *_) = out._plain(), situation
        if y is None or y._grid is not x._grid or type(result := y._operand()) is not Pending:
            return
        entries = tape._entries[start:]
        grids = [(start + i, each) for i, each in enumerate(entries) if each[3] is Kind.GRID]
        own = {tape._grid(x._grid), *(made for made, _ in grids)}
        read = {value for entry in entries for value in entry[2]}
        maps = [
            (key[0], tape._numbers[key[1]], tape._numbers[key[2]], key[3], value)
            for key, value in tape._numbers.items()
            if value in read and tape._entries[value][3] is Kind.MAP
        ]
        allowed = {number, *own, *(each[-1] for each in maps if {*each[1:3]} <= own)}
        earlier = {value for value in read if len(tape._weights.entries) <= value < start}
        if (
            result.number >= start
            and earlier <= allowed
            and all(entry[0] is not None for entry in entries)
            and all(may_derive and _is_strided(entry) for _, entry in grids)
            and not any(map(internals.hooked, self._part.modules()))
        ):
            first_step = [entry[3] for entry in entries].index(Kind.FEATURES)
            self._fragment = _Fragment(situation, entries, first_step, grids, maps, result.number)
            self._states = [] if self._is_whole else [*_states_of(self._part)]
            self._snapshots = [*map(internals.snapshot, self._states)]


def _is_strided(entry: Entry) -> bool:
    return entry[0] is ops.Derive and isinstance(entry[1][0], Cells)


def _states_of(part: nn.Module) -> Iterator[dict[str, Any]]:
    """The attributes of its modules, and of any objects of ours in which those keep settings."""
    for module in part.modules():
        yield vars(module)
        for value in vars(module).values():
            is_ours = type(value).__module__.startswith("sparseconv.")
            if is_ours and not isinstance(value, Replayed) and hasattr(value, "__dict__"):
                yield vars(value)


def _replay(fragment: _Fragment, tape: Tape, grid: Grid) -> Pending | None:
    numbers, start, store = tape._numbers, len(tape._entries), grid._store
    for window, _, _, transposed, number in fragment.maps:
        if number < start and numbers.get((window, store, store, transposed)) != number:
            return None
    grids = {numbers[store]: grid}
    for number, (_, (rule, stride), (source,), *_) in fragment.grids:
        derived = grids[source]._derived(rule, stride, grids[source])
        grids[number] = tape._values[number] = derived
        numbers.setdefault(derived._store, number)
    for window, inputs, outputs, transposed, number in fragment.maps:
        if number >= start:
            key = window, grids[inputs]._store, grids[outputs]._store, transposed
            numbers.setdefault(key, number)
    return tape.extend(fragment.entries, fragment.first_step, fragment.result, grid)
