"""Tensors on different sites: their union, and a sample's row at each of its sites."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from sparseconv.geometry.grid import Grid
from sparseconv.tensor.sampling import copy_rows, sample_membership
from sparseconv.tensor.sparse_tensor import SparseTensor, grid_of, on_grid, require_sparse


def union(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """The sum of ``tensors`` on the union of their sites, in order of first appearance."""
    if isinstance(tensors, SparseTensor) or not len(tensors):
        raise ValueError("union: expected a list of one or more SparseTensors")
    for x in tensors:
        require_sparse("union", x)
    return functools.reduce(operator.add, tensors)


def broadcast(summary: SparseTensor, onto: SparseTensor | Grid) -> SparseTensor:
    """Give each site of ``onto`` its sample's row of ``summary``, as global pooling makes it.

    A sample that has no row gets zeros. Combine the result with ``+``, ``*`` or `cat`.
    """
    require_sparse("broadcast", summary)
    grid = grid_of("broadcast", onto)
    return on_grid(copy_rows(summary.features, sample_membership(summary.grid, grid.coords)), grid)
