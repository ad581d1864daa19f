"""Parts of a frozen model are replayed from an earlier record. The plain model is the reference."""

import copy

import pytest
import torch
from torch import nn

import sparseconv as sc
import sparseconv.minkowski as ME

from support import assert_near, cloud, steps_of

CALLS = range(4)  # one settles the weights, one is remembered, and the rest can be replayed


def body():
    conv = sc.nn.Conv3d
    return nn.Sequential(conv(4, 4, 3), sc.nn.BatchNorm(4), sc.nn.ReLU(), conv(4, 4, 3))


def u_net():
    return sc.models.MinkUNet(4, 4, sc.models.Variant((8, 8, 8, 8), (1, 1, 1, 1), stem=8))


class Outer(nn.Module):
    """Calls ``before`` and then the part, twice."""

    def __init__(self, part, before):
        super().__init__()
        self.first, self.other = sc.nn.Conv3d(4, 4, 3), sc.nn.Conv3d(4, 4, 3, dilation=2)
        self.down, self.part, self.before = sc.nn.Conv3d(4, 4, 2, 2), part, before

    def forward(self, x, late):
        x = self.before(self, x) if late else self.first(x)
        y = self.part(x) + x
        return self.down(y).features, self.other(y).features


def setting(change):
    def before(net, x):
        change(net.part)
        return net.first(x)

    return before


def halved(net, x):
    return net.first(
        sc.SparseTensor(x.features, x.coords * torch.tensor([1, 2, 2, 2]).to(x.coords), stride=2)
    )


CHANGES = {
    "nothing": lambda net, x: net.first(x),
    "another map before it": lambda net, x: net.other(x),
    "a longer record": lambda net, x: net.first(net.first(x)),
    "another stride": halved,
    "a plain input": lambda net, x: x,
    "a dilation": setting(lambda part: setattr(part[0], "dilation", 2)),
    "an eps": setting(lambda part: setattr(part[1], "eps", 0.5)),
    "a mode": setting(lambda part: part[1].train()),
    "a weight": setting(lambda part: setattr(part[3], "weight", nn.Parameter(-part[0].weight))),
    "a layer": setting(lambda part: part.__setitem__(2, sc.nn.Tanh())),
    "a hook": setting(lambda part: part[2].register_forward_hook(lambda _, __, y: y + y)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_part_follows_what_changes_later(device, change):
    net = Outer(body(), CHANGES[change]).to(device).eval()
    fast = sc.optimize_for_inference(net)
    for late in [False] * len(CALLS) + [True] * len(CALLS) + [False]:
        x = cloud(200, 4, device)
        with torch.no_grad():
            for pair in zip(fast(x, late), net(x, late), strict=True):
                assert_near(*pair, 1e-5)


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_u_net_is_not_called_again(device, is_whole, monkeypatch):
    net = (u_net() if is_whole else Outer(u_net(), None)).to(device).eval()
    plain, fast = copy.deepcopy(net), sc.optimize_for_inference(net)
    clouds = [cloud(rows, 4, device, extent=30) for rows in (90, 300, 0, 9000, 1, 200)]
    extra = () if is_whole else (False,)
    with torch.no_grad():
        wanted = [plain(x, *extra) for x in clouds]
    for call, (x, want) in enumerate(zip(clouds, wanted, strict=True)):
        if call == 2:
            monkeypatch.delattr(sc.models.MinkUNet, "forward")
        got = fast(sc.SparseTensor(x.features, x.coords), *extra)
        assert_near(*((got.features, want.features) if is_whole else (got[0], want[0])), 1e-5)
    assert len(steps_of(fast)) == 1  # the first call's program serves the rest


def test_minkowski_layers_follow_their_kernel_generator(device):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.part = nn.Sequential(
                ME.MinkowskiConvolution(4, 4, 3, dimension=3), ME.MinkowskiBatchNorm(4)
            )

        def forward(self, x, dilation):
            if dilation:
                self.part[0].kernel_generator.kernel_dilation = dilation
            return self.part(x) + x

    net = Net().to(device).eval()
    fast = sc.optimize_for_inference(net)
    for dilation in [None] * len(CALLS) + [2] + [None] * len(CALLS):
        x = cloud(200, 4, device)
        x = ME.SparseTensor(x.features, x.coords)
        got = fast(x, dilation)
        assert got.coordinate_map_key == x.coordinate_map_key
        assert_near(got.F, net(x, dilation).F, 1e-5)


def test_a_global_hook_sees_every_layer():
    fast, x, seen = sc.optimize_for_inference(body()), cloud(50, 4), []
    for _ in CALLS:
        fast(x)
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(type(layer))):
        fast(x)
    assert seen.count(sc.nn.Conv3d) == 2
