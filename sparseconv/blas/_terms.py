"""SpGEMM by its terms ``a[i, k] * b[k, j]``, a chunk at a time, and its derivatives.

Each term joins an entry of ``a``, one of ``b`` and one of the product. Summing over the terms gives
the values of any of the three from those of the other two, so one function serves every derivative.
No term is stored: each pass lists them again.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends.contract import INT32, check_entries
from sparseconv.blas._products import segment_sum
from sparseconv.blas._structure import Structure

# Terms in a chunk, over the whole batch. A GPU needs more of them to hide its launches.
CPU_CHUNK, GPU_CHUNK = 2**18, 2**22
_A, _B, _PRODUCT = range(3)

Structures = tuple[Structure, Structure, Structure]  # of a, b and their product


class _Terms:
    """The terms of ``a @ b``, numbered along the rows of ``a``."""

    def __init__(self, a: Structure, b: Structure) -> None:
        self._a, self._b = a, b
        starts, inner = b.pattern.row_offsets.long(), a.pattern.cols
        self._ends = starts.diff()[inner].cumsum(0)
        self._shifts = starts[1:][inner] - self._ends
        self.count = int(self._ends[-1]) if len(inner) else 0

    def between(self, start: int, stop: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each term's entry of ``a``, its entry of ``b``, and its key in the product."""
        a, b = self._a, self._b
        numbers = torch.arange(start, min(stop, self.count), device=self._ends.device)
        in_a = torch.searchsorted(self._ends, numbers, right=True)
        in_b = numbers + self._shifts[in_a]
        keys = a.pattern.rows[in_a].long() * b.shape[1] + b.pattern.cols[in_b]
        return (
            in_a if a.order is None else a.order[in_a],
            in_b if b.order is None else b.order[in_b],
            keys,
        )


def product_by_terms(
    a: Structure, a_values: Tensor, b: Structure, b_values: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, columns and values of ``a @ b``, by row and then column."""
    terms, width = _Terms(a, b), max(b.shape[1], 1)
    if terms.count > INT32.max:
        check_entries(_least_entries(a, b))
    # The sums of a chunk's last row stay open, since the next chunk may add to them.
    keys, sums = a.rows[:0].long(), a_values[..., :0] * b_values[..., :0]
    rows, cols, values = [a.rows[:0]], [a.cols[:0]], [sums]
    start, entries, chunk = 0, 0, _chunk(sums)
    while start < terms.count:
        stop = start + max(chunk, len(keys))  # or a long row would be sorted over and over
        in_a, in_b, more = terms.between(start, stop)
        products = a_values.index_select(-1, in_a) * b_values.index_select(-1, in_b)
        keys, sums = _sum_by_key(torch.cat([keys, more]), torch.cat([sums, products], -1))
        check_entries(entries + len(keys))
        done = len(keys)
        if stop < terms.count:
            done = int(torch.searchsorted(keys, keys[-1] // width * width))
        rows.append((keys[:done] // width).int())
        cols.append((keys[:done] % width).int())
        values.append(sums[..., :done].clone())
        keys, sums, start, entries = keys[done:], sums[..., done:], stop, entries + done
    return torch.cat(rows), torch.cat(cols), torch.cat(values, -1)


def differentiable(
    structures: Structures, a_values: Tensor, b_values: Tensor, product: Tensor
) -> Tensor:
    """The values of the ``product``, however they were computed, as a function of the operands."""
    return _SumOverTerms.apply(a_values, b_values, structures, (_A, _B, _PRODUCT), (product,))


class _SumOverTerms(torch.autograd.Function):
    """``roles`` says whose values ``x``, ``y`` and the result are. ``known`` may hold that."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        y: Tensor,
        structures: Structures,
        roles: tuple[int, int, int],
        known: tuple[Tensor, ...],
    ) -> Tensor:
        ctx.structures, ctx.roles, ctx.shapes = structures, roles, (x.shape, y.shape)
        ctx.save_for_backward(x if y.requires_grad else None, y if x.requires_grad else None)
        if known:
            return known[0].detach()
        empty = x[..., :0] * y[..., :0]
        out = empty.new_zeros(*empty.shape[:-1], len(structures[roles[2]].rows))
        for entries in _entries_of_terms(structures, _chunk(empty)):
            in_x, in_y, in_out = (entries[role] for role in roles)
            products = x.index_select(-1, in_x) * y.index_select(-1, in_y)
            # Each entry is added to once, since atomic additions have no fixed order.
            out.index_add_(-1, *_sum_by_key(in_out, products))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        def by(own: int, other: int) -> Tensor | None:
            if not ctx.needs_input_grad[own]:
                return None
            roles = ctx.roles[2], ctx.roles[other], ctx.roles[own]
            sums = _SumOverTerms.apply(grad, saved[other].conj(), ctx.structures, roles, ())
            return sums.sum_to_size(ctx.shapes[own])

        saved = ctx.saved_tensors
        return by(0, 1), by(1, 0), None, None, None


def _entries_of_terms(structures: Structures, chunk: int) -> Iterator[tuple[Tensor, ...]]:
    a, b, product = structures
    terms, product_keys = _Terms(a, b), product.keys()
    for start in range(0, terms.count, chunk):
        in_a, in_b, keys = terms.between(start, start + chunk)
        yield in_a, in_b, torch.searchsorted(product_keys, keys)


def _sum_by_key(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct keys in rising order, and the sum of each one's values, added in their order."""
    keys, order = keys.sort(stable=True)
    keys, places = keys.unique_consecutive(return_inverse=True)
    groups = Structure(places, order, (len(keys), len(order)), is_sorted=True)
    return keys, segment_sum(groups, values)


def _chunk(values: Tensor) -> int:
    terms = CPU_CHUNK if values.is_cpu else GPU_CHUNK
    return max(terms // max(values.shape[:-1].numel(), 1), 1)


def _least_entries(a: Structure, b: Structure) -> int:
    """A row of the product has as many entries as the fullest row of ``b`` in it, or more."""
    counts = b.merged.structure.pattern.row_offsets.diff().long()[a.cols]
    return int(counts.new_zeros(a.shape[0]).scatter_reduce_(0, a.rows.long(), counts, "amax").sum())
