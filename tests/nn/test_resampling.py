"""The generative layers, against dense torch."""

import pytest
import torch
import torch.nn.functional as F

import sparseconv as sc

from support import cloud, leaf, sites_of, with_gradients


def assert_same(got, want, x):
    torch.testing.assert_close(*(with_gradients(y, [x.features]) for y in (got, want)))


def shuffled_3d(dense, factor):
    """`F.pixel_shuffle` for three axes."""
    split = dense.unflatten(1, (-1, *factor)).permute(0, 1, 5, 2, 6, 3, 7, 4)
    return split.flatten(6).flatten(4, 5).flatten(2, 3)


@pytest.mark.parametrize("factor", [2, 3])
@pytest.mark.parametrize("divides", [False, True])
def test_each_is_torch_s_layer_in_two_dimensions(device, factor, divides):
    stride, low, side = 2 * factor if divides else 1, -6, 12
    x = leaf(cloud(100, 2 * factor**2, device, stride=stride, dims=2, extent=side, low=low))
    corner, finer = [low * stride] * 2, [low * stride * (1 if divides else factor)] * 2
    for layer, op in (
        (sc.nn.ChannelToSpace, F.pixel_shuffle),
        (sc.nn.Subdivide, lambda dense, factor: F.interpolate(dense, scale_factor=factor)),
    ):
        y = layer(factor)(x)
        assert (len(y), y.stride) == (100 * factor**2, (2 if divides else 1,) * 2)
        assert_same(y.dense(side * factor, finer), op(x.dense(side, corner), factor), x)
    y = sc.nn.SpaceToChannel(factor)(x)
    assert y.grid.parent is x.grid
    assert_same(
        y.dense(side // factor, corner), F.pixel_unshuffle(x.dense(side, corner), factor), x
    )


@pytest.mark.parametrize("stride", [1, 6, (2, 5, 1)])
def test_factors_and_strides_may_differ_by_axis(device, stride):
    factor, given = (2, 1, 3), cloud(60, 12, device)
    coords = given.coords.clone()
    coords[:, 1:] *= coords.new_tensor(stride)
    x = leaf(sc.SparseTensor(given.features, coords, stride=stride, shape=8))
    y = sc.nn.ChannelToSpace(factor)(x)
    assert y.grid.shape == (16, 8, 24)
    assert_same(y.dense(), shuffled_3d(x.dense(), factor), x)
    back = sc.nn.SpaceToChannel(factor)(y)
    assert torch.equal(back.features, x.features)
    assert torch.equal(back.dense(), x.dense())


def test_children_come_site_by_site_on_a_transposed_convolution_s_grid(device):
    x = sc.SparseTensor(torch.ones(2, 4), torch.tensor([[0, 2, -2], [1, 0, 0]]), stride=2).to(
        device
    )
    y = sc.nn.Subdivide(2)(x)
    assert sites_of(y.coords[:5]) == [(0, 2, -2), (0, 3, -2), (0, 2, -1), (0, 3, -1), (1, 0, 0)]
    grown = sc.nn.ConvTranspose2d(4, 4, 2, 2, expand=True).to(device)(x)
    assert y.coords is grown.coords is sc.nn.ChannelToSpace(2)(x).coords


def test_onto_picks_sites_and_undoes_space_to_channel(device):
    x, other = leaf(cloud(100, 3, device)), cloud(300, 1, device)
    coarse = sc.nn.SpaceToChannel(2)(x)
    assert torch.equal(sc.nn.ChannelToSpace(2)(coarse, x).features, x.features)
    got, want = (layer(coarse, other) for layer in (sc.nn.Subdivide(2), sc.nn.Unpool3d(2)))
    assert got.grid is other.grid
    assert torch.equal(got.features, want.features)


@pytest.mark.parametrize("kind", [sc.nn.Subdivide, sc.nn.ChannelToSpace, sc.nn.SpaceToChannel])
@pytest.mark.parametrize("factor", [1, 2])
def test_a_result_is_no_view_of_its_input(kind, factor):
    x = cloud(5, factor, dims=1)
    kind(factor)(x).features.zero_()
    assert x.features.all()


def test_labels_are_resampled_too(device):
    x = cloud(50, 1, device)
    x = x.with_features(torch.arange(50, device=device)[:, None] + 2**60)
    assert torch.equal(sc.nn.ChannelToSpace()(sc.nn.SpaceToChannel()(x), x).features, x.features)
    assert torch.equal(sc.nn.Subdivide()(x).features, x.features.repeat_interleave(8, 0))


@pytest.mark.parametrize("stride", [1, 4, (2, 1, 4)])
def test_subdivision_stays_inside_a_program(device, stride):
    def unit():
        return sc.nn.ConvNormAct(4, 4, 3)

    net = torch.nn.Sequential(unit(), unit(), sc.nn.Subdivide(2), *(unit() for _ in range(3)))
    net, given = net.to(device), cloud(60, 4, device)
    coords = given.coords.clone()
    coords[:, 1:] *= coords.new_tensor(stride)
    x, fast = (
        leaf(sc.SparseTensor(given.features, coords, stride=stride)),
        sc.optimize_for_training(net),
    )
    got, want = fast(x), net(sc.SparseTensor(x.features, coords, stride=stride))
    assert len(fast._runner.pieces) == 1
    assert torch.equal(got.coords, want.coords)
    for pair in zip(*(with_gradients(y.features, [x.features]) for y in (got, want)), strict=True):
        torch.testing.assert_close(*pair, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("per_site", [False, True])
def test_drop_path_zeroes_whole_samples_or_sites(device, per_site):
    layer, x = sc.nn.DropPath(0.25, per_site), cloud(2000, 3, device, batch_size=200, extent=3)
    gates = layer(x).features / x.features
    kept = gates[:, 0] != 0
    torch.testing.assert_close(gates, kept[:, None].expand(-1, 3) / 0.75)
    assert 0.65 < kept.float().mean() < 0.85
    assert set(x.coords[kept, 0].tolist()).isdisjoint(x.coords[~kept, 0].tolist()) is not per_site
    assert layer.eval()(x) is x


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sc.nn.Subdivide(0), "factor must be from 1"),
        (lambda: sc.nn.Subdivide((2, 2))(cloud(5, 1)), "one value or 3"),
        (lambda: sc.nn.Subdivide(2)(cloud(5, 1, stride=3)), r"does not divide.*\(3, 3, 3\)"),
        (lambda: sc.nn.Subdivide(2)(cloud(5, 1, low=2**30)), "must fit in int32"),
        (lambda: sc.nn.Subdivide(2)(cloud(5, 1, stride=4), cloud(5, 1)), r"\(2, 2, 2\), but onto"),
        (lambda: sc.nn.ChannelToSpace(2)(cloud(5, 12)), "multiple of 8 channels, got 12"),
        (lambda: sc.nn.SpaceToChannel(40)(cloud(5, 1)), "32768 offsets"),
        (lambda: sc.nn.DropPath(1.5), "got 1.5"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
