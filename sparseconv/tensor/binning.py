"""Points into voxels, within a range and with limits on the voxels and their points."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sparseconv.backends import checks
from sparseconv.backends.contract import Sites
from sparseconv.geometry.grid import distinct


class Bins(NamedTuple):
    """``inverse`` [P] has each point's voxel, even a full one, or -1. All numbers are int64."""

    sites: Sites
    inverse: Tensor
    points: Tensor  # those that are kept, by voxel and then in their order
    voxels: Tensor  # the voxel of each of those
    places: Tensor  # and its place among that voxel's points


def bin_points(
    cells: Tensor, shape: tuple[int, ...] | None, max_voxels: int | None, max_points: int | None
) -> Bins:
    """``cells`` [P, 1 + D] is each point's sample and voxel, in whole numbers of any type.

    Voxels come in order of first appearance. The first of each sample, and the first points of each
    voxel, fill the limits. With a ``shape``, points outside it are dropped.
    """
    inverse = torch.full(cells.shape[:1], -1, device=cells.device)
    points = torch.arange(len(cells), device=cells.device)
    if shape is not None:
        at = cells[:, 1:]
        points = torch.nonzero(((at >= 0) & (at < at.new_tensor(shape))).all(1))[:, 0]
        cells = cells.index_select(0, points).int()
    sites, voxels = distinct(checks.to_int32("points / voxel_size", cells))
    if max_voxels is not None and len(sites.coords) > max_voxels:
        samples, order = sites.coords[:, 0].sort(stable=True)
        is_kept = torch.empty_like(order, dtype=torch.bool)
        is_kept[order] = _places(samples) < max_voxels
        sites, renumbered = Sites(sites.coords[is_kept]), is_kept.cumsum(0, dtype=torch.int32) - 1
        has_room = torch.nonzero(is_kept[voxels])[:, 0]
        points, voxels = points[has_room], renumbered[voxels[has_room]]
    inverse[points] = voxels.long()
    voxels, order = voxels.sort(stable=True)
    kept = points[order], voxels.long(), _places(voxels)
    if max_points is not None:
        has_room = torch.nonzero(kept[2] < max_points)[:, 0]
        kept = kept[0][has_room], kept[1][has_room], kept[2][has_room]
    return Bins(sites, inverse, *kept)


def _places(groups: Tensor) -> Tensor:
    """Each element's place in its run of equal ones."""
    positions = torch.arange(len(groups), device=groups.device)
    opens = groups.diff(prepend=groups[:1]) != 0
    return positions - torch.where(opens, positions, 0).cummax(0).values
