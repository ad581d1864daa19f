"""The sites behind a tensor's ``indices``, which user code may edit, replace or hand on."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends import checks
from sparseconv.backends.contract import Sites
from sparseconv.backends.torch_internals import version_of
from sparseconv.backends.torch_older import refusing_older_tools
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.shape import Shape
from sparseconv.geometry.unknown import UnknownCoords
from sparseconv.spconv._left_out import refuse_fx
from sparseconv.tensor import scatter
from sparseconv.tensor.repeats import Repeats

# By the id of some indices, the level that they last stood for. It is only a hint.
RECENT: WeakValueDictionary[int, Level] = WeakValueDictionary()


class Level:
    """``grid`` has the rows, in memory that no user sees, and ``sites`` the distinct ones.

    ``indices`` is the copy that users have, once they have one.
    """

    __slots__ = ("__weakref__", "_inside", "grid", "indices", "repeats", "sites", "version")

    def __init__(
        self, grid: Grid, inside: tuple[int, ...] | None, repeats: Repeats | None = None
    ) -> None:
        self.grid, self.repeats = grid, repeats
        self.sites = grid if repeats is None else repeats.grid
        self._inside = inside  # a shape that is known to hold every site
        self.indices: Tensor | None = None
        self.version = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _surveyed, (self.grid._sites.coords, self.grid.shape)

    def is_unedited(self) -> bool:
        """A write through NumPy shows only in the values. To look at a GPU's would stall it."""
        if (indices := self.indices) is None:
            return True
        is_same = version_of(indices) == self.version
        return is_same and (not indices.is_cpu or _are_equal(self.grid._sites.coords, indices))

    def lend(self) -> Tensor:
        if self.indices is None:
            with torch.inference_mode(False):  # whose tensors count no writes
                indices = self.grid._sites.coords.clone()
            self.indices, self.version, RECENT[id(indices)] = indices, version_of(indices), self
        return self.indices

    def check_inside(self, shape: tuple[int, ...], samples: int) -> None:
        """Raise unless every row has a place in a dense tensor."""
        if self.grid.batch_size > samples:
            raise ValueError(
                f"dense: batch_size is {samples}, but indices need {self.grid.batch_size}"
            )
        if self._inside != shape:
            self._inside = scatter.holding(self.sites, shape, (0,) * len(shape))

    def first_samples(self, samples: int) -> Grid:
        """The distinct sites of those."""
        if self.sites.batch_size <= samples:
            return self.sites
        coords = self.sites._sites.coords
        return self.sites._with_sites(Sites(coords[coords[:, 0] < samples]), samples)


@refusing_older_tools
def check_indices(indices: Tensor) -> None:
    if not isinstance(indices, Tensor):
        refuse_fx(indices)
        checks.tensor("indices", indices)
    if indices.dtype is not torch.int32:
        raise TypeError(f"indices must be torch.int32, got {indices.dtype}; call .int() on them")
    if indices.ndim != 2 or not 2 <= indices.shape[1] <= 1 + checks.MAX_DIMS:
        raise ValueError(f"indices must be [N, 1 + D], sample first, got {list(indices.shape)}")


def level_of(indices: Tensor, shape: tuple[int, ...]) -> Level:
    """On a GPU it waits once: to survey new indices, or to see that known ones are as they were.

    Only their values can show that, since a write through NumPy or by a kernel leaves no trace.
    """
    check_indices(indices)
    level = RECENT.get(id(indices))
    if level is not None and _are_equal(level.grid._sites.coords, indices):
        if level.indices is indices:
            level.version = version_of(indices)
        return level
    level = RECENT[id(indices)] = _surveyed(indices, shape)
    if not indices.is_inference():
        level.indices, level.version = indices, version_of(indices)
    return level


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and torch.equal(first, second)


def _surveyed(indices: Tensor, shape: tuple[int, ...] | None) -> Level:
    """Pickles name this function, so it keeps its name and arguments."""
    if isinstance(indices, UnknownCoords):  # a saved program checks the samples when it runs
        return Level(Grid(indices, batch_size=0, shape=shape), None)
    checks.integer_coords(indices)
    sites, dims = Sites(checks.to_int32("indices", indices)), indices.shape[1] - 1
    repeated_row, least_batch, batch_size = backends.select(indices).survey(sites)
    if least_batch < 0:
        raise ValueError(f"indices: the first column is the sample, so it cannot be {least_batch}")
    grid = Grid._of(
        sites, (1,) * dims, batch_size, None, None if shape is None else Shape.of(shape)
    )
    return Level(grid, None, Repeats(grid) if repeated_row >= 0 else None)
