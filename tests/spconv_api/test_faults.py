"""Where spconv is at fault, and we are not."""

import pytest
import torch
import torch.nn.functional as F

import sparseconv as sc
import sparseconv.spconv.pytorch as spconv
from sparseconv.spconv.cumm.tensorview import from_numpy, gemm

from networks import SpconvUNet
from spconv_api.reference import on, tensor
from support import assert_near

ACTIVATIONS = {
    gemm.Activation.ReLU: F.relu,
    gemm.Activation.Sigmoid: F.sigmoid,
    gemm.Activation.LeakyReLU: lambda features: F.leaky_relu(features, 0.2),
}


def test_eval_mode_has_the_gradients_and_the_bias_of_training(device):
    x, layer, found = tensor(device), on(device, spconv.SparseConv3d(3, 2, 3, 2, 1)), []
    for mode in (True, False):
        y = layer.train(mode)(x).features
        found.append([y, *torch.autograd.grad(y.sin().sum(), [x.features, *layer.parameters()])])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_sites_with_no_neighbour_get_bias_and_activation(device):
    x, layer = tensor(device), on(device, spconv.SubMConv3d(3, 4, 3, algo=spconv.ConvAlgo.Native))
    x.indices[:, 1:] *= 2
    layer.act_type = gemm.Activation.ReLU
    want = F.linear(x.features, layer.weight[:, 1, 1, 1], layer.bias).relu()
    assert_near(layer.eval()(x).features, want, 1e-12)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_activation_follows_the_added_input_once(device, size, activation):
    x, layer = tensor(device), on(device, spconv.SubMConv3d(3, 3, size))
    want = ACTIVATIONS[activation](layer(x).features + x.features)
    layer.act_type, layer.act_alpha = activation, 0.2
    with pytest.raises(ValueError, match="eval mode"):
        layer(x, x)
    assert_near(layer.eval()(x, x).features, want, 1e-12)


def test_a_submanifold_layer_ignores_the_shape(device):
    x, layer = tensor(device, 200), on(device, spconv.SubMConv3d(3, 2, 3))
    moved = x.indices - torch.tensor([0, 3, 3, 3], dtype=torch.int32, device=device)
    outside = spconv.SparseConvTensor(x.features, moved, [2, 2, 2], 2)
    assert torch.equal(layer(outside).features, layer(x).features)


def test_average_pooling_has_its_true_gradient(device):
    x, layer = tensor(device, 30, 2, (4, 4, 4)), spconv.SparseAvgPool3d(3, 2, 1)
    assert torch.autograd.gradcheck(
        lambda features: layer(x.replace_feature(features)).features, x.features, fast_mode=True
    )


def test_global_pooling_gives_every_channel_and_zeros_for_an_empty_sample(device):
    x = tensor(device)
    x.batch_size, x.features = 3, -x.features.abs()
    samples = [x.features[x.indices[:, 0] == sample] for sample in range(2)]
    for layer, reduce in (
        (spconv.SparseGlobalAvgPool(), torch.mean),
        (spconv.SparseGlobalMaxPool(), torch.amax),
    ):
        want = F.pad(torch.stack([reduce(rows, 0) for rows in samples]), (0, 0, 0, 1))
        assert_near(layer(x), want, 1e-12)


def test_empty_slots_get_the_mean_of_their_own_voxel(device):
    points, settings = torch.rand(60, 4), ([0.25] * 3, [0, 0, 0, 1, 1, 1], 4, 100, 3)
    make = spconv.utils.PointToVoxel(*settings, torch.device(device))
    padded, _, counts = make(points.to(device))
    filled = make(points.to(device), empty_mean=True)[0]
    for zeros, means, count in zip(padded, filled, counts.tolist(), strict=True):
        want = torch.cat([zeros[:count], zeros[:count].mean(0).expand(3 - count, -1)])
        torch.testing.assert_close(means, want)
    make = sc.spconv.utils.Point2VoxelCPU3d(*settings)
    arrays = make.point_to_voxel_empty_mean(from_numpy(points.numpy()))
    torch.testing.assert_close(torch.from_numpy(arrays[0].numpy()), filled.cpu())


@pytest.mark.parametrize("layout", ["RSCK", "RSKC", "KRSC"])
@pytest.mark.parametrize("size", [1, (3, 1, 3)])
def test_an_old_layout_is_converted_once(monkeypatch, layout, size):
    first, second = (spconv.SparseSequential(spconv.SubMConv3d(2, 4, size)) for _ in range(2))
    state = first.state_dict()
    order = {"RSCK": (1, 2, 3, 4, 0), "RSKC": (1, 2, 3, 0, 4), "KRSC": range(5)}[layout]
    saved = state["0.weight"].permute(*order)
    state["0.weight"] = saved = state["0.weight"].view(saved.shape) if size == 1 else saved
    monkeypatch.setenv("SPCONV_SAVED_WEIGHT_LAYOUT", layout)
    second.load_state_dict(state)
    assert torch.equal(second[0].weight, first[0].weight)
    assert state["0.weight"] is saved


def test_assigning_features_adding_in_place_and_selecting_rows(device):
    y = same = on(device, spconv.SubMConv3d(3, 3, 3, indice_key="k"))(x := tensor(device))
    y.features = before = y.features.relu()
    y += x
    assert y is same
    assert torch.equal(y.features, before + x.features)
    y.features.sum().backward()
    rows = torch.tensor([4, 0, 2], device=device)
    some = y.select_by_index(rows)
    assert torch.equal(some.features, y.features[rows])
    assert torch.equal(some.indices, y.indices[rows])
    assert (list(some.indice_dict), list(y.indice_dict)) == ([], ["k"])


@pytest.mark.parametrize("rows", [0, 1])
@pytest.mark.parametrize("optimise", [torch.nn.Module.train, sc.optimize_for_training])
def test_no_rows_in_or_out(device, rows, optimise):
    indices = torch.full((rows, 4), 4, dtype=torch.int32, device=device)  # on the edge that drops
    x = spconv.SparseConvTensor(torch.ones(rows, 3, device=device), indices, [5, 5, 5], 5)
    down = spconv.SparseConv3d(3, 2, 2, 2).to(device)(x)
    assert (down.features.shape, down.indices.shape) == ((0, 2), (0, 4))
    assert torch.equal(down.dense(), torch.zeros(5, 2, 2, 2, 2, device=device))
    net = SpconvUNet(3, 2).to(device)
    y = optimise(net)(x)
    y.features.sum().backward()
    assert y.features.shape == (rows, 2)
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())
