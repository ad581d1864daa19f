"""Z and Hilbert curves in plain torch, and what the native kernels may leave out of them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from sparseconv.backends.contract import INT32, Curve

_BITS = 32


def order_along(coords: Tensor, curve: Curve) -> Tensor:
    """The definition of `Backend.order`."""
    wide = coords.long()
    cell = [wide[:, 1 + axis] // curve.stride[axis] - INT32.min for axis in curve.axes]
    cells = torch.stack(_to_hilbert(cell) if curve.is_hilbert else cell, 1)
    dims, order = len(cell), torch.arange(len(coords), device=coords.device)
    within_digit = torch.arange(dims - 1, -1, -1, device=coords.device)
    for levels in torch.arange(_BITS, device=coords.device)[:, None].split(63 // dims):
        bits = cells[order, None] >> levels & 1
        keys = (bits << (levels - levels[0]) * dims + within_digit).sum((1, 2))
        order = order[keys.argsort(stable=True)]
    return order[wide[order, 0].argsort(stable=True)]


def _to_hilbert(cell: list[Tensor]) -> list[Tensor]:
    """The cell whose Z order is this one's Hilbert order.

    The method is that of Skilling, "Programming the Hilbert curve", 2004.
    """
    for level in range(_BITS - 1, 0, -1):
        below = (1 << level) - 1
        for axis in range(len(cell)):
            reflected = (cell[axis] >> level & 1) * below
            exchanged = (cell[0] ^ cell[axis]) & (reflected ^ below)
            cell[0] = cell[0] ^ (reflected | exchanged)
            cell[axis] = cell[axis] ^ exchanged
    for axis in range(1, len(cell)):
        cell[axis] = cell[axis] ^ cell[axis - 1]
    parity = cell[-1] >> 1
    for span in (1, 2, 4, 8, 16):
        parity = parity ^ parity >> span
    return [each ^ parity for each in cell]


def deciding_levels(least: Sequence[int], most: Sequence[int], stride: Sequence[int]) -> int:
    """A mask that has the highest bit in which any two cells of a box differ.

    On either curve, two cells share the digits above that bit, and its digit orders them. A range
    shorter than 2^b meets at most two blocks of that size, so one bit tells those apart.
    """
    levels = 0
    for low, high, step in zip(least, most, stride, strict=True):
        low, high = low // step - INT32.min, high // step - INT32.min
        levels |= (1 << (high - low).bit_length()) - 1 | (1 << (high ^ low).bit_length()) >> 1
    return levels
