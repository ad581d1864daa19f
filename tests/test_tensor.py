import operator
import pickle

import numpy as np
import pytest
import torch

import sparseconv as sc

from support import cloud, leaf, sites_of, with_gradients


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


@pytest.mark.needs("torch.func")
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
        (lambda x: x + torch.ones(3), ValueError, "2 and 3 channels"),
        (lambda x: x * x.features, ValueError, r"each of 2 samples, got \[10, 2\].*with_features"),
        (lambda x: x - torch.ones(2, device="meta"), ValueError, "cpu.*meta"),
        (lambda x: x / x[1:], ValueError, "same sites, but have 10 and 9"),
        (lambda x: x + "1", TypeError, "unsupported operand"),
        (lambda x: x[0], TypeError, r"x\[\[0\]\] or x.sample\(0\)"),
        (lambda x: x[[1, 1]], ValueError, "is repeated"),
        (lambda x: x[[10]], IndexError, "there are 10, got the index 10"),
        (lambda x: x[torch.ones(3) > 0], IndexError, r"\[10\], got \[3\]"),
        (lambda x: x[torch.ones(3)], TypeError, "got torch.float32"),
        (lambda x: x[:, :, :], IndexError, "got 3 indices"),
        (lambda x: x[:, 2], IndexError, "channels: there are 2"),
        (lambda x: x.sample(-3), IndexError, "samples: there are 2, got the index -3"),
        (list, TypeError, "not iterable"),
        (lambda x: sc.SparseTensor(x.features, x.coords, reduce="min"), ValueError, "'min'"),
        (lambda x: sc.SparseTensor(x.features[1:], x.coords, reduce="sum"), ValueError, "9, 2"),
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


@pytest.mark.parametrize(
    "op", [operator.add, operator.sub, operator.mul, operator.truediv, operator.pow]
)
@pytest.mark.parametrize("shape", [None, (), (3,), (1, 3), (4, 3), (4, 1)])
def test_arithmetic_is_that_of_the_dense_tensor(device, op, shape):
    x = leaf(abs(shuffled(cloud(50, 3, device, torch.float64, batch_size=4))) + 0.5)
    other = spread = 1.5
    if shape is not None:
        other = (torch.rand(shape, dtype=x.dtype, device=device) + 0.5).requires_grad_()
        spread = other.view(*shape[:-1], 1, 1, 1, -1)
    inputs = [x.features] if shape is None else [x.features, other]
    places = x.coords.long().unbind(1)
    for order in (1, -1):
        y, dense = op(*(x, other)[::order]), x.features.new_ones(4, 8, 8, 8, 3)
        want = op(*(dense.index_put(places, x.features), spread)[::order])[places]
        assert y.grid is x.grid
        torch.testing.assert_close(with_gradients(y.features, inputs), with_gradients(want, inputs))


def test_arithmetic_with_numpy_numbers_sums_and_single_channels(device):
    x = cloud(50, 3, device)
    gate = shuffled(x[:, 0])
    assert torch.equal((np.float32(2) * x).features, sum([x, x]).features)
    assert torch.equal((x * gate).features, x.features * x.features[:, :1])
    assert torch.equal((x / gate).features, x.features / x.features[:, :1])
    assert (x.to(torch.float16) * torch.ones(2, 1, device=device)).dtype is torch.float32


INDICES = [slice(2, 5), slice(None, None, -2), slice(4, 1), [3, 0, -1], [], np.array([1, 2])]


@pytest.mark.parametrize("index", [*INDICES, np.arange(6) % 3 > 0], ids=str)
@pytest.mark.parametrize("as_tensor", [False, True])
def test_rows_channels_and_samples_are_picked_as_in_numpy(device, index, as_tensor):
    picked = np.arange(6)[index].tolist()
    if as_tensor and isinstance(index, np.ndarray):
        index = torch.from_numpy(index)
    x = cloud(6, 6, device, stride=2)
    assert torch.equal(x[index].coords, x.coords[picked])
    assert torch.equal(x[index, index].features, x.features[picked][:, picked])
    assert (x[index].stride, x[index].batch_size) == (x.stride, x.batch_size)
    assert x[:, index].grid is x[..., index].grid is x.grid

    x = shuffled(cloud(90, 2, device, batch_size=6))
    assert torch.equal(x.sample(index).dense(8), x.dense(8)[picked])
    assert x.sample(index).batch_offsets[-1] == len(x.sample(index))


def test_samples_keep_their_parents_and_may_stand_twice(device):
    x = leaf(cloud(90, 2, device, batch_size=3))
    up, y = sc.nn.Unpool3d(2), sc.nn.SumPool3d(2)(x)
    got, want = up(y.sample([2, 0, 2])).dense(8), up(y).dense(8)[[2, 0, 2]]
    grads = [torch.autograd.grad(t.sin().sum(), x.features, retain_graph=True) for t in (got, want)]
    torch.testing.assert_close((got, grads[0]), (want, grads[1]))
    assert torch.equal(x.sample(-1).dense(8), x.dense(8)[2:])


def test_collate_undoes_unbind(device):
    x = cloud(5, 2, device, batch_size=8)
    again = sc.collate(x.unbind())
    torch.testing.assert_close((again.features, again.coords), (x.features, x.coords))
    assert again.batch_size == 8
    assert x.sample([]).unbind() == ()
    coarse, up = sc.nn.SumPool3d(2)(shuffled(cloud(90, 2, device, batch_size=3))), sc.nn.Unpool3d(2)
    assert torch.equal(torch.cat([up(y).dense(8) for y in coarse.unbind()]), up(coarse).dense(8))


def test_an_attribute_with_a_method_s_name_is_stored():
    x = cloud(10, 2)
    x.sample = "kitchen"
    assert pickle.loads(pickle.dumps(x)).sample == "kitchen"


@pytest.mark.parametrize(
    ("reduce", "theirs"), [("mean", "mean"), ("sum", "sum"), ("max", "amax"), ("first", None)]
)
def test_repeated_coordinates_are_merged_by_the_named_reduction(device, reduce, theirs):
    coords = torch.randint(0, 3, (100, 3), device=device) * torch.tensor([1, 2, -2], device=device)
    features = torch.randn(100, 3, dtype=torch.float64, device=device, requires_grad=True)
    x = sc.SparseTensor(features, coords, stride=2, batch_size=5, reduce=reduce)
    given = sites_of(coords)
    sites = list(dict.fromkeys(given))
    assert (sites_of(x.coords), x.stride, x.batch_size) == (sites, (2, 2), 5)
    want = features[[given.index(site) for site in sites]]
    if theirs:
        rows = torch.tensor([[sites.index(site)] * 3 for site in given], device=device)
        want = torch.zeros_like(want).scatter_reduce(0, rows, features, theirs, include_self=False)
    torch.testing.assert_close(
        with_gradients(x.features, [features]), with_gradients(want, [features])
    )
