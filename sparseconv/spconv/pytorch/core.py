"""spconv's tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparseconv.backends import checks
from sparseconv.backends.contract import DenseLayout
from sparseconv.backends.torch_internals import is_under_compile
from sparseconv.functional import pointwise
from sparseconv.functional.recording import Deferred, Operand, computed
from sparseconv.geometry.grid import Grid
from sparseconv.spconv._left_out import Member, refuse_fx
from sparseconv.spconv.core import ConvAlgo
from sparseconv.spconv.pytorch._graphs import outside_graph
from sparseconv.spconv.pytorch._keys import IndiceData
from sparseconv.spconv.pytorch._level import RECENT, Level, check_indices, level_of
from sparseconv.tensor import scatter
from sparseconv.tensor.dense import from_dense
from sparseconv.tensor.drop_in import DropInTensor
from sparseconv.tensor.sparse_tensor import SparseTensor, on_grid

__all__ = ["ConvAlgo", "ImplicitGemmIndiceData", "IndiceData", "SparseConvTensor", "expand_nd"]

ImplicitGemmIndiceData = IndiceData
_NO_GRID: Any = None
_UNUSED = torch.empty(0, device="cpu")


@dataclass(init=False, repr=False, eq=False)
class _Fields(DropInTensor):
    indices: Tensor
    spatial_shape: list[int]
    batch_size: int
    grid: Tensor
    voxel_num: Tensor | None
    indice_dict: dict[Any, IndiceData]
    benchmark: bool


class SparseConvTensor(_Fields):
    """``features`` [N, C] at int32 ``indices`` [N, 1 + D], sample first. Rows may share a site.

    Every member can be assigned, and ``indices`` edited in place. Layers check that they fit.
    """

    _values: SparseTensor  # for its care of deferred and checkpointed features, and not its grid
    _indices: Tensor | None  # None where they are those of `_level`
    _level: Any  # or beside `_indices`, one that they may stand for, which this keeps alive
    _shape: list[int]
    thrust_allocator: Any = None
    _timer: Any = None
    int8_scale: Any = None
    is_quantized = False
    q_scale, dequantize = Member(), Member()

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Any,
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        check_indices(indices)
        self.features, self.indices, self.spatial_shape = features, indices, spatial_shape
        if features.ndim != 2:
            raise ValueError(f"features must be [N, C], got {list(features.shape)}")
        self._check_axes(indices.shape[1] - 1)
        self.batch_size = checks.positive("batch_size", batch_size)
        self.grid, self.voxel_num = _UNUSED if grid is None else grid, voxel_num
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.benchmark, self.force_algo = benchmark, force_algo
        self.benchmark_record: dict[Any, Any] = {}

    @property
    def features(self) -> Tensor:
        return self._values.features

    @features.setter
    def features(self, features: Tensor) -> None:
        checks.tensor("features", features)
        self._values = on_grid(features, _NO_GRID)

    _features = features

    @property
    def indices(self) -> Tensor:
        return self._level.lend() if self._indices is None else self._indices

    @indices.setter
    def indices(self, indices: Tensor) -> None:
        self._indices = indices
        self._level = None if torch.compiler.is_compiling() else RECENT.get(id(indices))

    @property
    def spatial_shape(self) -> list[int]:
        return self._shape

    @spatial_shape.setter
    def spatial_shape(self, shape: Any) -> None:
        self._shape = [*map(int, shape.tolist() if isinstance(shape, Tensor) else shape)]

    @property
    def spatial_size(self) -> np.int64:
        return np.int64(math.prod(self._shape))

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"

    def __copy__(self) -> SparseConvTensor:
        return self._with(self._values)

    def __getstate__(self) -> dict[str, Any]:
        held = {"_values": computed(self._values._operand()), "_indices": self.indices}
        return vars(self) | held | {"_level": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.features = state["_values"]

    def replace_feature(self, feature: Tensor) -> SparseConvTensor:
        """Other features, of any number of rows, and the same other members."""
        checks.tensor("features", feature)
        return self._with(on_grid(feature, _NO_GRID))

    def shadow_copy(self) -> SparseConvTensor:
        return self._with(self._values)

    def minus(self) -> SparseConvTensor:
        return self.replace_feature(-self.features)

    def select_by_index(self, valid_indices: Tensor) -> SparseConvTensor:
        """Those rows, with no keys."""
        out = self.replace_feature(self.features[valid_indices])
        out.indices, out.indice_dict = self.indices[valid_indices], {}
        return out

    def find_indice_pair(self, key: Any) -> IndiceData | None:
        return None if key is None else self.indice_dict.get(key)

    def __add__(self, other: SparseConvTensor | Tensor | float) -> SparseConvTensor:
        """The sum by row, whatever the indices."""
        if isinstance(other, SparseConvTensor):
            return self._holding(pointwise.add(self._values._operand(), other._values._operand()))
        if not isinstance(other, Tensor | int | float):
            return NotImplemented
        return self.replace_feature(self.features + other)

    __radd__ = __add__

    def __iadd__(self, other: SparseConvTensor | Tensor | float) -> SparseConvTensor:
        """It leaves the old features alone, which a shortcut or a backward pass may still read."""
        self._values = (self + other)._values
        return self

    @classmethod
    def from_dense(cls, x: Tensor) -> SparseConvTensor:
        """The sites of ``x`` [B, *shape, C] at which some channel is not zero, sorted."""
        checks.tensor("from_dense: x", x)
        if x.ndim < 3:
            raise ValueError(f"from_dense: expected [B, *shape, C], got {list(x.shape)}")
        found = from_dense(x.movedim(-1, 1))
        return cls(found.features, found.coords, x.shape[1:-1], len(x))

    def dense(self, channels_first: bool = True) -> Tensor:
        """Contiguous [B, C, *shape], or [B, *shape, C]. A site keeps the last of its rows."""
        if is_under_compile():
            return outside_graph(SparseConvTensor.dense, self, channels_first)
        level, shape, samples = self._located(), tuple(self._shape), operator.index(self.batch_size)
        feats = self._operand_on("dense", level.grid)
        level.check_inside(shape, samples)
        if level.repeats is not None:
            feats = computed(feats).index_select(0, level.repeats.last)
        origin, stride = (0,) * len(shape), level.grid.stride
        layout = DenseLayout(samples, shape, origin, stride, not channels_first)
        return scatter.to_dense(feats, level.sites, layout)

    def _outline(self, numbers: Mapping[Any, int]) -> Any:
        """The first layer on plain features looks at the indices, and a replay calls that one."""
        feats, level = self._operand(), self._level
        if isinstance(feats, Deferred):
            is_located = self._indices is None and level.is_unedited()
            if not is_located or level.grid._store is not feats.grid._store:  # type: ignore[attr-defined]
                return None
        records = self.indice_dict.items()
        return len(self._shape), [
            (key, each._outline(numbers, self._shape)) for key, each in records
        ]

    def _input_grid(self) -> Grid:
        return self._located().grid

    def _place(self) -> Hashable:
        indices = self._level.indices if self._indices is None else self._indices
        sites = self._level if indices is None else id(indices)
        return sites, tuple(self._shape), tuple(self.indice_dict.items())

    def _operand(self) -> Operand:
        return self._values._operand()

    def _with(self, values: SparseTensor) -> SparseConvTensor:
        out = object.__new__(SparseConvTensor)
        out.__dict__ = self.__dict__.copy()
        out._values, out._shape = values, self._shape.copy()
        return out

    def _holding(self, feats: Operand) -> SparseConvTensor:
        return self._with(on_grid(feats, _NO_GRID))

    def _members_for(self, features: Any) -> dict[str, Any]:
        return {"_values": on_grid(features, _NO_GRID), "_shape": self._shape.copy()}

    def _check_axes(self, dims: int) -> None:
        if len(self._shape) != dims:
            raise ValueError(
                f"indices have {dims} spatial axes, but spatial_shape is {self._shape}"
            )

    def _located(self) -> Level:
        """The level of the indices as they are now."""
        level = self._level
        if self._indices is not None or not level.is_unedited():
            indices = self.indices
            level = self._level = level_of(indices, tuple(self._shape))
            self._indices = None if level.indices is indices else indices
        self._check_axes(len(level.grid._stride))
        return level

    def _matrix(self, op: str) -> Operand:
        feats = self._values._operand()
        if not isinstance(feats, Deferred) and feats.ndim != 2:
            raise ValueError(f"{op}: features must be [N, C], got {list(feats.shape)}")
        return feats

    def _operand_on(self, op: str, grid: Grid) -> Operand:
        return fitting(op, self._matrix(op), grid)


def fitting(op: str, feats: Operand, grid: Grid) -> Operand:
    """A matrix, once it is seen to have the rows of ``grid``."""
    if isinstance(feats, Deferred):
        if feats.grid._store is grid._store:  # type: ignore[attr-defined]
            return feats
        feats = feats.computed()
    coords = grid._sites.coords
    if feats.shape[0] != coords.shape[0]:
        raise ValueError(
            f"{op}: features have {len(feats)} rows, but the indices, or the record under the "
            f"layer's key, have {len(coords)}"
        )
    checks.same_device(op, "features are", feats, "indices are", coords)
    return feats


def require_tensor(op: str, x: object) -> None:
    if not isinstance(x, SparseConvTensor):
        refuse_fx(x)
        raise TypeError(f"{op}: expected a SparseConvTensor, got {type(x).__name__}")


def expand_nd(ndim: int, val: Any, name: str = "val", least: int = 0) -> list[int]:
    """An integer for each axis, from one, or from a sequence or an array of them."""
    val = val.tolist() if isinstance(val, np.ndarray | Tensor) else val
    return list(checks.per_axis(name, val, ndim, least))
