import numpy as np
import pytest
import torch

import sparseconv as sc

from support import cloud, sites_of, with_gradients

REDUCTIONS = {"mean": np.mean, "sum": np.sum, "max": np.max, "first": lambda rows, axis: rows[0]}


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("dims", "size"), [(1, 0.05), (3, 0.4), (2, (0.1, 0.3))])
def test_voxels_match_numpy(device, reduce, dims, size):
    random = np.random.default_rng(0)
    points, features = random.normal(size=(500, dims)), random.normal(size=(500, 3))
    batch = random.integers(0, 3, 500)
    members = {}
    for row, site in enumerate(np.c_[batch, np.floor(points / size)].astype(int).tolist()):
        members.setdefault(tuple(site), []).append(row)

    p, f, b = (torch.tensor(array, device=device) for array in (points, features, batch))
    x, inverse = sc.voxelize(p, f, size, batch=b, reduce=reduce)
    assert sites_of(x.coords) == list(members)
    assert all((inverse[rows] == voxel).all() for voxel, rows in enumerate(members.values()))
    want = [REDUCTIONS[reduce](features[rows], axis=0) for rows in members.values()]
    np.testing.assert_allclose(x.features.cpu(), want, atol=1e-12)


def test_cells_are_worked_out_in_float64(device):
    """These points lie on cell borders, where a reciprocal or float32 would move some."""
    points = 6_277_550 + np.arange(2000.0)[:, None] * 0.15
    tensor = torch.tensor(points, device=device)
    x, inverse = sc.voxelize(tensor, tensor, 0.15)
    assert x.coords[inverse, 1].tolist() == np.floor(points[:, 0] / 0.15).tolist()


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_gradients_reach_the_points(device, reduce):
    points = torch.rand(12, 2, device=device)
    features = torch.randn(12, 2, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda f: sc.voxelize(points, f, 0.4, reduce=reduce)[0].features, features
    )


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_no_points_give_no_voxels(device, reduce):
    empty = torch.empty(0, 3, device=device)
    x, inverse = sc.voxelize(empty, empty, 1.0, reduce=reduce)
    assert (x.features.shape, x.coords.shape, inverse.shape) == ((0, 3), (0, 4), (0,))


@pytest.mark.parametrize(
    ("points", "size", "options", "message"),
    [
        ([[0.0], [np.nan]], 1, {}, "1 of 2 points are not finite; the first is row 1"),
        ([[0.0], [np.inf]], 1, {}, "not finite"),
        ([[0.0], [1e9]], 0.1, {}, "must fit in int32, got 10000000000"),
        ([[0.0], [1.0]], 0, {}, "voxel_size must be"),
        ([[0.0], [1.0]], 1, {"reduce": "median"}, "'median'"),
        ([[0.0], [1.0]], 1, {"batch": np.array([0, -1])}, "negative, got -1"),
        ([[0.0], [1.0]], 1, {"batch": np.array([0])}, r"\[2\], got \[1\]"),
        ([[0.0]], 1, {}, r"\[1, C\] to match points, got \[2, 1\]"),
    ],
)
def test_bad_points_are_named(points, size, options, message):
    with pytest.raises(ValueError, match=message):
        sc.voxelize(np.array(points), np.ones((2, 1)), size, **options)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, inverse, labels: (x, labels, inverse),
        lambda x, inverse, labels: {"x": x, "labels": labels.numpy(), "inverse": inverse.clone()},
    ],
)
def test_collate_joins_labels_and_shifts_inverse_maps(form):
    parts = []
    for count in (30, 0, 50):
        x, inverse = sc.voxelize(torch.rand(count, 3), torch.randn(count, 2), 0.4)
        parts.append((x, inverse, torch.randint(5, (count,))))
    batch = sc.collate([form(*part) for part in parts])
    x, labels, inverse = batch.values() if isinstance(batch, dict) else batch
    assert x.batch_offsets.diff().tolist() == [len(part[0]) for part in parts]
    assert torch.equal(labels, torch.cat([part[2] for part in parts]))
    assert torch.equal(x.features[inverse], torch.cat([p[0].features[p[1]] for p in parts]))


def test_collate_keeps_numbers_and_names():
    x, labels, names = sc.collate([(cloud(4, 2), 7, "a"), (cloud(6, 2), 8, "b")])
    assert (x.batch_size, labels.tolist(), names) == (4, [7, 8], ["a", "b"])
    with pytest.raises(ValueError, match=r"sample 0 has 2 channels.*sample 1 has 3"):
        sc.collate([cloud(4, 2), cloud(4, 3)])


@pytest.mark.parametrize(
    "copied", [lambda rows: rows, torch.clone, torch.Tensor.numpy, torch.Tensor.int]
)
def test_collate_shifts_each_inverse_by_its_own_tensor(copied):
    def sample(points):
        coarse, fine = (sc.voxelize(points, points, size) for size in (0.5, 0.1))
        return coarse.tensor, fine.tensor, copied(fine.inverse), copied(coarse.inverse)

    samples = [sample(torch.rand(count, 3)) for count in (40, 70, 55)]
    batch = sc.collate(samples)
    for tensor, rows in ((0, 3), (1, 2)):
        want = torch.cat([each[tensor].features[each[rows]] for each in samples])
        assert torch.equal(batch[tensor].features[batch[rows]], want)


def test_collate_refuses_what_could_be_labels_or_an_inverse():
    x = cloud(3, 1)
    with pytest.raises(ValueError, match="labels or an inverse map"):
        sc.collate([(x, torch.tensor([2, 0, 1]))] * 2)
    assert sc.collate([{"x": x, "labels": torch.tensor([2, 0, 1])}] * 2)["labels"].max() == 2


@pytest.mark.parametrize("max_voxels", [None, 20])
@pytest.mark.parametrize("max_points", [None, 2])
@pytest.mark.parametrize("bounds", [None, ((-1, 0.5), (1.52, 2))])
def test_a_range_and_limits(device, max_voxels, max_points, bounds):
    points, batch = torch.randn(600, 2).double(), torch.randint(3, (600,))
    features = torch.randn(600, 3, dtype=torch.float64, device=device, requires_grad=True)
    limits = {"bounds": bounds, "max_voxels": max_voxels, "max_points": max_points}
    x, inverse = sc.voxelize(points.to(device), features, 0.25, batch=batch.to(device), **limits)

    cells = ((points - torch.tensor(bounds[0] if bounds else 0)) / 0.25).floor().int().tolist()
    voxels, sites = {}, [(b, *cell) for b, cell in zip(batch.tolist(), cells, strict=True)]
    for point, (b, i, j) in enumerate(sites):
        has_room = sum(site[0] == b for site in voxels) != max_voxels or (b, i, j) in voxels
        if has_room and (bounds is None or (0 <= i < 10 and 0 <= j < 6)):
            voxels.setdefault((b, i, j), []).append(point)
    rows = {site: row for row, site in enumerate(voxels)}
    assert x.grid.shape == (bounds and (10, 6))
    assert [tuple(site) for site in x.coords.tolist()] == list(voxels)
    assert inverse.tolist() == [rows.get(site, -1) for site in sites]
    want = torch.stack([features[members[:max_points]].mean(0) for members in voxels.values()])
    torch.testing.assert_close(x.features, want)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), features) for y in (x.features, want))
    )


def test_points_with_no_voxel_keep_their_mark_in_a_batch():
    points = torch.tensor([[5.0], [0.5], [1.5], [0.7]])
    sample = tuple(sc.voxelize(points, points, 1, bounds=[[0], [2]]))
    assert sc.collate([sample, sample])[1].tolist() == [-1, 0, 1, 0, -1, 2, 3, 2]
    assert len(sc.voxelize(points, points, 1, bounds=[[8], [9]]).tensor) == 0


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"bounds": [0, 0, 1, 1]}, "lower and an upper corner"),
        ({"bounds": [[0, 0], [1, 0]]}, "voxels in bounds must be from 1"),
        ({"max_points": 0}, "max_points must be from 1"),
    ],
)
def test_bad_limits(limits, message):
    with pytest.raises(ValueError, match=message):
        sc.voxelize(torch.rand(5, 2), torch.rand(5, 1), 0.1, **limits)


@pytest.mark.parametrize(("reduce", "theirs"), [("mean", "mean"), ("sum", "sum"), ("max", "amax")])
def test_onto_an_existing_grid(device, reduce, theirs):
    grid = cloud(40, 1, device, stride=2, extent=4, low=-2).grid
    points = torch.rand(100, 3, dtype=torch.float64, device=device) * 4 - 2
    features = torch.randn(100, 2, dtype=torch.float64, device=device, requires_grad=True)
    batch = torch.randint(0, 2, (100,), device=device)
    x, inverse = sc.voxelize(points, features, 0.5, batch=batch, reduce=reduce, onto=grid)
    sites = sites_of(grid.coords)
    cells = sites_of(torch.cat([batch[:, None], points.floor().long() * 2], 1))
    assert x.grid is grid
    assert inverse.tolist() == [sites.index(c) if c in sites else -1 for c in cells]
    rows = (inverse % 41)[:, None].expand(-1, 2)
    want = features.new_zeros(41, 2).scatter_reduce(0, rows, features, theirs, include_self=False)
    torch.testing.assert_close(
        with_gradients(x.features, [features]), with_gradients(want[:40], [features])
    )
    with pytest.raises(ValueError, match="takes no bounds and no limits"):
        sc.voxelize(points, features, 0.5, batch=batch, onto=x, max_points=3)
