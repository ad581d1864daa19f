"""The recorder. It follows operations, whichever layer calls them."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from sparseconv.backends import torch_internals as internals
from sparseconv.backends._options import chosen
from sparseconv.backends.checks import PLAIN
from sparseconv.backends.contract import DenseLayout, Norm, Tracking
from sparseconv.backends.torch_internals import (
    count_dispatch_modes,
    is_transforming,
    raw_stream,
    saved_tensor_hooks,
)
from sparseconv.functional import normalisation
from sparseconv.functional.recording import Operand
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.layer import Geometry
from sparseconv.geometry.window import Window
from sparseconv.program import operations as ops
from sparseconv.program.compiled import Run
from sparseconv.program.head_start import HeadStart
from sparseconv.program.pending import Pending, Proxy
from sparseconv.program.program import ABSENT
from sparseconv.program.record import Record
from sparseconv.program.runner import Runner, Update
from sparseconv.program.weights import Weights

_NO_NORM = (ABSENT,) * 4
_ROW_BY_ROW = [Geometry(Window.box((1,) * dims, (1,) * dims), (1,) * dims) for dims in range(8)]
_MOST_DENSE = 2**28  # elements. A program keeps its result in its arena, and gives out a copy.


class Mark(NamedTuple):
    """How far a tape has come."""

    entries: int
    updates: int
    counters: int


class Notes(NamedTuple):
    """What a tape has to do to running statistics, beside its entries."""

    updates: list[Update]
    counters: list[Tensor]
    guarded: set[int]


class Tape(Record):
    """The steps that one call of a model has recorded and not yet run.

    Each method that records returns None where it cannot, and the operation then runs at once.
    """

    def __init__(self, runner: Runner, weights: Weights, dtype: torch.dtype | None) -> None:
        super().__init__(weights)
        self._runner, self.dtype = runner, dtype
        self._gpu = self.device.index if self.is_cuda else None
        self.is_paused = self._is_first = True
        self._is_tentative = False
        self.lesson: Any = None  # while a part of the model is being watched, to be replayed
        self.head_start: HeadStart | None = None  # only a replay of the whole model may take it
        self.is_replayed = False  # whether there was one
        self.dispatched = 0  # how many of torch's operators have run meanwhile

    def begin(self, keys: Any) -> None:
        """Steps will run in the state that the thread has now, and with the dispatch ``keys``."""
        self._modes, self._options = count_dispatch_modes(), chosen()
        self._stream = raw_stream(self._gpu) if self.is_cuda else None
        self._has_gradients = is_grad_enabled()
        self._tf32 = self._gpu is not None and internals.allows_tf32()
        self._keys, self._context = keys, contextvars.copy_context()
        self._is_inference = torch.is_inference_mode_enabled()
        self.is_paused = False

    def _clear(self) -> None:
        super()._clear()
        self._updates: list[Update] = []
        self._counters: list[Tensor] = []  # of batches, each to be counted up
        self._started: list[Run] = []
        self.guarded: set[int] = set()  # that of statistics to update, which nothing may touch

    def is_open(self) -> bool:
        """Whether a step could be recorded now. If not, nothing is left pending either.

        It cannot inside a checkpoint, on another stream or under other options, for example.
        """
        if self.is_paused:
            return False
        is_usual = (
            count_dispatch_modes() == self._modes
            and saved_tensor_hooks(True) is None
            and not is_transforming()
            and chosen() is self._options
            and (self._gpu is None or raw_stream(self._gpu) == self._stream)
        )
        if not is_usual or is_grad_enabled() is not self._has_gradients:
            self.flush()
            self._has_gradients = is_grad_enabled()
        return is_usual

    def is_steady(self) -> bool:
        """Whether nothing but its input and its settings decides what a layer of ours records."""
        has_moved = self.is_cuda and internals.allows_tf32() is not self._tf32
        return not (has_moved or internals.has_any_global_hooks())

    # Replaying

    def mark(self) -> Mark:
        return Mark(len(self._entries), len(self._updates), len(self._counters))

    def notes_since(self, mark: Mark) -> Notes:
        return Notes(
            self._updates[mark.updates :], self._counters[mark.counters :], {*self.guarded}
        )

    def adopt(self, mark: Mark, notes: Notes) -> None:
        """In place of those that were made since ``mark``."""
        self._updates[mark.updates :], self._counters[mark.counters :] = notes[:2]
        self.guarded |= notes.guarded

    def attempt(self, work: Callable[[Mark], Any]) -> Any:
        """What ``work`` records is taken back if it returns None, raises or needs any value."""
        mark, opening, guarded, pending = (
            self.mark(),
            self._opening,
            {*self.guarded},
            len(self._pending),
        )
        was_tentative, self._is_tentative, out = self._is_tentative, True, None
        try:
            with suppress(Exception):  # the plain call that follows raises any error of the model's
                out = work(mark)
        finally:
            self._is_tentative = was_tentative
            if out is None:
                del self._entries[mark.entries :], self._pending[pending:]
                self.adopt(mark, Notes([], [], set()))
                self._values = {n: each for n, each in self._values.items() if n < mark.entries}
                self._numbers = {key: n for key, n in self._numbers.items() if n < mark.entries}
                self._opening, self.guarded = opening, guarded
                self._started = self._started if opening else []
        return out

    # Operations

    def convolve(
        self,
        feats: Operand,
        weight: Tensor,
        bias: Tensor | None,
        geometry: Geometry,
        inputs: Grid,
        outputs: Grid,
        groups: int,
        out_first: bool,
    ) -> Pending | None:
        dtype = feats.dtype
        may_round = dtype is torch.float32 and self._gpu is not None
        if may_round and internals.allows_tf32() is not self._tf32:
            return None
        if not self._takes(feats) or (arrays := self._arrays(weight, bias)) is None:
            return None
        kmap = self._map(geometry.window, inputs, outputs, geometry.transposed)
        channels = weight.numel() * groups // (self._entries[kmap][5] * feats.shape[1])
        values = kmap, self._features(feats, inputs), ABSENT, ABSENT, *arrays, *_NO_NORM
        return self._step(ops.Convolve, (groups, out_first), values, dtype, channels, outputs)

    def linear(
        self, feats: Pending, weight: Tensor, bias: Tensor | None, out_first: bool
    ) -> Pending | None:
        grid = feats.grid
        geometry = _ROW_BY_ROW[len(grid._stride)]
        return self.convolve(feats, weight, bias, geometry, grid, grid, 1, out_first)

    def pool(
        self, feats: Operand, reduce: str, geometry: Geometry | None, inputs: Grid, outputs: Grid
    ) -> Pending | None:
        """With no ``geometry``, over whole samples."""
        if not self._takes(feats) or (geometry is None and not outputs.batch_size):
            return None
        if geometry is None:
            over, arguments = self._grid(inputs), (reduce, outputs.batch_size)
        else:
            over, arguments = (
                self._map(geometry.window, inputs, outputs, geometry.transposed),
                (reduce, 0),
            )
        values = over, self._features(feats, inputs)
        form = feats.dtype, feats.shape[1], outputs
        if reduce == "rectified_max":
            return self._step(ops.RectifiedMax, (), values, *form)
        return self._step(ops.Pool, arguments, values, *form)

    def dense(self, feats: Pending, layout: DenseLayout) -> Tensor | None:
        """In training the model holds ``feats``, so its program would end before this step."""
        sizes = layout.sizes(feats.shape[1])
        if feats.requires_grad or not 0 < math.prod(sizes) <= _MOST_DENSE:
            return None
        return self._dense(feats, layout).computed().view(sizes)

    def _dense(self, feats: Pending, layout: DenseLayout) -> Pending:
        grid, size = feats.grid, feats.shape[1] * math.prod(layout.shape)
        values = self._grid(grid), feats.number
        origins = grid._origins(layout.samples, grid.stride)
        return self._step(ops.Dense, (layout,), values, feats.dtype, size, origins)

    def batch_norm(
        self, feats: Pending, bn: Any, in_place: bool = False, counts_any_batch: bool = False
    ) -> Pending | None:
        """What a layer that `is_plain` would do. Unlike ours, torch's ``counts_any_batch``."""
        try:
            norm, tracking = normalisation.state_of(bn, feats, feats.shape[1])
        except (TypeError, ValueError):  # the layer raises its own
            return None
        counter = tracking.batches if tracking is not None and counts_any_batch else None
        if counter is not None:
            if bn.momentum is None or internals.storage_of(counter) in self.guarded:
                return None
            tracking = Tracking(None, bn.momentum)
        if (out := self.normalise(feats, norm, tracking, in_place)) is None:
            return None
        if counter is not None:
            self._counters.append(counter)
            self.guarded.add(internals.storage_of(counter))
        return out

    def normalise(
        self, feats: Pending, norm: Norm, tracking: Tracking | None, in_place: bool = False
    ) -> Pending | None:
        mean, var, weight, bias, eps = norm
        if tracking is not None:
            arrays = self._arrays(None, None, weight, bias)
        elif self.guarded and internals.storage_of(mean) in self.guarded:
            return None  # it would read the statistics that an earlier step has yet to change
        else:
            arrays = self._arrays(mean, var, weight, bias)
        is_tracked = tracking is not None and mean is not None
        if arrays is None or (is_tracked and not (type(mean) in PLAIN and type(var) in PLAIN)):
            return None
        out = self._like(feats, ops.Normalise, (eps,), (ABSENT, *arrays), in_place)
        if tracking is not None and is_tracked:
            self._updates.append(Update(out.number, norm, tracking))
            written = [mean, var] if tracking.batches is None else [mean, var, tracking.batches]
            self.guarded.update(map(internals.storage_of, written))
        return out

    def activate(self, feats: Pending, function: str, slope: float, in_place: bool) -> Pending:
        return self._like(feats, ops.Activate, (function, slope), (ABSENT,), in_place)

    def convert(self, feats: Pending, dtype: torch.dtype) -> Pending:
        return self._step(
            ops.Columns, (0, dtype), (feats.number,), dtype, feats.shape[1], feats.grid
        )

    def add(self, left: Operand, right: Operand, in_place: bool) -> Pending | None:
        is_own = type(left) is type(right) is Pending and left.tape is right.tape is self
        if is_own and left.dtype is right.dtype and left.grid._store is right.grid._store:
            return self._like(left, ops.Activate, ("none", 0.0), (right.number,), in_place)
        if in_place and left.dtype is not right.dtype:
            return None
        if (found := self._on_one_grid((left, right))) is None:
            return None
        values, dtype, grid = found
        into = left if in_place else None
        return self._step(ops.Activate, ("none", 0.0), values, dtype, left.shape[1], grid, into)

    def cat(self, parts: Sequence[Operand]) -> Pending | None:
        if (found := self._on_one_grid(parts)) is None:
            return None
        values, dtype, grid = found
        return self._step(ops.Cat, (), values, dtype, sum(part.shape[1] for part in parts), grid)

    def _on_one_grid(self, parts: Sequence[Operand]) -> tuple[tuple[int, ...], Any, Grid] | None:
        """The values of matrices with the same rows, in the type that torch promotes them to."""
        parts = [part.as_operand() if isinstance(part, Pending | Proxy) else part for part in parts]
        first = next(part for part in parts if type(part) is Pending and part.tape is self)
        grid, dtype = first.grid, first.dtype
        for part in parts:
            if type(part) is Pending:
                fits = part.grid._store is grid._store and part.tape is self
            else:
                fits = part.ndim == 2 and self._takes(part) and len(part) == len(grid)
            if not fits:
                return None
            dtype = dtype if part.dtype is dtype else torch.promote_types(dtype, part.dtype)
        parts = [part if part.dtype is dtype else part.to(dtype) for part in parts]
        return tuple([self._features(part, grid) for part in parts]), dtype, grid

    # Running

    def _open(self) -> None:
        super()._open()
        if self._gpu is not None:
            self._undisturbed(self._start)

    def compute(self) -> None:
        """Something needs the values of pending features."""
        self.flush()

    def flush(self) -> None:
        """Compute all features that are still referred to, and update the running statistics."""
        if self._opening and not self.is_paused:
            if self._is_tentative:
                raise RuntimeError("a record that may be taken back cannot run")
            try:
                self._undisturbed(self._run)
            finally:
                self._clear()

    def _start(self) -> None:
        values, head_start, self.head_start = self._all_values(), self.head_start, None
        if head_start is not None and head_start.fits(values):
            self._started.append(head_start.run)
            return
        del head_start  # which frees its arena
        if run := self._runner.start(self._entries, values, self.device):
            self._started.append(run)

    def _run(self) -> None:
        alive = [each for reference in self._pending if (each := reference()) is not None]
        alive.sort(key=lambda each: each.number)
        wanted = [each.number for each in alive]
        values = self._all_values()
        record = self._entries, self._opening, values
        is_first, self._is_first = self._is_first, False
        self._runner.run(
            *record, wanted, self._updates, self.device, self._started, is_first, self.is_replayed
        )
        if self._counters:
            internals.add_each(self._counters, 1)
        for each in alive:
            each.resolve(values[each.number])

    def _undisturbed(self, work: Any) -> None:
        """Do ``work`` as if nothing had happened to the thread since `begin`."""
        self.is_paused = True
        try:
            with ExitStack() as stack:
                if self._is_inference or torch.is_inference_mode_enabled():
                    # What is kept from call to call must also serve those outside that mode.
                    stack.enter_context(torch.inference_mode(False))
                stack.enter_context(internals.dispatching_as(self._keys))
                stack.enter_context(torch.no_grad())
                if self._gpu is not None:
                    then = (self._gpu, self._stream), self._tf32
                    if (internals.current_stream(self._gpu), internals.allows_tf32()) != then:
                        stack.enter_context(internals.cuda_state(*then))
                self._context.run(work)
        finally:
            self.is_paused = False
