"""An optimised model's kernels join, normalise and select their input as they read it."""

import copy

import pytest
import torch
from torch import nn

import sparseconv as sc

from support import assert_near, cloud, with_gradients

TYPES = [(torch.float16, 6e-4), (torch.bfloat16, 5e-3)]


class Net(nn.Module):
    """A convolution of parts side by side. Each is a width, and what is done to that part."""

    def __init__(self, parts, out, size=3, groups=1):
        super().__init__()
        self.parts = nn.ModuleList()
        for width, kind in parts:
            norm = nn.BatchNorm1d(width)
            nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
            nn.init.normal_(norm.running_mean), norm.train(kind != "fixed")
            layers = {"plain": [nn.Tanh()], "relu": [norm, nn.ReLU()]}.get(kind, [norm])
            self.parts.append(sc.nn.Sequential(sc.nn.Linear(8, width), *layers))
        inputs = sum(width for width, _ in parts)
        self.conv = sc.nn.Conv3d(inputs, out, size, groups=groups, bias=False)

    def forward(self, x):
        parts = [part(x) for part in self.parts]
        return self.conv(sc.cat(parts) if len(parts) > 1 else parts[0]), parts


class Result(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)[0]


def check(net, x, dtype, tolerance):
    """The reference multiplies, in fp64, the very parts that the forward pass read."""
    net, x, found = net.to(x.features.device, dtype), x.to(dtype), []
    for limit in (None, 300_000):
        y, parts = sc.optimize_for_training(net, max_voxels=limit)(x)
        found.append(with_gradients(y.features, [net.conv.weight])[1])
    assert torch.equal(*found)
    exact = copy.deepcopy(net.conv).double()
    with sc.options(backend="portable"):
        y = exact(sc.cat(parts).detach().to(torch.float64))
        assert_near(found[0], with_gradients(y.features, [exact.weight])[1], tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize(
    ("rows", "parts", "out", "size", "groups"),
    [
        (3, [(8, "norm")], 8, 3, 1),
        (131, [(40, "relu")], 24, 5, 1),
        (9000, [(64, "relu")], 64, 3, 1),
        (2000, [(96, "relu")], 96, 3, 4),
        (600, [(128, "fixed")], 128, 3, 128),
        (1000, [(264, "norm")], 272, 3, 1),
        (700, [(20, "relu")], 16, 3, 1),
        (3000, [(96, "relu"), (32, "norm")], 96, 3, 1),
        (900, [(24, "plain"), (136, "relu")], 200, 1, 1),
        (500, [(72, "norm"), (16, "plain")], 12, 5, 1),
        (500, [(16, "relu"), (4, "relu")], 32, 3, 1),
        (500, [(16, "relu"), (8, "norm"), (8, "relu")], 32, 3, 1),
    ],
)
def test_the_weights_gradient_is_that_of_fp64(
    native, dtype, tolerance, rows, parts, out, size, groups
):
    x = cloud(rows, 8, native, extent=round(rows ** (1 / 3)) + 1)
    check(Net(parts, out, size, groups), x, dtype, tolerance)


def test_a_shift_that_overflows_fp16_reaches_no_sum(native):
    net = Net([(16, "relu")], 16)
    linear, norm, _ = net.parts[0]
    linear.weight.data.zero_(), linear.bias.data[3].fill_(-300), norm.weight.data[3].fill_(1)
    check(net, cloud(101, 8, native), *TYPES[0])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3)])
@pytest.mark.parametrize("widths", [(32, 16), (8, 64, 24), (4, 16, 4), (5, 8, 3), (16, 3)])
@pytest.mark.parametrize("frozen", [0, 1])
def test_each_norm_before_a_cat_gets_its_own_columns(native, dtype, tolerance, widths, frozen):
    net = Result(Net([(width, "norm") for width in widths], 16)).to(native, dtype)
    net.net.parts[:frozen].requires_grad_(False)
    exact, x = copy.deepcopy(net).double(), cloud(700, 8, native, dtype)

    def gradients(run, owner, x):
        layers = [layer for part in owner.net.parts[frozen:] for layer in part]
        return with_gradients(run(x).features, [layer.weight for layer in layers])

    got = gradients(sc.optimize_for_training(net), net, x)
    with sc.options(backend="portable"):
        want = gradients(exact, exact, x.to(torch.float64))
    for pair in zip(got, want, strict=True):
        assert_near(*pair, tolerance)
