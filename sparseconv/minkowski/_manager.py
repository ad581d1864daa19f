"""The coordinate manager's public methods, and the one that tensors may share."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends import checks
from sparseconv.backends.float64 import widened
from sparseconv.backends.torch_internals import to_list
from sparseconv.minkowski._common import StrideType, convert_to_int_list, require
from sparseconv.minkowski._enums import (
    CoordinateMapType,
    GPUMemoryAllocatorType,
    MinkowskiAlgorithm,
    RegionType,
    SparseTensorOperationMode,
)
from sparseconv.minkowski._kernel import KernelGenerator
from sparseconv.minkowski._key import CoordinateMapKey, Name
from sparseconv.minkowski._maps import Field, Maps, Samples
from sparseconv.tensor import sampling

_EXACT = 2**24  # float32 holds every integer up to this
KeyOrStride = CoordinateMapKey | StrideType
Inserted = tuple[CoordinateMapKey, tuple[Tensor, Tensor]]


class CoordinateManager(Maps):
    """Holds the maps of related tensors, each under a tensor stride and a label.

    It is on the device of its first coordinates, which must be of ``coordinate_map_type`` if that
    is given. The other arguments are hints, with no effect.
    """

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: CoordinateMapType | None = None,
        allocator_type: GPUMemoryAllocatorType | None = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
    ) -> None:
        if not 1 <= D <= checks.MAX_DIMS:
            raise ValueError(f"expected 1 to {checks.MAX_DIMS} spatial axes, got D = {D}")
        super().__init__(D)
        self.minkowski_algorithm = minkowski_algorithm or MinkowskiAlgorithm.DEFAULT
        self._map_type = coordinate_map_type
        self._voxelized: dict[Name, list[CoordinateMapKey]] = {}

    def _check(self, coords: Tensor) -> None:
        super()._check(coords)
        wanted = self._map_type
        if wanted is not None and coords.is_cuda != (wanted == CoordinateMapType.CUDA):
            raise ValueError(
                f"the manager is for {wanted.name}, but coordinates are on {coords.device}"
            )

    def _as_points(self, coords: Tensor) -> Tensor:
        """Checked, with a real batch index rounded to the nearest, since users scale whole rows."""
        self._check(coords)
        if not coords.is_floating_point():
            return coords
        points = coords.detach().clone()
        points[:, 0] = (widened(points[:, 0]) + 0.5).floor().to(points.dtype).to(points.device)
        return points

    def _get_coordinate_map_key(self, key: KeyOrStride, names: Any = None) -> CoordinateMapKey:
        """``key``, or the first key at a tensor stride."""
        if isinstance(key, CoordinateMapKey):
            return key
        names = self._maps if names is None else names
        if keys := self._keys_at(key, names):
            return keys[0]
        raise ValueError(f"no map has tensor stride {key}, only {[name[0] for name in names]}")

    def _keys_at(self, tensor_stride: StrideType, names: Any = None) -> list[CoordinateMapKey]:
        """The unlabelled one comes first."""
        stride = tuple(convert_to_int_list(tensor_stride, self.D))
        labels = [label for at, label in (self._maps if names is None else names) if at == stride]
        return [CoordinateMapKey(stride, label) for label in sorted(labels, key=bool)]

    @property
    def _manager(self) -> SimpleNamespace:
        """The one method of MinkowskiEngine's C++ manager that its Python one does not offer."""
        return SimpleNamespace(get_coordinate_map_keys=self._keys_at)

    def _with_indices(self, key: CoordinateMapKey, inverse: Tensor | None) -> Inserted:
        grid = self._grid(key)
        if inverse is None:
            rows = torch.arange(len(grid), device=grid.device)
            return key, (rows, rows.clone())
        return key, (sampling.first_members(inverse, len(grid)), inverse)

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: StrideType = 1, string_id: str = ""
    ) -> Inserted:
        """A new map's key, each site's first row in ``coordinates``, and each row's site."""
        stride = convert_to_int_list(tensor_stride, self.D)
        return self._with_indices(*self._insert(coordinates, stride, string_id))

    def insert_field(
        self, coordinates: Tensor, tensor_stride: StrideType, string_id: str = ""
    ) -> CoordinateMapKey:
        coordinates = self._as_points(coordinates)
        wide = coordinates.dtype is torch.float64 or (
            not coordinates.is_floating_point() and (coordinates.long().abs() > _EXACT).any()
        )
        # Never the caller's tensor: `_as_points` copied real ones, and this converts integers.
        points = coordinates.to(torch.float64 if wide else torch.float32)
        key = self._unused_key(convert_to_int_list(tensor_stride, self.D), string_id, self._fields)
        key._of_field = True
        self._fields[key._name] = Field(points, Samples(points))
        return key

    def _voxelize(
        self, field_key: CoordinateMapKey, stride: StrideType, label: str = ""
    ) -> tuple[CoordinateMapKey, Tensor | None]:
        field = self._field(field_key)
        steps = checks.per_axis("tensor_stride", convert_to_int_list(stride, self.D), self.D)
        cells = sampling.cells_of(field.points, steps)
        key, inverse = self._insert(cells, steps, label, field.samples)
        self._voxelized.setdefault(field_key._name, []).append(key)
        return key, inverse

    def field_to_sparse_insert_and_map(
        self,
        field_map_key: CoordinateMapKey,
        sparse_tensor_stride: StrideType,
        sparse_tensor_string_id: str = "",
    ) -> Inserted:
        """`insert_and_map` for the cells of a field's points."""
        made = self._voxelize(field_map_key, sparse_tensor_stride, sparse_tensor_string_id)
        return self._with_indices(*made)

    def field_to_sparse_keys(self, field_map_key: CoordinateMapKey) -> list[CoordinateMapKey]:
        return list(self._voxelized.get(field_map_key._name, ()))

    def exists_field_to_sparse(
        self, field_map_key: CoordinateMapKey, sparse_map_key: CoordinateMapKey
    ) -> bool:
        return sparse_map_key in self.field_to_sparse_keys(field_map_key)

    def get_field_to_sparse_map(
        self, field_map_key: CoordinateMapKey, sparse_map_key: CoordinateMapKey
    ) -> tuple[Tensor, Tensor]:
        """The indices that `field_to_sparse_insert_and_map` returned."""
        if not self.exists_field_to_sparse(field_map_key, sparse_map_key):
            raise ValueError(f"{sparse_map_key} was not made from the field {field_map_key}")
        sites, _ = self.field_to_sparse_map(field_map_key, sparse_map_key)
        return self._with_indices(sparse_map_key, sites)[1]

    def field_to_sparse_map(
        self, field_map_key: CoordinateMapKey, sparse_map_key: CoordinateMapKey
    ) -> tuple[Tensor, Tensor]:
        """The site and the row of each point that lies in a cell of the map."""
        return self._in_cells(self._field(field_map_key).points, sparse_map_key)[::-1]

    def stride_map(
        self, in_key: CoordinateMapKey, stride_key: CoordinateMapKey
    ) -> tuple[Tensor, Tensor]:
        """Rows of the finer map, and the rows of the cells that hold them."""
        return self._in_cells(self._grid(in_key).coords, stride_key)

    def _in_cells(self, points: Tensor, key: CoordinateMapKey) -> tuple[Tensor, Tensor]:
        cells = sampling.cell_rows(self._grid(key), points)
        rows = torch.nonzero(cells >= 0)[:, 0]
        return rows, cells[rows]

    def stride(
        self, coordinate_map_key: CoordinateMapKey, stride: StrideType, string_id: str = ""
    ) -> CoordinateMapKey:
        factor = checks.per_axis("stride", convert_to_int_list(stride, self.D), self.D)
        if max(factor) == 1 and not string_id:
            return self._map(coordinate_map_key).key
        return self._strided(coordinate_map_key, factor, string_id)

    def origin(self) -> CoordinateMapKey:
        """The map with one site for each sample of the first coordinates."""
        samples = self._first_samples()
        if samples is None:
            raise ValueError("origin: the coordinate manager has no coordinates yet")
        return self._origin(samples)

    origin_field = origin

    def number_of_unique_batch_indices(self) -> int:
        return self.size(self.origin())

    def origin_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        """The batch indices in use, and the rows of each index from 0 to the largest."""
        return self._by_sample(self._grid(key).coords, self._map(key).samples)

    def origin_field_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        field = self._field(key)
        return self._by_sample(field.points, field.samples)

    def _by_sample(self, coords: Tensor, samples: Samples) -> tuple[Tensor, list[Tensor]]:
        origins, batch = self._grid(self._origin(samples)), coords[:, 0].long()
        counts = to_list(batch.bincount(minlength=origins.batch_size))
        rows = list(batch.argsort(stable=True).split(counts)) if counts else []
        return origins.coords[:, 0].long(), rows

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        return len(self._rows(coordinate_map_key))

    def get_coordinates(self, coords_key_or_tensor_strides: KeyOrStride) -> Tensor:
        """A copy, int32 [N, 1 + D]."""
        return self._grid(self._get_coordinate_map_key(coords_key_or_tensor_strides)).coords.clone()

    def get_coordinate_field(self, coords_key_or_tensor_strides: KeyOrStride) -> Tensor:
        return self._field(
            self._get_coordinate_map_key(coords_key_or_tensor_strides, self._fields)
        ).points.clone()

    def get_unique_coordinate_map_key(self, tensor_stride: StrideType) -> tuple[list[int], str]:
        """A tensor stride and a label that no map has."""
        return self._unused_key(convert_to_int_list(tensor_stride, self.D), "map").get_key()

    def kernel_map(
        self,
        in_key: KeyOrStride,
        out_key: KeyOrStride,
        stride: StrideType = 1,
        kernel_size: StrideType = 3,
        dilation: StrideType = 1,
        region_type: RegionType | int = RegionType.HYPER_CUBE,
        region_offset: Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """For each offset that has any, its input rows over its output rows: int32 [2, n]."""
        keys = self._get_coordinate_map_key(in_key), self._get_coordinate_map_key(out_key)
        region = RegionType(region_type), region_offset
        generator = KernelGenerator(kernel_size, stride, dilation, False, *region, dimension=self.D)
        if is_pool and generator._pools_cells:
            order = -1 if is_transpose else 1
            return {0: torch.stack(self.stride_map(*keys[::order])[::order]).int()}
        links = generator._geometries[is_transpose].kernel_map(*map(self._grid, keys)).links
        pairs = {}
        for k, sources in enumerate(links.table.flip(0) if links.mirrored else links.table):
            targets = torch.nonzero(sources >= 0)[:, 0]
            if len(targets):
                pairs[k] = torch.stack([sources[targets], targets.int()])
        return pairs

    get_kernel_map = kernel_map

    def union_map(
        self, in_keys: Sequence[CoordinateMapKey], out_key: CoordinateMapKey
    ) -> list[Tensor]:
        """Sets ``out_key`` to the union. Gives each input's rows over their rows there: [2, N]."""
        key, places = self._union(in_keys)
        self._report(out_key, key)
        return [torch.stack([torch.arange(len(to), device=to.device), to]) for to in places]

    def interpolation_map_weight(
        self, key: CoordinateMapKey, samples: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Site, row of ``samples`` and weight, for each corner that the map has."""
        sites, points, weights = sampling.linear_weights(self._grid(key), self._as_points(samples))
        dtype = samples.dtype if samples.is_floating_point() else torch.float32
        return sites.int(), points.int(), weights.to(dtype)

    def __repr__(self) -> str:
        maps = ", ".join(
            f"{list(name[0])}:{name[1]} {len(self._grid(entry.key))} sites"
            for name, entry in self._maps.items()
        )
        return f"CoordinateManager(D={self.D}, maps=[{maps}], fields={len(self._fields)})"


class CoordsManager:
    """The name in MinkowskiEngine 0.4, which 0.5 refuses too."""

    def __init__(*args: Any, **kwargs: Any) -> None:
        raise DeprecationWarning("CoordsManager is now CoordinateManager")


_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_shared: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    """Whether new tensors share a manager. That one keeps every map until it is cleared."""
    global _mode
    require("operation_mode", operation_mode, SparseTensorOperationMode)
    _mode = operation_mode


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _mode


def global_coordinate_manager() -> CoordinateManager | None:
    return _shared


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    global _shared
    _shared = coordinate_manager


def clear_global_coordinate_manager() -> None:
    set_global_coordinate_manager(None)


def manager_for(coordinates: Tensor, algorithm: MinkowskiAlgorithm | None) -> CoordinateManager:
    """The manager of a tensor that was given none."""
    checks.tensor("coordinates", coordinates)
    if coordinates.ndim != 2:
        raise ValueError(f"coordinates must be [N, 1 + D], got {list(coordinates.shape)}")
    sharing = _mode == SparseTensorOperationMode.SHARE_COORDINATE_MANAGER
    if sharing and _shared is not None:
        return _shared
    manager = CoordinateManager(coordinates.shape[1] - 1, minkowski_algorithm=algorithm)
    if sharing:
        set_global_coordinate_manager(manager)
    return manager
