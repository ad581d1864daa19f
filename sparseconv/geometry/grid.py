"""An immutable set of integer sites."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

from sparseconv import backends
from sparseconv.backends import checks
from sparseconv.backends.checks import PerAxis
from sparseconv.backends.contract import INT32, Links, Offsets, Sites
from sparseconv.geometry.kernel_map import KernelMap
from sparseconv.geometry.window import Window

_Maps = dict[Window, KernelMap]


class _Store:
    """A grid's tensors and caches. It refers to no grid, so no reference cycle can form.

    A store is also its grid's token: a map is kept by its input's store for as long as its
    output's store lives.
    """

    __slots__ = ("__weakref__", "derived", "foreign_maps", "maps", "sites")

    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.derived: dict[Any, _Store] = {}
        # To itself, under None, and to the stores strided from it, under their strides.
        self.maps: dict[tuple[int, ...] | None, _Maps] = {}
        self.foreign_maps: WeakKeyDictionary[_Store, _Maps] | None = None

    def maps_to(self, other: _Store, stride: tuple[int, ...]) -> _Maps:
        """The maps to ``other``, whose tensor stride is ``stride``."""
        _refuse_constants(self, other)
        if other is self:
            return self.maps.setdefault(None, {})
        if self.derived.get(stride) is other:
            return self.maps.setdefault(stride, {})
        if torch.compiler.is_compiling():  # a graph would be tied to the keys' identity
            return {}
        if self.foreign_maps is None:
            self.foreign_maps = WeakKeyDictionary()
        return self.foreign_maps.setdefault(other, {})


def _refuse_constants(*stores: _Store) -> None:
    """An export must neither take a real grid's caches, nor leave its stand-ins in them."""
    if (
        torch.compiler.is_exporting()
        and not torch.compiler.is_dynamo_compiling()
        and any(type(store.sites.coords) is Tensor for store in stores)
    ):
        raise RuntimeError(
            "torch.export would freeze this cloud's sites and kernel maps into the graph; pass "
            "the cloud as an input, or make it inside the model from a buffer of coordinates"
        )


class Grid:
    """Distinct sites ``coords`` [N, 1 + D], batch index first, at a tensor stride.

    Coordinates stay in input units at every stride. ``batch_size`` defaults to the largest
    batch index plus one.
    """

    __slots__ = ("_batch_size", "_parent", "_store", "_stride")
    _batch_size: int | None  # None until it is read off the coordinates

    def __init__(
        self, coords: Tensor, *, stride: PerAxis = 1, batch_size: int | None = None
    ) -> None:
        checks.integer_coords(coords)
        self._stride = checks.per_axis("stride", stride, coords.shape[1] - 1)
        sites = Sites(checks.to_int32("coords", coords))
        needed = backends.select(coords).check(sites)
        if batch_size is not None and operator.index(batch_size) < (needed or 0):
            raise ValueError(f"batch_size is {batch_size}, but coords need at least {needed}")
        self._batch_size = needed if batch_size is None else operator.index(batch_size)
        self._store = _Store(sites)
        self._parent: Grid | None = None

    @classmethod
    def _of(
        cls,
        sites: Sites | _Store,
        stride: tuple[int, ...],
        batch_size: int | None,
        parent: Grid | None = None,
    ) -> Grid:
        """A grid on sites that are known to be valid."""
        grid = object.__new__(cls)
        grid._store = sites if isinstance(sites, _Store) else _Store(sites)
        grid._stride, grid._batch_size, grid._parent = stride, batch_size, parent
        return grid

    @property
    def coords(self) -> Tensor:
        """int32 [N, 1 + D]. Do not write to it."""
        return self._store.sites.coords

    @property
    def stride(self) -> tuple[int, ...]:
        return self._stride

    @property
    def parent(self) -> Grid | None:
        """The grid that this one was strided from, where a transposed layer lands."""
        return self._parent

    @property
    def device(self) -> torch.device:
        return self._store.sites.coords.device

    @property
    def batch_size(self) -> int:
        if self._batch_size is None:
            if self._parent is not None:
                return self._parent.batch_size
            batch = self.coords[:, 0]
            size: Any = torch.cat([batch, batch.new_full((1,), -1)]).max().item()
            self._batch_size = size + 1
            torch._check(size + 1 >= 0)
        return self._batch_size

    @property
    def batch_offsets(self) -> Tensor:
        """int64 [batch_size + 1]: sample b has the rows from entry b up to entry b + 1."""
        batch = self.coords[:, 0].contiguous()
        if (batch.diff() < 0).any():
            raise ValueError("batch_offsets needs rows in order of batch index, and these are not")
        return torch.searchsorted(batch, torch.arange(self.batch_size + 1, device=self.device))

    def __len__(self) -> int:
        return len(self.coords)

    def __repr__(self) -> str:
        return (
            f"Grid(sites={self.coords.shape[0]}, stride={self._stride}, "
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
        return backends.select(coords).neighbours(self._store.sites, queries, here)[0].long()

    def strided(self, factor: PerAxis) -> Grid:
        """The cells that these sites fall in at ``factor`` times the stride.

        Cells come in the order in which their first site does.
        """
        return self._strided(checks.per_axis("stride", factor, len(self._stride)))

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Grid:
        return self._moved(lambda coords: coords.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Grid:
        return self._moved(Tensor.pin_memory)

    def _moved(self, move: Callable[[Tensor], Tensor]) -> Grid:
        coords = move(self.coords)
        if coords is self.coords:
            return self
        parent = None if self._parent is None else self._parent._moved(move)
        return Grid._of(Sites(coords), self._stride, self._batch_size, parent)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.coords, self._stride, self._batch_size, self._parent)

    def _coarser(self, factor: tuple[int, ...]) -> tuple[int, ...]:
        stride = tuple(map(operator.mul, self._stride, factor))
        if max(stride) > INT32.max:
            raise ValueError(f"tensor stride {stride} does not fit in int32")
        return stride

    def _strided(self, factor: tuple[int, ...]) -> Grid:
        stride = self._coarser(factor)
        if stride == self._stride:
            return self
        _refuse_constants(self._store)
        store = self._store.derived.get(stride)
        if store is None:
            sites = self._store.sites
            cells, _ = backends.select(sites.coords).cells(sites, stride)
            store = self._store.derived[stride] = _Store(cells)
        return Grid._of(store, stride, self._batch_size, self)

    def _halve_ahead(self, levels: int) -> None:
        strides = [self._coarser((2 << level,) * len(self._stride)) for level in range(levels)]
        store = self._store
        _refuse_constants(store)
        if strides[0] not in store.derived:
            made = backends.select(self.coords).pyramid(store.sites, strides)
            for stride, sites in zip(strides, made, strict=True):
                store = store.derived.setdefault(stride, _Store(sites))

    def _ancestor(self, stride: tuple[int, ...]) -> Grid | None:
        """The nearest of this grid and its parents that is nowhere coarser than ``stride``."""
        grid: Grid | None = self
        while grid is not None and any(map(operator.gt, grid._stride, stride)):
            grid = grid._parent
        return grid

    def _expanded(self, window: Window, stride: tuple[int, ...], transposed: bool) -> Grid:
        """Every site at ``stride`` that a dense layer would reach from these."""
        _refuse_constants(self._store)
        key = window, stride, transposed
        store = self._store.derived.get(key)
        if store is None:
            offsets = window.offsets(stride if transposed else self._stride)
            coarser = not transposed and stride != self._stride
            sites = self._reached(offsets, 1 if transposed else -1, stride if coarser else None)
            store = self._store.derived[key] = _Store(sites)
        parent = self._ancestor(stride)
        if parent is not None and parent._stride == stride:
            parent = parent._parent
        return Grid._of(store, stride, self.batch_size, parent)

    def _reached(self, offsets: Offsets, sign: int, lattice: tuple[int, ...] | None) -> Sites:
        """Every ``site + sign * offset``; with a ``lattice``, those that are multiples of it."""
        steps = torch.tensor([(0, *offset) for offset in offsets], device=self.device)
        reached = (self.coords[:, None] + sign * steps).flatten(0, 1)
        if lattice is not None:
            reached = reached[(reached % reached.new_tensor((1, *lattice)) == 0).all(1)]
        return distinct(checks.to_int32("expanded coordinates", reached))[0]

    def _with_sites(self, sites: Sites, batch_size: int) -> Grid:
        """Other sites at the same stride, with the same parent."""
        return Grid._of(sites, self._stride, batch_size, self._parent)

    def _kernel_map(self, outputs: Grid, window: Window) -> KernelMap:
        """The map by which site q of ``outputs`` reads this grid at q + offset."""
        store, other = self._store, outputs._store
        maps = store.maps_to(other, outputs._stride)
        kmap = maps.get(window)
        if kmap is None:
            backend, offsets = backends.select(store.sites.coords), window.offsets(self._stride)
            links = Links(backend.neighbours(store.sites, other.sites, offsets), other.sites.count)
            symmetric = store is other and window.symmetric
            kmap = maps[window] = KernelMap.of(links, store.sites, symmetric)
        return kmap


def distinct(coords: Tensor) -> tuple[Sites, Tensor]:
    """The distinct rows of int32 ``coords`` in order of first appearance, and each row's place."""
    checks.integer_coords(coords)
    return backends.select(coords).cells(Sites(coords), (1,) * (coords.shape[1] - 1))


def united(grids: Sequence[Grid]) -> tuple[Grid, tuple[Tensor, ...]]:
    """The union of grids of one stride, in order of first appearance, and each one's rows there."""
    sites, rows = distinct(torch.cat([grid.coords for grid in grids]))
    first, batch_size = grids[0], max(grid.batch_size for grid in grids)
    if sites.coords.shape[0] != first.coords.shape[0] or batch_size != first.batch_size:
        first = first._with_sites(sites, batch_size)
    return first, rows.long().split([grid.coords.shape[0] for grid in grids])


def finer_stride(op: str, stride: tuple[int, ...], factor: tuple[int, ...]) -> tuple[int, ...]:
    """The tensor stride that a transposed layer gives."""
    if any(map(operator.mod, stride, factor)):
        raise ValueError(f"{op}: stride {factor} does not divide the tensor stride {stride}")
    return tuple(map(operator.floordiv, stride, factor))


def _restore(
    coords: Tensor, stride: tuple[int, ...], batch_size: int | None, parent: Grid | None
) -> Grid:
    """Pickles name this function, so it keeps its name and arguments.

    `torch.load` calls it for any file, so it checks all that keeps a kernel inside its buffers.
    """
    checks.integer_coords(coords)
    coords = coords.int().contiguous()
    stride = checks.per_axis("stride", stride, coords.shape[1] - 1)
    if parent is not None and (not isinstance(parent, Grid) or len(parent.stride) != len(stride)):
        raise ValueError(f"a stored grid of {len(stride)} axes cannot have the parent {parent!r}")
    grid = Grid._of(Sites(coords), stride, batch_size, parent)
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
    with _disable_current_modes():  # a program's real example inputs are flattened in fake mode
        return Grid._of(Sites(coords), (), None).batch_size


def _flatten(grid: Grid) -> tuple[list[Any], Any]:
    """The batch size is recorded only if the coordinates do not imply it.

    An exported graph then serves any number of samples.
    """
    batch_size = grid._batch_size
    if not isinstance(batch_size, int) or batch_size == _implied_batch_size(grid.coords):
        batch_size = None
    parents = [] if grid.parent is None else [grid.parent]
    return [grid.coords, *parents], [list(grid.stride), batch_size]


def _unflatten(children: Any, context: Any) -> Grid:
    coords, *parents = children
    return Grid._of(Sites(coords), tuple(context[0]), context[1], parents[0] if parents else None)


def _flatten_with_keys(grid: Grid) -> tuple[list[Any], Any]:
    children, context = _flatten(grid)
    return list(zip(map(_pytree.GetAttrKey, ("coords", "parent")), children, strict=False)), context


torch.serialization.add_safe_globals([_restore])
_pytree.register_pytree_node(
    Grid,
    _flatten,
    _unflatten,
    serialized_type_name="sparseconv.Grid",
    flatten_with_keys_fn=_flatten_with_keys,
)
