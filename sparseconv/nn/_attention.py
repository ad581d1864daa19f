"""Multi-head self-attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from sparseconv.backends import checks
from sparseconv.backends.checks import PerAxis
from sparseconv.functional import convolution
from sparseconv.functional.attention import permuted, within
from sparseconv.functional.recording import computed
from sparseconv.geometry.partition import Scope
from sparseconv.tensor.sparse_tensor import SparseTensor, on_grid, require_sparse


class Attention(nn.Module):
    """``proj(attention(*qkv(x)))``, with the keywords of `sparseconv.attention`.

    ``qkv`` and ``proj`` are torch's linear layers, laid out as in `torch.nn.MultiheadAttention`.
    They see the rows group by group. The layer encodes no position.
    """

    def __init__(
        self,
        channels: int,
        heads: int,
        *,
        window: PerAxis | None = None,
        shift: PerAxis = 0,
        patch: int | None = None,
        curve: str = "z",
        axes: Sequence[int] | None = None,
        scale: float | None = None,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.channels = checks.positive("channels", channels)
        self.heads = checks.positive("heads", heads)
        if channels % heads:
            raise ValueError(f"Attention: heads must divide channels, got {heads} for {channels}")
        self.window, self.shift, self.patch = window, shift, patch
        self.curve, self.axes, self.scale = curve, axes, scale
        self._scope().check("Attention")
        self.qkv = nn.Linear(channels, 3 * channels, bias, device, dtype)
        self.proj = nn.Linear(channels, channels, bias, device, dtype)

    def _scope(self, **changes: Any) -> Scope:
        own = {name: getattr(self, name) for name in ("window", "shift", "patch", "curve", "axes")}
        return Scope(**{**own, **changes})  # torch 2.8 cannot compile `_replace`

    def forward(self, x: SparseTensor, **scope: Any) -> SparseTensor:
        """A ``window``, ``shift``, ``patch``, ``curve`` or ``axes`` holds for this call alone."""
        require_sparse("Attention", x)
        feats = convolution.operand("Attention", x._operand(), self.qkv.weight, self.channels)
        feats = computed(feats)  # first, since a program may find the sites as it runs
        groups = self._scope(**scope).partition("Attention", x._grid)
        # Sorting before the projection moves a third as much.
        packed = self.qkv(permuted(feats, groups.rows))
        q, k, v = packed.unflatten(1, (3, self.heads, self.channels // self.heads)).unbind(1)
        out = self.proj(within(groups, q, k, v, self.scale).flatten(1))
        return on_grid(permuted(out, groups.rows, undoes=True), x._grid)

    def extra_repr(self) -> str:
        names = ["window", "shift"] * (self.window is not None)
        names += ["patch", "curve", "axes"] * (self.patch is not None)
        settings = (f"{name}={getattr(self, name)!r}" for name in names)
        return ", ".join([f"{self.channels}, {self.heads}", *settings])
