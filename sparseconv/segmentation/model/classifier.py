"""Running a network on points that fit in memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .cells import cells_of, least_corner
from .features import Surroundings, compute_features
from .file import ModelSpec, View
from .network import Network

_MOST_POINTS_ON_A_GPU = 6_000_000


@dataclass(frozen=True)
class Classifier:
    spec: ModelSpec
    network: Network

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def capacity(self, memory: float) -> int:
        """How many points may go through at once, given ``memory`` bytes on the host."""
        variant, channels = self.spec.variant, 4 * self.spec.channels + 3 * len(self.spec.classes)
        widest = variant.stem + variant.planes[-1] * (4 if variant.bottleneck else 1)
        # At worst each point is a voxel, with its neighbour tables and a few layers' features.
        working = 400 + 4 * (variant.stem_size**3 + channels + 4 * widest + self.spec.point_width)
        if self.device.type == "cpu":
            return int(memory / working)
        on_device = torch.cuda.get_device_properties(self.device).total_memory / 3
        return int(min(on_device / working, memory / 200, _MOST_POINTS_ON_A_GPU))

    def classify(self, points: Tensor, surroundings: Surroundings | None = None) -> Tensor:
        """The ``probabilities`` of ``points``, which are from ``finite_points``."""
        features = compute_features(self.spec.features, points, surroundings)
        return self.probabilities(points[:, :3], features)

    @torch.no_grad()
    def probabilities(self, xyz: Tensor, features: Tensor) -> Tensor:
        """[N, classes], averaged over the model's views."""
        self.network.eval()
        total = features.new_zeros(len(xyz), len(self.spec.classes))
        for view in self.spec.views:
            places = self.places(xyz, view)
            total += self.network(places.sub_(self.origin(places)), features).float().softmax(dim=1)
        return total.div_(len(self.spec.views))

    def places(self, xyz: Tensor, view: View) -> Tensor:
        """``xyz`` in the voxels of ``view``, whose grid is fixed to the map and not to a tile."""
        size = self.spec.voxel_size
        x, y, z = (xyz / xyz.new_tensor(size)).unbind(1)
        cos, sin = math.cos(view.angle), math.sin(view.angle)
        # Not a matrix product, whose rounding could depend on the number of rows.
        places = torch.stack([cos * x - sin * y, sin * x + cos * y, z], dim=1)
        return places.add_(places.new_tensor(view.shift))

    def origin(self, places: Tensor) -> Tensor:
        """A voxel to count ``places`` from, since map coordinates can overflow int32.

        A shift by the coarsest stride changes no result.
        """
        size, stride = self.spec.voxel_size, 2 ** (len(self.spec.variant.planes) // 2)
        low, _ = least_corner(cells_of(torch.stack(places.aminmax(dim=0)) * size, size), size)
        return low // stride * stride
