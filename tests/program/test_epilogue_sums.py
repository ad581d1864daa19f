"""On a GPU, an optimised model's convolutions take the sums of its norms. Eager ones do not."""

import copy

import pytest
import torch
from torch import nn

import sparseconv as sc

from support import assert_near, cloud, leaf


class Net(nn.Module):
    """Norms with and without a ReLU and a residual, on both sides of every kind of layer."""

    def __init__(self, width, groups):
        super().__init__()
        unit = sc.nn.ConvNormAct
        self.stem, self.inner = unit(8, width, 5), unit(width, width, 3, groups=groups)
        self.outer, self.linear = unit(width, width, 3), unit(width, width, 1, activation=False)
        self.down, self.up = unit(width, 64, 2, 2), sc.nn.ConvTranspose3d(64, 32, 2, 2)
        self.tail = sc.nn.Sequential(nn.BatchNorm1d(32))
        self.head = sc.nn.Conv3d(32 + width, 8, 3)

    def forward(self, x):
        x = self.stem(x)
        x = self.linear(self.outer(self.inner(x), residual=x))
        return self.head(sc.cat([self.tail(self.up(self.down(x))), x]))


def step(run, net, x, dtype):
    with torch.autocast("cuda", dtype):
        out = run(x).features
    # The bias before a norm has no gradient but its rounding.
    leaves = [x.features, *(p for p in net.parameters() if p is not net.up.bias)]
    return [out, *torch.autograd.grad(out.float().sin().sum(), leaves)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.02), (torch.bfloat16, 0.08)])
@pytest.mark.parametrize(
    ("rows", "width", "groups"), [(131, 40, 1), (3000, 96, 4), (40_000, 128, 1), (5000, 64, 2)]
)
def test_results_are_the_plain_models_at_any_capacity(gpu, dtype, tolerance, rows, width, groups):
    net, x = Net(width, groups).cuda(), leaf(cloud(rows, 8, gpu, extent=round(rows ** (1 / 3)) + 3))
    plain = copy.deepcopy(net)
    got, want = step(sc.optimize_for_training(net), net, x, dtype), step(plain, plain, x, dtype)
    for pair in zip(net.buffers(), plain.buffers(), strict=True):
        torch.testing.assert_close(*pair, atol=tolerance / 20, rtol=tolerance / 20)
    for ours, theirs in zip(got, want, strict=True):
        assert (ours - theirs).double().norm() <= tolerance * theirs.double().norm()
    roomy = sc.optimize_for_training(net, max_voxels=700_000)
    assert all(map(torch.equal, got, step(roomy, net, x, dtype)))


@pytest.mark.parametrize("inputs", [4, 8, 16])
@pytest.mark.parametrize("rows", [5, 1000, 100_000])
def test_a_large_mean_does_not_swamp_the_variance(gpu, rows, inputs):
    conv, norm = sc.nn.Conv3d(inputs, 24, 3), nn.BatchNorm1d(24, momentum=1.0)
    conv.weight.data *= 10
    conv.bias.data += 1500
    net, x = sc.nn.Sequential(conv, norm).cuda(), cloud(rows, inputs, gpu, extent=60)
    with torch.autocast("cuda", torch.float16):
        sc.optimize_for_training(net)(x)
        sums = conv(x).features.double()
    assert_near(norm.running_mean, sums.mean(0), 1e-6)
    assert_near(norm.running_var, sums.var(0), 1e-5)
