import pickle

import pytest
import torch

import sparseconv as sc

from support import cloud, leaf, sites_of


def shuffled(x):
    order = torch.randperm(len(x), device=x.device)
    return sc.SparseTensor(x.features[order], x.coords[order], stride=x.stride)


def test_dense_places_each_site(device):
    coords = torch.tensor([[0, -2, 4], [1, 2, 0]], device=device)
    x = sc.SparseTensor(torch.tensor([[1.0], [2.0]], device=device), coords, stride=2)
    want = torch.zeros(2, 1, 3, 3)
    want[0, 0, 0, 2], want[1, 0, 2, 0] = 1, 2
    assert torch.equal(x.dense(origin=(-2, 0)).cpu(), want)
    assert x.dense((4, 5), (-2, 0)).shape == (2, 1, 4, 5)
    with pytest.raises(ValueError, match="below the origin"):
        x.dense()
    with pytest.raises(ValueError, match=r"need shape \[3, 3\], got \[2, 2\]"):
        x.dense(2, (-2, 0))


def test_cat_and_add_align_rows_by_coordinate(device):
    x = cloud(60, 3, device)
    for y in (x, shuffled(x)):
        assert torch.equal(sc.cat([x, y]).features, x.features.repeat(1, 2))
        assert torch.equal((x + y).features, 2 * x.features)
        assert (x + y).grid is x.grid


def test_cat_has_second_derivatives_and_follows_torch_func(device):
    x = cloud(20, 3, device=device, dtype=torch.float64)

    def joined(features):
        return sc.cat([x.with_features(features), x.with_features(features**2)]).features

    a = x.features
    assert torch.autograd.gradgradcheck(joined, a.clone().requires_grad_())
    torch.testing.assert_close(torch.func.grad(lambda a: joined(a).sum())(a), 1 + 2 * a)
    assert torch.equal(torch.vmap(joined)(a[None])[0], torch.cat([a, a**2], 1))


def test_add_takes_the_union_and_cat_refuses(device):
    a, b = leaf(cloud(300, 2, device)), leaf(cloud(300, 2, device))
    total = a + b
    assert sites_of(total.coords) == list(dict.fromkeys(sites_of(a.coords) + sites_of(b.coords)))
    assert torch.equal(total.dense(8), a.dense(8) + b.dense(8))
    total.features.sum().backward()
    assert a.features.grad.eq(1).all()
    assert b.features.grad.eq(1).all()
    with pytest.raises(ValueError, match="same sites, but have 300 and 300"):
        sc.cat([a, b])


def test_prune_pickle_and_to_keep_the_parent(device):
    x = cloud(80, 2, device)
    y = sc.nn.SumPool3d(2)(x)
    mask = y.features[:, 0] > 0
    pruned = sc.prune(y, mask)
    assert torch.equal(pruned.coords, y.coords[mask])
    assert torch.equal(pruned.features, y.features[mask])
    up = sc.nn.ConvTranspose3d(2, 2, 2, 2).to(device)
    for z in (pruned, pickle.loads(pickle.dumps(pruned)), pruned.to("cpu").to(device)):
        assert torch.equal(up(z).coords, x.coords)


def test_torch_loads_a_tensor_in_its_restricted_mode(device, tmp_path):
    x = cloud(80, 2, device)
    y = sc.nn.SumPool3d(2)(x)
    torch.save(y, tmp_path / "y.pt")
    z = torch.load(tmp_path / "y.pt", weights_only=True, map_location="cpu")
    assert (z.stride, z.batch_size) == (y.stride, y.batch_size)
    torch.testing.assert_close(
        (z.features, z.coords, z.grid.parent.coords),
        (y.features, y.coords, x.coords),
        rtol=0,
        atol=0,
        check_device=False,
    )


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("_batch_size", 1, "of 1 samples has batch indices 0 to 1"),
        ("_stride", (1, 1), "one value or 3"),
        ("_parent", 3, "cannot have the parent 3"),
    ],
)
def test_a_damaged_grid_is_refused_as_it_loads(field, value, message):
    grid = sc.Grid(torch.tensor([[0, 0, 0, 0], [1, 0, 0, 0]]))
    setattr(grid, field, value)
    with pytest.raises(ValueError, match=message):
        pickle.loads(pickle.dumps(grid))


def test_to_casts_the_features_alone():
    x = cloud(5, 2).to(torch.float64)
    assert (x.dtype, x.coords.dtype) == (torch.float64, torch.int32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.with_features(x.features[1:]), ValueError, r"\[10, C\].*got \[9, 2\]"),
        (lambda x: x.with_features(x.features[:, 0]), ValueError, r"got \[10\]"),
        (lambda x: x.with_features(x.features.to("meta")), ValueError, "meta.*cpu"),
        (lambda x: sc.SparseTensor([1], x.coords), TypeError, "got list"),
        (lambda x: x + cloud(10, 3), ValueError, "2 and 3 channels"),
        (lambda x: x + cloud(10, 2, stride=2), ValueError, r"\(1, 1, 1\) and \(2, 2, 2\)"),
        (lambda x: sc.cat([x, x.features]), TypeError, "got Tensor"),
        (lambda x: sc.prune(x, torch.ones(10)), TypeError, "bool, got torch.float32"),
        (lambda x: sc.prune(x, torch.ones(3) > 0), ValueError, r"\[10\], got \[3\]"),
        (lambda x: x.grid.lookup(x.coords[:, :3]), ValueError, "4 columns, coords has 3"),
    ],
)
def test_mismatches_name_both_sides(call, error, message):
    with pytest.raises(error, match=message):
        call(cloud(10, 2))


def test_attributes_can_be_added_and_are_stored():
    x = cloud(10, 2)
    x.scene = "kitchen"
    assert pickle.loads(pickle.dumps(x)).scene == "kitchen"


@pytest.mark.parametrize("dims", [1, 2, 3, 4])
def test_a_dense_tensor_is_contiguous(device, dims):
    assert cloud(10, 3, device, dims=dims).dense(8).is_contiguous()
