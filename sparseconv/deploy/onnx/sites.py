"""Grids and kernel maps, by sorting and searching. ONNX has no hash table.

Sites are int64 [N, 1 + D]. A table is int64 [K, M], with each row's number plus one, or zero.

A site gets its key axis by axis: the rank of its earlier coordinates among all sites', and then its
next one, in one int64. That is exact for all coordinates of int32.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from sparseconv.deploy.onnx.graph import INT64, Graph

_SPAN, _HALF = 2**32, 2**31


class Index(NamedTuple):
    """Each array starts with one entry that stands for "absent"."""

    keys: list[str]  # for each axis, the distinct ones, sorted
    rows: str  # plus one, of each of the last keys


class Geometry:
    def __init__(self, graph: Graph, axes: int) -> None:
        self._graph, self._axes = graph, axes
        self._indices: dict[str, Index] = {}

    def _column(self, sites: str, column: int) -> str:
        return self._graph("Gather", sites, column, axis=1)

    def _ranked(self, sites: str) -> tuple[list[str], str]:
        """The distinct keys of each axis, and the first row with each of the last."""
        g, rank, keys = self._graph, self._column(sites, 0), []
        for axis in range(1, 1 + self._axes):
            key = g("Add", g("Mul", rank, _SPAN), g("Add", self._column(sites, axis), _HALF))
            distinct, firsts, places = g.several(3, "Unique", key, sorted=1)
            rank = g("Add", places, 1)
            keys.append(distinct)
        return keys, firsts

    def _index(self, sites: str) -> Index:
        if sites not in self._indices:
            g, (keys, firsts) = self._graph, self._ranked(sites)
            keys = [g("Concat", [-2], each, axis=0) for each in keys]
            self._indices[sites] = Index(keys, g("Concat", [0], g("Add", firsts, 1), axis=0))
        return self._indices[sites]

    def _search(self, keys: str, wanted: str) -> str:
        """The place of each of ``wanted`` in ``keys``, or zero."""
        g = self._graph

        def halve(_: str, place: str, size: str) -> tuple[str, list[str]]:
            half = g("Div", size, 2)
            probe, size = g("Add", place, half), g("Sub", size, half)
            is_low = g("LessOrEqual", g("Gather", keys, probe), wanted)
            return g("Greater", size, 1), [g("Where", is_low, probe, place), size]

        start = g.filled(np.int64(0), g("Shape", wanted)), INT64
        place, _ = g.loop(None, [start, (g("Size", keys), INT64)], halve)
        return g("Where", g("Equal", g("Gather", keys, place), wanted), place, 0)

    def _distinct(self, sites: str) -> str:
        """In order of first appearance."""
        g = self._graph
        return g("Gather", sites, g("Unique", self._ranked(sites)[1], sorted=1))

    def _offsets(self, fields: dict[str, Any]) -> np.ndarray:
        return np.array(fields["offsets"], np.int64).reshape(-1, self._axes)

    def _scaled(self, sites: str, fields: dict[str, Any]) -> str:
        return self._graph("Mul", sites, [1, *fields["scale"]]) if fields["scale"] else sites

    def cells(self, sites: str, stride: list[int]) -> str:
        g = self._graph
        return self._distinct(g("Sub", sites, g("Mod", sites, [1, *stride])))

    def reach(self, sites: str, root: list[int] | None, fields: dict[str, Any]) -> str:
        g, width, lattice = self._graph, 1 + self._axes, [1, *fields["lattice"]]
        offsets = np.pad(self._offsets(fields), ((0, 0), (1, 0)))
        moved = g("Add", g("Unsqueeze", self._scaled(sites, fields), [1]), offsets)
        moved = g.reshaped(moved, g("Mul", g.length(sites), len(offsets)), [width])
        is_kept = g("Equal", g("Mod", moved, lattice), 0)
        if fields["divides"]:
            moved = g("Div", moved, lattice)
        if root is not None:
            bounds = root
            for times, plus, over in np.reshape(fields["resizes"], (-1, 3, self._axes)):
                bounds = np.clip((bounds * times + plus) // over, 0, _HALF).tolist()
            inside = g("And", g("GreaterOrEqual", moved, 0), g("Less", moved, [_HALF, *bounds]))
            is_kept = g("And", is_kept, inside)
        return self._distinct(g("Compress", moved, g.every(is_kept, width), axis=0))

    def origins(self, samples: str) -> str:
        g = self._graph
        return g("Pad", g("Unsqueeze", g.range(0, samples), [1]), [0, 0, 0, self._axes])

    def table(self, inputs: str, outputs: str, fields: dict[str, Any]) -> str:
        """Offsets that agree in their first axes share the searches along those."""
        g, index, queries = self._graph, self._index(inputs), self._scaled(outputs, fields)
        offsets = self._offsets(fields)
        ranks = g("Unsqueeze", self._column(queries, 0), [0])
        places = np.zeros(len(offsets), np.int64)  # of each offset, among the rows of the ranks
        for axis, keys in enumerate(index.keys):
            steps = np.stack([places, offsets[:, axis]], 1)
            steps, places = np.unique(steps, axis=0, return_inverse=True)
            places = places.reshape(-1)
            at = g("Add", self._column(queries, axis + 1), steps[:, 1:] + _HALF)
            fits = g("And", g("GreaterOrEqual", at, 0), g("Less", at, _SPAN))
            wanted = g("Add", g("Mul", g("Gather", ranks, steps[:, 0]), _SPAN), at)
            ranks = self._search(keys, g("Where", fits, wanted, -1))
        return g("Gather", index.rows, g("Gather", ranks, places))

    def transposed(self, table: str, inputs: str) -> str:
        g = self._graph
        empty = g.filled(np.int64(0), g.length(table), g("Add", g.length(inputs), 1))
        rows = g("Expand", g.range(1, g.length(table, 1)), g("Shape", table))
        full = g("ScatterElements", empty, table, rows, axis=1, reduction="max")
        return g("Slice", full, [1], [2**62], [1])
