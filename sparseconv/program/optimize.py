"""Modules that call a model with a recorder on."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from sparseconv.backends import checks
from sparseconv.backends.torch_internals import calling, share_state
from sparseconv.program import guards, shortcuts
from sparseconv.program.head_start import HeadStart
from sparseconv.program.runner import Runner
from sparseconv.program.tape import Tape
from sparseconv.program.weights import Weights
from sparseconv.tensor.sparse_tensor import HasFeatures


def optimize_for_inference(
    model: nn.Module, *, dtype: torch.dtype | None = None, max_voxels: int | None = None
) -> nn.Module:
    """A fast stand-in for ``model`` in eval mode, with its own copy of the weights.

    It is called as the model is, and computes no gradients. ``dtype`` converts the weights and the
    features. On a GPU, ``max_voxels`` sizes one CUDA graph for all clouds up to that size; without
    it, graphs are captured as new sizes arrive.
    """
    model = _unwrapped("optimize_for_inference", model, max_voxels)
    return ForInference(frozen_copy("optimize_for_inference", model, dtype), dtype, max_voxels)


def optimize_for_training(model: nn.Module, *, max_voxels: int | None = None) -> nn.Module:
    """A fast stand-in for ``model``, which shares its parameters, buffers and mode.

    It is called as the model is, and gives its results and gradients, but no second derivatives.
    ``max_voxels`` is as in `optimize_for_inference`, and counts a whole batch.
    """
    return ForTraining(_unwrapped("optimize_for_training", model, max_voxels), None, max_voxels)


def _unwrapped(op: str, model: nn.Module, max_voxels: int | None) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: expected a Module, got {type(model).__name__}")
    if max_voxels is not None:
        checks.positive("max_voxels", max_voxels)
    return model._model if isinstance(model, ForTraining) else model


def frozen_copy(op: str, model: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    """In eval mode and in any ``dtype``, with no gradients."""
    if dtype is not None and dtype not in checks.FLOATS:
        raise TypeError(f"{op}: dtype must be a float type, got {dtype}")
    model = _copy_of(_unwrapped(op, model, None)).eval().requires_grad_(False)
    model.zero_grad()
    return model if dtype is None else model.to(dtype)


def _copy_of(model: nn.Module) -> nn.Module:
    """`copy.deepcopy` alone refuses a computed tensor, such as the weight of a pruned layer."""
    held = (value for module in model.modules() for value in vars(module).values())
    computed = (value for value in held if isinstance(value, Tensor) and not value.is_leaf)
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in computed})


class _Optimised(nn.Module):
    """The model is no submodule, so that the keys of a state dict are its own."""

    _model: nn.Module
    _is_frozen = False

    def __init__(self, model: nn.Module, dtype: torch.dtype | None, max_voxels: int | None) -> None:
        super().__init__()
        vars(self).update(_model=model, _dtype=dtype, _max_voxels=max_voxels)
        self._lock = threading.RLock()
        self._reset()

    def _reset(self) -> None:
        self._weights, self._was_replayed = Weights(self._model), False
        self._shortcuts = shortcuts.of(self._model, self._is_frozen)
        self._runner = Runner(
            len(self._weights.entries), self._is_frozen, vars(self)["_max_voxels"]
        )

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = "_lock", "_runner", "_shortcuts", "_weights", "_was_replayed"
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._lock = threading.RLock()
        self._reset()

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> _Optimised:
        with self._lock:
            self._model._apply(fn, recurse)
            self._reset()
        return self

    def _replicate_for_data_parallel(self) -> nn.Module:
        raise TypeError("DataParallel cannot copy an optimised model; use DistributedDataParallel")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._model!r})"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not guards.can_record():
            return self._model(*args, **kwargs)
        with self._lock:
            may_start = self._was_replayed and len(args) == 1
            head_start = HeadStart.on(args[0], self._runner) if may_start else None
            if not self._weights.are_of(self._model):
                self._reset()
            tape = Tape(self._runner, self._weights, vars(self)["_dtype"])
            tape.head_start = head_start
            del head_start  # the tape frees its arena if the guess is wrong
            recording = guards.recording_on(tape, self._weights.storages, self._runner.thaw)
            with recording, calling(self._shortcuts):
                out = self._model(*args, **kwargs)
            vars(self)["_was_replayed"] = tape.is_replayed
            return out


class ForTraining(_Optimised):
    """Whatever else is asked of it, such as a method or a setting, comes from the model."""

    def __init__(self, model: nn.Module, dtype: None, max_voxels: int | None) -> None:
        super().__init__(model, dtype, max_voxels)
        share_state(self, model)

    @property
    def training(self) -> bool:
        return self._model.training

    @training.setter
    def training(self, mode: bool) -> None:
        if "_model" in vars(self):  # `Module.__init__` assigns it too
            self._model.training = mode

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self) or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or hasattr(nn.Module, name)
        if not is_own and hasattr(self._model, name):
            setattr(self._model, name, value)
        else:
            super().__setattr__(name, value)

    def train(self, mode: bool = True) -> ForTraining:
        self._model.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> ForTraining:
        self._model.apply(fn)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._model._load_from_state_dict(*args)


class ForInference(_Optimised):
    """It shows no parameter, so nothing can change the weights behind their packed copies."""

    _is_frozen = True

    def __init__(self, model: nn.Module, dtype: torch.dtype | None, max_voxels: int | None) -> None:
        super().__init__(model, dtype, max_voxels)
        self.training = False

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> _Optimised:
        if (dtype := vars(self)["_dtype"]) is not None:
            vars(self)["_dtype"] = fn(
                torch.empty(0, dtype=dtype, device=self._weights.device)
            ).dtype
        return super()._apply(fn)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        with self._lock:
            destination.update(copy.deepcopy(self._model.state_dict(prefix=prefix)))

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        with self._lock:
            try:
                missing, unexpected = self._model.load_state_dict(own, strict=False)
            finally:  # a wrong shape raises after the other weights are loaded
                self._reset()
        missing_keys += [prefix + key for key in missing]
        unexpected_keys += [prefix + key for key in unexpected]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), ExitStack() as undo:
            if (dtype := vars(self)["_dtype"]) is not None:
                args, kwargs = _converted((args, kwargs), dtype, undo)
            return super().forward(*args, **kwargs)


def _converted(value: Any, dtype: torch.dtype, undo: ExitStack) -> Any:
    """With the features of its sparse tensors in ``dtype``.

    A list or a dict stays the same object, since the model may write to it. ``undo`` gives the
    caller's tensors back to the places that the model left alone.
    """
    if isinstance(value, HasFeatures) and value.features.dtype is not dtype:
        value = copy.copy(value)
        value.features = value.features.to(dtype)
    elif isinstance(value, tuple):
        items = [_converted(item, dtype, undo) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(value, "_make", type(value))(items)
    elif isinstance(value, list | dict):
        for key, old in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := _converted(old, dtype, undo)) is not old:
                value[key] = new
                undo.callback(_put_back, value, new, old)
    return value


def _put_back(container: Any, new: Any, old: Any) -> None:
    for key, item in list(
        container.items() if isinstance(container, dict) else enumerate(container)
    ):
        if item is new:
            container[key] = old


class StoredRecorder:
    """Stands for what version 0.1 put on the layers of an optimised model, until it is removed."""

    def __init__(self, *_: None) -> None:
        pass


def open_stored(model: nn.Module, dtype: torch.dtype | None, max_voxels: int | None) -> nn.Module:
    """An optimised model from a pickle of version 0.1."""
    for module in model.modules():
        vars(module).pop("_recorder", None)
        if isinstance(vars(module).get("forward"), StoredRecorder):
            del module.forward
    return ForInference(model, dtype, max_voxels)
