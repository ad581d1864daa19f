"""Which files of a survey lie next to each other, so that each can be the others' context."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sparseconv.io.cloud import Array, finite_rows

# Tiles of one survey share at most a narrow strip. Files that share more are other flights over the
# same place, or rooms and sweeps that each have their own origin.
_MAX_SHARED_AREA = 0.25


class Survey:
    """Files by their ``bounds``: the least and greatest x and y, [2, 2], in metres."""

    def __init__(self, bounds: Mapping[Path, Array], reach: float) -> None:
        self._bounds, self._reach = bounds, reach
        self._paths = list(bounds)
        self._boxes = np.array(list(bounds.values())).reshape(-1, 2, 2)

    def neighbours(self, path: Path) -> list[Path]:
        """The files that come within reach of ``path``, and cover neither it nor each other."""
        if path not in self._bounds:
            return []
        box = self._bounds[path]
        near = (_shared_sides(self._boxes, box) >= -self._reach).all(axis=1)
        chosen: list[int] = []
        for index in np.flatnonzero(near & ~_covers(self._boxes, box)).tolist():
            repeated = _covers(self._boxes[chosen], self._boxes[index]).any()
            if self._paths[index] != path and not repeated:
                chosen.append(index)
        return [self._paths[index] for index in chosen]

    def overlaps(self, path: Path) -> bool:
        """Whether ``path`` and some other file cover the same ground."""
        return path in self._bounds and _covers(self._boxes, self._bounds[path]).sum() > 1

    def surround(self, path: Path, points: Tensor) -> Tensor:
        """A mask of the ``points`` that lie outside the bounds of ``path``, but within reach."""
        low, high = points.new_tensor(self._bounds[path])
        distance = torch.maximum(low - points[:, :2], points[:, :2] - high).amax(dim=1)
        return (distance > 0) & (distance <= self._reach)


def bounds_without_strays(pieces: Iterable[Array]) -> Array:
    """The least and greatest x and y, [2, 2], of all but stray points; [0, 2] if there are none."""
    corners = []
    for xyz in pieces:
        if len(xy := xyz[finite_rows(xyz), :2]):
            low, high = np.quantile(xy[:: 1 + len(xy) // 10_000], [0.01, 0.99], 0, method="nearest")
            width = (high - low).max()
            near = xy[((xy >= low - width) & (xy <= high + width)).all(axis=1)]
            corners += [near.min(axis=0), near.max(axis=0)]
    return np.stack([np.min(corners, 0), np.max(corners, 0)]) if corners else np.zeros((0, 2))


def _shared_sides(boxes: Array, box: Array) -> Array:
    """The sides [K, 2] of each overlap, negative where there is a gap instead."""
    return np.minimum(boxes[:, 1], box[1]) - np.maximum(boxes[:, 0], box[0])


def _covers(boxes: Array, box: Array) -> Array:
    smaller = np.minimum((boxes[:, 1] - boxes[:, 0]).prod(axis=1), (box[1] - box[0]).prod())
    return _shared_sides(boxes, box).clip(0).prod(axis=1) > _MAX_SHARED_AREA * smaller
