"""Plain torch layers among sparse ones."""

from __future__ import annotations

from typing import Any

from torch import nn

from sparseconv.functional import normalisation
from sparseconv.tensor.sparse_tensor import SparseTensor, require_sparse


class Pointwise(nn.Module):
    """Applies ``module``, which maps a matrix [N, C] to [N, C'], to the features."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: SparseTensor) -> SparseTensor:
        require_sparse("Pointwise", x)
        return _on_features(self.module, x)


class Sequential(nn.Sequential):
    """`torch.nn.Sequential`, in which torch's own layers act on the features.

    Any other module gets the sparse tensor. Wrap one that expects a matrix in `Pointwise`.
    """

    def forward(self, x: Any) -> Any:
        for module in self:
            x = _call(module, x)
        return x


def _call(module: nn.Module, x: Any) -> Any:
    forward = type(module).forward
    if (
        not isinstance(x, SparseTensor)
        or not forward.__module__.startswith("torch.nn.")
        or forward is nn.Identity.forward
    ):
        return module(x)
    if forward is nn.Sequential.forward:
        return Sequential.forward(module, x)  # type: ignore[arg-type]
    return _on_features(module, x)


def _on_features(module: nn.Module, x: SparseTensor) -> SparseTensor:
    return x.with_features(normalisation.apply(module, x.features))
