"""`PointTransformerV3` and `SPVCNN`."""

import copy

import pytest
import torch

import sparseconv as sc

from support import assert_near, cloud, leaf, with_gradients


def transformer(**settings):
    shape = {"planes": (8, 8, 16), "depths": (2, 1, 2), "head_width": 4, "patch": 48}
    shape |= {"decoder_planes": (8, 8), "decoder_depths": (1, 1)}
    return sc.models.PointTransformerV3(3, 4, **shape | settings)


def spvcnn(**settings):
    return sc.models.SPVCNN(3, 4, planes=(4, 4, 8, 8, 8, 8, 6, 4, 5), depth=1, **settings)


@pytest.fixture(params=[transformer, spvcnn])
def net(request, device):
    return request.param().to(device)


@pytest.mark.parametrize(
    ("name", "channels", "millions"),
    [("PointTransformerV3", (6, 20), 46.2), ("SPVCNN", (4, 19), 21.8)],
)
def test_the_sizes_are_the_papers(name, channels, millions):
    with torch.device("meta"):
        net = getattr(sc.models, name)(*channels)
    assert round(sum(each.numel() for each in net.parameters()) / 1e6, 1) == millions


def test_logits_are_at_the_input_s_sites_whatever_the_batch(net, device):
    samples = [cloud(rows, 3, device, batch_size=1, extent=40) for rows in (200, 0, 1, 90)]
    x = sc.collate(samples)
    y = net(x)
    assert y.grid is x.grid
    y.features.sin().sum().backward()
    assert all(each.grad.isfinite().all() for each in net.parameters())
    assert all(each.grad.any() for each in net.parameters() if each.ndim > 1)
    with torch.no_grad():
        assert_near(net.eval()(x).features, torch.cat([net(x).features for x in samples]), 1e-5)


@pytest.mark.parametrize("rows", [0, 1])
def test_training_on_few_rows(net, device, rows):
    y = net(cloud(rows, 3, device)).features
    y.sum().backward()
    assert y.shape == (rows, 4)
    assert all(each.grad.isfinite().all() for each in net.parameters())


def test_both_optimisers_give_the_plain_results(net, device):
    plain, x = copy.deepcopy(net), leaf(cloud(600, 3, device, extent=40))
    got, want = (
        with_gradients(run(x).features, [x.features, *run.parameters()])
        for run in (sc.optimize_for_training(net), plain)
    )
    assert_near(got[0], want[0], 1e-4)
    assert_near(*(torch.cat([g.flatten() for g in grads[1:]]) for grads in (got, want)), 1e-3)
    torch.testing.assert_close([*net.buffers()], [*plain.buffers()], rtol=1e-4, atol=1e-5)
    want = plain.eval()(x).features
    assert_near(sc.optimize_for_inference(net)(x).features, want, 1e-4)
    assert_near(sc.optimize_for_inference(net, dtype=torch.float16)(x).features, want, 1e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_gives_the_same_bits_on_every_run(net, device, dtype):
    x, runs = leaf(cloud(600, 3, device, extent=40)), []
    for run in (net, net, sc.optimize_for_training(net)):
        with torch.autocast(device, dtype):
            y = run(x).features
        runs.append(with_gradients(y, [x.features, *net.parameters()]))
    assert all(map(torch.equal, *runs[:2]))
    for results in runs:
        assert results[0].dtype is dtype
        assert_near(results[0], net(x).features, 16 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    "make", [lambda: transformer(depths=(1, 0, 0)), spvcnn], ids=["ptv3", "spvcnn"]
)
@pytest.mark.needs("torch.export")
def test_an_exported_network_runs_on_another_cloud(make):
    net, x, other = make().eval(), cloud(100, 3), cloud(300, 3, extent=30, batch_size=3)
    shapes = torch.export.ShapesCollection()
    shapes[x.features] = shapes[x.coords] = {0: torch.export.Dim("rows")}
    run = torch.export.export(net, (x,), dynamic_shapes=shapes).module()
    assert_near(run(other).features, net(other).features, 1e-5)


@pytest.mark.parametrize("shuffle", [False, True])
def test_blocks_take_four_curves_in_turn(shuffle):
    net, x, calls = transformer(shuffle=shuffle, drop_path=0.3), cloud(50, 3), []
    for layer in net.modules():
        if isinstance(layer, sc.nn.Attention):
            layer.register_forward_pre_hook(
                lambda _, args, scope: calls[-1].append(tuple(scope.values())), with_kwargs=True
            )
    for training in (True, True, True, False, False):
        calls.append([])
        net.train(training)(x)
        assert len(set(calls[-1][:4])) == 4
        assert calls[-1][4:] == calls[-1][:3]
    assert calls[3] == calls[4]
    assert (calls[0] == calls[1] == calls[2]) is not shuffle


@pytest.mark.parametrize("stride", [1, 2])
def test_spvcnn_takes_the_centres_of_sites_for_points(device, stride):
    net, x = spvcnn().to(device), cloud(300, 3, device, stride=stride, extent=30, low=-9)
    centres = (x.coords[:, 1:] + stride / 2) * 0.25
    assert_near(net(x, centres, 0.25, batch=x.coords[:, 0]), net(x).features, 1e-5)


def test_spvcnn_tells_points_in_one_voxel_apart(device):
    net, points = spvcnn().to(device).eval(), torch.rand(500, 3, device=device)
    x, _ = sc.voxelize(points, points, 0.25)
    logits = net(x, points, 0.25)
    assert logits.shape == (500, 4)
    assert len(logits.unique(dim=0)) > 4 * len(x)
    assert_near(sc.optimize_for_inference(net)(x, points, 0.25), logits, 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: transformer(depths=(1, 1)), ValueError, r"lengths \[3, 2, 2, 2\]"),
        (lambda: transformer(head_width=3), ValueError, r"got 3 for \(8, 8, 16\)"),
        (lambda: sc.models.SPVCNN(3, 4, planes=(8, 8)), ValueError, "9 planes.*got 2"),
        (lambda: spvcnn()(cloud(5, 3), torch.rand(5, 3)), TypeError, "go together"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
