import numpy as np
import pytest
import torch

import sparseconv as sc
from sparseconv.segmentation.model.shape import CHANNELS, describe_shape


def described(points, device, scales=3):
    points = torch.tensor(points, device=device)
    voxels, _ = sc.voxelize(points, (points - points.floor() - 0.5).float(), 1.0)
    shape = describe_shape(voxels, voxels.features, scales)
    centroids = voxels.coords[:, 1:].double() + 0.5 + voxels.features
    return centroids.cpu().numpy(), shape.cpu().numpy().reshape(-1, scales, CHANNELS)


@pytest.mark.parametrize("origin", [-13, 2**22])
def test_descriptors_follow_from_the_eigenvectors_of_each_window(origin, device):
    rng = np.random.default_rng(0)
    xy = rng.uniform(0, 24, (900, 2))
    points = np.c_[xy, xy[:, 0] / 2 + 3 * np.sin(xy[:, 1] / 3) + rng.normal(0, 0.2, 900)]
    centroids, shape = described(points + origin, device)
    for row in rng.choice(len(centroids), 30):
        for scale in range(3):
            places = centroids / 2**scale
            near = places[(abs(np.floor(places) - np.floor(places[row])) <= 1).all(axis=1)]
            covariance = np.cov(near.T, bias=True) + 1e-3 * np.eye(3)
            variances, axes = np.linalg.eigh(covariance / covariance.trace())
            weights = variances.prod() / variances
            normal = axes * (weights / weights.sum()) @ axes.T
            away = places[row] - near.mean(axis=0)
            distances = np.array([2 * away[2], 5 * normal[2] @ away, 20 * away @ normal @ away])
            expected = [
                np.log(variances.prod() / weights.sum()) / 2 + 2,
                6 * np.sqrt(weights.sum()) - 2.5,
                2 * normal[2, 2] - 1,
                3 * np.sqrt(covariance[2, 2] / covariance.trace()) - 1,
                np.log(len(near) / 9 / 4**scale),
                *(2 * distances / (1 + abs(distances))),
            ]
            assert shape[row, scale] == pytest.approx(expected, abs=5e-3)


def test_lone_points_and_straight_lines_are_finite(device):
    line = np.arange(40)[:, None] * [[0.7, 0.7, 0.7]]
    assert np.abs(described(np.r_[line, [[900, 0, 0]]], device, scales=5)[1]).max() < 12
