"""What the CPU and CUDA back ends share: their native modules declare the same functions.

Everything is allocated through torch. The kernels see pointers and sizes.
"""

from __future__ import annotations

from abc import abstractmethod
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends.contract import (
    MAX_ROWS,
    Backend,
    Curve,
    DenseLayout,
    Epilogue,
    Expansion,
    FusedNorm,
    Links,
    Norm,
    Offsets,
    Pattern,
    Sites,
    Survey,
    Tracking,
    accumulator,
    batch_of,
    cell_overflow,
    most_on_lattice,
    reach_overflow,
    resolved,
)
from sparseconv.backends.curves import deciding_levels

STATISTICS = 5  # rows that a norm keeps of a batch. The mean and the unbiased variance come first.
_most_on_lattice = cache(most_on_lattice)


@cache
def _offsets_on(device: torch.device, offsets: Offsets) -> tuple[Tensor, bool]:
    """The offsets as int64 [K, D], and whether reversing their order negates them.

    Never evicted: there are few, and a kernel in the queue may still read them.
    """
    symmetric = offsets[::-1] == tuple(tuple(-step for step in offset) for offset in offsets)
    return torch.tensor(offsets, dtype=torch.int64, device=device), symmetric


class Native(Backend, FusedNorm):
    """Native functions that take it call its `stream`, `workspace`, `matrix` and `scratch`."""

    large_bytes: int  # a smaller result is simply torch's `new_empty`

    def __init__(self, core: ModuleType, device: torch.device) -> None:
        self.core, self.device = core, device
        self.any_settings = core.Settings(0, False, 0)  # for calls that multiply no matrices

    @abstractmethod
    def stream(self) -> tuple[int, int]:
        """Where work runs: the native `Stream`."""

    def settings(self, dtype: torch.dtype) -> Any:
        """How products of ``dtype`` are computed: the native `Settings`, one for each value."""
        return self.any_settings

    def empty(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(size=shape, dtype=dtype, device=self.device)  # quicker with the name

    def workspace(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def matrix(self, like: Tensor, rows: int, cols: int) -> Tensor:
        """Memory for a result that has a row or a column for each site."""
        return self.empty(rows, cols, dtype=like.dtype)

    def scratch(self, stream: tuple[int, int], size: int) -> Tensor:
        """At least ``size`` bytes, for the length of one native call."""
        return self.workspace(size)

    def hash(self, sites: Sites, survey: Tensor | None = None) -> None:
        """Build the hash table of ``sites``."""
        table = self.workspace(self.core.hash_table_bytes(sites.coords.shape[0]))
        self.core.build_hash_table(sites, table, survey, self.stream())
        sites.hash_table = table

    def survey(self, sites: Sites) -> Survey:
        self.hash(sites, survey := self.empty(3))
        repeated_row, inverted_least, largest = survey.tolist()
        return Survey(repeated_row, min(~inverted_least, 0), largest + 1)

    def cells(self, sites: Sites, stride: tuple[int, ...]) -> tuple[Sites, Tensor]:
        rows, width = sites.coords.shape
        coords, inverse, status = self.empty(rows, width), self.empty(rows), self.empty(3)
        workspace = self.workspace(self.core.cells_workspace_bytes(rows))
        self.core.cells(sites, stride, coords, inverse, status, workspace, self.stream())
        return self.found(coords, status.tolist(), stride), inverse

    def found(self, coords: Tensor, status: list[int], stride: tuple[int, ...]) -> Sites:
        """A status holds the cells kept, the cells found and whether one overflowed."""
        if status[2]:
            raise cell_overflow(stride)
        return Sites(coords[: status[1]])

    def reach(self, sites: Sites, expansion: Expansion) -> Sites:
        offsets, lattice, bounds, scale, divides = expansion
        (rows, width), most = sites.coords.shape, _most_on_lattice(offsets, lattice)
        if rows * most > MAX_ROWS:
            raise ValueError(f"{rows} sites could expand to {rows * most}, over {MAX_ROWS}")
        core, stream, steps = self.core, self.stream(), _offsets_on(self.device, offsets)[0]
        rule = core.Reach(steps, most, lattice, scale, divides, bounds)
        workspace, status = self.workspace(core.reach_workspace_bytes(rows, most)), self.empty(3)
        core.count_reached(sites, rule, MAX_ROWS, status, workspace, stream)
        _, found, overflow = status.tolist()
        if overflow:
            raise reach_overflow()
        coords = sites.coords.new_empty(found, width)
        core.write_reached(sites, rule, coords, workspace, stream)
        return Sites(coords)

    def order(self, sites: Sites, curve: Curve) -> Tensor:
        order = sites.coords.new_empty(len(sites.coords), dtype=torch.int64)
        if len(order):
            if sites.box is None:
                sites.box = torch.stack(sites.coords.aminmax(dim=0)).tolist()
            (_, *least), (last_sample, *most) = sites.box
            levels = deciding_levels(least, most, curve.stride)
            native = self.core.Curve(*curve, levels, last_sample.bit_length())
            self.core.order_along(self, sites, native, order, self.any_settings)
        return order

    def neighbours(
        self, sites: Sites, queries: Sites, offsets: Offsets, scale: tuple[int, ...] = ()
    ) -> Tensor:
        if sites.hash_table is None:
            self.hash(sites)
        steps, symmetric = _offsets_on(self.device, offsets)
        table = self.matrix(queries.coords, len(offsets), queries.coords.shape[0])
        rule = steps, scale, symmetric and queries is sites and not scale
        self.core.neighbours(sites, sites.hash_table, queries, *rule, table, self.stream())
        return table

    def transpose(self, links: Links, inputs: Sites) -> Tensor:
        table = self.matrix(links.table, links.table.shape[0], inputs.coords.shape[0])
        self.core.transpose(links, table, self.stream())
        return table

    def permute(self, feats: Tensor, order: Tensor, undoes: bool) -> Tensor:
        """torch gives each row a block of a GPU's threads, which narrow rows leave idle."""
        return self.core.permute(self, feats, order, undoes)

    def to_dense(self, feats: Tensor, sites: Sites, layout: DenseLayout) -> Tensor:
        dense = self.empty(*layout.sizes(feats.shape[1]), dtype=feats.dtype)
        self.core.to_dense(feats, sites, self.core.DenseLayout(*layout), dense, self.stream())
        return dense

    def from_dense(self, dense: Tensor, sites: Sites, layout: DenseLayout) -> Tensor:
        channels = dense.shape[-1 if layout.channels_last else 1]
        feats = self.matrix(dense, sites.coords.shape[0], channels)
        self.core.from_dense(dense, sites, self.core.DenseLayout(*layout), feats, self.stream())
        return feats

    def convolve(
        self,
        feats: Tensor,
        weight: Tensor,
        links: Links,
        epilogue: Epilogue,
        groups: int = 1,
        transposed: bool = False,
    ) -> Tensor:
        settings = self.settings(feats.dtype)
        return self.core.convolve(
            self, feats, weight, links, epilogue, groups, transposed, settings
        )

    def weight_gradient(
        self,
        feats: Tensor,
        grad: Tensor,
        links: Links,
        groups: int,
        dtype: torch.dtype,
        out_first: bool = False,
    ) -> Tensor:
        offsets, inputs, outputs = links.table.shape[0], feats.shape[1] // groups, grad.shape[1]
        if out_first:
            out = self.empty(outputs, offsets, inputs, dtype=dtype).permute(1, 2, 0)
        else:
            out = self.empty(offsets, inputs, outputs, dtype=dtype)
        settings = self.settings(feats.dtype)
        self.core.weight_gradient(self, feats, grad, links, out, groups, settings)
        return out

    def fused_norm(self, feats: Tensor) -> FusedNorm | None:
        return self

    def normalise(self, feats: Tensor, norm: Norm, residual: Tensor | None, relu: bool) -> Tensor:
        return self.core.normalise(self, feats, norm, residual, relu)

    def batch_norm(
        self, feats: Tensor, norm: Norm, tracking: Tracking, residual: Tensor | None, relu: bool
    ) -> tuple[Tensor, Tensor]:
        batches, momentum = tracking
        return self.core.batch_norm(self, feats, norm, batches, momentum, residual, relu)

    def batch_norm_again(self, feats: Tensor, statistics: Tensor, relu: bool) -> Tensor:
        return self.core.batch_norm_again(self, feats, statistics, relu)

    def batch_norm_backward(
        self, feats: Tensor, out: Tensor | None, statistics: Tensor, grad: Tensor, relu: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.core.batch_norm_backward(self, feats, out, statistics, grad, relu)

    def spmm(self, pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
        values, operand = self.operand(resolved(values)), self.operand(resolved(dense))
        batch, rows = (
            batch_of(values.shape[:-1], dense.shape[:-2]),
            pattern.row_offsets.shape[0] - 1,
        )
        out = self.empty(*batch, rows, dense.shape[-1], dtype=operand.dtype)
        self.multiply(pattern, values, operand, out)
        return out.to(dense.dtype)

    @abstractmethod
    def multiply(self, pattern: Pattern, values: Tensor, dense: Tensor, out: Tensor) -> None:
        """`spmm` on tensors that `operand` has prepared."""

    def sddmm(self, pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
        left, right = self.operand(resolved(left)), self.operand(resolved(right))
        batch = batch_of(left.shape[:-2], right.shape[:-2])
        out = self.empty(*batch, len(pattern.rows), dtype=accumulator(left.dtype))
        self.core.sddmm(pattern, left, right, out, self.stream())
        return out

    def average_weights(self, pattern: Pattern, dtype: torch.dtype) -> Tensor:
        values = self.empty(len(pattern.rows), dtype=dtype)
        workspace = self.workspace(self.core.average_workspace_bytes(pattern))
        self.core.average_weights(pattern, values, workspace, self.stream())
        return values

    def row_argmax(self, pattern: Pattern, dense: Tensor) -> Tensor:
        winners = self.empty(len(pattern.row_offsets) - 1, dense.shape[1])
        self.core.row_argmax(pattern, self.operand(dense), winners, self.stream())
        return winners

    def route(self, transposed: Pattern, winners: Tensor, grad: Tensor) -> Tensor:
        operand = self.operand(grad)
        out = self.empty(len(transposed.row_offsets) - 1, grad.shape[1], dtype=operand.dtype)
        self.core.route(transposed, winners, operand, out, self.stream())
        return out.to(grad.dtype)

    def operand(self, matrix: Tensor) -> Tensor:
        """``matrix``, contiguous and in a type that this back end's kernels read."""
        return matrix.to(accumulator(matrix.dtype)).contiguous()
