"""Quicker calls of torch's commonest layers, while an optimised model runs.

The way through ``__torch_function__`` gives the same record, and takes twice as long.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from sparseconv.backends.torch_internals import call_usually, hooked
from sparseconv.program import replay
from sparseconv.program.pending import Pending, Proxy

_LEAST_MODULES = 5


def of(model: nn.Module, is_frozen: bool) -> list[tuple[dict[str, Any], Callable[..., Any]]]:
    """For `torch_internals.calling`. Our own layers do not call those of torch's that they hold."""
    others = (each for each in model.modules() if not each.__module__.startswith("sparseconv."))
    known = {each for other in others for each in other.children() if type(each) in _RECORDS}
    calls: list[Any] = [(vars(x), partial(_call, x, type(x), _RECORDS[type(x)])) for x in known]
    parts = [part for part in model.modules() if _has_layers(part)]
    return calls + [(vars(x), replay.Replayed(x, x is model, is_frozen)) for x in parts]


def _has_layers(module: nn.Module) -> bool:
    """Whether it calls enough of them to be worth replaying."""
    is_called = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    return (
        is_called and len([*itertools.islice(module.modules(), _LEAST_MODULES)]) == _LEAST_MODULES
    )


def _call(module: Any, kind: type, record: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_deferred = len(args) == 1 and type(args[0]) is Proxy and not kwargs
    if is_deferred and not hooked(module) and type(module) is kind:
        feats = args[0]._pending
        if feats.recorder() is not None and (out := record(module, feats)) is not None:
            return out.as_tensor()
    return call_usually(module, *args, **kwargs)


def _relu(module: nn.ReLU, feats: Pending) -> Pending:
    return feats.tape.activate(feats, "relu", 0.0, module.inplace)


def _batch_norm(module: nn.BatchNorm1d, feats: Pending) -> Pending | None:
    return feats.tape.batch_norm(feats, module, counts_any_batch=True)


_RECORDS: dict[type, Callable[[Any, Pending], Pending | None]] = {
    nn.ReLU: _relu,
    nn.BatchNorm1d: _batch_norm,
}
