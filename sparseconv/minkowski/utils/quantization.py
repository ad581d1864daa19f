"""From points to distinct voxels, outside any manager."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sparseconv.backends import checks
from sparseconv.backends.float64 import floor_to_int32
from sparseconv.geometry.grid import distinct
from sparseconv.minkowski._common import StrideType
from sparseconv.tensor import sampling
from sparseconv.tensor.voxelize import Array, as_tensor

__all__ = [
    "fnv_hash_vec",
    "quantize",
    "quantize_label",
    "ravel_hash_vec",
    "sparse_quantize",
    "unique_coordinate_map",
]

_FNV_BASIS, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)


def _matrix(name: str, array: Any) -> None:
    if array.ndim != 2 or not array.shape[1]:
        raise ValueError(f"{name} must be a matrix [N, D], got {list(array.shape)}")


def fnv_hash_vec(arr: np.ndarray) -> np.ndarray:
    """The 64-bit FNV-1 hash of each row, a column at a time."""
    _matrix("arr", arr)
    hashes = np.full(len(arr), _FNV_BASIS)
    for column in arr.astype(np.int64).view(np.uint64).T:
        hashes = hashes * _FNV_PRIME ^ column
    return hashes


def ravel_hash_vec(arr: np.ndarray) -> np.ndarray:
    """The row-major index of each row in the box that holds them all."""
    _matrix("arr", arr)
    keys = np.zeros(len(arr), np.uint64)
    for column in (arr - arr.min(0)).astype(np.uint64).T:
        keys = keys * (column.max() + np.uint64(1)) + column
    return keys


def unique_coordinate_map(
    coordinates: torch.Tensor, tensor_stride: StrideType = 1
) -> tuple[torch.Tensor, torch.Tensor]:
    """The first row of each distinct row of integers, and each row's place among those.

    Coordinates are compared as they are, whatever ``tensor_stride`` they have.
    """
    checks.tensor("coordinates", coordinates)
    _matrix("coordinates", coordinates)
    if coordinates.is_floating_point():
        raise TypeError(f"coordinates must be integers, got {coordinates.dtype}")
    rows = checks.to_int32("coordinates", coordinates)
    # The engine takes the first column for a batch index.
    padded = rows if rows.shape[1] > checks.MAX_DIMS else torch.nn.functional.pad(rows, (1, 0))
    sites, inverse = distinct(padded)
    return sampling.first_members(inverse, len(sites.coords)), inverse.long()


def _like(model: Any, values: torch.Tensor) -> Any:
    return values.cpu().numpy() if isinstance(model, np.ndarray) else values


def quantize(coords: Array) -> tuple[Any, ...]:
    """`unique_coordinate_map`, in the container of ``coords``."""
    return tuple(_like(coords, each) for each in unique_coordinate_map(as_tensor("coords", coords)))


def quantize_label(
    coords: Array, labels: Array | Sequence[int], ignore_label: int
) -> tuple[Any, ...]:
    """`quantize`, then each voxel's label, which is ``ignore_label`` where its points disagree."""
    index, inverse = unique_coordinate_map(as_tensor("coords", coords))
    labels = np.asarray(labels) if isinstance(labels, Sequence) else labels
    given = as_tensor("labels", labels).to(index.device)
    if given.numel() != len(inverse):
        raise ValueError(f"labels must be [{len(inverse)}], got {list(given.shape)}")
    given = given.flatten()
    if given.dtype is not torch.int64 and not given.is_floating_point():
        given = given.int()  # so that ignore_label fits
    agreed = given[index]
    agreed[inverse[given != agreed[inverse]]] = ignore_label
    return tuple(_like(coords, each) for each in (index, inverse, agreed))


def _voxels(coordinates: Any, size: Any) -> torch.Tensor:
    """Divides in the container and type that the caller chose, as MinkowskiEngine does."""
    if size is not None:
        sizes = np.asarray(size.cpu() if isinstance(size, torch.Tensor) else size)
        if sizes.shape not in ((), coordinates.shape[1:]) or not (sizes > 0).all():
            raise ValueError(
                f"quantization_size must be one positive number or {coordinates.shape[1]}, "
                f"got {size!r}"
            )
        if not sizes.ndim:
            coordinates = coordinates if size == 1 else coordinates / size
        elif isinstance(coordinates, np.ndarray):
            coordinates = coordinates / sizes
        else:
            coordinates = coordinates / torch.tensor(sizes).float().to(coordinates.device)
    return floor_to_int32("coordinates / quantization_size", as_tensor("coordinates", coordinates))


def sparse_quantize(
    coordinates: Array,
    features: Array | None = None,
    labels: Array | Sequence[int] | None = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Any = "cpu",
) -> Any:
    """Keep the first point of each voxel ``floor(coordinates / quantization_size)``.

    Returns coordinates, features, labels, index and inverse, each only if given or asked for.
    Features keep their container. The rest are torch tensors, unless labels come with numpy
    coordinates. ``return_maps_only`` leaves just the index and, if asked for, the inverse.
    """
    if not isinstance(coordinates, np.ndarray):
        checks.tensor("coordinates", coordinates)
    _matrix("coordinates", coordinates)
    if features is not None and len(features) != len(coordinates):
        raise ValueError(f"there are {len(coordinates)} points, but {len(features)} feature rows")
    voxels: Any = _voxels(coordinates, quantization_size).to(device)
    if labels is None:
        index, inverse = unique_coordinate_map(voxels)
        agreed = []
    else:
        voxels = _like(coordinates, voxels)
        index, inverse, *agreed = quantize_label(voxels, labels, ignore_label)

    results = [index]
    if not return_maps_only:
        results = [voxels[index]]
        if features is not None:
            rows = torch.as_tensor(index)
            on_host = isinstance(features, np.ndarray)
            results.append(features[_like(features, rows) if on_host else rows.to(features.device)])
        results += agreed
        if return_index:
            results.append(index)
    if return_inverse:
        results.append(inverse)
    return results[0] if len(results) == 1 else tuple(results)
