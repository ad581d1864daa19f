import numpy as np
import pytest
from numpy.random import default_rng
from numpy.testing import assert_allclose, assert_array_equal

from sparseconv.datasets import Sample
from sparseconv.segmentation.model.features import decode_heights, encode_heights
from sparseconv.segmentation.training.augmentation import ShiftBrightness, Tumble
from sparseconv.segmentation.training.landscape import (
    LowerBuildings,
    NarrowBuildings,
    RaiseHills,
    RaiseRoofs,
    Transplant,
)

HEIGHTS = slice(0, 3)


@pytest.fixture
def house():
    """Level ground, a wall, and a roof that only the widest window finds the ground under."""
    xyz = default_rng(0).uniform(0, 15, (900, 3)).astype(np.float32)
    labels = np.arange(900) // 300
    xyz[labels == 0, 2], xyz[labels == 2, 2] = 0, 15 + xyz[labels == 2, 0] / 100
    heights = xyz[:, 2:].repeat(3, axis=1)
    heights[labels == 2, :2] = 0
    return Sample(xyz, encode_heights(heights), labels)


def changed(augment, sample):
    """The results, over many seeds, that differ from ``sample``, which must stay as it is."""
    before = [array.copy() for array in sample]
    results = [augment(sample, default_rng(seed)) for seed in range(40)]
    for array, earlier in zip(sample, before, strict=True):
        assert_array_equal(array, earlier)
    results = [result for result in results if result is not sample]
    assert 0 < len(results) < 36
    return results


def test_a_lowered_house_keeps_its_ground_its_roof_s_shape_and_true_heights(house):
    for low in changed(LowerBuildings(HEIGHTS), house):
        assert_array_equal(low.xyz[low.labels == 0], house.xyz[:300])
        roof = low.xyz[low.labels == 2]
        assert 2.2 < roof[:, 2].min() < 13
        assert np.ptp(roof[:, 2] - roof[:, 0] / 100) < 1e-4
        assert_allclose(decode_heights(low.features[:, 2]), low.xyz[:, 2], atol=1e-3)


def test_a_narrowed_roof_stands_above_finer_estimates_of_the_ground(house):
    for narrow in changed(NarrowBuildings(HEIGHTS), house):
        assert_array_equal(narrow.features[:600], house.features[:600])
        assert_array_equal(narrow.features[600:, 1], house.features[600:, 2])


def test_a_transplanted_roof_becomes_a_shed_on_the_ground_that_it_replaces(house):
    field = house.take(np.arange(300))
    field = field._replace(xyz=field.xyz + np.float32([0, 0, 40]))

    def donor(width, rng):
        roof = house.take(np.arange(600, 900))
        return roof._replace(
            xyz=(roof.xyz - np.float32([7.5, 7.5, 0])) * np.float32([width / 15, width / 15, 1])
        )

    for result in changed(Transplant(HEIGHTS, donor, width=6), field):
        roof, ground = result.labels == 2, result.xyz[result.labels == 0]
        assert 41.9 < result.xyz[roof, 2].min() < result.xyz[roof, 2].max() < 43.6
        heights = decode_heights(result.features[roof])
        assert np.abs(heights - (result.xyz[roof, 2:] - 40)).max() < 1e-3
        assert np.abs(ground[:, :2] - result.xyz[-300:, :2].mean(axis=0)).max(axis=1).min() > 1


def test_each_class_is_recoloured_as_a_whole(house):
    for result in changed(ShiftBrightness(1, classes=3), house):
        shifts = (result.features - house.features).reshape(3, 300, 3)
        assert not shifts[..., [0, 2]].any()
        assert np.ptp(shifts[..., 1], axis=1).max() < 1e-5 < np.ptp(shifts[..., 1])


@pytest.fixture
def field():
    xyz = default_rng(0).uniform(-8, 8, (4000, 3)).astype(np.float32) * np.float32([1, 1, 0])
    return Sample(xyz, np.zeros((4000, 4), np.float32), np.zeros(4000, int))


def test_raised_ground_is_a_roof_with_the_height_of_its_walls(field):
    for result in changed(RaiseRoofs(slice(0, 4), ground=0, roof=2), field):
        assert_array_equal(result.labels, 2 * (result.xyz[:, 2] > 0))
        assert_allclose(decode_heights(result.features[:, 2]), result.xyz[:, 2], atol=1e-3)
        assert not result.features[:, :2].any()


def test_a_hillside_stays_ground_and_is_as_rough_as_cells_make_it(field):
    for result in changed(RaiseHills(slice(0, 4)), field):
        assert not result.labels.any()
        z, cells = result.xyz[:, 2], np.floor(result.xyz[:, :2])
        in_one = (cells == 0).all(axis=1)
        assert np.corrcoef(z[in_one], decode_heights(result.features[in_one, 0]))[0, 1] > 0.999


@pytest.mark.parametrize("axis", [None, 0, 2])
def test_tumbling_keeps_shapes_and_a_camera_s_direction(axis):
    sample = Sample(np.eye(3, dtype=np.float32), np.zeros((3, 1)), np.zeros(3))
    turned = np.array([Tumble(axis)(sample, default_rng(seed)).xyz for seed in range(300)])
    turned /= np.linalg.norm(turned[:, :1], axis=2, keepdims=True)
    assert np.abs(turned @ turned.transpose(0, 2, 1) - np.eye(3)).max() < 1e-5
    if axis is None:
        assert np.abs(turned.mean(axis=0)).max() < 0.15
    else:
        assert turned[:, axis, axis].min() > 0.3
        assert np.abs(turned.mean(axis=0) - np.diag(np.eye(3)[axis])).max() < 0.15
