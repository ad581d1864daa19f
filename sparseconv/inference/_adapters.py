"""How another front end takes part: its layers hand their work to native ones, which record it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sparseconv.tensor.sparse_tensor import SparseTensor


class Adapter:
    """A layer that can do its work through a native one."""

    _recorder: Any = None  # in an optimised copy, what to call on a native tensor

    def _native(self) -> nn.Module | None:
        """A native layer with the same weights, that does in eval mode what this one does."""
        raise NotImplementedError


class Holder:
    """A tensor that may hold a native one."""

    def _holding(
        self, change: Callable[[SparseTensor], SparseTensor], dtype: torch.dtype | None
    ) -> Holder:
        """A twin that holds ``change`` of that. Any other features are converted to ``dtype``."""
        raise NotImplementedError
