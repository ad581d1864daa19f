"""From samples to the arguments of a `SparseTensor`."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sparseconv.backends.float64 import floor_to_int32
from sparseconv.tensor.voxelize import Array, as_tensor

__all__ = ["SparseCollation", "batch_sparse_collate", "batched_coordinates", "sparse_collate"]


def batched_coordinates(
    coords: Sequence[Array], dtype: torch.dtype = torch.int32, device: Any = None
) -> torch.Tensor:
    """Each sample's ``coords`` [N, D] after its batch index, on ``device`` or else the CPU.

    For int32 they are floored.
    """
    if dtype is not torch.int32 and not dtype.is_floating_point:
        raise TypeError(f"dtype must be torch.int32 or a float type, got {dtype}")
    samples = [as_tensor("coords", sample) for sample in coords]
    if not samples or any(s.ndim != 2 or s.shape[1] != samples[0].shape[1] for s in samples):
        shapes = [list(sample.shape) for sample in samples]
        raise ValueError(f"coords must be one or more matrices [N, D] of one D, got {shapes}")
    parts = []
    for index, sample in enumerate(samples):
        if dtype is torch.int32:
            sample = floor_to_int32("coords", sample)
        sample = sample.to("cpu" if device is None else device, dtype)
        parts.append(torch.nn.functional.pad(sample, (1, 0), value=index))
    return torch.cat(parts)


def sparse_collate(
    coords: Sequence[Array],
    feats: Sequence[Array],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple[Any, ...]:
    """Batched coordinates, joined features and, if given, joined labels.

    ``device`` is that of the coordinates, by default the first sample's. Labels that are not
    arrays stay a list.
    """
    sizes = [[len(sample) for sample in column] for column in (coords, feats)]
    if len(coords) != len(feats) or sum(sizes[0]) != sum(sizes[1]):
        raise ValueError(f"the samples have {sizes[0]} coordinates, but {sizes[1]} feature rows")
    if device is None and len(coords) and isinstance(coords[0], torch.Tensor):
        device = coords[0].device
    batched = batched_coordinates(coords, dtype, device)
    features = torch.cat([as_tensor("feats", sample) for sample in feats])
    if labels is None:
        return batched, features
    if len(labels) != len(coords):
        raise ValueError(f"there are {len(coords)} samples, but labels for {len(labels)}")
    if not isinstance(labels[0], torch.Tensor | np.ndarray):
        return batched, features, list(labels)
    return batched, features, torch.cat([torch.atleast_1d(as_tensor("labels", y)) for y in labels])


def batch_sparse_collate(
    data: Sequence[Sequence[Any]], dtype: torch.dtype = torch.int32, device: Any = None
) -> tuple[Any, ...]:
    """`sparse_collate` for a list of (coordinates, features) or (coordinates, features, labels)."""
    columns: Any = zip(*data, strict=True)
    return sparse_collate(*columns, dtype=dtype, device=device)  # type: ignore[misc]


class SparseCollation:
    """A ``collate_fn``. A positive ``limit_numpoints`` drops the samples that would pass it."""

    def __init__(
        self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Any = None
    ) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        limit = self.limit_numpoints
        totals = list(itertools.accumulate(len(sample[0]) for sample in list_data))
        kept = sum(limit <= 0 or total <= limit for total in totals)
        if totals and not kept:
            raise ValueError(f"limit_numpoints is {limit}, but the first sample has {totals[0]}")
        if kept < len(totals):
            logging.getLogger(__name__).warning(
                "Keeping %d of %d samples, to stay within %d points", kept, len(totals), limit
            )
        return batch_sparse_collate(list_data[:kept], self.dtype, self.device)
