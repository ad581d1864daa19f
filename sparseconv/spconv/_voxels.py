"""What spconv's voxel generators share."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparseconv.backends import checks
from sparseconv.tensor.binning import bin_points


class VoxelGenerator:
    """It holds no buffer, so it is cheap to build and each result is new.

    Its arguments are in the order of the points' columns. Its attributes and the indices are in the
    reverse order: z, y, x.
    """

    def __init__(
        self,
        vsize_xyz: Any,
        coors_range_xyz: Any,
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        name = type(self).__name__
        size = np.array([*map(float, vsize_xyz)], dtype=np.float32)
        ends = np.array([*map(float, coors_range_xyz)], dtype=np.float32)
        self.ndim = dims = len(size)
        if not 1 <= dims <= checks.MAX_DIMS or len(ends) != 2 * dims:
            raise ValueError(
                f"{name}: coors_range_xyz must have a low and a high for each of vsize_xyz, "
                f"got {len(ends)} values for {dims}"
            )
        self._size, (self._low, high) = size, ends.reshape(2, dims)
        if not (np.isfinite(ends).all() and np.isfinite(size).all() and (size > 0).all()):
            raise ValueError(
                f"{name}: sizes must be positive and the range finite, got {size} and {ends}"
            )
        counts = [math.floor(float(count) + 0.5) for count in (high - self._low) / size]
        self.grid_size = list(checks.per_axis(f"{name}: the voxels in the range", counts, dims))[
            ::-1
        ]
        self.grid_stride = [math.prod(self.grid_size[axis + 1 :]) for axis in range(dims)]
        self.vsize = self._size[::-1].tolist()
        self.coors_range = self._low[::-1].tolist() + high[::-1].tolist()
        self.num_point_features = checks.positive("num_point_features", num_point_features, dims)
        self.max_num_voxels = checks.positive("max_num_voxels", max_num_voxels)
        self.max_num_points_per_voxel = checks.positive(
            "max_num_points_per_voxel", max_num_points_per_voxel
        )

    def _generate(self, points: Tensor, empty_mean: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The voxels' points, their indices, their counts, and each point's voxel."""
        name, room = type(self).__name__, self.max_num_points_per_voxel
        if points.ndim != 2 or points.shape[1] != self.num_point_features:
            raise ValueError(
                f"{name}: points must be [P, {self.num_point_features}], got {list(points.shape)}"
            )
        if not points.is_floating_point():
            raise TypeError(f"{name}: points must be floats, got {points.dtype}")
        points = points.detach().float()
        # Dividing by a Python number would multiply by its reciprocal on a GPU, and move points.
        low, size = points.new_tensor(np.stack([self._low, self._size]))
        cells = ((points[:, : self.ndim] - low) / size).floor().flip(1)
        cells = torch.nn.functional.pad(cells, (1, 0))
        bins = bin_points(cells, tuple(self.grid_size), self.max_num_voxels, room)
        indices = bins.sites.coords[:, 1:].clone(memory_format=torch.contiguous_format)
        voxels = points.new_zeros(len(indices), room, points.shape[1])
        voxels[bins.voxels, bins.places] = points[bins.points]
        counts = bins.voxels.bincount(minlength=len(indices)).int()
        if empty_mean:
            is_empty = torch.arange(room, device=points.device) >= counts[:, None]
            means = voxels.sum(1, keepdim=True) / counts[:, None, None]
            voxels = torch.where(is_empty[..., None], means, voxels)
        return voxels, indices, counts, bins.inverse
