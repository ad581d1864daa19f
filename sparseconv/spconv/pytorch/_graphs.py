"""The drop-in among torch's compilers, which cannot follow what it knows of ``indices``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from sparseconv.backends.torch_internals import is_exporting


def outside_graph(function: Callable[..., Any], *args: Any) -> Any:
    """Call ``function`` between the graphs of `torch.compile`."""
    if is_exporting():
        raise RuntimeError(
            "spconv's layers cannot be exported; build the model from sparseconv.nn, or use "
            "sparseconv.optimize_for_inference"
        )
    return torch.compiler.disable(function)(*args)
