"""Runs programs: eagerly, or through a graph of a fitting size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from sparseconv import backends
from sparseconv.backends._options import chosen
from sparseconv.geometry.grid import Grid
from sparseconv.inference._graph import Graph, Level, Levels, grid_at, locate
from sparseconv.inference._plan import Plan
from sparseconv.inference._program import Program
from sparseconv.tensor.sparse_tensor import SparseTensor

_LEAST_UNITS = 8  # a shorter plan gains less from a graph than copying in and out costs
_MOST_PROGRAMS = 16
_LEAST_CAPACITY = 4096
_REACH = 4  # a graph serves clouds down to this many times smaller than its capacity
# Of a coarse level, over its share in the cloud that it was sized from. A bucket has room to spare
# already, and one size for all clouds has to last.
_BUCKET_HEADROOM, _HEADROOM = 1.1, 1.25


@dataclass
class _Entry:
    """A program on inputs of one form. ``levels`` is None where it cannot be a graph."""

    plan: Plan
    levels: Levels | None = None
    inner: list[Level] = field(default_factory=list)
    graphs: list[Graph] = field(default_factory=list)  # by rising capacity


class Runner:
    def __init__(self, max_voxels: int | None) -> None:
        self._max_voxels = max_voxels
        self._entries: dict[Any, _Entry] = {}
        self._arguments: list[SparseTensor] = []
        self._habit: tuple[Program, Any, _Entry] | None = None
        self._started: Graph | None = None
        self.captures = 0

    def begin(self, arguments: list[SparseTensor]) -> None:
        """If the last call was one graph on its arguments, start that now.

        The GPU then works while Python finds out whether this call is the same.
        """
        self._arguments = arguments
        if self._habit is not None and arguments:
            root, form = _form(arguments)
            if root is not None and form == self._habit[1]:
                self._started = self._fitting(self._habit[2], root, arguments)
                if self._started is not None:
                    self._started.start(root, arguments)

    def end(self) -> None:
        if self._started is not None:  # its buffers must be free for a call on another stream
            torch.cuda.synchronize(self._arguments[0].device)
        self._arguments, self._started = [], None

    def run(self, program: Program, inputs: list[SparseTensor]) -> list[SparseTensor]:
        root, form = _form(inputs)
        on_arguments = list(map(id, inputs)) == list(map(id, self._arguments))
        graph = None
        if on_arguments and self._habit is not None and self._habit[:2] == (program, form):
            entry, graph = self._habit[2], self._started
        else:
            entry = self._entry(program, root, form, inputs)
        self._habit = (program, form, entry) if on_arguments and entry.levels else None
        if graph is not None:
            self._started = None
        self.end()
        if root is None or entry.levels is None:
            return entry.plan.run(inputs)

        if graph is None:
            graph = self._fitting(entry, root, inputs) or self._capture(entry, root, inputs)
            graph.start(root, inputs)
        results = graph.finish(root)
        if results is None:
            outgrown = graph.capacities
            entry.graphs.remove(graph)
            del graph
            graph = self._capture(entry, root, inputs, outgrown)
            graph.start(root, inputs)
            results = graph.finish(root)
            assert results is not None
        return results

    def _entry(
        self, program: Program, root: Grid | None, form: Any, inputs: Sequence[SparseTensor]
    ) -> _Entry:
        entry = self._entries.pop((program, form), None) or _new_entry(program, root, inputs)
        self._entries[program, form] = entry
        if len(self._entries) > _MOST_PROGRAMS:
            del self._entries[next(iter(self._entries))]
        return entry

    def _fitting(self, entry: _Entry, root: Grid, inputs: Sequence[SparseTensor]) -> Graph | None:
        largest = max(_REACH * max(len(root), _LEAST_CAPACITY), self._max_voxels or 0)
        usable = (graph for graph in entry.graphs if graph.capacities[()] <= largest)
        return next((graph for graph in usable if graph.fits(root, inputs)), None)

    def _capture(
        self,
        entry: _Entry,
        root: Grid,
        inputs: Sequence[SparseTensor],
        outgrown: dict[Level, int] | None = None,
    ) -> Graph:
        assert entry.levels is not None
        rows = len(root)
        if outgrown:
            capacity = outgrown[()]
        elif self._max_voxels is not None and rows <= self._max_voxels:
            capacity = self._max_voxels
        else:
            capacity = _bucket(rows)
        capacities: dict[Level, int] = {(): capacity}
        headroom = _HEADROOM if outgrown or capacity == self._max_voxels else _BUCKET_HEADROOM
        for level in entry.inner:
            share = len(grid_at(root, level)) / rows if rows else 1
            wanted = max(headroom * share * capacity, (outgrown or {}).get(level, _LEAST_CAPACITY))
            capacities[level] = min(_whole_tiles(wanted), capacities[level[:-1]])

        # The new graph takes over from those just below it.
        entry.graphs = [g for g in entry.graphs if not 1 <= capacity / g.capacities[()] <= 2]
        with torch.cuda.device(root.device), torch.inference_mode(False), torch.no_grad():
            graph = Graph(entry.plan, entry.levels, capacities, root, inputs)
        entry.graphs = sorted([*entry.graphs, graph], key=lambda g: g.capacities[()])
        self.captures += 1
        return graph


def _whole_tiles(rows: float) -> int:
    return math.ceil(rows / 128) * 128


def _bucket(rows: int) -> int:
    """One of four sizes to each doubling, with a twentieth to spare."""
    return _whole_tiles(2 ** (math.ceil(4 * math.log2(max(1.05 * rows, _LEAST_CAPACITY))) / 4))


def _form(inputs: Sequence[SparseTensor]) -> tuple[Grid | None, Any]:
    """The inputs' common root, if a graph could take them, and all that a graph is fixed to."""
    roots, levels = zip(*(locate(x.grid) for x in inputs), strict=True)
    root = roots[0]
    if (
        backends.select(root.coords).name != "cuda"
        or any(other._store is not root._store for other in roots)
        or torch.cuda.is_current_stream_capturing()
    ):
        return None, None
    settings = chosen["convolution"], torch.backends.cuda.matmul.fp32_precision
    features = tuple((x.dtype, x.features.shape[1]) for x in inputs)
    return root, (root.device, root.stride, levels, features, settings)


def _new_entry(program: Program, root: Grid | None, inputs: Sequence[SparseTensor]) -> _Entry:
    plan = Plan(program)
    if root is None or len(plan.units) < _LEAST_UNITS:
        return _Entry(plan)
    grids = plan.grids([x.grid for x in inputs])
    places = {value: locate(grid) for value, grid in (grids or {}).items()}
    if not places or any(other._store is not root._store for other, _ in places.values()):
        return _Entry(plan)
    ends = (tuple(places[value][1] for value in side) for side in (plan.inputs, plan.outputs))
    inner = {level[: i + 1] for _, level in places.values() for i in range(len(level))}
    return _Entry(plan, Levels(*ends), sorted(inner))
