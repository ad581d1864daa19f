"""Features at real coordinates."""

from __future__ import annotations

from typing import Any

import torch

from sparseconv.backends import checks
from sparseconv.functional.pooling import group_matrix
from sparseconv.minkowski._common import StrideType, convert_to_int_list, require
from sparseconv.minkowski._enums import (
    GPUMemoryAllocatorType,
    MinkowskiAlgorithm,
    SparseTensorQuantizationMode,
)
from sparseconv.minkowski._key import CoordinateMapKey
from sparseconv.minkowski._manager import CoordinateManager
from sparseconv.minkowski._sparse_tensor import SparseTensor, in_manager
from sparseconv.minkowski._tensor import (
    REDUCTIONS,
    Tensor,
    arguments,
    check_rows,
    check_stride,
    merge,
)
from sparseconv.tensor import sampling

_Mode = SparseTensorQuantizationMode


class TensorField(Tensor):
    """``features`` [P, C] at ``coordinates`` [P, 1 + D]. It keeps every point, in order."""

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: StrideType = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: SparseTensorQuantizationMode = _Mode.UNWEIGHTED_AVERAGE,
        allocator_type: GPUMemoryAllocatorType | None = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        _check_mode(quantization_mode)
        key = coordinate_field_map_key
        features, coordinates, manager = arguments(
            features, coordinates, key, coordinate_manager, minkowski_algorithm, device
        )
        if coordinates is not None:
            key, self._C = manager.insert_field(coordinates, tensor_stride), coordinates
        assert key is not None
        check_stride(convert_to_int_list(tensor_stride, manager.D), key)
        check_rows(features, manager._field(key).points)
        if not key._of_field:
            key = CoordinateMapKey(*key.get_key())
            key._of_field = True
        if requires_grad is not None:
            features.requires_grad_(requires_grad)
        self._F, self.coordinate_field_map_key, self._manager = features, key, manager
        self.quantization_mode = quantization_mode

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        return self.coordinate_field_map_key

    def _with(self, features: torch.Tensor) -> TensorField:
        key, mode = self.coordinate_field_map_key, self.quantization_mode
        return TensorField(features, None, 1, key, self._manager, mode)

    def _averaging(self) -> TensorField:
        """A twin with the default mode, as MinkowskiEngine's joins and interpolation give."""
        return TensorField(self._F, None, 1, self.coordinate_field_map_key, self._manager)

    def _holding(self, change: Any, dtype: torch.dtype | None) -> TensorField:
        return self if dtype is None else self._with(self._F.to(dtype))

    def sparse(
        self,
        tensor_stride: StrideType = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: SparseTensorQuantizationMode | None = None,
    ) -> SparseTensor:
        """Merge the points by cell: into a new map, or into that of ``coordinate_map_key``."""
        mode = self.quantization_mode if quantization_mode is None else quantization_mode
        _check_mode(mode)
        manager, own, key = self._manager, self.coordinate_field_map_key, coordinate_map_key
        if key is None:
            key, inverse = manager._voxelize(own, tensor_stride)
            if inverse is None:
                return in_manager(self._F.clone(), key, manager)
            cells = group_matrix(inverse, manager.size(key))
        else:
            check_stride(convert_to_int_list(tensor_stride, manager.D), manager._map(key).key)
            cells = manager._membership(own, key)
        return in_manager(merge(self._F, cells, mode), key, manager)

    def splat(self) -> SparseTensor:
        """Spread each point over the 2^D corners of its cell, with multilinear weights."""
        checks.floating("splat", self._F)
        manager, ones = self._manager, (1,) * self._manager.D
        points = manager._as_points(self._C)
        corners = sampling.corners_of(points, ones).flatten(0, 1)
        key, _ = manager._insert(corners, ones, samples=manager._samples(self.coordinate_key))
        matrix = sampling.linear_matrix(manager._grid(key), points)
        return in_manager(matrix._multiply(self._F, transposed=True), key, manager)

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> torch.Tensor:
        """The row of each point's cell in a map, or -1."""
        points = self._manager._field(self.coordinate_field_map_key).points
        return sampling.cell_rows(self._manager._grid(sparse_tensor_map_key), points)


def _check_mode(mode: SparseTensorQuantizationMode) -> None:
    require("quantization_mode", mode, _Mode)
    if mode not in REDUCTIONS:
        raise ValueError(f"a TensorField merges by {[m.name for m in REDUCTIONS]}, got {mode.name}")


def tensor_on(
    features: torch.Tensor, key: CoordinateMapKey, manager: CoordinateManager | None
) -> Tensor:
    """The input of a ``*Function`` that also takes fields."""
    require("a key", key, CoordinateMapKey)
    return (TensorField if key._of_field else SparseTensor)(features, None, 1, key, manager)
