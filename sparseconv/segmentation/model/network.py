"""The networks that give each point its logits."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from sparseconv import SparseTensor, voxelize
from sparseconv.functional.pooling import group_matrix
from sparseconv.models import MinkUNet, Variant
from sparseconv.tensor.sampling import copy_rows

from .shape import CHANNELS, describe_shape


class PointNetwork(nn.Module):
    """A U-Net on voxels, and then two layers that tell apart the points within each voxel."""

    def __init__(
        self, channels: int, classes: int, variant: Variant, width: int, shape_scales: int
    ) -> None:
        super().__init__()
        self._shape_scales = shape_scales
        self.body = MinkUNet(CHANNELS * shape_scales + 3 + channels, width, variant)
        self.points = nn.Linear(2 * (3 + channels), width)
        self.hidden = nn.Linear(width, width)
        self.head = nn.Linear(width, classes)

    def forward(self, places: Tensor, features: Tensor, batch: Tensor | None = None) -> Tensor:
        """Logits [N, classes] for ``features`` [N, C] at ``places``: float64 [N, 3], in voxels."""
        return _logits(self, places, features, batch)

    def inputs(self, places: Tensor, features: Tensor) -> Tensor:
        # Where in their voxels the points lie shows shapes that are finer than the grid.
        return torch.cat([(4 * (places - places.floor()) - 2).float(), features], dim=1)

    def on_voxels(self, means: SparseTensor) -> Tensor:
        if self._shape_scales:
            shape = describe_shape(means, means.features[:, :3] / 4, self._shape_scales)
            means = means.with_features(torch.cat([shape, means.features], dim=1))
        return self.body(means).features

    def on_points(self, inputs: Tensor, means: Tensor, outputs: Tensor, inverse: Tensor) -> Tensor:
        """From the points' ``inputs``, and the rows ``inverse`` of what went through the U-Net."""
        own = self.points(torch.cat([inputs, 2 * (inputs - means[inverse])], dim=1))
        return self.head(self.hidden((own + _to_points(outputs, inverse)).relu_()).relu_())


class VoxelNetwork(MinkUNet):
    """Gives all the points of a voxel the same logits. Models of format 1 are of this kind."""

    def forward(  # type: ignore[override]
        self, places: Tensor, features: Tensor, batch: Tensor | None = None
    ) -> Tensor:
        return _logits(self, places, features, batch)

    def inputs(self, places: Tensor, features: Tensor) -> Tensor:
        return features

    def on_voxels(self, means: SparseTensor) -> Tensor:
        return super().forward(means).features

    def on_points(self, inputs: Tensor, means: Tensor, outputs: Tensor, inverse: Tensor) -> Tensor:
        return _to_points(outputs, inverse)


def _logits(network: Network, places: Tensor, features: Tensor, batch: Tensor | None) -> Tensor:
    inputs = network.inputs(places, features)
    with torch.autocast(places.device.type, enabled=False):
        means, inverse = voxelize(places, inputs, 1.0, batch=batch)
    return network.on_points(inputs, means.features, network.on_voxels(means), inverse)


def _to_points(rows: Tensor, inverse: Tensor) -> Tensor:
    if not rows.requires_grad:
        return rows[inverse]
    # The gradient of torch's indexing is summed in an order that differs from run to run.
    return copy_rows(rows, group_matrix(inverse.int(), len(rows)))


Network = PointNetwork | VoxelNetwork
