"""Plain torch layers among sparse ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from sparseconv.backends.torch_internals import hooked
from sparseconv.functional import normalisation
from sparseconv.functional.recording import Deferred
from sparseconv.nn._norms import norm_samples
from sparseconv.tensor.sparse_tensor import SparseTensor, on_grid, require_sparse

_INSTANCE_NORMS = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
# These would take the sites of a feature matrix for channels, and its channels for space.
_SPATIAL_MODULES = tuple(
    f"torch.nn.modules.{name}" for name in ("conv", "padding", "pooling", "upsampling")
)
_SPATIAL_DROPOUTS = nn.Dropout1d, nn.Dropout2d, nn.Dropout3d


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

    Its group and instance norms work on each sample, and its layers for dense tensors, such as
    `Conv1d`, are refused. Any other module gets the sparse tensor. Wrap one that expects a matrix
    in `Pointwise`.
    """

    def forward(self, x: Any) -> Any:
        for module in self:
            x = _call(module, x)
        return x


def _call(module: nn.Module, x: Any) -> Any:
    forward = type(module).forward
    if (
        not isinstance(x, SparseTensor)
        or not str(forward.__module__).startswith("torch.nn.")
        or forward is nn.Identity.forward
    ):
        return module(x)
    if forward is nn.Sequential.forward:
        return _call_with(module, partial(Sequential.forward, module), x)  # type: ignore[arg-type]
    if isinstance(module, nn.GroupNorm):
        return _call_with(
            module, partial(norm_samples, module, module.num_groups, module.num_channels), x
        )
    name = type(module).__name__
    if isinstance(module, _INSTANCE_NORMS):
        if module.track_running_stats:
            raise ValueError(
                f"Sequential: {name} cannot track running statistics of sparse samples"
            )
        channels = module.num_features if module.affine else x._operand().shape[1]
        return _call_with(module, partial(norm_samples, module, channels, channels), x)
    if forward.__module__ in _SPATIAL_MODULES or isinstance(module, _SPATIAL_DROPOUTS):
        raise TypeError(
            f"Sequential: torch's {name} is for dense tensors. Use a layer of sparseconv.nn, or "
            "wrap it in Pointwise to give it the feature matrix"
        )
    return _on_features(module, x)


def _call_with(module: nn.Module, forward: Callable[[Any], Any], x: SparseTensor) -> Any:
    """``module(x)``, with its hooks, but with ``forward`` in place of its class's."""
    if not hooked(module):
        return forward(x)
    if "forward" in vars(module):
        return module(x)
    vars(module)["forward"] = forward
    try:
        return module(x)
    finally:
        vars(module).pop("forward", None)


def _on_features(module: nn.Module, x: SparseTensor) -> SparseTensor:
    out = normalisation.apply(module, x._operand())
    is_recorded = isinstance(out, Deferred) and not isinstance(out, Tensor)
    return on_grid(out, x._grid) if is_recorded else x.with_features(out)
