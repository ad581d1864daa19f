"""A part of a model whose Python only wires layers together is recorded once, and then copied.

Its layers that change the sites are still called, so each front end keeps its own books on those.
The steps between them are the same whenever the part gets the same kind of input after the same
record.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from sparseconv.backends import torch_internals as internals
from sparseconv.backends.torch_internals import call_usually, pytree
from sparseconv.functional import recording
from sparseconv.program.assumptions import Assumptions
from sparseconv.program.pending import Pending, Proxy
from sparseconv.program.pieces import Entry
from sparseconv.program.program import Kind
from sparseconv.program.tape import Mark, Notes, Tape
from sparseconv.program.wiring import is_library, only_wires
from sparseconv.tensor.sparse_tensor import HasFeatures, is_whole

_MOST_FRAGMENTS, _LONGEST_WAIT = 8, 1024


class _Held(NamedTuple):
    """A sparse tensor in a fragment, or with no ``place`` its features alone."""

    place: int | None  # the part's input is at the first, and each call's result at one
    number: int | None  # of its features in the record. None for those of the part's input.


class _Call(NamedTuple):
    layer: nn.Module
    args: list[_Held | None]
    kwargs: dict[str, _Held | None]
    start: int
    end: int  # of its entries
    place: int


class _Fragment(NamedTuple):
    situation: tuple[Any, ...]
    record: list[Entry]  # all of it, up to the part's end
    calls: list[_Call]
    maps: dict[int, tuple[Any, int, int, bool]]  # by number: the window, two grids and a flag
    notes: Notes
    buffers: set[int]  # the storages of the part's
    results: list[Any]
    form: Any  # of the structure that holds them
    of_first_call: Assumptions  # a graph can start once these are checked
    assumptions: Assumptions


class Replayed:
    """Calls ``part``. Other code may change its modules, unless it ``is_whole`` and frozen."""

    def __init__(self, part: nn.Module, is_whole: bool, is_frozen: bool) -> None:
        self._part, self._is_whole, self._is_sealed = part, is_whole, is_whole and is_frozen
        self._fragments: dict[Any, _Fragment] = {}
        self._wait, self._patience = 1, 0  # in calls. A model that is called once needs no lesson.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        part, tape = self._part, recording.current()
        if tape is None:
            return call_usually(part, *args, **kwargs)
        if tape.lesson is not None:
            return tape.lesson.call(part, *args, **kwargs)
        situation = _situation(tape, args[0]) if len(args) == 1 and not kwargs else None
        key = len(tape._entries), part.training, torch.is_grad_enabled()
        fragment = self._fragments.get(key)
        if fragment is not None and fragment.situation == situation:
            results = tape.attempt(partial(_replay, fragment, tape, args[0]))
            if results is not None:
                self._patience -= self._patience > 0
                tape.is_replayed = self._is_whole
                return pytree.tree_unflatten(results, fragment.form)
        tape.head_start = None
        if situation is None:
            return call_usually(part, *args, **kwargs)
        if self._wait:
            self._wait -= 1
            return call_usually(part, *args)
        self._fragments.pop(key, None)
        out, fragment = _Lesson(tape, part, args[0]).learn(situation, self._is_sealed)
        # A lesson costs more than a call, and one that has failed will most likely fail again.
        if fragment is None:
            self._wait = self._patience = min(16 * self._patience + 15, _LONGEST_WAIT)
            return out
        self._wait, self._patience = self._patience, min(2 * self._patience + 1, _LONGEST_WAIT)
        self._fragments[key] = fragment
        if len(self._fragments) > _MOST_FRAGMENTS:
            del self._fragments[next(iter(self._fragments))]
        return out


def _situation(tape: Tape, x: Any) -> tuple[Any, ...] | None:
    """All that decides what a layer records, besides its settings and the record so far."""
    if not (isinstance(x, HasFeatures) and is_library(type(x)) and tape.is_steady()):
        return None
    if (outline := x._outline(tape._numbers)) is None:
        return None
    feats, kind = x._operand(), "cuda" if tape.is_cuda else tape.device.type
    if type(feats) is Pending:
        sites = feats.grid._store.sites
        if feats.tape is not tape or not (sites is None or sites.coords.shape[0]):
            return None
        form: Any = feats.number, sites is None
    elif feats.ndim == 2 and tape._takes(feats) and feats.shape[0]:
        form = feats.dtype, feats.shape[1], feats.requires_grad
    else:
        return None
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    return type(x), outline, form, autocast


def _replay(fragment: _Fragment, tape: Tape, x: Any, mark: Mark) -> list[Any] | None:
    """The results, or None if something has changed."""
    record, entries, first = fragment.record, tape._entries, len(tape._weights.entries)
    if entries[first:] != record[first : mark.entries] or not tape.guarded.isdisjoint(
        fragment.buffers
    ):
        return None
    places: dict[int, Any] = {0: x}
    made: dict[int | None, Any] = {}

    def tensor(held: _Held | None) -> Any:
        if held is None:
            return None
        if held == (0, None):
            return x
        if held.number not in made:
            made[held.number] = x._operand() if held.number is None else tape.pending(held.number)
        feats = made[held.number]
        return feats.as_tensor() if held.place is None else places[held.place]._holding(feats)

    def copy_up_to(end: int) -> None:
        start = len(entries)
        entries.extend(record[start:end])
        for number, (window, *grids, transposed) in fragment.maps.items():
            if start <= number < end:
                stores = (tape._values[grid]._store for grid in grids)
                tape._numbers[(window, *stores, transposed)] = number

    unchecked = [fragment.assumptions, fragment.of_first_call]
    for layer, args, kwargs, start, end, place in fragment.calls:
        if unchecked and not unchecked.pop().hold():
            return None
        copy_up_to(start)
        given = {name: tensor(held) for name, held in kwargs.items()}
        places[place] = layer.forward(*map(tensor, args), **given)
        if entries[start:] != record[start:end]:
            return None
    if unchecked and not fragment.assumptions.hold():
        return None
    copy_up_to(len(record))
    tape.adopt(mark, fragment.notes)
    return [*map(tensor, fragment.results)]


class _Lesson:
    """Watches one call of a part. It keeps no features alive, since those would be computed."""

    def __init__(self, tape: Tape, part: nn.Module, x: Any) -> None:
        self._tape, self._part, self._x, self._feats = tape, part, x, x._operand()
        self._number = self._feats.number if type(self._feats) is Pending else None
        self._places, self._calls = {x._place(): 0}, list[_Call]()
        self._is_lost = False  # whether a tensor came from nowhere that it saw

    def learn(self, situation: Any, is_sealed: bool) -> tuple[Any, _Fragment | None]:
        """The part's result, and a fragment if it can be replayed."""
        tape, part, assumptions = self._tape, self._part, Assumptions()
        if not only_wires(part, assumptions):
            return call_usually(part, self._x), None
        # Only this call could change a sealed part's modules, so later ones need not check them.
        modules = Assumptions() if is_sealed else assumptions
        modules.keep_modules(part)
        entries, mark, dispatched = tape._entries, tape.mark(), tape.dispatched
        layers = [each for each in part.modules() if each is not part and is_library(type(each))]
        tape.lesson = self
        try:
            with internals.calling([(vars(each), partial(_watched, each)) for each in layers]):
                out = call_usually(part, self._x)
        finally:
            tape.lesson = None
        leaves, form = pytree.tree_flatten(out, is_whole)
        results = [*map(self._held, leaves)]
        is_all_recorded = tape._entries is entries and tape.dispatched == dispatched
        is_input_kept = self._held(self._x) == (0, None)
        if not (is_all_recorded and is_input_kept and assumptions.hold()):
            return out, None
        if is_sealed and not modules.hold():
            return out, None
        if self._is_lost or not self._can_copy(mark.entries, results):
            return out, None
        of_first_call = Assumptions()
        if self._calls:
            only_wires(self._calls[0].layer, of_first_call)
            if not is_sealed:
                of_first_call.keep_modules(self._calls[0].layer)
        buffers = {*map(internals.storage_of, part.buffers())}
        made = (
            entries.copy(),
            self._calls,
            self._maps(mark.entries),
            tape.notes_since(mark),
            buffers,
        )
        return out, _Fragment(situation, *made, results, form, of_first_call, assumptions)

    def call(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Notes the call if it is an innermost one that does something to the sites."""
        given, start, noted = (*args, *kwargs.values()), len(self._tape._entries), len(self._calls)
        kind = type(self._x)
        if not (args and type(args[0]) is kind and {*map(type, given)} <= {kind, type(None)}):
            return call_usually(layer, *args, **kwargs)
        held = [*map(self._held, args)], {name: self._held(x) for name, x in kwargs.items()}
        dispatched = self._tape.dispatched
        out = call_usually(layer, *args, **kwargs)
        is_layer = is_library(type(layer).forward)  # type: ignore[arg-type]
        if len(self._calls) > noted or not is_layer or type(out) is not kind:
            return out
        place, made = out._place(), self._tape._entries[start:]
        if any(map(_needs_its_layer, made)) or place != args[0]._place():
            index = self._places.setdefault(place, len(self._places))
            self._calls.append(_Call(layer, *held, start, start + len(made), index))
            self._tape.dispatched = dispatched  # a replay runs these too, as on spconv's indices
        return out

    def _held(self, value: Any) -> _Held | None:
        if value is None:
            return None
        place, feats = None, value._pending if type(value) is Proxy else None
        if type(value) is type(self._x):
            place, feats = self._places.get(value._place()), value._operand()
            self._is_lost |= place is None
        if feats is self._feats and getattr(feats, "number", None) == self._number:
            return _Held(place, None)
        self._is_lost |= type(feats) is not Pending
        return _Held(place, getattr(feats, "number", None))

    def _can_copy(self, start: int, results: list[_Held | None]) -> bool:
        """Whether the steps between the calls follow from the input and those calls alone."""
        record, first = self._tape._entries, len(self._tape._weights.entries)
        called = {*itertools.chain(*(range(call.start, call.end) for call in self._calls))}
        copied = [record[n] for n in range(start, len(record)) if n not in called]
        earlier = {n for entry in copied for n in entry[2] if first <= n < start}
        return (
            all(held is None or (held.number or 0) >= start for held in results)
            and not any(map(_needs_its_layer, copied))
            and all(n == self._number or record[n][3] in (Kind.GRID, Kind.MAP) for n in earlier)
        )

    def _maps(self, start: int) -> dict[int, tuple[Any, int, int, bool]]:
        """Those that copied steps make."""
        numbers, record = self._tape._numbers, self._tape._entries
        return {
            number: (key[0], numbers[key[1]], numbers[key[2]], key[3])
            for key, number in numbers.items()
            if number >= start
            and record[number][3] is Kind.MAP
            and not any(call.start <= number < call.end for call in self._calls)
        }


def _watched(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Another thread may call the same layer meanwhile."""
    lesson = getattr(recording.this_thread.recorder, "lesson", None)
    call: Callable[..., Any] = call_usually if lesson is None else lesson.call
    return call(layer, *args, **kwargs)


def _needs_its_layer(entry: Entry) -> bool:
    """A grid or an input stands for an object that each call has anew."""
    return entry[0] is None or entry[3] is Kind.GRID
