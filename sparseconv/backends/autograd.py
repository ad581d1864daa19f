"""Autograd functions that are written once, for eager calls, `torch.compile` and `torch.func`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends.contract import Backend
from sparseconv.backends.torch_internals import is_exporting, quick_apply


class Function(torch.autograd.Function):
    """A subclass has ``forward``, ``setup_context`` and ``backward``, and gives one tensor.

    That form is the one that `torch.func` needs, but applying it binds a signature at each call.
    So eager calls go through a twin in the older form.
    """

    eagerly: Callable[..., Tensor]

    def __init_subclass__(cls) -> None:
        compute, save = cls.forward, cls.setup_context

        def forward(ctx: Any, *args: Any) -> Tensor:
            out = compute(*args)
            save(ctx, args, out)
            return out

        def vmap(info: Any, axes: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
            def sample(index: int) -> Any:
                pairs = zip(args, axes, strict=True)
                return (x.select(axis, index) if isinstance(axis, int) else x for x, axis in pairs)

            return torch.stack([cls.apply(*sample(i)) for i in range(info.batch_size)]), 0

        methods = {"forward": staticmethod(forward), "backward": staticmethod(cls.backward)}
        twin: Any = type(cls.__name__, (torch.autograd.Function,), methods)
        cls.eagerly, cls.vmap = quick_apply(twin), staticmethod(vmap)  # type: ignore[method-assign]


def apply(function: Any, backend: Backend, *args: Any) -> Tensor:
    """``function.apply(backend, *args)``, in the cheapest way that is right."""
    if backend.is_transformed:
        return function.apply(backend, *args)
    # An exported graph keeps no function, and so relies on the gradients of its operators.
    if not torch.is_grad_enabled() or (backend.is_traced and is_exporting()):
        return function.forward(backend, *args)
    return function.apply(backend, *args) if backend.is_traced else function.eagerly(backend, *args)
