"""Voxel generators on NumPy arrays, as loader workers use them."""

from __future__ import annotations

from typing import Any

from sparseconv.spconv import _voxels
from sparseconv.spconv.cumm import tensorview as tv
from sparseconv.tensor.voxelize import as_tensor


class _Point2VoxelCPU(_voxels.VoxelGenerator):
    ndim: int

    def __init__(
        self,
        vsize_xyz: Any,
        coors_range_xyz: Any,
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        if len(vsize_xyz) != self.ndim:
            raise ValueError(
                f"{type(self).__name__}: vsize_xyz must have {self.ndim} values, got {vsize_xyz!r}"
            )
        limits = max_num_voxels, max_num_points_per_voxel
        super().__init__(vsize_xyz, coors_range_xyz, num_point_features, *limits)

    def point_to_voxel(self, points: tv.Tensor, clear_voxels: bool = True) -> tuple[tv.Tensor, ...]:
        """Voxels [V, max points, features] padded with zeros, their indices, and their counts."""
        return self._arrays(points, False)

    def point_to_voxel_empty_mean(
        self, points: tv.Tensor, clear_voxels: bool = True
    ) -> tuple[tv.Tensor, ...]:
        """The same, padded with each voxel's mean."""
        return self._arrays(points, True)

    def _arrays(self, points: tv.Tensor, empty_mean: bool) -> tuple[tv.Tensor, ...]:
        if not isinstance(points, tv.Tensor):
            raise TypeError(
                f"{type(self).__name__}: points must come from cumm.tensorview.from_numpy, "
                f"got {type(points).__name__}"
            )
        results = self._generate(as_tensor("points", points.numpy_view()), empty_mean)
        return tuple(tv.from_numpy(each.numpy()) for each in results[:3])


class Point2VoxelCPU1d(_Point2VoxelCPU):
    ndim = 1


class Point2VoxelCPU2d(_Point2VoxelCPU):
    ndim = 2


class Point2VoxelCPU3d(_Point2VoxelCPU):
    ndim = 3


class Point2VoxelCPU4d(_Point2VoxelCPU):
    ndim = 4
