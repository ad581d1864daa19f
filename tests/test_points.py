"""Points and dense tensors in and out, and arithmetic on different sites."""

import pytest
import torch
import torch.nn.functional as F

import sparseconv as sc

from support import assert_near, cloud, leaf, sites_of, with_gradients


@pytest.mark.parametrize("stride", [1, 4])
def test_interpolation_is_grid_sample_over_the_sites_present(device, stride):
    x = leaf(cloud(200, 3, device, torch.float64, stride, extent=6))
    cells = (torch.rand(2, 50, 3, dtype=torch.float64, device=device) * 9 - 1.5).requires_grad_()
    batch = torch.arange(2, device=device).repeat_interleave(50)
    got = sc.interpolate(x, cells.flatten(0, 1) * stride * 0.1, 0.1, batch=batch)
    both = sc.cat([x, x.with_features(torch.ones_like(x.features[:, :1]))]).dense(6)
    sampled = F.grid_sample(both, (cells.flip(2) / 3 - 1)[:, None, None], align_corners=False)
    sums, shares = sampled.flatten(2).mT.flatten(0, 1).split([3, 1], 1)
    assert 0 < (shares == 0).sum() < 90
    want = sums / torch.where(shares > 0, shares, 1)
    for pair in zip(*(with_gradients(y, [x.features, cells]) for y in (got, want)), strict=True):
        assert_near(*pair, 1e-10)


@pytest.mark.parametrize("dims", [1, 2, 3, 4])
def test_interpolation_agrees_with_voxelize(device, dims):
    scattered = torch.randn(60, dims, device=device) * 3
    x, _ = sc.voxelize(scattered, torch.full((60, 1), 7.0, device=device), 0.3)
    for y in (x, sc.nn.AvgPool(2, dims=dims)(x)):
        assert_near(sc.interpolate(y, scattered, 0.3), torch.full((60, 1), 7.0), 1e-6)
    centres = (x.coords[:, 1:].double() + 0.5) * 0.3
    x = x.with_features(torch.randn(len(x), 2, device=device))
    assert_near(sc.interpolate(x, centres, 0.3), x.features, 1e-6)


@pytest.mark.parametrize("dims", [1, 2, 4])
def test_splatting_is_the_transpose_of_interpolation(device, dims):
    points, features = (torch.randn(40, n, dtype=torch.float64, device=device) for n in (dims, 2))
    x = sc.splat(points, features, 0.5)
    assert_near(x.features.sum(0), features.sum(0), 1e-12)
    probe = leaf(x)
    (want,) = torch.autograd.grad(sc.interpolate(probe, points, 0.5), probe.features, features)
    assert_near(x.features, want, 1e-13)
    assert len(sc.splat(points[:1], features[:1], 0.5)) == 2**dims
    assert len(sc.splat(points[:0], features[:0], 0.5)) == 0


def test_no_corner_wraps_around_int32(device):
    coords = torch.tensor([[0, 2**31 - 1], [0, -(2**31)]], device=device)
    x = sc.SparseTensor(torch.tensor([[2.0], [100.0]], device=device), coords)
    points = torch.tensor([[2**31 - 0.25]], dtype=torch.float64, device=device)
    assert sc.interpolate(x, points, 1).item() == 2
    assert sc.interpolate(x, -points, 1).item() == 100
    with pytest.raises(ValueError, match="int32"):
        sc.splat(points, points, 1)


def test_devoxelize_reads_each_point_s_cell(device):
    points = torch.randn(300, 3, device=device)
    x, inverse = sc.voxelize(points, points, 0.3)
    assert torch.equal(sc.devoxelize(x, points, 0.3), x.features[inverse])
    coarse = sc.nn.MaxPool3d(2)(x)
    kept = sc.prune(coarse, coarse.coords[:, 1] >= 0)
    want = sc.nn.Unpool3d(2)(coarse).features[inverse] * (points[:, :1] >= 0)
    assert torch.equal(sc.devoxelize(kept, points, 0.3), want)
    with pytest.raises(ValueError, match="2 samples, but batch is None"):
        sc.devoxelize(cloud(9, 1, device), points, 0.3)


def test_dense_round_trip(device):
    x = cloud(60, 3, device, stride=2, low=-4, batch_size=3)
    dense = x.dense(8, [-8] * 3).requires_grad_()
    y = sc.from_dense(dense, stride=2, origin=[-8] * 3)
    assert (sites_of(y.coords), y.batch_size) == (sorted(sites_of(x.coords)), 3)
    assert not (x - y).features.any()
    assert torch.equal(torch.autograd.grad(y.features, dense, y.features)[0], dense)
    assert len(sc.from_dense(dense, torch.ones_like(dense[:, 0], dtype=torch.bool))) == 3 * 8**3


def test_arithmetic_is_that_of_dense_tensors(device):
    a, b, c = (leaf(cloud(70, 2, device, torch.float64, extent=4)) for _ in range(3))
    got = (sc.union([a, -b, c]) * a - 2 * b) / 4
    p, q, r = (x.dense(4) for x in (a, b, c))
    inputs = [x.features for x in (a, b, c)]
    results = (with_gradients(y, inputs) for y in (got.dense(4), ((p - q + r) * p - 2 * q) / 4))
    for pair in zip(*results, strict=True):
        assert_near(*pair, 1e-13)
    assert sites_of(got.coords) == list(
        dict.fromkeys(s for x in (a, b, c) for s in sites_of(x.coords))
    )


def test_broadcast(device):
    x = cloud(40, 2, device, batch_size=3)
    summary = sc.nn.GlobalMaxPool()(x)
    assert torch.equal(sc.broadcast(summary, x).features, summary.features[x.coords[:, 0]])
    with pytest.raises(ValueError, match="40 sites for 3 samples"):
        sc.broadcast(x, x)
