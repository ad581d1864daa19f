"""The back end in plain torch: the definition of each op, on any device."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from sparseconv.backends.contract import (
    INT32,
    Backend,
    Curve,
    Epilogue,
    Expansion,
    Links,
    Offsets,
    Pattern,
    Sites,
    Survey,
    accumulator,
    cell_overflow,
    output_channels,
    reach_overflow,
)
from sparseconv.backends.curves import order_along


def _extend(rank: Tensor, column: Tensor) -> Tensor:
    """A key that orders by ``rank`` and then by an int32 ``column``."""
    return (rank << 32) + (column.long() - INT32.min)


def _ranks(coords: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Number the distinct rows a column at a time. Also returns each column's sorted keys."""
    rank, levels = coords[:, 0].long(), []
    for column in coords[:, 1:].unbind(1):
        keys, rank = torch.unique(_extend(rank, column), return_inverse=True)
        levels.append(keys)
    return rank, levels


def _first_rows(rank: Tensor, size: int) -> Tensor:
    rows = torch.arange(len(rank), device=rank.device)
    return rows.new_full((size,), len(rank)).scatter_reduce(0, rank, rows, "amin")


def _scaled(coords: Tensor, scale: tuple[int, ...]) -> Tensor:
    wide = coords.long()
    return wide * wide.new_tensor((1, *scale)) if scale else wide


def _pairs(table: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The input and output rows of each offset. No row stands twice in either."""
    for inputs in table:
        outputs = torch.nonzero(inputs >= 0)[:, 0]
        yield inputs[outputs].long(), outputs


def _in_groups(matrix: Tensor, groups: int) -> Tensor:
    return matrix.unflatten(1, (groups, matrix.shape[1] // groups))


def _row_sums(pattern: Pattern, terms: Tensor) -> Tensor:
    if not terms.numel():
        return terms.new_zeros(len(pattern.row_offsets) - 1, terms.shape[1])
    return torch.segment_reduce(terms, "sum", offsets=pattern.row_offsets.long(), unsafe=True)


class Portable(Backend):
    name = "portable"

    def survey(self, sites: Sites) -> Survey:
        coords = sites.coords
        if not len(coords):
            return Survey(-1, 0, 0)
        rank, levels = _ranks(coords)
        first = _first_rows(rank, len(levels[-1]))[rank]
        repeats = torch.nonzero(first != torch.arange(len(rank), device=rank.device))
        least, largest = int(coords[:, 0].min()), int(coords[:, 0].max())
        return Survey(int(repeats[0]) if len(repeats) else -1, min(least, 0), largest + 1)

    def cells(self, sites: Sites, stride: tuple[int, ...]) -> tuple[Sites, Tensor]:
        step = torch.tensor((1, *stride), device=sites.coords.device)
        cells = sites.coords.long() // step * step
        if (cells < INT32.min).any():
            raise cell_overflow(stride)
        rank, levels = _ranks(cells)
        first, order = _first_rows(rank, len(levels[-1])).sort()
        return Sites(cells[first].int()), order.argsort()[rank].int()

    def reach(self, sites: Sites, expansion: Expansion) -> Sites:
        offsets, lattice, bounds, scale, divides = expansion
        coords = _scaled(sites.coords, scale)
        steps = coords.new_tensor([(0, *offset) for offset in offsets])
        reached, spacing = (coords[:, None] + steps).flatten(0, 1), coords.new_tensor((1, *lattice))
        reached = reached[(reached % spacing == 0).all(1)]
        if divides:
            reached //= spacing
        if bounds:
            at = reached[:, 1:]
            reached = reached[((at >= 0) & (at < at.new_tensor(bounds))).all(1)]
        if ((reached < INT32.min) | (reached > INT32.max)).any():
            raise reach_overflow()
        return self.cells(Sites(reached.int()), (1,) * len(lattice))[0]

    def order(self, sites: Sites, curve: Curve) -> Tensor:
        return order_along(sites.coords, curve)

    def neighbours(
        self, sites: Sites, queries: Sites, offsets: Offsets, scale: tuple[int, ...] = ()
    ) -> Tensor:
        table = queries.coords.new_full((len(offsets), len(queries.coords)), -1)
        if not len(sites.coords):
            return table
        rank, levels = _ranks(sites.coords)
        row_of_rank, columns = rank.argsort(), _scaled(queries.coords, scale).T[1:]
        for k, offset in enumerate(offsets):
            rank = queries.coords[:, 0].long()
            found = torch.ones_like(rank, dtype=torch.bool)
            for keys, column, step in zip(levels, columns, offset, strict=True):
                moved = column + step
                key = _extend(rank, moved)
                rank = torch.searchsorted(keys, key).clamp(max=len(keys) - 1)
                found &= (keys[rank] == key) & (moved >= INT32.min) & (moved <= INT32.max)
            table[k] = torch.where(found, row_of_rank[rank], -1)
        return table

    def transpose(self, links: Links, inputs: Sites) -> Tensor:
        table = links.table.new_full((len(links.table), len(inputs.coords)), -1)
        for k, (sources, targets) in enumerate(_pairs(links.table)):
            table[k, sources] = targets.int()
        return table

    def convolve(
        self,
        feats: Tensor,
        weight: Tensor,
        links: Links,
        epilogue: Epilogue,
        groups: int = 1,
        transposed: bool = False,
    ) -> Tensor:
        wide = accumulator(feats.dtype)
        blocks = (weight.flip(0) if links.mirrored else weight).unflatten(2, (groups, -1)).to(wide)
        formula = "ngo,igo->ngi" if transposed else "ngi,igo->ngo"
        shape = links.table.shape[1], output_channels(weight, groups, transposed)
        sums, parts = feats.new_zeros(shape, dtype=wide), _in_groups(feats, groups)
        with torch.autocast(feats.device.type, enabled=False):
            for block, (inputs, outputs) in zip(blocks, _pairs(links.table), strict=True):
                sums[outputs] += torch.einsum(formula, parts[inputs].to(wide), block).flatten(1)
        return epilogue.apply(sums).to(feats.dtype)

    def weight_gradient(
        self,
        feats: Tensor,
        grad: Tensor,
        links: Links,
        groups: int,
        dtype: torch.dtype,
        out_first: bool = False,
    ) -> Tensor:
        wide = accumulator(feats.dtype)
        left, right = _in_groups(feats, groups), _in_groups(grad, groups)
        with torch.autocast(feats.device.type, enabled=False):
            products = [
                torch.einsum("ngi,ngo->igo", left[i].to(wide), right[o].to(wide)).flatten(1)
                for i, o in _pairs(links.table)
            ]
            return torch.stack(products[::-1] if links.mirrored else products).to(dtype)

    def spmm(self, pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
        terms = (values[..., None] * dense[..., pattern.cols, :]).movedim(-2, 0)
        parts = torch.view_as_real(terms) if terms.is_complex() else terms
        sums = _row_sums(pattern, parts.flatten(1))
        sums = sums.view(len(sums), *parts.shape[1:])
        sums = (torch.complex(*sums.unbind(-1)) if terms.is_complex() else sums).movedim(0, -2)
        return sums.to(dense.dtype, copy=True, memory_format=torch.contiguous_format)

    def sddmm(self, pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
        wide = left.to(accumulator(left.dtype))
        return (wide[..., pattern.rows, :] * right[..., pattern.cols, :]).sum(-1)

    def average_weights(self, pattern: Pattern, dtype: torch.dtype) -> Tensor:
        return 1 / pattern.row_offsets.diff()[pattern.rows].to(dtype)

    def row_argmax(self, pattern: Pattern, dense: Tensor) -> Tensor:
        terms, size = dense[pattern.cols], len(pattern.cols)
        rows = pattern.rows.long()[:, None].expand_as(terms)
        shape = len(pattern.row_offsets) - 1, dense.shape[1]
        best = terms.new_full(shape, -torch.inf).scatter_reduce(0, rows, terms, "amax")
        wins = (terms == best[pattern.rows]) | terms.isnan()
        entries = torch.where(wins, torch.arange(size, device=dense.device)[:, None], size)
        first = entries.new_full(shape, size).scatter_reduce(0, rows, entries, "amin")
        return torch.cat([pattern.cols, pattern.cols.new_full((1,), -1)])[first]

    def route(self, transposed: Pattern, winners: Tensor, grad: Tensor) -> Tensor:
        won = winners[transposed.cols] == transposed.rows[:, None]
        terms = torch.where(won, grad[transposed.cols].to(accumulator(grad.dtype)), 0)
        return _row_sums(transposed, terms).to(grad.dtype)
