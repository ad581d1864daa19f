"""A native sparse tensor under a key, and features at real coordinates. Each makes the other."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from sparseconv.backends import checks
from sparseconv.backends.contract import Sites
from sparseconv.functional import pointwise
from sparseconv.functional.pooling import group_matrix
from sparseconv.functional.recording import Operand
from sparseconv.geometry.grid import Grid
from sparseconv.minkowski import _dense
from sparseconv.minkowski._base import (
    REDUCTIONS,
    Binary,
    Tensor,
    arguments,
    check_rows,
    check_stride,
    merge,
)
from sparseconv.minkowski._common import StrideType, convert_to_int_list, require
from sparseconv.minkowski._enums import (
    GPUMemoryAllocatorType,
    MinkowskiAlgorithm,
    SparseTensorQuantizationMode,
)
from sparseconv.minkowski._key import CoordinateMapKey
from sparseconv.minkowski._manager import CoordinateManager
from sparseconv.tensor import sampling
from sparseconv.tensor import sparse_tensor as native

_Mode = SparseTensorQuantizationMode


class _MovesTensor:
    """For the key, which is then read as a plain attribute is."""

    def __set__(self, tensor: SparseTensor, key: CoordinateMapKey) -> None:
        tensor._move(key, tensor._manager)


@dataclass(init=False, repr=False, eq=False)
class SparseTensor(Tensor):
    """``features`` [N, C] at ``coordinates`` [N, 1 + D], or on a manager's map.

    Real coordinates are floored. Rows that share a voxel merge by ``quantization_mode``, in the
    place of the first. ``allocator_type`` and ``minkowski_algorithm`` are hints, with no effect.
    """

    coordinate_map_key: CoordinateMapKey = _MovesTensor()  # type: ignore[assignment]
    _inverse = None  # each given row's voxel, unless no rows were merged

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: StrideType = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: SparseTensorQuantizationMode = _Mode.RANDOM_SUBSAMPLE,
        allocator_type: GPUMemoryAllocatorType | None = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        require("quantization_mode", quantization_mode, _Mode)
        if quantization_mode == _Mode.SPLAT_LINEAR_INTERPOLATION:
            raise ValueError("a SparseTensor cannot splat; use TensorField.splat")
        key = coordinate_map_key
        features, coordinates, manager = arguments(
            features, coordinates, key, coordinate_manager, minkowski_algorithm, device
        )
        stride = convert_to_int_list(tensor_stride, manager.D)
        if coordinates is not None:
            key, self._inverse = manager._insert(coordinates, stride)
            if self._inverse is not None:
                groups = group_matrix(self._inverse, manager.size(key))
                features = merge(features, groups, quantization_mode)
            elif quantization_mode != _Mode.NO_QUANTIZATION:
                features = features.clone()  # in-place layers must not reach the caller's
        assert key is not None
        self._x = native.SparseTensor(features, manager._grid(key))
        check_stride(stride, key)
        if requires_grad is not None:
            features.requires_grad_(requires_grad)
        vars(self).update(coordinate_map_key=manager._map(key).key, _manager=manager)
        self.quantization_mode = quantization_mode

    @property
    def _F(self) -> torch.Tensor:
        return self._x.features

    @_F.setter
    def _F(self, features: torch.Tensor) -> None:
        self._x = self._x.with_features(features)

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        return self.coordinate_map_key

    @cached_property
    def _indices(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._manager._with_indices(self.coordinate_map_key, self._inverse)[1]

    @cached_property
    def unique_index(self) -> torch.Tensor:
        """The first of the constructor's rows in each voxel."""
        return self._indices[0]

    @cached_property
    def inverse_mapping(self) -> torch.Tensor:
        """The voxel of each of the constructor's rows."""
        return self._indices[1]

    def _with(self, features: torch.Tensor) -> SparseTensor:
        return on_map(self._x.with_features(features), self.coordinate_map_key, self._manager)

    def _move(self, key: CoordinateMapKey, manager: CoordinateManager) -> None:
        found = manager._map(key)
        if found.grid is not self._x._grid:
            check_rows(self._F, found.grid.coords)
            self._x = native.on_grid(self._x._operand(), found.grid)
            for derived in ("_C", "_batchwise_row_indices", "_indices", "_inverse"):
                vars(self).pop(derived, None)
        vars(self).update(coordinate_map_key=found.key, _manager=manager)

    def _outline(self, numbers: Mapping[Any, int]) -> Any:
        return self._x._outline(numbers)

    def _input_grid(self) -> Grid:
        return self._x._grid

    def _place(self) -> Hashable:
        return self._x._grid, self.coordinate_map_key._name, id(self._manager)

    def _operand(self) -> Operand:
        return self._x._operand()

    def _holding(self, feats: Operand) -> SparseTensor:
        """`_with`, for features that are known to fit."""
        return on_map(native.on_grid(feats, self._x._grid), self.coordinate_map_key, self._manager)

    def _members_for(self, features: Any) -> dict[str, Any]:
        return {"_x": native.on_grid(features, self._x._grid)}

    def __add__(self, other: Any) -> SparseTensor:
        if isinstance(other, SparseTensor) and self._shares_key("+", other):
            return self._holding(pointwise.add(self._x._operand(), other._x._operand()))
        return super().__add__(other)

    def __iadd__(self, other: Any) -> SparseTensor:
        if not isinstance(other, SparseTensor):
            return super().__iadd__(other)
        self._require_key("+=", other)
        pointwise.add(self._x._operand(), other._x._operand(), in_place=True)
        return self

    def _binary(self, name: str, op: Binary, other: Any) -> SparseTensor:
        if not isinstance(other, Tensor) or self._shares_key(name, other):
            return super()._binary(name, op, other)
        manager, left, right = self._manager, self._F, other._F
        if right.shape[1] not in (1, left.shape[1]):
            raise ValueError(
                f"{name}: the operands have {left.shape[1]} and {right.shape[1]} channels"
            )
        key, rows = manager._union([self.coordinate_map_key, other.coordinate_key])
        grid = manager._grid(key)
        # Where there is no divisor, MinkowskiEngine keeps the dividend.
        right = native.placed(right, rows[1], grid, fill=int(name == "/"))
        return in_manager(op(native.placed(left, rows[0], grid), right), key, manager)

    def _as_edited(self) -> native.SparseTensor:
        """The features at `C`, which users shift in place before they make a tensor dense."""
        if "_C" not in vars(self):
            return self._x
        grid = Grid._of(Sites(self._C.int()), self._x.stride, self._x.batch_size)
        return native.on_grid(self._F, grid)

    def dense(
        self,
        shape: torch.Size | None = None,
        min_coordinate: torch.Tensor | int | None = None,
        contract_stride: bool = True,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The tensor [B, C, ...], the least coordinate [1, D] and the tensor stride [D].

        Voxel p goes to ``(p - min_coordinate) / stride``, undivided without ``contract_stride``.
        With no ``min_coordinate`` nothing is shifted.
        """
        return _dense.dense(self._as_edited(), shape, min_coordinate, contract_stride)

    def sparse(
        self,
        min_coords: torch.Tensor | None = None,
        max_coords: torch.Tensor | None = None,
        contract_coords: bool = True,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A torch COO tensor [B, ..., C], its least coordinate [1, D] and the tensor stride."""
        return _dense.coo(self._as_edited(), min_coords, max_coords, contract_coords)

    def features_at_coordinates(self, query_coordinates: torch.Tensor) -> torch.Tensor:
        """The features [P, C], interpolated multilinearly at real coordinates [P, 1 + D]."""
        points = self._manager._as_points(query_coordinates)
        checks.floating("interpolation", self._F)
        return sampling.linear_matrix(self._x.grid, points)._multiply(self._F)

    def interpolate(self, X: TensorField) -> TensorField:
        require("interpolate: X", X, TensorField)
        return X._with(self.features_at_coordinates(X._C))._averaging()

    def slice(self, X: Tensor) -> TensorField:
        """For each point of a field, the features of its cell, or zeros if that was pruned.

        A sparse tensor ``X`` stands for the rows that it was made from.
        """
        require("slice: X", X, Tensor)
        if isinstance(X, SparseTensor):
            self._require_key("slice", X)
            rows, mode = X.inverse_mapping, self.quantization_mode
            mode = mode if mode in REDUCTIONS else _Mode.UNWEIGHTED_AVERAGE
            features = sampling.copy_rows(self._F, group_matrix(rows, len(self)))
            return TensorField(features, self._C[rows], 1, None, self._manager, mode)
        if X._manager is not self._manager:
            raise ValueError("slice: the tensor and the field must share a coordinate manager")
        cells = self._manager._membership(X.coordinate_key, self.coordinate_map_key)
        return X._with(sampling.copy_rows(self._F, cells))  # type: ignore[return-value]

    def cat_slice(self, X: Tensor) -> TensorField:
        """`slice`, followed by the channels of ``X``."""
        sliced, own = self.slice(X), X.slice(X) if isinstance(X, SparseTensor) else X
        return sliced._with(torch.cat([sliced._F, own._F], 1))


@dataclass(init=False, repr=False, eq=False)
class TensorField(Tensor):
    """``features`` [P, C] at ``coordinates`` [P, 1 + D]. It keeps every point, in order."""

    coordinate_field_map_key: CoordinateMapKey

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

    def _members_for(self, features: Any) -> dict[str, Any]:
        return {"_F": features}

    def _averaging(self) -> TensorField:
        """A twin with the default mode, as MinkowskiEngine's joins and interpolation give."""
        return TensorField(self._F, None, 1, self.coordinate_field_map_key, self._manager)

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


def on_map(
    x: native.SparseTensor, key: CoordinateMapKey, manager: CoordinateManager
) -> SparseTensor:
    """A tensor from one that is known to have the map's rows. It does not look inside ``x``."""
    tensor = object.__new__(SparseTensor)
    tensor.__dict__ = {"_x": x, "coordinate_map_key": key, "_manager": manager}
    return tensor


def in_manager(
    features: torch.Tensor, key: CoordinateMapKey, manager: CoordinateManager
) -> SparseTensor:
    return on_map(native.on_grid(features, manager._grid(key)), key, manager)


def _get_coordinate_map_key(
    input: SparseTensor,
    coordinates: torch.Tensor | CoordinateMapKey | SparseTensor | None = None,
    tensor_stride: StrideType = 1,
    expand_coordinates: bool = False,
) -> CoordinateMapKey:
    """The output key for a ``*Function``. Private in MinkowskiEngine, but users' layers call it."""
    if coordinates is None or expand_coordinates:
        return CoordinateMapKey(1 + input.D)
    if isinstance(coordinates, torch.Tensor):
        return input._manager._insert(coordinates, convert_to_int_list(tensor_stride, input.D))[0]
    return coordinates.coordinate_map_key if isinstance(coordinates, SparseTensor) else coordinates


def from_arguments(
    features: torch.Tensor, key: CoordinateMapKey, manager: CoordinateManager | None
) -> SparseTensor:
    """The input of a ``*Function``."""
    return SparseTensor(features, coordinate_map_key=key, coordinate_manager=manager)
