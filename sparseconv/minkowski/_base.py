"""What sparse tensors and fields have in common."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch

from sparseconv.backends import checks
from sparseconv.blas._matrix import SparseMatrix
from sparseconv.minkowski._common import require
from sparseconv.minkowski._enums import MinkowskiAlgorithm, SparseTensorQuantizationMode
from sparseconv.minkowski._key import CoordinateMapKey
from sparseconv.minkowski._manager import CoordinateManager, manager_for
from sparseconv.tensor import sampling
from sparseconv.tensor.drop_in import DropInTensor

Self = TypeVar("Self", bound="Tensor")
Binary = Callable[[torch.Tensor, Any], torch.Tensor]

REDUCTIONS = {
    SparseTensorQuantizationMode.RANDOM_SUBSAMPLE: "first",
    SparseTensorQuantizationMode.UNWEIGHTED_AVERAGE: "mean",
    SparseTensorQuantizationMode.UNWEIGHTED_SUM: "sum",
    SparseTensorQuantizationMode.MAX_POOL: "max",
}


class MismatchError(ValueError, AssertionError):
    """Operands with different managers or keys. Code for MinkowskiEngine catches its assertion."""


@dataclass(init=False, repr=False, eq=False)
class _Fields(DropInTensor):
    coordinate_manager: CoordinateManager
    quantization_mode: SparseTensorQuantizationMode


class Tensor(_Fields):
    """Features [N, C] at coordinates that a manager holds."""

    _manager: CoordinateManager
    _F: torch.Tensor
    quantization_mode = SparseTensorQuantizationMode.RANDOM_SUBSAMPLE

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        raise NotImplementedError

    def _with(self: Self, features: torch.Tensor) -> Self:
        """Other features at the same coordinates."""
        raise NotImplementedError

    @property
    def coordinate_manager(self) -> CoordinateManager:
        return self._manager

    @coordinate_manager.setter
    def coordinate_manager(self, manager: CoordinateManager) -> None:
        self._move(self.coordinate_key, manager)

    def _move(self, key: CoordinateMapKey, manager: CoordinateManager) -> None:
        """Put these features at the coordinates that ``manager`` has under ``key``."""
        check_rows(self._F, manager._rows(key))
        self._manager = manager

    @property
    def tensor_stride(self) -> list[int]:
        return self.coordinate_key.get_tensor_stride()

    # Made in inference mode, the two cached tensors could not be used in training afterwards.
    @cached_property
    @torch.inference_mode(False)
    def _C(self) -> torch.Tensor:
        """A copy, since users write to it."""
        return self._manager._rows(self.coordinate_key).clone()

    @property
    def coordinates(self) -> torch.Tensor:
        return self._C

    @property
    def features(self) -> torch.Tensor:
        return self._F

    @features.setter
    def features(self, features: torch.Tensor) -> None:
        self._F = self._with(features)._F

    @property
    def dimension(self) -> int:
        return self._manager.D

    C, F, D, _D = coordinates, features, dimension, dimension

    @cached_property
    @torch.inference_mode(False)
    def _batchwise_row_indices(self) -> list[torch.Tensor]:
        manager, key = self._manager, self.coordinate_key
        return manager._by_sample(manager._rows(key), manager._samples(key))[1]

    @property
    def decomposition_permutations(self) -> list[torch.Tensor]:
        """The rows of each batch index from 0 to the largest, in rising order."""
        return self._batchwise_row_indices

    _sorted_batchwise_row_indices = decomposition_permutations

    @property
    def decomposed_coordinates(self) -> list[torch.Tensor]:
        return [self._C[rows, 1:] for rows in self._batchwise_row_indices]

    @property
    def decomposed_features(self) -> list[torch.Tensor]:
        return [self._F[rows] for rows in self._batchwise_row_indices]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        return self.decomposed_coordinates, self.decomposed_features

    def coordinates_at(self, batch_index: int) -> torch.Tensor:
        return self._C[self._batchwise_row_indices[batch_index], 1:]

    def features_at(self, batch_index: int) -> torch.Tensor:
        return self._F[self._batchwise_row_indices[batch_index]]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    @property
    def requires_grad(self) -> bool:
        return self._F.requires_grad

    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        self._F.requires_grad_(requires_grad)
        return self

    def float(self: Self) -> Self:
        """Like `double` and `detach`, it changes this tensor, as in MinkowskiEngine."""
        self._F = self._F.float()
        return self

    def double(self: Self) -> Self:
        self._F = self._F.double()
        return self

    def detach(self: Self) -> Self:
        self._F = self._F.detach()
        return self

    def __len__(self) -> int:
        return len(self._F)

    def size(self) -> torch.Size:
        return self._F.shape

    shape = property(size)

    @property
    def device(self) -> torch.device:
        return self._F.device

    @property
    def dtype(self) -> torch.dtype:
        return self._F.dtype

    def get_device(self) -> int:
        return self._F.get_device()

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(\n  coordinates={self._C}\n  features={self._F}\n"
            f"  {self.coordinate_key}\n  spatial dimension={self._manager.D})"
        )

    def _shares_key(self, op: str, other: Tensor) -> bool:
        """Raises unless the two are of one kind and share a manager."""
        require(f"{op}: each operand", other, Tensor)
        mine, theirs = self.coordinate_key, other.coordinate_key
        if mine._of_field != theirs._of_field:
            raise TypeError(
                f"{op}: the operands are a {type(self).__name__} and a {type(other).__name__}"
            )
        if self._manager is not other._manager:
            raise MismatchError(
                f"{op}: the operands must share a coordinate manager; give the second one "
                "coordinate_manager=first.coordinate_manager"
            )
        return mine._name == theirs._name

    def _require_key(self, op: str, other: Tensor) -> None:
        if not self._shares_key(op, other):
            raise MismatchError(
                f"{op}: the operands must have the same key, "
                f"got {self.coordinate_key} and {other.coordinate_key}"
            )

    def _binary(self: Self, name: str, op: Binary, other: Any) -> Self:
        if isinstance(other, Tensor):
            self._require_key(name, other)
            other = other._F
        return self._with(op(self._F, other))

    def _in_place(self: Self, name: str, op: Binary, other: Any) -> Self:
        if isinstance(other, Tensor):
            self._require_key(name, other)
            other = other._F
        op(self._F, other)
        return self

    def __add__(self: Self, other: Any) -> Self:
        return self._binary("+", operator.add, other)

    def __sub__(self: Self, other: Any) -> Self:
        return self._binary("-", operator.sub, other)

    def __mul__(self: Self, other: Any) -> Self:
        return self._binary("*", operator.mul, other)

    def __truediv__(self: Self, other: Any) -> Self:
        return self._binary("/", operator.truediv, other)

    def __pow__(self: Self, power: Any) -> Self:
        return self._with(self._F**power)

    def __iadd__(self: Self, other: Any) -> Self:
        return self._in_place("+=", operator.iadd, other)

    def __isub__(self: Self, other: Any) -> Self:
        return self._in_place("-=", operator.isub, other)

    def __imul__(self: Self, other: Any) -> Self:
        return self._in_place("*=", operator.imul, other)


def arguments(
    features: torch.Tensor,
    coordinates: torch.Tensor | None,
    key: CoordinateMapKey | None,
    manager: CoordinateManager | None,
    algorithm: MinkowskiAlgorithm | None,
    device: Any,
) -> tuple[torch.Tensor, torch.Tensor | None, CoordinateManager]:
    """A constructor's features and coordinates, checked and on ``device``, and its manager."""
    checks.tensor("features", features)
    if (coordinates is None) == (key is None) or (key is not None and manager is None):
        raise ValueError("expected either coordinates, or a key and its coordinate_manager")
    features = features if device is None else features.to(device)
    if coordinates is not None:
        checks.tensor("coordinates", coordinates)
        coordinates = coordinates if device is None else coordinates.to(device)
        check_rows(features, coordinates)
        manager = manager_for(coordinates, algorithm) if manager is None else manager
    require("coordinate_manager", manager, CoordinateManager)
    assert manager is not None
    return features, coordinates, manager


def check_stride(stride: list[int], key: CoordinateMapKey) -> None:
    """Beside a key, ``tensor_stride`` must be the key's, or its default of one."""
    if set(stride) != {1} and stride != key.get_tensor_stride():
        raise ValueError(f"tensor_stride is {stride}, but the map is {key}")


def check_rows(features: torch.Tensor, coordinates: torch.Tensor) -> None:
    checks.tensor("features", features)
    if features.ndim != 2 or features.shape[:1] != coordinates.shape[:1]:
        raise ValueError(
            f"features must be a matrix with a row for each of the coordinates "
            f"{list(coordinates.shape)}, got {list(features.shape)}"
        )
    checks.same_device("features", "they are", features, "coordinates are", coordinates)


def merge(
    features: torch.Tensor, matrix: SparseMatrix, mode: SparseTensorQuantizationMode
) -> torch.Tensor:
    """One row for each voxel, from those that ``matrix`` puts in it."""
    if mode not in REDUCTIONS:
        modes = ", ".join(each.name for each in REDUCTIONS)
        raise ValueError(f"to merge rows, quantization_mode must be one of {modes}; got {mode!r}")
    if REDUCTIONS[mode] != "first":
        checks.floating(mode.name, features)
    return sampling.merge_rows(features, matrix, REDUCTIONS[mode])
