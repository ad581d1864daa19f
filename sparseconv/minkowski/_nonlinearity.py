"""Layers that apply a torch layer to the features of a tensor or a field."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sparseconv.backends.torch_internals import hooked
from sparseconv.functional import convolution, pointwise
from sparseconv.functional.recording import Operand, as_tensor
from sparseconv.minkowski._base import Tensor
from sparseconv.minkowski._common import MinkowskiModuleBase, require
from sparseconv.minkowski._tensors import SparseTensor, on_map
from sparseconv.nn._pointwise import linear
from sparseconv.tensor.sparse_tensor import on_grid


def _on_features(layer: nn.Module, function: Callable[[Operand], Operand], x: Tensor) -> Tensor:
    if not isinstance(x, SparseTensor):
        require(f"{type(layer).__name__}: the input", x, Tensor)
        return x._with(as_tensor(function(x._F)))
    y = x._x
    return on_map(on_grid(function(y._operand()), y._grid), x.coordinate_map_key, x._manager)


class MinkowskiLinear(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Tensor) -> Tensor:
        return _on_features(self, self._linear, input)

    def _linear(self, feats: Operand) -> Operand:
        layer = self.linear
        if type(layer) is nn.Linear and not hooked(layer):
            return linear("MinkowskiLinear", feats, layer)
        return layer(as_tensor(feats))


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    """Passes its arguments to ``MODULE``, and keeps the result in ``module``."""

    MODULE: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        return _on_features(self, self._activate, input)

    def _activate(self, feats: Operand) -> Operand:
        module: Any = self._modules["module"]
        if type(module) is nn.ReLU and not hooked(module):  # saves a call at almost every layer
            return pointwise.relu(feats, module.inplace)
        return module(as_tensor(feats))


class MinkowskiSinusoidal(MinkowskiModuleBase):
    """``sin(x @ kernel + bias) * coef``."""

    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel = nn.Parameter(torch.rand(in_channel, out_channel))
        self.bias = nn.Parameter(torch.rand(1, out_channel))
        self.coef = nn.Parameter(torch.rand(1, out_channel))

    def forward(self, input: Tensor) -> Tensor:
        require("MinkowskiSinusoidal: the input", input, Tensor)
        feats = convolution.operand("MinkowskiSinusoidal", input._F, self.kernel, len(self.kernel))
        return input._with(self.coef * torch.addmm(self.bias, feats, self.kernel).sin())


class MinkowskiAdaptiveLogSoftmaxWithLoss(MinkowskiNonlinearityBase):
    MODULE = nn.AdaptiveLogSoftmaxWithLoss


class MinkowskiAlphaDropout(MinkowskiNonlinearityBase):
    MODULE = nn.AlphaDropout


class MinkowskiCELU(MinkowskiNonlinearityBase):
    MODULE = nn.CELU


class MinkowskiDropout(MinkowskiNonlinearityBase):
    MODULE = nn.Dropout


class MinkowskiELU(MinkowskiNonlinearityBase):
    MODULE = nn.ELU


class MinkowskiGELU(MinkowskiNonlinearityBase):
    MODULE = nn.GELU


class MinkowskiHardshrink(MinkowskiNonlinearityBase):
    MODULE = nn.Hardshrink


class MinkowskiHardsigmoid(MinkowskiNonlinearityBase):
    MODULE = nn.Hardsigmoid


class MinkowskiHardswish(MinkowskiNonlinearityBase):
    MODULE = nn.Hardswish


class MinkowskiHardtanh(MinkowskiNonlinearityBase):
    MODULE = nn.Hardtanh


class MinkowskiLeakyReLU(MinkowskiNonlinearityBase):
    MODULE = nn.LeakyReLU


class MinkowskiLogSigmoid(MinkowskiNonlinearityBase):
    MODULE = nn.LogSigmoid


class MinkowskiLogSoftmax(MinkowskiNonlinearityBase):
    MODULE = nn.LogSoftmax


class MinkowskiPReLU(MinkowskiNonlinearityBase):
    MODULE = nn.PReLU


class MinkowskiRReLU(MinkowskiNonlinearityBase):
    MODULE = nn.RReLU


class MinkowskiReLU(MinkowskiNonlinearityBase):
    MODULE = nn.ReLU


class MinkowskiReLU6(MinkowskiNonlinearityBase):
    MODULE = nn.ReLU6


class MinkowskiSELU(MinkowskiNonlinearityBase):
    MODULE = nn.SELU


class MinkowskiSiLU(MinkowskiNonlinearityBase):
    MODULE = nn.SiLU


class MinkowskiSigmoid(MinkowskiNonlinearityBase):
    MODULE = nn.Sigmoid


class MinkowskiSoftmax(MinkowskiNonlinearityBase):
    MODULE = nn.Softmax


class MinkowskiSoftmin(MinkowskiNonlinearityBase):
    MODULE = nn.Softmin


class MinkowskiSoftplus(MinkowskiNonlinearityBase):
    MODULE = nn.Softplus


class MinkowskiSoftshrink(MinkowskiNonlinearityBase):
    MODULE = nn.Softshrink


class MinkowskiSoftsign(MinkowskiNonlinearityBase):
    MODULE = nn.Softsign


class MinkowskiTanh(MinkowskiNonlinearityBase):
    MODULE = nn.Tanh


class MinkowskiTanhshrink(MinkowskiNonlinearityBase):
    MODULE = nn.Tanhshrink


class MinkowskiThreshold(MinkowskiNonlinearityBase):
    MODULE = nn.Threshold
