"""Positions are worked out in float64, so that a point has the same voxel on every device.

Apple's GPUs and some others have no such type. For them the host does that part.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sparseconv.backends import checks


def _has_float64(tensor: Tensor) -> bool:
    return tensor.is_cpu or tensor.is_cuda or tensor.is_meta


def widened(tensor: Tensor) -> Tensor:
    """``tensor`` in float64: where it is, or on the host if its device may lack the type."""
    return (tensor if _has_float64(tensor) else tensor.cpu()).double()


def beside(wide: Tensor, other: Tensor) -> Tensor:
    """``wide`` on the device of ``other``, in float32 if that may lack float64."""
    return wide if _has_float64(other) else wide.to(torch.float32).to(other.device)


def floor_to_int32(name: str, values: Tensor) -> Tensor:
    """An int32 copy of ``values``, rounded down. They must fit."""
    if not values.is_floating_point():
        return checks.to_int32(name, values)
    return checks.to_int32(name, widened(values.detach()).floor()).to(values.device)
