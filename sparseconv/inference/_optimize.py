"""A frozen copy of a model, whose layers record themselves instead of running."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils import _pytree

from sparseconv.backends import checks
from sparseconv.functional import normalisation
from sparseconv.geometry.grid import Grid
from sparseconv.inference._adapters import Adapter, Holder
from sparseconv.inference._program import RELU, RESIDUAL, Kind, Op
from sparseconv.inference._runner import Runner
from sparseconv.inference._tape import Deferred, Tape
from sparseconv.nn import BatchNorm, ConvNormAct, Linear, ReLU
from sparseconv.nn._convolution import Convolution
from sparseconv.nn._norms import SyncBatchNorm1d
from sparseconv.tensor.sparse_tensor import SparseTensor, is_sparse, on_grid

_current = threading.local()


def optimize_for_inference(
    model: nn.Module, *, dtype: torch.dtype | None = None, max_voxels: int | None = None
) -> nn.Module:
    """A fast stand-in for ``model`` in eval mode, with its own copy of the weights.

    It is called as the model is, and computes no gradients. ``dtype`` converts the weights and
    the features of the sparse tensors passed in. On a GPU, ``max_voxels`` sizes one CUDA graph
    for all clouds up to that size; without it, graphs are captured as new sizes arrive.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize_for_inference: expected a Module, got {type(model).__name__}")
    if dtype is not None and dtype not in checks.FLOATS:
        raise TypeError(f"optimize_for_inference: dtype must be a float type, got {dtype}")
    if max_voxels is not None:
        checks.positive("max_voxels", max_voxels)
    model = _copy_of(model).eval().requires_grad_(False)
    model.zero_grad()
    for module in model.modules():
        if type(module) in (nn.SyncBatchNorm, SyncBatchNorm1d):  # in eval mode, a plain one
            module.__class__ = nn.BatchNorm1d
    return Optimized(model if dtype is None else model.to(dtype), dtype, max_voxels)


def _copy_of(model: nn.Module) -> nn.Module:
    """`copy.deepcopy` alone refuses a computed tensor, such as the weight of a pruned layer."""
    held = (value for module in model.modules() for value in vars(module).values())
    computed = (value for value in held if isinstance(value, Tensor) and not value.is_leaf)
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in computed})


class Optimized(nn.Module):
    """The copy is no submodule, so nothing can change its weights behind the caches."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None, max_voxels: int | None) -> None:
        super().__init__()
        self.training = False
        self._settings = model, dtype, max_voxels
        self._lock = threading.RLock()
        self._reset()

    def _reset(self) -> None:
        model, _, max_voxels = self._settings
        self._runner = Runner(max_voxels)
        self._device_type = next((p.device.type for p in model.parameters()), "cpu")
        for module in model.modules():
            if isinstance(module.__dict__.get("forward"), _Recorder):
                del module.forward
            if recorder := _recorder(module):
                module.forward = recorder
            if isinstance(module, Adapter):
                module._recorder = _native_recorder(module)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Optimized:
        self._settings[0]._apply(fn)
        self._reset()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        with self._lock:
            destination.update(copy.deepcopy(self._settings[0].state_dict(prefix=prefix)))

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
                missing, unexpected = self._settings[0].load_state_dict(own, strict=False)
            finally:  # a wrong shape raises after the other weights are loaded
                self._reset()
        missing_keys += [prefix + key for key in missing]
        unexpected_keys += [prefix + key for key in unexpected]

    def __reduce__(self) -> tuple[Any, ...]:
        return Optimized, self._settings

    def extra_repr(self) -> str:
        return repr(self._settings[0])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model, dtype, _ = self._settings
        leaves, form = _pytree.tree_flatten((args, kwargs), is_sparse)
        with self._lock, torch.no_grad():
            tape, arguments = Tape(self._runner.run, self._device_type), []

            def deferred(x: SparseTensor) -> SparseTensor:
                arguments.append(on_grid(x.features.to(dtype), x.grid))
                return Deferred(tape, arguments[-1])

            leaves = [_changed(x, deferred, dtype) for x in leaves]
            args, kwargs = _pytree.tree_unflatten(leaves, form)
            outer, _current.tape = getattr(_current, "tape", None), tape
            try:
                self._runner.begin(arguments)
                result = model(*args, **kwargs)
                tape.flush()
            finally:
                _current.tape, tape.recording = outer, False
                self._runner.end()
        return _pytree.tree_map(lambda x: _changed(x, _plain), result, is_leaf=is_sparse)


def _changed(
    value: Any, change: Callable[[SparseTensor], SparseTensor], dtype: torch.dtype | None = None
) -> Any:
    """``value``, with ``change`` applied to the sparse tensor that it is or holds."""
    if isinstance(value, Holder):
        return value._holding(change, dtype)
    return change(value) if is_sparse(value) else value


def _plain(x: SparseTensor) -> SparseTensor:
    return on_grid(x.features, x.grid) if type(x) is Deferred else x


class _Recorder:
    """Takes the place of a layer's ``forward``. ``work`` is one op, or a function that records."""

    def __init__(self, layer: nn.Module, work: Op | Callable[..., SparseTensor | None]) -> None:
        # The layer will refer to this, so this refers to a twin with the same weights.
        self._layer, self._work = layer, work

    def __call__(self, x: SparseTensor, *args: Any, **kwargs: Any) -> SparseTensor:
        tape: Tape | None = getattr(_current, "tape", None)
        work, result = self._work, None
        if tape is not None and isinstance(x, SparseTensor):
            if not isinstance(work, Op):
                result = work(tape, x, *args, **kwargs)
            elif args or kwargs:
                result = _record_onto(work, tape, x, *args, **kwargs)
            else:
                return tape.record(work, x)
        return self._layer.forward(x, *args, **kwargs) if result is None else result

    def __reduce__(self) -> tuple[Any, ...]:
        return _Recorder, (None, None)  # `Optimized` replaces it


def _may_change_weights(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks) or parametrize.is_parametrized(module)


def _recorder(module: Any) -> _Recorder | None:
    """None for a layer whose work or weights might not be what its class says."""
    forward = type(module).forward
    if forward not in _FORWARDS or "forward" in module.__dict__ or _may_change_weights(module):
        return None
    twin = copy.copy(module)
    if forward is ConvNormAct.forward:
        return _Recorder(twin, partial(_record_unit, twin))
    if forward is ReLU.forward:
        return _Recorder(twin, _record_relu_in_place if module.inplace else RELU)
    if forward is BatchNorm.forward:
        fixed = normalisation.is_plain(module.bn) and normalisation.is_fixed(module.bn)
        return _Recorder(twin, Op(Kind.NORM, module.bn)) if fixed else None
    if getattr(module, "groups", 1) == 1:
        return _Recorder(twin, Op(Kind.CONV, twin))
    return None


def _native_recorder(module: Any) -> Callable[..., Any] | None:
    """What an `Adapter` calls in place of the engine."""
    if _may_change_weights(module):
        return None
    native = module._native()
    if type(native) is nn.Identity:
        return native.forward
    return None if native is None else _recorder(native)


_FORWARDS = [kind.forward for kind in (BatchNorm, ConvNormAct, Convolution, Linear, ReLU)]


def _record_onto(
    op: Op, tape: Tape, x: SparseTensor, onto: SparseTensor | Grid | None
) -> SparseTensor | None:
    if onto is None:
        return tape.record(op, x)
    takes_onto = isinstance(op.layer, Convolution) and isinstance(onto, SparseTensor)
    return tape.record(op, x, onto) if takes_onto else None  # type: ignore[arg-type]


def _record_relu_in_place(tape: Tape, x: SparseTensor) -> SparseTensor | None:
    if type(x) is not Deferred or x._tape is not tape or x._value is not None:
        return None
    x._place = tape.append(RELU, x)
    return x


def _record_unit(
    unit: ConvNormAct,
    tape: Tape,
    x: SparseTensor,
    onto: SparseTensor | Grid | None = None,
    *,
    residual: SparseTensor | None = None,
) -> SparseTensor:
    y: SparseTensor = unit.norm(unit.conv(x, onto))
    y = y if residual is None else tape.record(RESIDUAL, y, residual)
    return tape.record(RELU, y) if unit.activation else y
