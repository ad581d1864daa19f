"""Training-mode batch norm on the CPU, in fp32 and fp64."""

from __future__ import annotations

import torch
from torch import Tensor

from sparseconv.backends.contract import FusedNorm, Norm
from sparseconv.backends.native import Native


class CpuNorm(FusedNorm):
    def __init__(self, backend: Native) -> None:
        self._core, self._stream, self._empty = backend.core, backend.stream, backend.empty
        self._operand = backend.operand

    def forward(
        self,
        feats: Tensor,
        norm: Norm,
        batches: Tensor | None,
        momentum: float | None,
        residual: Tensor | None,
        relu: bool,
    ) -> tuple[Tensor, Tensor]:
        (rows, channels), dtype = feats.shape, feats.dtype
        x, weight, bias, residual = self._operands(dtype, feats, norm.weight, norm.bias, residual)
        out, statistics = (
            self._empty(rows, channels, dtype=dtype),
            self._empty(5, channels, dtype=dtype),
        )
        self._core.batch_norm(
            x, weight, bias, norm.eps, residual, relu, out, statistics, self._stream()
        )
        if batches is not None:
            batches += 1
        if momentum is None:
            momentum = 0 if batches is None else 1 / int(batches)
        for running, found in (
            (norm.mean, statistics[0]),
            (norm.var, statistics[1] * (rows / (rows - 1))),
        ):
            if running is not None:
                running.lerp_(found.to(running.dtype), momentum)
        return out, statistics

    def again(self, feats: Tensor, statistics: Tensor, relu: bool) -> Tensor:
        out = self._empty(*feats.shape, dtype=feats.dtype)
        self._core.normalise(feats.contiguous(), statistics, None, relu, out, self._stream())
        return out

    def backward(
        self, feats: Tensor, out: Tensor | None, statistics: Tensor, grad: Tensor, relu: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        shape, dtype = feats.shape, feats.dtype
        for_feats, for_affine = (
            self._empty(*shape, dtype=dtype),
            self._empty(2, shape[1], dtype=dtype),
        )
        gated = None if out is None else self._empty(*shape, dtype=dtype)
        operands = self._operands(dtype, feats, out, statistics, grad)
        self._core.batch_norm_backward(
            *operands, relu, for_feats, for_affine, gated, self._stream()
        )
        return for_feats, for_affine[0], for_affine[1], grad if gated is None else gated

    def _operands(self, dtype: torch.dtype, *tensors: Tensor | None) -> list[Tensor | None]:
        return [None if tensor is None else self._operand(tensor.to(dtype)) for tensor in tensors]
