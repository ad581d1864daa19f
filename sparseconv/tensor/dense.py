"""From a dense tensor to a sparse one. `SparseTensor.dense` is the way back."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from sparseconv.backends import checks
from sparseconv.backends.checks import PerAxis
from sparseconv.tensor.sparse_tensor import SparseTensor


def from_dense(
    dense: Tensor,
    mask: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    origin: Sequence[int] | None = None,
) -> SparseTensor:
    """The elements of ``dense`` [B, C, ...] where the boolean ``mask`` [B, ...] is true.

    By default that is wherever some channel is not zero. Index i becomes the site
    ``origin + i * stride``, and sites come in row-major order.
    """
    checks.tensor("from_dense: dense", dense)
    dims = dense.ndim - 2
    if not 1 <= dims <= checks.MAX_DIMS:
        raise ValueError(
            f"from_dense: expected [B, C] and 1 to {checks.MAX_DIMS} spatial axes, "
            f"got {list(dense.shape)}"
        )
    last = dense.movedim(1, -1)
    mask = (last != 0).any(-1) if mask is None else mask
    checks.tensor("from_dense: mask", mask)
    if mask.dtype is not torch.bool:
        raise TypeError(f"from_dense: mask must be torch.bool, got {mask.dtype}")
    if mask.shape != last.shape[:-1]:
        raise ValueError(
            f"from_dense: mask must be {list(last.shape[:-1])}, got {list(mask.shape)}"
        )
    checks.same_device("from_dense", "dense is", dense, "mask is", mask)
    steps, start = (
        checks.per_axis("stride", stride, dims),
        [0] * dims if origin is None else origin,
    )
    if len(start) != dims:
        raise ValueError(f"from_dense: origin must have {dims} values, got {origin!r}")
    index = torch.nonzero(mask)
    coords = index * index.new_tensor((1, *steps)) + index.new_tensor((0, *start))
    return SparseTensor(last[index.unbind(1)], coords, stride=steps, batch_size=len(dense))
