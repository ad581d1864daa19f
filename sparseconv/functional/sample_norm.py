"""Norms over the sites of each sample."""

from __future__ import annotations

from torch import Tensor

from sparseconv.backends import checks
from sparseconv.backends.contract import accumulator
from sparseconv.blas._matrix import SparseMatrix


def check(op: str, feats: Tensor, channels: int, weight: Tensor | None) -> None:
    if feats.shape[1] != channels:
        raise ValueError(f"{op}: expected {channels} channels, got {feats.shape[1]}")
    checks.floating(op, feats)
    if weight is not None:
        checks.same_device(op, "features are", feats, "the layer is", weight)
        if weight.dtype not in (feats.dtype, accumulator(feats.dtype)):
            raise TypeError(f"{op}: features are {feats.dtype}, the layer is {weight.dtype}")


def group_norm(
    feats: Tensor,
    samples: SparseMatrix,
    groups: int,
    eps: float,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Normalise ``feats`` [N, C] over each group of channels in each row of ``samples`` [B, N]."""
    width = feats.shape[1] // groups

    def mean(values: Tensor) -> Tensor:
        means = samples._multiply(values, average=True)
        if width == 1:
            return means
        return means.unflatten(1, (groups, width)).mean(2).repeat_interleave(width, 1)

    wide = feats.to(accumulator(feats.dtype))
    centred = wide - samples._multiply(mean(wide), transposed=True)
    out = centred * samples._multiply((mean(centred.square()) + eps).rsqrt(), transposed=True)
    out = out if weight is None else out * weight
    return (out if bias is None else out + bias).to(feats.dtype)
