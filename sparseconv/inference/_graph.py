"""A plan as a CUDA graph, which serves any cloud that fits its capacities."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends.contract import Links, Sites
from sparseconv.geometry.grid import Grid, _Store
from sparseconv.inference._plan import Plan, Unit, kernel_map, window_of
from sparseconv.inference._program import Kind
from sparseconv.tensor.sparse_tensor import SparseTensor, on_grid

_SLACK = 1.25  # for the gaps between features of different sizes
_CAPTURING = threading.Lock()  # all graphs are built on the same streams


class _Streams(NamedTuple):
    capture: torch.cuda.Stream
    levels: torch.cuda.Stream
    maps: list[torch.cuda.Stream]


@cache
def _streams(backend: Any) -> _Streams:
    """Few, since each has its own pool of memory and its own workspace."""
    capture, levels, *maps = (backend.new_stream(priority=-(i > 0)) for i in range(5))
    return _Streams(capture, levels, maps)


# A grid, named by the tensor strides that lead to it from a root.
Level = tuple[tuple[int, ...], ...]


class Levels(NamedTuple):
    """The levels of a plan's inputs and outputs."""

    inputs: tuple[Level, ...]
    outputs: tuple[Level, ...]


def locate(grid: Grid) -> tuple[Grid, Level]:
    """The grid that ``grid`` follows from by strides alone, and its level there."""
    level: Level = ()
    while grid.parent is not None and grid.parent._store.derived.get(grid.stride) is grid._store:
        grid, level = grid.parent, (grid.stride, *level)
    return grid, level


def grid_at(root: Grid, level: Level) -> Grid:
    for stride in level:
        root = root._strided(tuple(s // t for s, t in zip(stride, root.stride, strict=True)))
    return root


class _Use(NamedTuple):
    """A convolution, for its map."""

    result: int
    layer: Any
    inputs: Grid
    outputs: Grid

    @property
    def key(self) -> tuple[frozenset[_Store], Any]:
        """The same for a map and its transpose."""
        stores = frozenset((self.inputs._store, self.outputs._store))
        return stores, window_of(self.layer, self.inputs)

    def links(self) -> Links:
        return kernel_map(self.layer, self.inputs, self.outputs).links

    def drop_map(self) -> None:
        for a, b in ((self.inputs, self.outputs), (self.outputs, self.inputs)):
            a._store.maps_to(b._store, b.stride).pop(self.key[1], None)


class Graph:
    """Every buffer has its level's capacity, and kernels read how much is in use from memory.

    ``capacities`` lists each level after its parent.
    """

    def __init__(
        self,
        plan: Plan,
        levels: Levels,
        capacities: dict[Level, int],
        root: Grid,
        inputs: Sequence[SparseTensor],
    ) -> None:
        self.capacities, self._plan, self._levels = capacities, plan, levels
        self._stride = root.stride
        self._backend: Any = backends.select(root.coords)
        self._coords = root.coords.new_zeros(capacities[()], root.coords.shape[1])
        self._count = root.coords.new_zeros(1)
        self._inputs = [
            x.features.new_zeros(capacities[level], x.features.shape[1])
            for x, level in zip(inputs, levels.inputs, strict=True)
        ]
        self._views: dict[int, list[str]] = {}
        self._streams = _streams(self._backend)
        with _CAPTURING:
            self._capture()

    def _capture(self) -> None:
        sizes: list[int] = []
        self._forward(sizes)  # on no rows: loads the kernels, packs the weights and notes the views
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the graph has a pool of its own
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._streams.capture):
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                # One block for the pool to split. Otherwise it keeps blocks of each size.
                self._backend.workspace(int(_SLACK * max(sizes)))
                self._outputs, self._status = self._forward()
            finally:
                self._graph.capture_end()

    def fits(self, root: Grid, inputs: Sequence[SparseTensor]) -> bool:
        sizes = zip(inputs, self._inputs, strict=True)
        return len(root) <= len(self._coords) and all(len(x) <= len(room) for x, room in sizes)

    def start(self, root: Grid, inputs: Sequence[SparseTensor]) -> None:
        self._coords[: len(root)] = root.coords
        self._count.fill_(len(root))
        for buffer, x in zip(self._inputs, inputs, strict=True):
            buffer[: len(x)] = x.features
        self._graph.replay()

    def finish(self, root: Grid) -> list[SparseTensor] | None:
        """Wait for the results, and copy them out. None if some level did not fit."""
        grids = [grid_at(root, level) for level in self._levels.outputs]
        outputs = zip(self._outputs, grids, strict=True)
        results = [on_grid(buffer[: len(grid)].clone(), grid) for buffer, grid in outputs]
        failed = any(found > kept or overflow for kept, found, overflow in self._status.tolist())
        return None if failed else results

    def _forward(self, sizes: list[int] | None = None) -> tuple[list[Tensor], Tensor]:
        main = torch.cuda.current_stream()
        levels, ready, status = self._make_levels(main)
        inputs = [levels[level] for level in self._levels.inputs]
        grids = self._plan.grids(inputs)
        assert grids is not None
        uses = [
            _Use(unit.result, unit.step.op.layer, grids[unit.step.args[0]], grids[unit.result])
            for unit in self._plan.units
            if unit.step.op.kind is Kind.CONV
        ]
        # Nothing can run before the first map is built. A stem's is also the largest, and on
        # this stream its memory serves the features once it is dropped.
        first = [use for use in uses if use.key == uses[0].key]
        built = self._make_maps([use for use in uses if use.key != uses[0].key], ready)
        built |= {use.result: [ready[store] for store in use.key[0]] for use in first}

        def prepare(unit: Unit) -> None:
            for event in built.get(unit.result, ()):
                main.wait_event(event)
            if first and unit.result > first[-1].result:
                first.pop().drop_map()
                first.clear()

        outputs = self._plan.run(list(map(on_grid, self._inputs, inputs)), prepare, sizes)
        for event in ready.values():
            main.wait_event(event)
        self._views = {
            use.result: list(use.links().views) for use in uses if use.key != uses[0].key
        }
        return [y.features for y in outputs], torch.stack(status)

    def _make_maps(
        self, uses: list[_Use], ready: dict[_Store, torch.cuda.Event]
    ) -> dict[int, list[torch.cuda.Event]]:
        """Maps are many small kernels, which run on side streams beside the convolutions."""
        streams = itertools.cycle(self._streams.maps)
        stream_of, built = {}, {}
        for use in uses:
            if use.key not in stream_of:
                stream_of[use.key] = next(streams)
                for store in use.key[0]:
                    stream_of[use.key].wait_event(ready[store])
            with torch.cuda.stream(stream_of[use.key]):
                links = use.links()
                for name in self._views.get(use.result, ()):
                    self._backend.view(links, name)
            built[use.result] = [stream_of[use.key].record_event()]
        return built

    def _make_levels(
        self, main: torch.cuda.Stream
    ) -> tuple[dict[Level, Grid], dict[_Store, torch.cuda.Event], list[Tensor]]:
        """Each level's grid, the event that says its hash table is built, and its status."""
        status = [self._count.new_zeros(3)]
        side = self._streams.levels
        side.wait_stream(main)
        grids: dict[Level, Grid] = {}
        ready = {}
        with torch.cuda.stream(side):
            for level, capacity in self.capacities.items():
                if level:
                    parent = grids[level[:-1]]._store
                    status.append(self._count.new_empty(3))
                    sites = self._backend.cells_within(
                        parent.sites, level[-1], capacity, status[-1]
                    )
                    parent.derived[level[-1]] = _Store(sites)
                    grids[level] = grid_at(grids[()], level)
                else:
                    grids[()] = Grid._of(Sites(self._coords, self._count), self._stride, None)
                self._backend.hash(grids[level]._store.sites)
                ready[grids[level]._store] = side.record_event()
        return grids, ready, status
