"""Quick looks inside a `torch.nn.Module`, for code that runs at every layer."""

from __future__ import annotations

from typing import Any

from torch import nn


def hooked(module: nn.Module) -> bool:
    """Whether a call of ``module`` does more than its class's ``forward``."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def weight_and_bias(module: Any, weight: str = "weight") -> tuple[Any, Any]:
    """The parameters so named. As attributes, they take several times as long."""
    try:
        return module._parameters[weight], module._parameters["bias"]
    except KeyError:  # parametrised, pruned or replicated
        return getattr(module, weight), module.bias
