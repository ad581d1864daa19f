"""Numbers the grids, maps, tensors and steps that one call of a model meets."""

from __future__ import annotations

import weakref
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends import torch_internals as internals
from sparseconv.backends.checks import FLOATS, PLAIN
from sparseconv.functional.recording import Operand
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.rules import Reach, Rule
from sparseconv.geometry.shape import Shape
from sparseconv.geometry.window import Window
from sparseconv.program import operations as ops
from sparseconv.program.pending import Pending
from sparseconv.program.pieces import Entry
from sparseconv.program.program import ABSENT, Kind
from sparseconv.program.weights import Weights

_GRID, _MAP, _FEATURES, _ARRAY = Kind


@lru_cache(maxsize=256)
def root_array(root: tuple[int, ...], device: torch.device, stream: Any) -> Tensor:
    """Each ``stream`` has its own, so that none is freed while another still reads it."""
    return torch.tensor(root, dtype=torch.int64, device=device).view(torch.int32)


class Record:
    _stream: Any
    _has_gradients: bool

    def __init__(self, weights: Weights) -> None:
        self._weights, self.device = weights, weights.device
        self.is_cuda = self.device.type == "cuda"
        self._clear()

    def _clear(self) -> None:
        self._entries: list[Entry] = self._weights.entries.copy()
        self._values: dict[int, Any] = {}  # the grids and input tensors, by their entries
        self._numbers: dict[Any, int] = {}  # of grids, maps and input tensors
        self._pending: list[weakref.ref[Pending]] = []
        self._opening = 0  # the number of entries up to the first step
        self.read: set[int] = set()  # the storage of every input but resident weights

    def _open(self) -> None:
        """The first step has been added."""
        self._opening = len(self._entries)

    def _add(self, entry: Entry, value: Any = None) -> int:
        number = len(self._entries)
        self._entries.append(entry)
        self._values[number] = value
        return number

    def _grid(self, grid: Grid) -> int:
        store = grid._store
        number = self._numbers.get(store)
        if number is None:
            if store.sites is not None:
                store.check_unwritten(store.sites)
            made: tuple[Any, ...] = None, None, ()
            if grid._origin is not None:
                made = self._derivation(*grid._origin, grid._stride)
            entry: Any = *made, _GRID, torch.int32, len(grid._stride) + 1, ABSENT, False
            number = self._numbers[store] = self._add(entry, grid)
            if grid._shape is not None:  # a program can start early only on inputs known by then
                self._root(grid._shape)
        return number

    def _derivation(self, source: Grid, rule: Rule, stride: tuple[int, ...]) -> tuple[Any, ...]:
        inputs: tuple[int, ...] = (self._grid(source),)
        if isinstance(rule, Reach):
            inputs += (ABSENT if rule.bounds is None else self._root(rule.bounds),)
            if rule.bounds is not None:
                rule = rule._replace(bounds=Shape((), (), rule.bounds.resizes))
        return ops.Derive, (rule, stride), inputs

    def _root(self, shape: Shape) -> int:
        key = Shape, shape.root
        number = self._numbers.get(key)
        if number is None:
            array = root_array(shape.root, self.device, self._stream)
            entry = None, None, (), _ARRAY, array.dtype, len(array), ABSENT, False
            number = self._numbers[key] = self._add(entry, array)
        return number

    def _map(self, window: Window, inputs: Grid, outputs: Grid, transposed: bool) -> int:
        key = window, inputs._store, outputs._store, transposed
        number = self._numbers.get(key)
        if number is None:
            grids = self._grid(inputs), self._grid(outputs)
            symmetric = grids[0] == grids[1] and window.symmetric
            made: tuple[Any, ...] = ops.Map, (window, inputs._stride, symmetric), grids
            if transposed:
                made = ops.Transpose, (symmetric,), (self._map(window, outputs, inputs, False),)
            entry: Any = *made, _MAP, torch.int32, window.volume, grids[1], False
            number = self._numbers[key] = self._add(entry)
        return number

    def _arrays(self, *tensors: Tensor | None) -> list[int] | None:
        """None unless they are plain tensors."""
        numbers, places, has_gradients = [], self._weights.places, self._has_gradients
        for tensor in tensors:
            if tensor is None:
                numbers.append(ABSENT)
                continue
            place = places.get(id(tensor))
            if place and place[1] == tensor.data_ptr() and tensor.is_contiguous():
                numbers.append(place[0] + 1 if has_gradients and tensor.requires_grad else place[0])
                continue
            if type(tensor) not in PLAIN:
                return None
            if id(tensor) not in self._numbers:
                self.read.add(internals.storage_of(tensor))
                needs_gradient = has_gradients and tensor.requires_grad
                entry = None, None, (), _ARRAY, tensor.dtype, tensor.numel(), ABSENT, needs_gradient
                self._numbers[id(tensor)] = self._add(entry, tensor)
            numbers.append(self._numbers[id(tensor)])
        return numbers

    def _features(self, feats: Operand, grid: Grid) -> int:
        if type(feats) is Pending:
            if feats.tensor is None:
                return feats.number
            feats = feats.tensor
        key = id(feats), grid._store
        number = self._numbers.get(key)
        if number is None:
            self.read.add(internals.storage_of(feats))
            needs_gradient = self._has_gradients and feats.requires_grad
            fields = _FEATURES, feats.dtype, feats.shape[1], self._grid(grid), needs_gradient
            number = self._numbers[key] = self._add((None, None, (), *fields), feats)
        return number

    def _step(
        self,
        kind: type[ops.Operation],
        arguments: tuple[Any, ...],
        inputs: tuple[int, ...],
        dtype: torch.dtype,
        channels: int,
        grid: Grid,
        into: Pending | None = None,
    ) -> Pending:
        """``into`` is the operand that an operation in place overwrites."""
        entries, needs_gradient = self._entries, False
        if self._has_gradients:
            needs_gradient = True in [entries[value][-1] for value in inputs if value != ABSENT]
        sites = self._numbers.get(grid._store) or self._grid(grid)
        number = len(entries)
        entries.append((kind, arguments, inputs, _FEATURES, dtype, channels, sites, needs_gradient))
        if into is None:
            into = Pending(self, grid, dtype, channels)
            self._pending.append(weakref.ref(into))
        into.number, into.requires_grad = number, needs_gradient
        if not self._opening:
            self._open()
        return into

    def _like(
        self,
        feats: Pending,
        kind: type[ops.Operation],
        arguments: tuple[Any, ...],
        others: tuple[int, ...],
        in_place: bool,
    ) -> Pending:
        """A quicker `_step`, that reads ``feats`` first and whose result has their form."""
        entries, needs_gradient = self._entries, feats.requires_grad and self._has_gradients
        if self._has_gradients and not needs_gradient:
            needs_gradient = True in [entries[value][-1] for value in others if value != ABSENT]
        _, _, _, _, dtype, channels, sites, _ = entries[number := feats.number]
        if not in_place:
            feats = Pending(self, feats.grid, dtype, channels)
            self._pending.append(weakref.ref(feats))
        feats.number, feats.requires_grad = len(entries), needs_gradient
        inputs = number, *others
        entries.append((kind, arguments, inputs, _FEATURES, dtype, channels, sites, needs_gradient))
        return feats

    def _takes(self, feats: Operand) -> bool:
        """Whether these are a plain tensor, or this tape's own features."""
        if type(feats) is Pending:
            if feats.tape is self or feats.tensor is not None:
                return True
            feats = feats.computed()
        is_plain = type(feats) in PLAIN and feats.device == self.device
        return is_plain and feats.dtype in FLOATS and feats.shape[1] > 0

    def pending(self, number: int) -> Pending:
        """The features of an entry that was copied from an earlier record."""
        _, _, _, _, dtype, channels, sites, needs_gradient = self._entries[number]
        feats = Pending(self, self._values[sites], dtype, channels)
        feats.number, feats.requires_grad = number, needs_gradient
        self._pending.append(weakref.ref(feats))
        return feats

    def _all_values(self) -> list[Any]:
        """For each entry, its grid or its input tensor, or None."""
        values: list[Any] = self._weights.values.copy()
        values += [None] * (max(len(self._entries), *self._values) + 1 - len(values))
        for number, value in self._values.items():
            values[number] = value
        return values
