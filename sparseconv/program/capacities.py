"""How many sites each grid of a plan has room for. Kernels read the true number from memory."""

from __future__ import annotations

import math
from collections.abc import Mapping

from sparseconv.geometry import rules
from sparseconv.geometry.grid import Grid
from sparseconv.program.operations import Derive
from sparseconv.program.program import Program

_LEAST = 4096
_REACH = 4  # a plan serves clouds down to this many times smaller than its capacity
# Of a derived grid, over its share in the cloud that it was sized from. A bucket has room to spare
# already, and one size for all clouds has to last.
_BUCKET_HEADROOM, _OUTGROWN_HEADROOM, _HEADROOM = 1.04, 1.1, 1.25
Capacities = dict[int, int]  # by the value of a grid


def serves(capacities: Capacities, rows: Mapping[int, int], max_voxels: int | None) -> bool:
    """Whether the input grids, of so many ``rows``, fit and do not leave too much unused."""
    return all(
        count <= capacities[grid] <= max(_REACH * max(count, _LEAST), max_voxels or 0)
        for grid, count in rows.items()
    )


def replaces(new: Capacities, old: Capacities, inputs: Mapping[int, int]) -> bool:
    """A new plan takes over from those just below it."""
    return all(1 <= new[grid] / old[grid] <= 2 for grid in inputs)


def sized_for(
    program: Program,
    grids: Mapping[int, Grid],
    rows: Mapping[int, int],
    max_voxels: int | None,
    outgrown: Capacities | None,
) -> Capacities:
    """For clouds like that of ``grids``, whose inputs have so many ``rows``."""
    capacities, headroom = {}, _OUTGROWN_HEADROOM if outgrown else _BUCKET_HEADROOM
    for grid, count in rows.items():
        capacities[grid] = outgrown[grid] if outgrown else _bucket(count)
        if max_voxels is not None and count <= max_voxels and grids[grid]._origin is None:
            capacities[grid], headroom = max_voxels, _HEADROOM
    growth = {grid: capacities[grid] / max(count, 1) for grid, count in rows.items()}
    for operation, (source, *_), (grid, *_) in program.steps:
        if not isinstance(operation, Derive):
            continue
        growth[grid] = growth[source]
        wanted = headroom * growth[grid] * max(len(grids[grid]), 1)
        capacities[grid] = _whole_tiles(max(wanted, (outgrown or {}).get(grid, _LEAST)))
        if isinstance(operation.rule, rules.Origins):
            capacities[grid] = operation.rule.samples
        elif isinstance(operation.rule, rules.Cells):
            capacities[grid] = min(capacities[grid], capacities[source])
    return capacities


def _whole_tiles(rows: float) -> int:
    return math.ceil(rows / 128) * 128


def _bucket(rows: int) -> int:
    """One of eight sizes to each doubling, with a fiftieth to spare."""
    return _whole_tiles(2 ** (math.ceil(8 * math.log2(max(1.02 * rows, _LEAST))) / 8))
