"""Sparse tensors whose features are computed only when something looks at them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sparseconv.inference._program import ADD, ADD_INTO, ADD_ROWS, CAT, INPUT, Fields, Op, Program
from sparseconv.tensor.sparse_tensor import SparseTensor, on_grid

Run = Callable[[Program, list[SparseTensor]], list[SparseTensor]]


class Tape:
    """The steps that one call of a model has recorded and not yet run."""

    def __init__(self, run: Run, device_type: str) -> None:
        self._run, self._device_type = run, device_type
        self.recording = True
        self._clear()

    def _clear(self) -> None:
        self._steps: list[Fields] = []
        self._inputs: list[SparseTensor] = []
        self._places: dict[int, int] = {}
        self._pending: list[weakref.ref[Deferred]] = []

    def record(self, op: Op, x: SparseTensor, *others: SparseTensor) -> Deferred:
        result = Deferred(self, None, self.append(op, x, others))
        self._pending.append(weakref.ref(result))
        return result

    def append(self, op: Op, x: SparseTensor, others: Sequence[SparseTensor] = ()) -> int:
        """Add a step, and return the place of its result."""
        args = (self._place(x), *map(self._place, others)) if others else (self._place(x),)
        autocast = None
        if torch.is_autocast_enabled(self._device_type):
            autocast = torch.get_autocast_dtype(self._device_type)
        self._steps.append((op, args, autocast))
        return len(self._steps) - 1

    def _place(self, x: SparseTensor) -> int:
        if type(x) is Deferred and x._tape is self and not x._seen:
            if x._value is None:
                return x._place
            x = x._value
        else:  # the model has these features, and could write to them before the step runs
            x = on_grid(x.features.clone(), x.grid)
        if id(x) not in self._places:
            self._places[id(x)] = len(self._steps)
            self._steps.append((INPUT, (), None))
            self._inputs.append(x)
        return self._places[id(x)]

    def flush(self) -> None:
        """Compute every tensor that is still referred to. The others may be fused away."""
        alive = [x for reference in self._pending if (x := reference()) is not None]
        if alive:
            program = Program(tuple(self._steps), tuple(x._place for x in alive))
            recording, self.recording = self.recording, False
            try:
                values = self._run(program, self._inputs)
            finally:
                self.recording = recording
            for x, value in zip(alive, values, strict=True):
                x._value = value
        self._clear()


class Deferred(SparseTensor):
    """Its features and grid start unset, so the first look at either comes to `__getattr__`."""

    __slots__ = ("__weakref__", "_place", "_seen", "_tape", "_value")

    def __init__(self, tape: Tape, value: SparseTensor | None, place: int = -1) -> None:
        self._tape, self._value, self._place, self._seen = tape, value, place, False

    def __getattr__(self, name: str) -> Any:
        if name not in SparseTensor.__slots__:
            raise AttributeError(f"'SparseTensor' object has no attribute {name!r}")
        # Steps that read these features must run before anything can write to them.
        if self._value is None or name == "_features":
            self._tape.flush()
        self._seen |= name == "_features"
        value = getattr(self._value, name)
        setattr(self, name, value)
        return value

    def __add__(self, other: SparseTensor) -> SparseTensor:
        if self._tape.recording and isinstance(other, SparseTensor):
            return self._tape.record(ADD, self, other)
        return super().__add__(other)

    def _add_rows(self, other: SparseTensor, in_place: bool = False) -> SparseTensor:
        if not self._tape.recording or (in_place and self._value is not None):
            return super()._add_rows(other, in_place)
        if not in_place:
            return self._tape.record(ADD_ROWS, self, other)
        self._place = self._tape.append(ADD_INTO, self, (other,))
        return self

    def _cat(self, tensors: Sequence[SparseTensor]) -> SparseTensor:
        return self._tape.record(CAT, *tensors) if self._tape.recording else super()._cat(tensors)

    def _stride_ahead(self, levels: int) -> None:
        """A graph makes its own levels, with no read-back."""
