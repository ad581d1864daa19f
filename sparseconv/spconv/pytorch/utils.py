"""The voxel generator on torch tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparseconv.backends import checks
from sparseconv.spconv import _voxels
from sparseconv.tensor.voxelize import as_tensor


class PointToVoxel(_voxels.VoxelGenerator):
    """Voxels come in order of first appearance, and the first voxels and points fill the limits."""

    def __init__(
        self,
        vsize_xyz: Any,
        coors_range_xyz: Any,
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        limits = max_num_voxels, max_num_points_per_voxel
        super().__init__(vsize_xyz, coors_range_xyz, num_point_features, *limits)
        self.device = torch.device(device)

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Voxels [V, max points, features], their indices [V, D] and their counts [V].

        They are padded with zeros, or with ``empty_mean`` with each voxel's mean.
        """
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Also gives each point's voxel, even a full one, or -1."""
        points = as_tensor("PointToVoxel: points", pc)
        if points.device.type != self.device.type:
            raise ValueError(
                f"PointToVoxel: it was built for {self.device}, but points are on {points.device}"
            )
        return self._generate(points, empty_mean)


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """Each point's row of ``seg_res_features``, or ``invalid_value`` where it has no voxel."""
    checks.tensor("seg_res_features", seg_res_features)
    spare = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, spare])[pc_voxel_id.to(seg_res_features.device)]
