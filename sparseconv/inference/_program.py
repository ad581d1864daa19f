"""A record of the layers that a model called, free of any cloud."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import nn


class Kind(Enum):
    INPUT = "input"
    CONV = "conv"  # a convolution or a linear layer
    NORM = "norm"
    RELU = "relu"
    ADD = "add"
    RESIDUAL = "residual"  # a sum whose operands must have the same sites
    CAT = "cat"


@dataclass(eq=False)
class Op:
    """``kept`` holds what was derived from the layer's weights, which never change."""

    kind: Kind
    layer: nn.Module | None = None
    kept: dict[Any, Any] = field(default_factory=dict)


INPUT, RELU, ADD = Op(Kind.INPUT), Op(Kind.RELU), Op(Kind.ADD)
# torch's own ``+`` and ``+=``, with its broadcasting, on rows that are known to line up.
ADD_ROWS, ADD_INTO = Op(Kind.ADD), Op(Kind.ADD)
RESIDUAL, CAT = Op(Kind.RESIDUAL), Op(Kind.CAT)


class Step(NamedTuple):
    """Value i of a program is the result of step i. An `INPUT` step takes the next input."""

    op: Op
    args: tuple[int, ...]
    autocast: torch.dtype | None


# A `Step` as a plain tuple. Each call of a model makes hundreds, only to compare them.
Fields = tuple[Op, tuple[int, ...], torch.dtype | None]


class Program(NamedTuple):
    steps: tuple[Fields, ...]
    outputs: tuple[int, ...]
