"""Rows that share a site, which spconv's tensors may have.

Kernel maps join distinct sites only: a table has one input for each output and offset, and so must
its transpose. A layer therefore runs on the distinct sites, and these functions take the rows there
and back. Each is a sparse product, so its gradient has the same bits on every run.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sparseconv.blas._matrix import SparseMatrix, fixed
from sparseconv.functional import pointwise, pooling
from sparseconv.functional.recording import Operand, computed
from sparseconv.geometry.grid import Grid, distinct
from sparseconv.geometry.kernel_map import KernelMap
from sparseconv.geometry.layer import Geometry
from sparseconv.tensor import operations, sampling


class Repeats:
    """``grid`` has the distinct sites of ``rows``, and row n is at its site ``sites[n]``."""

    @torch.inference_mode(False)  # or a later call could not save these for its backward pass
    def __init__(self, rows: Grid) -> None:
        found, sites = distinct(rows._sites.coords)
        self.grid = Grid._of(found, rows.stride, rows.batch_size, None, rows._shape)
        self.sites = sites.long()
        self._members = pooling.group_matrix(sites, len(found.coords))
        _, members, starts = self._members._structure.pattern
        self.first, self.last = members[starts[:-1]].long(), members[starts[1:] - 1].long()

    def summed(self, feats: Operand) -> Tensor:
        """Each site's rows, added up."""
        return pooling.pool(computed(feats), self._members, "sum")

    def copied(self, feats: Operand) -> Tensor:
        """For each row, the features of its site."""
        return sampling.copy_rows(computed(feats), self._members)

    def convolve(
        self, feats: Operand, weight: Tensor, bias: Tensor | None, geometry: Geometry
    ) -> Tensor:
        """A submanifold layer. Its centre reads the row itself, and other taps a site's first.

        ``weight`` has the elements of [C_out, K, C_in].
        """
        feats, volume = computed(feats), geometry.window.volume
        weight, centre = weight.reshape(-1, volume, feats.shape[1]), volume // 2
        around = weight.clone(memory_format=torch.contiguous_format)
        around[:, centre] = 0
        firsts, grid = feats.index_select(0, self.first), self.grid
        sums = operations.convolve(firsts, around, None, geometry, grid, grid, 1, True)._operand()
        own = pointwise.linear(feats, weight[:, centre], bias)
        return self.copied(sums) + own


def summed_in_order(coords: Tensor, feats: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows of int32 ``coords``, sorted, and the sum of ``feats`` at each."""
    found, sites = distinct(coords)
    order = torch.arange(len(found.coords), device=coords.device)
    for column in reversed(found.coords.unbind(1)):
        order = order[column[order].argsort(stable=True)]
    members = pooling.group_matrix(order.argsort()[sites], len(order))
    return found.coords[order], pooling.pool(computed(feats), members, "sum")


def row_pairs(kmap: KernelMap, repeats: Repeats | None, keeps_rows: bool) -> Tensor:
    """The input and the output row of each pair: int32 [2, K, input rows], and -1 for none.

    ``repeats`` are those of the input. If it ``keeps_rows``, the layer is a submanifold one.
    """
    table = (kmap if keeps_rows else kmap.T).links.table
    if repeats is not None:
        table = table[:, repeats.sites]
    rows = torch.arange(table.shape[1], dtype=torch.int32, device=table.device)
    if keeps_rows and repeats is not None:
        table = torch.where(table >= 0, repeats.first.int()[table], -1)
        table[len(table) // 2] = rows
    own = torch.where(table >= 0, rows, -1)
    return torch.stack((table, own) if keeps_rows else (own, table))


def pair_matrix(pairs: Tensor, outputs: int) -> SparseMatrix:
    """Ones where an input row lies in an output's window, from `row_pairs`."""
    sources, targets = pairs[:, pairs[0] >= 0]
    return fixed(targets, sources, (outputs, pairs.shape[2]))
