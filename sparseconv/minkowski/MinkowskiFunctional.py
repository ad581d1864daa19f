"""`torch.nn.functional` on the features of a tensor or a field. A loss returns torch's result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from sparseconv.minkowski._base import Tensor
from sparseconv.minkowski._common import require
from sparseconv.minkowski._tensors import SparseTensor, TensorField


def _wrap_tensor(input: Tensor, F: torch.Tensor) -> Tensor:
    """``F`` at the coordinates of ``input``. Private in MinkowskiEngine, but users import it."""
    return input._with(F)


def _on_features(name: str, is_loss: bool = False) -> Callable[..., Any]:
    function = getattr(torch.nn.functional, name)

    def adapter(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        require(f"{name}: the input", input, Tensor)
        out = function(input._F, *args, **kwargs)
        return out if is_loss else input._with(out)

    adapter.__name__ = adapter.__qualname__ = name
    adapter.__doc__ = f"`torch.nn.functional.{name}` on the features."
    return adapter


alpha_dropout = _on_features("alpha_dropout")
batch_norm = _on_features("batch_norm")
celu = _on_features("celu")
dropout = _on_features("dropout")
elu = _on_features("elu")
gelu = _on_features("gelu")
glu = _on_features("glu")
gumbel_softmax = _on_features("gumbel_softmax")
hardshrink = _on_features("hardshrink")
hardsigmoid = _on_features("hardsigmoid")
hardswish = _on_features("hardswish")
hardtanh = _on_features("hardtanh")
leaky_relu = _on_features("leaky_relu")
linear = _on_features("linear")
log_softmax = _on_features("log_softmax")
logsigmoid = _on_features("logsigmoid")
normalize = _on_features("normalize")
prelu = _on_features("prelu")
relu = _on_features("relu")
relu6 = _on_features("relu6")
rrelu = _on_features("rrelu")
selu = _on_features("selu")
sigmoid = _on_features("sigmoid")
silu = _on_features("silu")
softmax = _on_features("softmax")
softmin = _on_features("softmin")
softplus = _on_features("softplus")
softshrink = _on_features("softshrink")
softsign = _on_features("softsign")
tanh = _on_features("tanh")
tanhshrink = _on_features("tanhshrink")
threshold = _on_features("threshold")

binary_cross_entropy = _on_features("binary_cross_entropy", is_loss=True)
binary_cross_entropy_with_logits = _on_features("binary_cross_entropy_with_logits", is_loss=True)
cross_entropy = _on_features("cross_entropy", is_loss=True)
hinge_embedding_loss = _on_features("hinge_embedding_loss", is_loss=True)
kl_div = _on_features("kl_div", is_loss=True)
l1_loss = _on_features("l1_loss", is_loss=True)
mse_loss = _on_features("mse_loss", is_loss=True)
multi_margin_loss = _on_features("multi_margin_loss", is_loss=True)
multilabel_margin_loss = _on_features("multilabel_margin_loss", is_loss=True)
multilabel_soft_margin_loss = _on_features("multilabel_soft_margin_loss", is_loss=True)
nll_loss = _on_features("nll_loss", is_loss=True)
poisson_nll_loss = _on_features("poisson_nll_loss", is_loss=True)
smooth_l1_loss = _on_features("smooth_l1_loss", is_loss=True)
soft_margin_loss = _on_features("soft_margin_loss", is_loss=True)

__all__ = [
    "SparseTensor",
    "TensorField",
    "alpha_dropout",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "celu",
    "cross_entropy",
    "dropout",
    "elu",
    "gelu",
    "glu",
    "gumbel_softmax",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "hinge_embedding_loss",
    "kl_div",
    "l1_loss",
    "leaky_relu",
    "linear",
    "log_softmax",
    "logsigmoid",
    "mse_loss",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "multilabel_soft_margin_loss",
    "nll_loss",
    "normalize",
    "poisson_nll_loss",
    "prelu",
    "relu",
    "relu6",
    "rrelu",
    "selu",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "soft_margin_loss",
    "softmax",
    "softmin",
    "softplus",
    "softshrink",
    "softsign",
    "tanh",
    "tanhshrink",
    "threshold",
]
