"""MinkowskiEngine's rules for which sites a layer's output has, over the engine's grids."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends import checks
from sparseconv.backends.contract import Sites
from sparseconv.backends.float64 import floor_to_int32
from sparseconv.blas._matrix import SparseMatrix
from sparseconv.geometry.grid import Grid, united
from sparseconv.geometry.layer import Geometry
from sparseconv.geometry.unknown import UnknownCoords
from sparseconv.minkowski._common import require
from sparseconv.minkowski._kernel import KernelGenerator
from sparseconv.minkowski._key import CoordinateMapKey, Name
from sparseconv.tensor import sampling


@dataclass(eq=False)
class Samples:
    """The samples of some input, shared by all that derives from it.

    A sample that pruning has emptied thus keeps its row in global pooling.
    """

    coords: Tensor
    origin: CoordinateMapKey | None = None


@dataclass(eq=False)
class Map:
    key: CoordinateMapKey
    lineage: str  # the label of the maps that are strided from it
    samples: Samples
    grid: Grid

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 0.1 stored a strided map that nothing had read with its parent alone."""
        parent = state.pop("parent", None)
        vars(self).update(state)
        if self.grid is None:
            steps = zip(self.key._name[0], parent.grid.stride, strict=True)
            self.grid = parent.grid.strided([t // s if s else 1 for t, s in steps])


@dataclass(eq=False)
class Field:
    points: Tensor
    samples: Samples


class Maps:
    """The state of a `CoordinateManager`."""

    def __init__(self, dims: int) -> None:
        self.D = dims
        self._maps: dict[Name, Map] = {}
        self._fields: dict[Name, Field] = {}
        self._memberships: dict[tuple[Name, bool, Name], SparseMatrix] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_memberships": {}}

    def _map(self, key: CoordinateMapKey) -> Map:
        try:
            return self._maps[key._name]
        except (KeyError, AttributeError):
            require("a key", key, CoordinateMapKey)
            held = [entry.key for entry in self._maps.values()]
            raise ValueError(f"the coordinate manager has no {key}, only {held}") from None

    def _field(self, key: CoordinateMapKey) -> Field:
        require("a key", key, CoordinateMapKey)
        if key._name not in self._fields:
            raise ValueError(f"the coordinate manager has no field with {key}")
        return self._fields[key._name]

    def _grid(self, key: CoordinateMapKey) -> Grid:
        return self._map(key).grid

    def _rows(self, key: CoordinateMapKey) -> Tensor:
        """The coordinates of a map or a field."""
        require("a key", key, CoordinateMapKey)
        return self._field(key).points if key._of_field else self._grid(key).coords

    def _samples(self, key: CoordinateMapKey) -> Samples:
        return self._field(key).samples if key._of_field else self._map(key).samples

    def _unused_key(
        self, stride: Sequence[int], label: str = "", taken: Any = None
    ) -> CoordinateMapKey:
        taken, stride = self._maps if taken is None else taken, tuple(stride)
        labels = itertools.chain([label], (f"{label}#{n}" for n in itertools.count(len(taken))))
        return CoordinateMapKey(
            stride, next(each for each in labels if (stride, each) not in taken)
        )

    def _add(self, grid: Grid, samples: Samples | None = None, label: str = "") -> CoordinateMapKey:
        key = self._unused_key(grid.stride, label)
        self._maps[key._name] = Map(key, key._name[1], samples or Samples(grid._sites.coords), grid)
        return key

    def _add_labelled(self, grid: Grid, samples: Samples | None, kind: str) -> CoordinateMapKey:
        """The first at a stride is labelled ``kind``. Its lineage is new at every stride."""
        lineage, key = f"{kind}#{len(self._maps)}", self._add(grid, samples, kind)
        self._map(key).lineage = lineage
        return key

    def _report(self, out_key: CoordinateMapKey | None, made: CoordinateMapKey) -> CoordinateMapKey:
        """Tell a caller which map was made. A key that is already set must name the same rows."""
        if out_key is None:
            return made
        if not out_key.is_key_set():
            out_key.set_key(*made.get_key())
        elif not torch.equal(self._grid(out_key).coords, self._grid(made).coords):
            raise ValueError(f"the output has other rows than {out_key}; pass an unset key")
        return made

    def _check(self, coords: Tensor) -> None:
        """Raise unless ``coords`` could be one of this manager's."""
        checks.tensor("coordinates", coords)
        if coords.ndim != 2 or coords.shape[1] != 1 + self.D:
            raise ValueError(
                f"coordinates must be [N, {1 + self.D}], batch index first, "
                f"got {list(coords.shape)}"
            )
        if (first := self._first_samples()) is not None:
            checks.same_device("CoordinateManager", "it is", first.coords, "coordinates", coords)

    def _check_axes(self, generator: KernelGenerator) -> None:
        if generator.dimension != self.D:
            raise ValueError(
                f"the layer has {generator.dimension} spatial axes, but the input has {self.D}"
            )

    def _first_samples(self) -> Samples | None:
        entries: Any = itertools.chain(self._maps.values(), self._fields.values())
        return next((entry.samples for entry in entries), None)

    def _insert(
        self,
        coords: Tensor,
        stride: Sequence[int],
        label: str = "",
        samples: Samples | None = None,
    ) -> tuple[CoordinateMapKey, Tensor | None]:
        """A new map, and the site of each row if any repeats. Real coordinates are floored."""
        self._check(coords)
        if coords.is_floating_point():
            coords = floor_to_int32("coordinates", coords)
        whole = not any(stride)  # as after global pooling
        steps = tuple(stride) if whole else checks.per_axis("tensor_stride", stride, self.D)
        grid, inverse = sampling.merge_sites(coords, steps)
        return self._add(grid, samples, label), inverse

    def _strided(
        self, key: CoordinateMapKey, factor: tuple[int, ...], label: str = ""
    ) -> CoordinateMapKey:
        source = self._map(key)
        name = tuple(map(operator.mul, key._name[0], factor)), label or source.lineage
        if name not in self._maps:
            grid = source.grid._strided(factor)
            self._maps[name] = Map(CoordinateMapKey(*name), name[1], source.samples, grid)
        return self._maps[name].key

    def _output(
        self,
        key: CoordinateMapKey,
        generator: KernelGenerator,
        transposed: bool,
        coords: Tensor | None = None,
    ) -> CoordinateMapKey:
        """The map on which a layer puts its output, made of ``coords`` if they are given."""
        self._check_axes(generator)
        source, factor, expand = self._map(key), generator._stride, generator.expand_coordinates
        if coords is None and not transposed and not expand:
            return key if generator._unit_stride else self._strided(key, factor)
        geometry = Geometry(generator._region, factor, transposed, "offset")
        stride = geometry.output_stride("a transposed layer", key._name[0])
        if coords is not None:
            return self._insert(coords, stride)[0]
        if not expand and (stride, "") in self._maps:
            return self._maps[stride, ""].key
        generator._region.checked()
        return self._add(geometry.output_grid("a layer", source.grid), source.samples)

    def _origin(self, samples: Samples) -> CoordinateMapKey:
        """The map with a site for each of ``samples``, in order of batch index."""
        if samples.origin is None and isinstance(samples.coords, UnknownCoords):
            grid = samples.coords.grid._origins(samples.coords.cloud.samples, (0,) * self.D)
            samples.origin = self._add(grid, samples)
        if samples.origin is None:
            batch = samples.coords[:, 0].floor().unique().int()
            if len(batch) and batch[0] < 0:
                raise ValueError(f"a batch index cannot be negative, got {int(batch[0])}")
            coords, whole = torch.nn.functional.pad(batch[:, None], (0, self.D)), (0,) * self.D
            origins = (entry.key for name, entry in self._maps.items() if name[0] == whole)
            equal = [key for key in origins if torch.equal(self._grid(key).coords, coords)]
            grid = Grid._of(Sites(coords), whole, None)
            if len(batch) == grid.batch_size:  # no index is missing, so a program can make these
                grid = grid._origins(len(batch), whole)
            samples.origin = equal[0] if equal else self._add(grid, samples)
        return samples.origin

    def _membership(self, key: CoordinateMapKey, cells: CoordinateMapKey) -> SparseMatrix:
        """Ones where a row of the map or field ``key`` lies in a cell of the map ``cells``."""
        pair = key._name, key._of_field, cells._name
        if pair not in self._memberships:
            grid = self._grid(cells)
            rows = sampling.cell_rows(grid, self._rows(key))
            self._memberships[pair] = sampling.membership(rows, len(grid))
        return self._memberships[pair]

    def _union(self, keys: Sequence[CoordinateMapKey]) -> tuple[CoordinateMapKey, Sequence[Tensor]]:
        """A new map at the finest stride of each axis, and each input's rows in it."""
        grids = [self._grid(key) for key in keys]
        strides = [grid.stride for grid in grids]
        if len({any(stride) for stride in strides}) != 1:
            raise ValueError(
                f"a union needs tensor strides all zero or all positive, got {strides}"
            )
        finest = tuple(map(min, zip(*strides, strict=True)))
        if strides[0] != finest:  # the union takes the stride of the first
            grids[0] = Grid._of(Sites(grids[0].coords), finest, grids[0].batch_size)
        grid, rows = united(grids)
        first, *others = (self._samples(key) for key in keys)
        shared = all(other is first for other in others)
        return self._add_labelled(grid, first if shared else None, "union"), rows


def is_set(key: CoordinateMapKey | None) -> bool:
    """Whether the caller of a ``*Function`` chose the output's map."""
    return key is not None and key.is_key_set()
