"""What training takes from the data: its scale, its crops and its point of view."""

from contextlib import closing

import numpy as np
import pytest
import torch
from numpy.random import default_rng
from scipy.spatial import cKDTree

from sparseconv.datasets import Classes, Scene, StreetScenes
from sparseconv.models import VARIANTS
from sparseconv.segmentation.model.features import Feature
from sparseconv.segmentation.model.file import ModelSpec
from sparseconv.segmentation.storage import ArrayStore
from sparseconv.segmentation.training.crops import cut_crop
from sparseconv.segmentation.training.data import TrainingData
from sparseconv.segmentation.training.landscape import ground_and_roof
from sparseconv.segmentation.training.optimizer import Muon, orthogonalised
from sparseconv.segmentation.training.scale import Scale
from sparseconv.segmentation.training.viewpoint import is_depth_frame, viewing_axis

TWO = Classes({"a": [0], "b": [1]})


def scene(xyz, codes=(0, 1)):
    return Scene("a", xyz, {}, np.resize(codes, len(xyz)))


def sweep(count=40_000):
    """Level ground whose density falls with the square of the range."""
    rng = default_rng(0)
    distance, angle = 40 ** rng.random(count), rng.uniform(0, 2 * np.pi, count)
    return np.c_[distance * np.cos(angle), distance * np.sin(angle), np.zeros(count)]


def prepared(folder, scenes, voxel_size, features=(), classes=TWO):
    spec = ModelSpec(VARIANTS["MinkUNetTiny"], voxel_size, features, classes, "label", 1e4)
    with closing(ArrayStore(folder)) as store:
        return TrainingData(scenes, spec, store)


def test_the_spacing_is_that_of_the_sparser_places_whatever_copies_there_are():
    xyz = sweep()
    expected = np.quantile(cKDTree(xyz).query(xyz, 3)[0][:, 2], 0.85)
    for points in (xyz, xyz.repeat(3, axis=0) + np.array([7e5, 6e6, 0])):
        assert Scale.of([scene(points)]).spacing == pytest.approx(expected, rel=0.2)


def test_voxels_and_windows_shrink_with_the_scans():
    xyz = default_rng(0).uniform(0, 50, (30_000, 3)) * [1, 1, 0]
    large, small = (Scale.of([scene(xyz * factor)]) for factor in (1, 0.01))
    assert (large.voxel_size, large.raster_cell) == (0.3, 1)
    assert (small.voxel_size, small.raster_cell) == (0.003, 1 / 64)
    assert large.density == pytest.approx(12, rel=0.02)
    assert Scale.of([scene(xyz * 40)]).raster_cell == 4
    assert Scale.of([scene(np.zeros((1, 3)))]).voxel_size == 1


@pytest.mark.parametrize("kind", ["sweep", "tall"])
def test_crops_hold_about_as_many_voxels_anywhere(tmp_path, kind):
    xyz = sweep() if kind == "sweep" else default_rng(0).random((60_000, 3)) * [6, 6, 60]
    data = prepared(tmp_path, [scene(xyz)], 0.3)
    for seed in range(30):
        crop = cut_crop(data, 20, default_rng(seed)).xyz
        voxels = len(np.unique(np.floor(crop / 0.3), axis=0))
        assert 200 < voxels < 1500
        assert len(crop) < 5 * voxels


@pytest.mark.parametrize("labelled", [1, 0.02])
def test_ground_and_roofs_are_found_by_their_heights_alone(tmp_path, labelled):
    rng, features = default_rng(0), (Feature("height", cell=1.0),)
    xyz = rng.uniform(0, 60, (20_000, 3))
    roof = (np.abs(xyz[:, :2] - 30) < 10).all(axis=1)
    codes = np.where(rng.random(len(xyz)) < labelled, ~roof, -1)
    for height, expected in ((7, (1, 0)), (0, None)):
        xyz[:, 2] = height * roof
        data = prepared(tmp_path, [scene(xyz, codes)], 0.4, features)
        assert ground_and_roof(data, slice(1, 5)) == expected


def test_depth_frames_are_known_by_their_pixels():
    rays = np.c_[(np.mgrid[:160, :120].reshape(2, -1).T - [80, 60]) / 140, np.ones(160 * 120)]
    frame = (rays / (1 + rays[:, 1:2])).round(3)
    assert is_depth_frame(frame)
    assert is_depth_frame(np.r_[frame * [1, -1, -1], np.zeros((500, 3))])
    grid = np.c_[np.mgrid[-40:40, -40:40].reshape(2, -1).T, np.full(6400, 101.3)]
    grid[:2000, 2] += 12
    plant = default_rng(0).normal([0, 0, 2], 0.15, (20_000, 3))
    for other in (grid, plant, sweep(), frame + np.array([0.3, 0, 1]), StreetScenes(1)[0].xyz):
        assert not is_depth_frame(other)
    assert viewing_axis([frame[:, ::-1], plant[:, ::-1]]) == 0
    assert viewing_axis([frame, sweep()]) is viewing_axis([grid + np.array([7e5, 6e6, 0])]) is None


@pytest.mark.parametrize("shape", [(216, 16), (8, 24)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_their_values(shape, device):
    matrices = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).to(device)
    matrices *= torch.logspace(0, -1, shape[1], device=device)
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    values = u.mT @ orthogonalised(matrices) @ vh.mT
    assert 0.6 < values.diagonal(dim1=1, dim2=2).min() < values.max() < 1.25
    assert (values - values.diagonal(dim1=1, dim2=2).diag_embed()).abs().max() < 1e-3
    assert not orthogonalised(0 * matrices).any()


def test_muon_moves_each_weight_as_if_it_were_alone(device):
    shapes = (27, 4, 16), (8, 16, 16), (8, 16, 16), (1, 6, 16), (1, 16, 24)
    together = [torch.randn(shape, device=device) for shape in shapes]
    alone = [weight.clone() for weight in together]
    for first, second in zip(together, alone, strict=True):
        first.grad = second.grad = torch.randn_like(first)
    for weights in (together, *([weight] for weight in alone)):
        optimizer = Muon(weights, weight_decay=0.2)
        optimizer.param_groups[0]["lr"] = 0.1
        optimizer.step()
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9 on")
def test_muon_steps_as_torch_s_does_on_a_matrix():
    generator = torch.Generator().manual_seed(0)
    ours = torch.randn(8, 6, 12, generator=generator)
    theirs, start = ours.flatten(0, 1).clone(), ours.clone()
    options = {"lr": 0.1, "weight_decay": 0.2, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
    optimizers = Muon([ours], weight_decay=0.2), torch.optim.Muon([theirs], **options)
    optimizers[0].param_groups[0]["lr"] = 0.1
    for _ in range(3):
        ours.grad = torch.randn(8, 6, 12, generator=generator)
        theirs.grad = ours.grad.flatten(0, 1).clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours.flatten(0, 1) - theirs).norm() < 0.03 * (ours - start).norm()
