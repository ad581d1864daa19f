"""Labelling a tile whose points do not fit in memory, though its voxels do.

The network sees only each voxel's mean, which can be gathered a part of the points at a time. So
the labels are those of the whole tile, whatever the memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from sparseconv import voxelize
from sparseconv.io.errors import InputError
from sparseconv.segmentation.model.classifier import Classifier
from sparseconv.segmentation.model.features import Surroundings, compute_features
from sparseconv.segmentation.model.file import View


class _Voxels(NamedTuple):
    origin: Tensor
    centres: Tensor
    means: Tensor
    outputs: Tensor


class DenseTile:
    """Runs the U-Net on the voxels of all ``parts``, of which there may be ``most_voxels``."""

    @torch.no_grad()
    def __init__(
        self,
        classifier: Classifier,
        parts: Iterable[Tensor],
        around: Surroundings,
        most_voxels: int,
    ) -> None:
        self._classifier, self._around = classifier, around
        network, views = classifier.network.eval(), classifier.spec.views
        origins: dict[View, Tensor] = {}
        totals: dict[View, tuple[Tensor, Tensor]] = {}
        for points in parts:
            features = self._features(points)
            for view in views:
                places = classifier.places(points[:, :3], view)
                places -= origins.setdefault(view, classifier.origin(places))
                # The last column counts the points.
                rows = torch.cat([network.inputs(places, features), features[:, :1]], dim=1)
                if view in totals:
                    places, rows = map(torch.cat, zip(totals[view], (places, rows), strict=True))
                sums, _ = voxelize(places, rows, 1.0, reduce="sum")
                totals[view] = sums.coords[:, 1:].double() + 0.5, sums.features
                if len(sums) > most_voxels:
                    raise self._too_many(most_voxels)
        self._voxels = {}
        for view, (centres, rows) in totals.items():
            means, _ = voxelize(centres, rows[:, :-1] / rows[:, -1:], 1.0)
            outputs = network.on_voxels(means)
            self._voxels[view] = _Voxels(origins[view], centres, means.features, outputs)

    @torch.no_grad()
    def probabilities(self, points: Tensor) -> Tensor:
        """[N, classes], for any of the tile's points."""
        classifier, features = self._classifier, self._features(points)
        total = features.new_zeros(len(points), len(classifier.spec.classes))
        for view in classifier.spec.views:
            origin, centres, means, outputs = self._voxels[view]
            places = classifier.places(points[:, :3], view) - origin
            # Voxels come in the order of their first points, which are the centres.
            both = torch.cat([centres, places])
            _, inverse = voxelize(both, features.new_zeros(len(both), 1), 1.0, reduce="first")
            inputs = classifier.network.inputs(places, features)
            logits = classifier.network.on_points(inputs, means, outputs, inverse[len(centres) :])
            total += logits.softmax(dim=1)
        return total.div_(len(classifier.spec.views))

    def _features(self, points: Tensor) -> Tensor:
        return compute_features(self._classifier.spec.features, points, self._around)

    def _too_many(self, voxels: int) -> InputError:
        gigabytes = math.ceil(20 * voxels / self._classifier.capacity(1e9)) / 10
        return InputError(
            f"the smallest tile has more than {voxels:,} voxels, which is more than the memory "
            f"holds; give a --memory of {gigabytes:g} or more, or check the units"
        )
