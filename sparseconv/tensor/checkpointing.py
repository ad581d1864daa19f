"""Re-entrant checkpointing follows plain tensors alone, and would lose a sparse one's gradient."""

from __future__ import annotations

import sys
from types import FrameType

import torch
from torch.compiler import is_dynamo_compiling

from sparseconv.backends.torch_internals import is_forward_grad_enabled


def is_reentrant() -> bool:
    """Whether such a checkpoint is running its forward pass."""
    if is_dynamo_compiling() or is_forward_grad_enabled():
        return False
    if torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    frame: FrameType | None = sys._getframe()
    while frame is not None:  # torch's own, or a copy of it such as DeepSpeed's
        if frame.f_code.co_name == "forward" and "checkpoint" in frame.f_globals.get(
            "__name__", ""
        ):
            return True
        frame = frame.f_back
    return False


def lost_gradient() -> RuntimeError:
    return RuntimeError(
        "a sparse tensor crossed the edge of a re-entrant checkpoint, which would cut off its "
        "gradient. Pass use_reentrant=False, or hand x.features in and out and rebuild the tensor "
        "with x.with_features"
    )
