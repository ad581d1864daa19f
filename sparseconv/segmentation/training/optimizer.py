"""Orthogonalised momentum (Muon, by Jordan and others, 2024) for the weights of convolutions.

torch's own takes only matrices, and works in bfloat16, which most CPUs multiply slowly.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_MOMENTUM = 0.9
_ITERATIONS, _POLYNOMIAL = 5, (3.4445, -4.7750, 2.0315)
_SIZE_OF_A_STEP = 0.2  # the root mean square of AdamW's usual step, so that both take one rate


class Muon(torch.optim.Optimizer):
    """For weights [K, in_channels, out_channels]. Weight decay is decoupled, as in AdamW."""

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        batches = defaultdict(list)
        for weight in group["params"]:
            # A GPU waits for launches, so its matrices share a batch whatever their rows. The
            # zeros that fill them up change no singular value.
            batches[weight.shape[2] if weight.is_cuda else weight.shape].append(weight)
        for weights in batches.values():
            directions = [self._direction(weight).flatten(0, 1) for weight in weights]
            steps = orthogonalised(pad_sequence(directions, batch_first=True))
            for weight, direction, step in zip(weights, directions, steps, strict=True):
                size = _SIZE_OF_A_STEP * math.sqrt(max(direction.shape))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(step[: len(direction)].reshape(weight.shape), alpha=group["lr"] * size)

    def _direction(self, weight: Tensor) -> Tensor:
        """Nesterov's."""
        assert weight.grad is not None
        if not (state := self.state[weight]):
            state["momentum"] = torch.zeros_like(weight)
        return weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)


def orthogonalised(matrices: Tensor) -> Tensor:
    """``matrices`` [B, M, N], with all but their tiniest singular values brought near 1."""
    if matrices.shape[1] < matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    a, b, c = _POLYNOMIAL
    for _ in range(_ITERATIONS):  # Newton-Schulz
        gram = matrices.mT @ matrices
        matrices = matrices.baddbmm(matrices, gram.baddbmm(gram, gram, beta=b, alpha=c), beta=a)
    return matrices
