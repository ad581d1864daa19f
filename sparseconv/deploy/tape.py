"""A recorder that never runs. Its cloud is unknown, so no one cloud can shape the record."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import getattr_static
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparseconv.backends.contract import DenseLayout, Sites
from sparseconv.deploy.description import SAVED
from sparseconv.deploy.refusal import Locator, Place
from sparseconv.functional.recording import Operand
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.unknown import Unknown, UnknownCoords
from sparseconv.program import guards
from sparseconv.program.pending import Pending, Proxy
from sparseconv.program.pieces import Piece, split
from sparseconv.program.program import Kind
from sparseconv.program.tape import Tape
from sparseconv.program.weights import Weights

_RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.unflatten, Tensor.squeeze}
_RESHAPES |= {torch.reshape, torch.flatten, torch.unflatten, torch.squeeze}
_CONVERSIONS = {Tensor.to, Tensor.half, Tensor.bfloat16, Tensor.float, Tensor.double}
_SAME_VALUES = {Tensor.contiguous, Tensor.detach, Tensor.cpu, Tensor.cuda}
_ANSWERS = {Tensor.is_contiguous: True, getattr_static(Tensor, "requires_grad").__get__: False}


class SavingTape(Tape):
    """One call of ``model``, for the function ``op``, on a cloud of so many ``samples``."""

    def __init__(self, op: str, model: nn.Module, dtype: torch.dtype | None, samples: int) -> None:
        # No weight is resident, so each is an input that the record keeps for itself.
        weights = Weights(nn.Module())
        weights.device = Weights(model).device
        no_runner: Any = None
        super().__init__(no_runner, weights, dtype)
        self.op, self.samples, self._locator = op, samples, Locator(model)
        self.places: list[Place] = []  # of the steps
        self._refusal: ValueError | None = None

    def refuse(self, reason: str) -> NoReturn:
        self._refusal = self._refusal or self._locator.here().error(self.op, reason)
        raise self._refusal

    @contextmanager
    def recording(self) -> Iterator[None]:
        """A refusal is raised at the end too, since the model may have caught it."""
        try:
            with torch.no_grad(), guards.recording_on(self, set(), lambda: None), _Copies():
                yield
                self.is_paused = True
        except Exception as error:
            if self._refusal is None or error is self._refusal:
                raise
        if self._refusal is not None:
            raise self._refusal

    def new_input(
        self, stride: tuple[int, ...], channels: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Stand-ins for the features and the coordinates."""
        no_sites: Any = None
        grid = Grid._of(no_sites, stride, self.samples)
        grid._store.sites = Sites(coords := UnknownCoords.of(self, grid))
        features = Pending(self, grid, dtype, channels)
        entry = None, None, (), Kind.FEATURES, dtype, channels, super()._grid(grid), False
        features.number, features.requires_grad = self._add(entry), False
        return features.as_tensor(), coords

    def finish(self, results: list[Pending]) -> tuple[Piece, list[int], dict[int, Any]]:
        """The program, the value of each result, and the grid or the tensor of each other value."""
        is_input = [self._entries[each.number][0] is None for each in results]
        numbers = [
            (self.convert(each, each.dtype) if copies else each).number
            for each, copies in zip(results, is_input, strict=True)
        ]
        (piece,) = split(self._entries, sorted({*numbers}), ())
        values = {number: value for value, number in piece.entries.items()}
        known = {value: self._values.get(number) for value, number in piece.entries.items()}
        return piece, [values[number] for number in numbers], known

    def compute(self) -> NoReturn:
        self.refuse("a program has no such operation, and cannot look at the features' values")

    def flush(self) -> None:
        """Something is about to change, which may be a weight that a step has read."""
        if self.is_paused:
            return
        for number, value in self._values.items():
            if isinstance(value, Tensor) and self._numbers.pop(id(value), None) is not None:
                self._values[number] = value.clone()
        self.read.clear()

    def _start(self) -> None:
        pass

    def _grid(self, grid: Grid) -> int:
        if grid._origin is None and grid._store not in self._numbers:
            self.refuse("it uses sites that are not made from the input's by layers")
        return super()._grid(grid)

    def _features(self, feats: Operand, grid: Grid) -> int:
        if type(feats) is not Pending or feats.tape is not self:
            self.refuse("it uses features that do not come from the input")
        return feats.number

    def _step(self, kind: Any, *fields: Any) -> Pending:
        if kind not in SAVED:
            self.compute()
        if not self.is_paused:  # or the model has returned
            self.places.append(self._locator.here())
        return super()._step(kind, *fields)

    def _like(self, *fields: Any) -> Pending:
        self.places.append(self._locator.here())
        return super()._like(*fields)

    def dense(self, feats: Pending, layout: DenseLayout) -> Tensor:
        sizes = tuple(layout.sizes(feats.shape[1]))
        return UnknownDense.of(self._dense(feats, layout), sizes)

    def normalise(
        self, feats: Pending, norm: Any, tracking: Any, in_place: bool = False
    ) -> Pending | None:
        if tracking is not None and norm.mean is not None:
            self.refuse("it is a norm in training mode, which changes its statistics")
        return super().normalise(feats, norm, tracking, in_place)


class UnknownDense(Unknown):
    """A dense result, as the ``pending`` row of each sample. It can be reshaped and converted."""

    pending: Pending
    _reason = "a program ends at a dense tensor, unless that is flattened to a row for each sample"

    @classmethod
    def of(cls, pending: Pending, shape: tuple[int, ...]) -> Tensor:
        if len(shape) == 2:
            return pending.as_tensor()
        dense = cls._new(pending.tape, torch.Size(shape), pending.dtype)
        dense.pending = pending
        return dense

    def numel(self) -> int:
        return math.prod(self.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(dense := args[0], UnknownDense):
            if func in _CONVERSIONS or func in (Tensor.clone, torch.clone):
                return cls.of(_copied(func, dense.pending, args, kwargs or {}), dense.shape)
            if func in _RESHAPES:
                shape = func(torch.empty(dense.shape, device="meta"), *args[1:], **kwargs or {})
                if shape.ndim > 1 and len(shape) == len(dense) and shape.dtype is torch.float32:
                    return cls.of(dense.pending, shape.shape)
        return super().__torch_function__(func, types, args, kwargs)


def _copied(func: Any, feats: Pending, args: Any, kwargs: Any) -> Pending:
    """``func`` copies or converts them. The device is no part of a program."""
    probe = torch.empty(0, dtype=feats.dtype, device=feats.device)
    result = func(probe, *args[1:], **kwargs)
    if not result.is_floating_point():
        feats.tape.compute()
    if result.dtype is not feats.dtype:
        return feats.tape.convert(feats, result.dtype)
    if result is probe:
        return feats
    copy = Pending(feats.tape, feats.grid, feats.dtype, feats.shape[1])
    copy.number, copy.requires_grad = feats.number, False
    return copy


class _Copies(TorchFunctionMode):
    """Follows features through what leaves their values alone. An optimised model computes them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and type(args[0]) is Proxy:
            feats = args[0]._pending
            if func in _ANSWERS:
                return _ANSWERS[func]
            if func in _SAME_VALUES or (func in _RESHAPES and _keeps_shape(func, args, kwargs)):
                return args[0]
            if func in (Tensor.clone, torch.clone, Tensor.to):
                return _copied(func, feats, args, kwargs).as_tensor()
        return func(*args, **kwargs)


def _keeps_shape(func: Any, args: Any, kwargs: Any) -> bool:
    rows, channels = args[0].shape
    for count in [rows] if isinstance(rows, int) else [1, 2]:
        before = torch.empty(count, channels, dtype=args[0].dtype, device="meta")
        try:
            after = func(before, *args[1:], **kwargs)
        except RuntimeError:
            return False
        if (after.shape, after.dtype) != (before.shape, before.dtype):
            return False
    return True
