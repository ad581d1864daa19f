"""`optimize_for_inference` on networks of stock layers."""

import copy
import pickle

import pytest
import torch
from torch import nn

import sparseconv as sc
import sparseconv.minkowski as ME

import networks
from networks import minkowski, randomised
from support import assert_near, cloud, steps_of


def test_a_u_net_becomes_the_plan_of_our_own(device):
    variant, x = networks.small_variant(), cloud(500, 3, device, extent=24)
    theirs = randomised(networks.MinkUNet(3, 4, variant)).to(device).eval()
    fast = sc.optimize_for_inference(
        ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(theirs))
    )
    for rows in (500, 0, 700):
        y = minkowski(cloud(rows, 3, device, extent=24))
        assert_near(fast(y).F, theirs(y).F, 1e-5)
    ours = sc.optimize_for_inference(sc.models.MinkUNet(3, 4, variant).to(device))
    ours(x)
    assert len(steps_of(fast)) == 1
    assert steps_of(fast) == steps_of(ours)


def test_loaded_weights_reach_the_native_layers(device):
    old, new = (randomised(networks.MinkUNet(3, 4, networks.small_variant())) for _ in range(2))
    for parameter in new.parameters():
        parameter.data += 0.1 * torch.rand_like(parameter)
    fast, x = sc.optimize_for_inference(old.to(device)), minkowski(cloud(300, 3, device))
    fast(x)
    fast.load_state_dict(new.state_dict())
    assert_near(fast(x).F, new.to(device).eval()(x).F, 1e-5)


class Custom(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.stem = nn.Sequential(ME.MinkowskiLinear(3, 8), ME.MinkowskiDropout())
        self.down, self.other = (ME.MinkowskiConvolution(8, 8, 2, 2, dimension=3) for _ in range(2))
        self.blocks = nn.Sequential(*(networks.BasicBlock(8, 8, dimension=3) for _ in range(4)))
        self.gate = ME.MinkowskiConvolution(8, 1, 3, bias=True, dimension=3)
        self.grow = ME.MinkowskiGenerativeConvolutionTranspose(8, 8, 3, 2, dimension=3)
        self.up = ME.MinkowskiConvolutionTranspose(8, 8, 2, 2, dimension=3)
        self.middle = middle

    def forward(self, x):
        skip = self.stem(x)
        y = self.middle(self, self.blocks(self.down(skip)))
        return {"coarse": y, "fine": ME.cat(self.up(y), self.up(y, skip), skip)}


def aliased(net, x):
    before, alias = x + x, ME.MinkowskiDropout().eval()(x)
    x += net.gate(x)
    return before + alias


MIDDLES = {
    "nothing": lambda net, x: x,
    "one channel": lambda net, x: net.gate(x) + x,
    "in place": aliased,
    "prune": lambda net, x: ME.MinkowskiPruning()(x, x.C[:, 1] % 4 == 0),
    "generate": lambda net, x: net.other(net.grow(x)) + x,
    "rewrap": lambda net, x: ME.SparseTensor(x.F.sin(), None, 1, x.coordinate_map_key, x._manager),
}


@pytest.mark.parametrize("middle", MIDDLES)
def test_a_user_s_own_network(device, middle):
    net = randomised(Custom(MIDDLES[middle])).to(device).eval()
    fast = sc.optimize_for_inference(net)
    for rows in (300, 0, 301):
        x = cloud(rows, 3, device, extent=12)
        got, want = fast(minkowski(x)), net(minkowski(x))
        for name, y in got.items():
            assert y.coordinate_map_key == want[name].coordinate_map_key
            assert torch.equal(y.C, want[name].C)
            assert_near(y.F, want[name].F, 1e-5)


def test_every_layer_and_copies(device):
    net, x = randomised(networks.MinkowskiLayers()).to(device).eval(), cloud(200, 5, device)
    fast = sc.optimize_for_inference(net, dtype=torch.float64)
    want = net.double()(x.to(torch.float64))
    for each in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        for pair in zip(each(x), want, strict=True):
            assert_near(*pair, 1e-11)


def test_dtype_reaches_a_field(device):
    net = nn.Sequential(ME.MinkowskiLinear(2, 2), ME.MinkowskiToSparseTensor()).to(device)
    field = ME.TensorField(torch.randn(9, 2), torch.rand(9, 3) * 2, device=device)
    got = sc.optimize_for_inference(net, dtype=torch.float64)(field)
    assert (got.dtype, field.dtype) == (torch.float64, torch.float32)
    assert_near(got.F, net(field).F, 1e-6)
