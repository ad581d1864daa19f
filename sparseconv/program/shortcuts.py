"""Quicker calls of torch's commonest layers, in a copy of a model that only a recorder calls.

The way through ``__torch_function__`` gives the same record, and takes twice as long.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from sparseconv.backends.torch_internals import call_usually, hooked, replace_call
from sparseconv.functional import normalisation
from sparseconv.program.pending import Pending, Proxy


def install(model: nn.Module) -> None:
    """Copies and pickles of ``model`` do not have them."""
    for module in model.modules():
        if (record := _RECORDS.get(type(module))) is not None:
            replace_call(module, partial(_call, weakref.ref(module), type(module), record))


def _call(reference: Any, kind: type, record: Any, *args: Any, **kwargs: Any) -> Any:
    module: Any = reference()
    if len(args) == 1 and type(args[0]) is Proxy and not hooked(module) and type(module) is kind:
        feats = args[0]._pending
        if feats.recorder() is not None and (out := record(module, feats)) is not None:
            return out.as_tensor()
    return call_usually(module, *args, **kwargs)


def _relu(module: nn.ReLU, feats: Pending) -> Pending:
    return feats.tape.activate(feats, "relu", 0.0, module.inplace)


def _batch_norm(module: nn.BatchNorm1d, feats: Pending) -> Pending | None:
    try:
        norm, tracking = normalisation.state_of(module, feats, feats.shape[1])
    except (TypeError, ValueError):  # torch raises its own
        return None
    return feats.tape.normalise(feats, norm, None) if tracking is None else None


_RECORDS: dict[type, Callable[[Any, Pending], Pending | None]] = {
    nn.ReLU: _relu,
    nn.BatchNorm1d: _batch_norm,
}
