import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from sparseconv.datasets import Scene
from sparseconv.segmentation.model import features as _features
from sparseconv.segmentation.model import rasters
from sparseconv.segmentation.model.features import Feature, finite_points
from sparseconv.segmentation.model.rasters import RADII
from sparseconv.segmentation.training.feature_choice import choose_features
from sparseconv.segmentation.training.recipe import choose_classes
from sparseconv.segmentation.training.scale import Scale


def plane(width, density, seed=0):
    xyz = np.random.default_rng(seed).uniform(0, width, (int(width**2 * density), 3))
    return xyz * [1, 1, 0]


def scene(xyz, codes=2, **attributes):
    attributes = {name: np.resize(values, len(xyz)) for name, values in attributes.items()}
    return Scene("a", xyz, attributes, np.resize(codes, len(xyz)))


def heights_above_ground(xyz):
    return rasters.heights_above_ground(torch.from_numpy(xyz)).numpy()


def compute_features(features, xyz, attributes):
    return _features.compute_features(features, finite_points(features, xyz, attributes)[0]).numpy()


def test_the_ground_is_scipys_opening_across_block_borders():
    z = np.random.default_rng(0).uniform(0, 0.9, (300, 70))
    z[235:275, 10:60] += 0.05
    xyz = np.column_stack([np.argwhere(z >= 0) + np.array([0.5, -30.5]), z.ravel()])
    for heights, radius in zip(heights_above_ground(xyz).T, RADII, strict=True):
        opened = ndimage.grey_opening(z, size=2 * radius + 1, mode="nearest")
        assert_allclose(heights, (z - opened).ravel(), atol=1e-6)


def test_heights_hold_on_a_slope_with_stray_points():
    xyz = plane(120, 6)
    roof = (np.abs(xyz[:, :2] - 50) < 9).all(axis=1)
    xyz[:, 2] = 0.1 * xyz[:, 0] + 7 * roof
    strays = np.vstack([xyz[:60] - [0, 0, 17], [1e5, 1e5, 0]])
    heights = heights_above_ground(np.vstack([xyz, strays]))[: len(xyz), -1]
    clear = (xyz[:, 0] < 95) & (np.abs(xyz[:, :2] - 50).max(axis=1) > 10)
    assert np.abs(heights[clear]).max() < 0.5
    assert heights[roof].min() > 5


def test_the_lowest_points_give_the_same_ground_on_any_device(device):
    xyz = np.random.default_rng(0).uniform(-30, 30, (20_000, 3)) + np.array([7e5, -6e6, 0])
    points = torch.from_numpy(xyz).to(device)
    heights = rasters.heights_above_ground(points[:500], rasters.summarise(points))
    assert_array_equal(heights.cpu(), heights_above_ground(xyz)[:500])


def test_features_do_not_depend_on_the_scanners_scales():
    xyz = plane(5, 4)
    values = np.random.default_rng(0).integers(1, 256, len(xyz))
    features = [Feature("intensity"), Feature("color")]
    narrow, wide = (
        compute_features(features, xyz, dict.fromkeys(["intensity", "red", "green", "blue"], v))
        for v in (values, values * 257)
    )
    assert_allclose(narrow, wide, atol=1e-6)
    assert_allclose(narrow[:, 2], values / 255, atol=1e-6)


def test_brightness_is_relative_to_the_strong_echoes_nearby():
    xyz = plane(120, 20)
    shade = np.random.default_rng(0).choice([0, 100, 400], len(xyz), p=[0.1, 0.1, 0.8])
    gain = np.select([xyz[:, 0] < 60, xyz[:, 1] < 60], [1, 50], 0)
    found = compute_features([Feature("brightness")], xyz, {"intensity": shade * gain})[:, 1]
    apart = (np.abs(xyz[:, :2] - 60) > 21).all(axis=1)
    expected = np.select([gain == 0, shade == 0, shade == 100], [0, -3, -1.5], 0.5)
    assert_allclose(found[apart], expected[apart], atol=1e-5)


def test_returns_say_whether_echoes_follow_and_precede():
    attributes = {"return_number": np.array([1, 1, 2, 3, 0])}
    attributes["number_of_returns"] = np.array([1, 3, 3, 3, 0])
    columns = compute_features([Feature("returns")], np.zeros((5, 3)), attributes)
    assert columns.tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1], [1, 0, 1], [1, 0, 0]]


def test_default_and_custom_features():
    def chosen(names, *scenes):
        return choose_features(names, scenes, Scale(spacing=0.3, extent=50, density=10))

    xyz, height = plane(2, 1), Feature("height", cell=1.0)
    single, several = (scene(xyz, return_number=1, number_of_returns=n, k=[1, 5]) for n in (1, 2))
    assert chosen(None, single) == (height,)
    assert chosen(None, single, several) == (height, Feature("returns"))
    dark, lit = (scene(xyz, intensity=values) for values in (0, [3, 9]))
    assert chosen(None, dark) == chosen(None, lit, single) == (height,)
    assert chosen(None, dark, lit) == (height, Feature("brightness"))
    black, painted = (scene(plane(8, 1), red=v, green=v, blue=v) for v in (0, [3, 9]))
    assert chosen(None, painted) == (height, Feature("color"))
    assert chosen(None, painted, black) == (height,)
    assert chosen(["k"], single) == (Feature("k", mean=3, std=2),)
    with pytest.raises(ValueError, match=r"no feature 'q'; choose from height, .*k"):
        chosen(["q"], single)


@pytest.mark.parametrize(("width", "slope"), [(10, 0), (45, 0.1), (100, 0)])
def test_a_roof_of_any_width_stands_behind_walls_and_a_hill_does_not(width, slope):
    xyz = plane(width + 40, 2)
    middle = xyz[:, :2] - (width + 40) / 2
    inside = width / 2 - np.abs(middle @ [[0.98, 0.2], [-0.2, 0.98]]).max(axis=1)
    xyz[:, 2] = np.where(inside > 0, 8, slope * middle[:, 0])
    seen = (inside > 0) | (inside < -2)  # the walls cast shadows
    behind = rasters.heights_and_walls(torch.from_numpy(xyz[seen] + [231, -77, 0]))[:, 2].numpy()
    assert np.quantile(behind[inside[seen] > 3], 0.01) > 5
    assert behind[inside[seen] < 0].max() < 1.5

    xyz[:, 2] = width / 4 * np.exp(-np.square(middle / (width / 3 + 20)).sum(axis=1))
    _, middle_window, behind, _ = rasters.heights_and_walls(torch.from_numpy(xyz)).T
    assert_array_equal(behind, middle_window)


@pytest.mark.parametrize("cell", [0.25, 1.0, 2.0])
def test_a_part_and_a_summary_within_reach_give_the_heights_of_the_whole(cell, device):
    xyz = plane(60, 1) * [10, 2, 0] + [-270, 200, 0]
    xyz[:, 2] = 6 * (np.abs(xyz[:, :2] - [-20, 260]) < 45).all(axis=1) + xyz[:, 0] / 30
    feature, points = Feature("height", cell=cell), torch.from_numpy(xyz * cell).to(device)
    part = points[:, 0].abs() < 15 * cell
    near = points[points[:, 0].abs() < 15 * cell + feature.kind.reach]
    around = _features.Surroundings(rasters.summarise(near, min(cell, 1)), points)
    whole = _features.compute_features([feature], points)[part]
    assert torch.equal(_features.compute_features([feature], points[part], around), whole)


def test_default_classes_leave_out_noise_only_in_las_codes():
    counts = dict.fromkeys([64, -1, 0, 2, 7], 1)
    assert str(choose_classes(counts, las_codes=True)) == "ground=2,class_64=64"
    assert list(choose_classes(counts, las_codes=False).values()) == [(0,), (2,), (7,), (64,)]
