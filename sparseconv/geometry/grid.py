"""An immutable set of integer sites."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends import checks
from sparseconv.backends.checks import PerAxis
from sparseconv.backends.contract import INT32, Links, Sites
from sparseconv.backends.torch_internals import (
    assume_size,
    is_exporting,
    pytree,
    without_dispatch_modes,
)
from sparseconv.geometry.curves import checked_curve
from sparseconv.geometry.kernel_map import KernelMap
from sparseconv.geometry.rules import Cells, Origins, Rule
from sparseconv.geometry.shape import Shape
from sparseconv.geometry.store import Store
from sparseconv.geometry.unknown import UnknownCoords
from sparseconv.geometry.window import Window


class Grid:
    """Distinct sites ``coords`` [N, 1 + D], batch index first, at a tensor stride.

    Coordinates stay in input units, so they are multiples of the stride. ``batch_size`` defaults to
    the largest batch index plus one. A ``shape`` bounds the grid to so many cells from the origin.

    A site that repeats, is off the stride or lies outside the shape raises.
    """

    __slots__ = ("_batch_size", "_origin", "_parent", "_shape", "_store", "_stride")
    _batch_size: int | None  # None until it is read off the coordinates

    def __init__(
        self,
        coords: Tensor,
        *,
        stride: PerAxis = 1,
        batch_size: int | None = None,
        shape: PerAxis | None = None,
    ) -> None:
        if isinstance(coords, UnknownCoords):
            self._adopt(coords, stride, batch_size, shape)
            return
        checks.integer_coords(coords)
        self._stride = checks.per_axis("stride", stride, coords.shape[1] - 1)
        sites = Sites(checks.to_int32("coords", coords))
        _check_lattice(sites.coords, self._stride)
        needed = backends.select(coords).check(sites)
        if batch_size is not None and operator.index(batch_size) < (needed or 0):
            raise ValueError(f"batch_size is {batch_size}, but coords need at least {needed}")
        self._batch_size = needed if batch_size is None else operator.index(batch_size)
        self._shape = _checked_shape(sites.coords, self._stride, shape)
        self._store = Store(sites)
        self._parent: Grid | None = None
        # The grid and the rule that give these sites. A program makes them again that way.
        self._origin: tuple[Grid, Rule] | None = None

    def _adopt(self, coords: UnknownCoords, stride: PerAxis, batch_size: Any, shape: Any) -> None:
        """Become another handle on the grid that ``coords`` stand for, in a model being saved."""
        source, dims = coords.grid, coords.shape[1] - 1
        if checks.per_axis("stride", stride, dims) != source.stride:
            coords.cloud.refuse(f"it gives sites of the tensor stride {source.stride} another")
        self._store, self._origin, self._stride = source._store, source._origin, source.stride
        self._batch_size = (
            coords.cloud.samples if batch_size is None else operator.index(batch_size)
        )
        self._shape = None if shape is None else Shape.of(checks.per_axis("shape", shape, dims))
        self._parent = None

    @classmethod
    def _of(
        cls,
        sites: Sites | Store,
        stride: tuple[int, ...],
        batch_size: int | None,
        parent: Grid | None = None,
        shape: Shape | None = None,
    ) -> Grid:
        """A grid on sites that are known to be valid."""
        grid = object.__new__(cls)
        grid._store = sites if isinstance(sites, Store) else Store(sites)
        grid._stride, grid._batch_size = stride, batch_size
        grid._parent, grid._origin, grid._shape = parent, None, shape
        return grid

    @property
    def _sites(self) -> Sites:
        """A derived grid finds its sites only now. On a GPU that waits for the device."""
        store = self._store
        sites = store.sites
        if sites is None:
            assert self._origin is not None
            source, rule = self._origin
            if isinstance(coords := source._sites.coords, UnknownCoords):
                rows = rule.samples if isinstance(rule, Origins) else None
                sites = store.sites = Sites(UnknownCoords.of(coords.cloud, self, rows))
            else:
                sites = store.sites = rule.apply(source._sites)
        elif not torch.compiler.is_compiling():
            store.check_unwritten(sites)
        return sites

    @property
    def coords(self) -> Tensor:
        """int32 [N, 1 + D]. After a write to it, any use of the grid raises."""
        return self._store.lend(self._sites)

    @property
    def stride(self) -> tuple[int, ...]:
        """The tensor stride along each axis."""
        return self._stride

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The cells along each axis of a bounded grid, at its tensor stride, or None."""
        return None if self._shape is None else self._shape.sizes

    @property
    def parent(self) -> Grid | None:
        """The grid that this one was strided from, where a transposed layer lands, or None."""
        return self._parent

    @property
    def device(self) -> torch.device:
        """That of the coordinates."""
        sites = self._store.sites
        return self._origin[0].device if sites is None else sites.coords.device  # type: ignore[index]

    @property
    def batch_size(self) -> int:
        """The number of samples, of which some may be empty."""
        if self._batch_size is None:
            source = self._parent if self._origin is None else self._origin[0]
            if source is not None:
                return source.batch_size
            batch = self._sites.coords[:, 0]
            size: Any = (torch.cat([batch, batch.new_full((1,), -1)]).max().long() + 1).item()
            self._batch_size = size
            assume_size(size)
        return self._batch_size

    @property
    def batch_offsets(self) -> Tensor:
        """int64 [batch_size + 1]: sample b has the rows from entry b up to entry b + 1.

        It raises unless the rows are in order of sample.
        """
        batch = self.coords[:, 0].contiguous()
        if (batch.diff() < 0).any():
            raise ValueError("batch_offsets needs rows in order of batch index, and these are not")
        return torch.searchsorted(batch, torch.arange(self.batch_size + 1, device=self.device))

    def __len__(self) -> int:
        return len(self._sites.coords)

    def __repr__(self) -> str:
        shape = "" if self._shape is None else f"shape={self.shape}, "
        return (
            f"Grid(sites={self.coords.shape[0]}, stride={self._stride}, {shape}"
            f"batch_size={self._batch_size}, device={self.device})"
        )

    def lookup(self, coords: Tensor) -> Tensor:
        """The row of each of ``coords`` [M, 1 + D], or -1: int64 [M]."""
        checks.integer_coords(coords)
        if coords.shape[1] != 1 + len(self._stride):
            raise ValueError(
                f"lookup: the grid has {1 + len(self._stride)} columns, "
                f"coords has {coords.shape[1]}"
            )
        checks.same_device("lookup", "the grid is", self.coords, "coords are", coords)
        queries, here = Sites(checks.to_int32("coords", coords)), ((0,) * len(self._stride),)
        return backends.select(coords).neighbours(self._sites, queries, here)[0].long()

    def cells(self, coarser: Grid) -> Tensor:
        """The row of ``coarser`` whose cell holds each site, or -1: int64 [N]."""
        _ratio("cells", self, coarser)
        step = self._sites.coords.new_tensor((1, *coarser._stride), dtype=torch.int64)
        cells = self._sites.coords // step * step
        rows = coarser.lookup(cells.clamp(min=INT32.min).int())
        return torch.where((cells >= INT32.min).all(1), rows, -1)

    def holds(self, finer: Grid) -> Tensor:
        """Whether each site's cell holds a site of ``finer``: bool [N]."""
        return finer._strided(_ratio("holds", finer, self)).lookup(self._sites.coords) >= 0

    def order(self, curve: str = "z", axes: Sequence[int] | None = None) -> Tensor:
        """The rows along the "z" or the "hilbert" curve, sample by sample: int64 [N].

        ``axes`` is a permutation of the spatial axes, with the most significant first.
        """
        sites, key = self._sites, checked_curve("order", curve, axes, self._stride)
        return self._store.lent(key, lambda: backends.select(sites.coords).order(sites, key))

    def strided(self, factor: PerAxis) -> Grid:
        """The cells that these sites fall in at ``factor`` times the stride.

        Cells come in the order in which their first site does.
        """
        return self._strided(checks.per_axis("stride", factor, len(self._stride)))._evaluated()

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Grid:
        """This grid and its parents on ``device``."""
        return self._moved(lambda coords: coords.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Grid:
        """The same in pinned memory."""
        return self._moved(Tensor.pin_memory)

    def _moved(self, move: Callable[[Tensor], Tensor]) -> Grid:
        coords = move(self._sites.coords)
        if coords is self._sites.coords:
            return self
        parent = None if self._parent is None else self._parent._moved(move)
        return Grid._of(Sites(coords), self._stride, self._batch_size, parent, self._shape)

    def __reduce__(self) -> tuple[Any, ...]:
        bounds = () if self._shape is None else (self.shape,)
        return _restore, (self.coords, self._stride, self._batch_size, self._parent, *bounds)

    def _coarser(self, factor: tuple[int, ...]) -> tuple[int, ...]:
        return _checked_stride(tuple(map(operator.mul, self._stride, factor)))

    def _derived(
        self, rule: Rule, stride: tuple[int, ...], parent: Grid | None, shape: Shape | None = None
    ) -> Grid:
        """The grid that ``rule`` gives. Its sites are found when they are first needed."""
        self._store.refuse_constants()
        store = self._store.derived.get(rule)
        if store is None:
            store = self._store.derived[rule] = Store(None)
        grid = Grid._of(store, _checked_stride(stride), self._batch_size, parent, shape)
        grid._origin = self, rule
        return grid._evaluated() if torch.compiler.is_compiling() else grid

    def _evaluated(self) -> Grid:
        self._store.sites = self._sites
        return self

    def _strided(self, factor: tuple[int, ...]) -> Grid:
        stride = self._coarser(factor)
        if stride == self._stride:
            return self
        shape = None if self._shape is None else self._shape.coarser("strided", factor)
        return self._derived(Cells(stride), stride, self, shape)

    def _bounded(self, shape: Shape | None) -> Grid:
        """Another handle on these sites, with another shape. They are not checked against it."""
        grid = Grid._of(self._store, self._stride, self._batch_size, self._parent, shape)
        grid._origin = self._origin
        return grid

    def _origins(self, samples: int, stride: tuple[int, ...]) -> Grid:
        """A site at the origin of each of the first ``samples``."""
        if torch.compiler.is_compiling():  # where their number may be unknown, and so no key
            return Grid._of(Origins(samples).apply(self._sites), stride, samples)
        grid = self._derived(Origins(samples), stride, None)
        grid._batch_size = samples
        return grid

    def _halve_ahead(self, levels: int) -> None:
        strides = [self._coarser((2 << level,) * len(self._stride)) for level in range(levels)]
        store = self._store
        store.refuse_constants()
        if Cells(strides[0]) not in store.derived:
            made = backends.select(self._sites.coords).pyramid(self._sites, strides)
            for stride, sites in zip(strides, made, strict=True):
                store = store.derived.setdefault(Cells(stride), Store(sites))

    def _ancestor(self, stride: tuple[int, ...]) -> Grid | None:
        """The nearest of this grid and its parents that is nowhere coarser than ``stride``."""
        grid: Grid | None = self
        while grid is not None and any(map(operator.gt, grid._stride, stride)):
            grid = grid._parent
        return grid

    def _with_sites(self, sites: Sites, batch_size: int) -> Grid:
        """Other sites at the same stride, with the same parent and shape."""
        return Grid._of(sites, self._stride, batch_size, self._parent, self._shape)

    def _kernel_map(self, outputs: Grid, window: Window, keeps: bool = True) -> KernelMap:
        """The map by which site q of ``outputs`` reads this grid at q + offset."""
        store, other = self._store, outputs._store
        if is_exporting():
            store.refuse_constants()
            other.refuse_constants()
        sites = self._sites
        queries = sites if other is store else outputs._sites
        maps = store.maps_to(other, None if outputs._origin is None else outputs._origin[1])
        kmap = maps.get(window)
        if kmap is None:
            table = backends.select(sites.coords).neighbours(
                sites, queries, window.offsets(self._stride), window.scale
            )
            kmap = KernelMap.of(Links(table), sites, queries, window.symmetric)
            if keeps:
                maps[window] = kmap
        return kmap


def _checked_stride(stride: tuple[int, ...]) -> tuple[int, ...]:
    if max(stride) > INT32.max:
        raise ValueError(f"tensor stride {stride} does not fit in int32")
    return stride


def _ratio(op: str, fine: Grid, coarse: Grid) -> tuple[int, ...]:
    """How many cells of one grid span a cell of the other, along each axis."""
    for grid in (fine, coarse):
        require_grid(op, grid)
    if len(fine.stride) != len(coarse.stride) or any(map(operator.mod, coarse.stride, fine.stride)):
        raise ValueError(f"{op}: the finer tensor stride {fine.stride} must divide {coarse.stride}")
    if fine.device != coarse.device:
        raise ValueError(f"{op}: one grid is on {fine.device}, but the other on {coarse.device}")
    return tuple(map(operator.floordiv, coarse.stride, fine.stride))


def require_grid(op: str, grid: object) -> None:
    if not isinstance(grid, Grid):
        raise TypeError(f"{op}: expected a Grid, such as x.grid, got {type(grid).__name__}")


def _check_lattice(coords: Tensor, stride: tuple[int, ...]) -> None:
    """Two sites in one cell would be one element of a dense tensor, and no layer reads both."""
    if max(stride) == 1:
        return
    off = (coords[:, 1:] % coords.new_tensor(stride) != 0).any(1)
    checks.none_of(
        off,
        "coords must be multiples of the tensor stride",
        lambda row: (
            f"coords: {coords[row].tolist()} is not on the tensor stride {stride}. Coordinates "
            "stay in input units, so multiply a coarse level's own indices by its stride"
        ),
    )


def _checked_shape(coords: Tensor, stride: tuple[int, ...], shape: PerAxis | None) -> Shape | None:
    if shape is None:
        return None
    sizes = checks.per_axis("shape", shape, len(stride))
    if not coords.is_meta:
        cells = coords[:, 1:] // coords.new_tensor(stride)
        checks.none_of(
            ((cells < 0) | (cells >= cells.new_tensor(sizes))).any(1),
            "coords must lie inside the shape",
            lambda row: (
                f"coords: {coords[row].tolist()} is outside the shape {sizes} at stride {stride}"
            ),
        )
    return Shape.of(sizes)


def distinct(coords: Tensor) -> tuple[Sites, Tensor]:
    """The distinct rows of int32 ``coords`` in order of first appearance, and each row's place."""
    checks.integer_coords(coords)
    return backends.select(coords).cells(Sites(coords), (1,) * (coords.shape[1] - 1))


def united(grids: Sequence[Grid]) -> tuple[Grid, tuple[Tensor, ...]]:
    """The union of grids of one stride, in order of first appearance, and each one's rows there."""
    sites, rows = distinct(torch.cat([grid._sites.coords for grid in grids]))
    first, batch_size = grids[0], max(grid.batch_size for grid in grids)
    if sites.coords.shape[0] != first.coords.shape[0] or batch_size != first.batch_size:
        first = first._with_sites(sites, batch_size)
        if any(grid.shape != first.shape for grid in grids):
            first._shape = None
    return first, rows.long().split([grid.coords.shape[0] for grid in grids])


def _restore(
    coords: Tensor,
    stride: tuple[int, ...],
    batch_size: int | None,
    parent: Grid | None,
    shape: tuple[int, ...] | None = None,
) -> Grid:
    """Pickles name this function, so it keeps its name and arguments.

    `torch.load` calls it for any file, so it checks all that keeps a kernel inside its buffers.
    """
    checks.integer_coords(coords)
    coords = coords.int().contiguous()
    stride = checks.per_axis("stride", stride, coords.shape[1] - 1)
    if parent is not None and (not isinstance(parent, Grid) or len(parent.stride) != len(stride)):
        raise ValueError(f"a stored grid of {len(stride)} axes cannot have the parent {parent!r}")
    bounds = _checked_shape(coords, stride, shape)
    grid = Grid._of(Sites(coords), stride, batch_size, parent, bounds)
    if len(coords) and not coords.is_meta:
        least, most = map(int, coords[:, 0].aminmax())
        if least < 0 or most >= grid.batch_size:
            raise ValueError(
                f"a stored grid of {grid.batch_size} samples has batch indices {least} to {most}"
            )
    return grid


def _implied_batch_size(coords: Tensor) -> int | None:
    if type(coords) is not Tensor:
        return None
    with without_dispatch_modes():  # a program's real example inputs are flattened in fake mode
        return Grid._of(Sites(coords), (), None).batch_size


def _flatten(grid: Grid) -> tuple[list[Any], Any]:
    """The batch size is recorded only if the coordinates do not imply it.

    An exported graph then serves any number of samples.
    """
    batch_size = grid._batch_size
    if not isinstance(batch_size, int) or batch_size == _implied_batch_size(grid.coords):
        batch_size = None
    parents = [] if grid.parent is None else [grid.parent]
    bounds = [] if grid.shape is None else [list(grid.shape)]
    return [grid.coords, *parents], [list(grid.stride), batch_size, *bounds]


def _unflatten(children: Any, context: Any) -> Grid:
    (coords, *parents), (stride, batch_size, *bounds) = children, context
    parent, shape = parents[0] if parents else None, Shape.of(tuple(bounds[0])) if bounds else None
    return Grid._of(Sites(coords), tuple(stride), batch_size, parent, shape)


def _flatten_with_keys(grid: Grid) -> tuple[list[Any], Any]:
    children, context = _flatten(grid)
    return list(zip(map(pytree.GetAttrKey, ("coords", "parent")), children, strict=False)), context


torch.serialization.add_safe_globals([_restore])
pytree.register_pytree_node(
    Grid,
    _flatten,
    _unflatten,
    serialized_type_name="sparseconv.Grid",
    flatten_with_keys_fn=_flatten_with_keys,
)
