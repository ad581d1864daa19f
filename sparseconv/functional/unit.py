"""The unit: a convolution with its bias, batch norm, residual and ReLU.

Eager layers, compiled and exported graphs and the Python twin of a program all end here. Where no
gradient is needed and the statistics are known, the sums are rounded once, after the ReLU.
Otherwise they are rounded after the bias, and again after the ReLU.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends.contract import Epilogue, Tracking
from sparseconv.functional import batch_statistics, convolution, normalisation
from sparseconv.functional.batch_statistics import Stage
from sparseconv.geometry.kernel_map import KernelMap


def unit(
    feats: Tensor,
    weight: Tensor,
    kmap: KernelMap,
    groups: int,
    epilogue: Epilogue,
    tracking: Tracking | None = None,
) -> Tensor:
    """With ``tracking``, the epilogue's norm uses the statistics of the batch."""
    backend, (bias, norm, residual, relu) = backends.select(feats), epilogue
    if tracking is None and not (torch.is_grad_enabled() or backend.is_transformed):
        return backend.convolve(feats, weight, kmap.links, epilogue, groups)
    if norm is not None and tracking is not None and bias is None:
        stage = Stage(weight, kmap, groups, norm, tracking, relu)
        if (out := batch_statistics.fused(backend, [stage], feats, residual)) is not None:
            return out
    sums = convolution.convolve(backend, feats, weight, bias, kmap, groups)
    if norm is not None:
        return normalisation.normalise(sums, norm, tracking, residual, relu)
    return (
        sums if residual is None and not relu else Epilogue(None, None, residual, relu).apply(sums)
    )
