"""Square cells, seen from above."""

from __future__ import annotations

import torch
from torch import Tensor

from sparseconv.io.errors import InputError


def cells_of(points: Tensor, size: float) -> Tensor:
    """``floor(points / size)`` as int64."""
    # Dividing by a Python number would multiply by its reciprocal on a GPU, and move points.
    cells = (points / points.new_tensor(size)).floor_()
    if len(cells) and not cells.abs().max() < 2**52:
        reach = float(points.abs().max())
        raise InputError(f"coordinates reach {reach:g}, too far for {size:g} m cells")
    return cells.long()


def least_corner(cells: Tensor, size: float) -> tuple[Tensor, list[int]]:
    """The least of ``cells`` [N, D] along each axis, and the extents, which must fit in int32."""
    low, high = cells.aminmax(dim=0)
    extents: list[int] = (high - low + 1).tolist()
    if max(extents) > 2**30:
        raise InputError(f"the points are too far apart: {max(extents) * size:g} m")
    return low, extents


class Lattice:
    """Numbers the cells around ``points`` [N, 2 or more] by x and then y; ``keys`` has theirs."""

    def __init__(self, points: Tensor, size: float) -> None:
        self._size = size
        cells = cells_of(points[:, :2], size)
        self._low, (_, self._width) = least_corner(cells, size)
        self.keys = self._numbered(cells)

    def keys_of(self, points: Tensor) -> Tensor:
        return self._numbered(cells_of(points[:, :2], self._size))

    def cells(self, keys: Tensor) -> Tensor:
        return torch.stack([keys // self._width, keys % self._width], dim=1) + self._low

    def _numbered(self, cells: Tensor) -> Tensor:
        i, j = (cells - self._low).unbind(1)
        return i * self._width + j
