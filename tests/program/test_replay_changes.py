"""A replay must not hide a change between calls, or code that does more than wiring."""

import random

import pytest
import torch
from torch import nn

import sparseconv as sc
import sparseconv.minkowski as ME

from replays import (
    CALLS,
    OPTIMISERS,
    Hourglass,
    Native,
    Outer,
    assert_same_step,
    body,
    twins,
)
from support import assert_near, cloud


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
    "a mode": setting(lambda part: part[1].train(not part.training)),
    "a momentum": setting(lambda part: setattr(part[1], "momentum", 0.9)),
    "a frozen weight": setting(lambda part: part[3].weight.requires_grad_(False)),
    "a weight": setting(lambda part: setattr(part[3], "weight", nn.Parameter(-part[0].weight))),
    "a layer": setting(lambda part: part.__setitem__(2, sc.nn.Tanh())),
    "an order": setting(lambda part: part.add_module("2", part._modules.pop("2"))),
    "a hook": setting(lambda part: part[2].register_forward_hook(lambda _, __, y: y + y)),
}


@pytest.mark.parametrize("mode", OPTIMISERS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_part_follows_what_changes_later(device, change, mode):
    models = twins(Outer(body(), CHANGES[change]).to(device), mode)
    for late in [False] * len(CALLS) + [True] * len(CALLS) + [False]:
        x = cloud(200, 4, device)
        assert_same_step(*models, lambda model: model(x, late))  # noqa: B023


SETTING, LOG = False, []


class Options:
    is_on = False

    def __deepcopy__(self, memo):
        return self

    def choose(self, first, second):
        return first


class Branching(nn.Module):
    def __init__(self, outside):
        super().__init__()
        self.part, self.last = body(), sc.nn.Conv3d(4, 4, 3)
        self.options, self.depths, self.count = outside, [1], 0


def counts(self, x):
    self.count += 1
    return self.last(self.part(x)) if self.count % 2 else self.part(x)


def logs(self, x):
    LOG.append(None)
    return self.last(self.part(x)) if len(LOG) // 2 % 2 else self.part(x)


def grows_a_list(self, x):
    depths, x = self.depths, self.part(x)
    depths += [1]
    for _ in self.depths:
        x = self.last(x)
    return x


def draws(self, x):
    return self.last(self.part(x)) if random.random() < 0.5 else self.part(x)


def asks_the_length(self, x):
    return self.last(self.part(x)) if len(x) % 2 else self.part(x)


def asks_the_shape(self, x):
    return self.last(self.part(x)) if x.features.shape[0] % 2 else self.part(x)


def reads_a_global(self, x):
    return self.last(self.part(x)) if SETTING else self.part(x)


def reads_an_object(self, x):
    return self.last(self.part(x)) if self.options.is_on else self.part(x)


def calls_an_object(self, x):
    return self.options.choose(self.part, self.last)(self.last(x))


@pytest.mark.parametrize("mode", OPTIMISERS)
@pytest.mark.parametrize(
    "forward",
    [
        *(counts, logs, grows_a_list, draws, asks_the_length, asks_the_shape),
        *(reads_a_global, reads_an_object, calls_an_object),
    ],
)
def test_code_that_does_more_than_wiring_is_followed(forward, mode, monkeypatch):
    outside = Options()
    models = twins(type("Net", (Branching,), {"forward": forward})(outside), mode)
    monkeypatch.setitem(globals(), "LOG", [None])
    for call in range(10):
        if call == 6:
            monkeypatch.setitem(globals(), "SETTING", True)
            monkeypatch.setattr(Options, "choose", lambda self, first, second: second)
            outside.is_on = True
        x = cloud(60 + call, 4, extent=20)

        def run(model, x=x, call=call):
            random.seed(call)
            return [model(x).features]

        assert_same_step(*models, run)


def test_training_follows_what_changes_between_steps(device):
    fast, net, plain = twins(Hourglass(Native()).to(device), "training")
    seen = []
    changes = [
        lambda model: setattr(model.merge.weight, "data", -model.merge.weight.data),
        lambda model: model.stem.weight.requires_grad_(False),
        lambda model: setattr(model.blocks[1], "shortcut", model.blocks[1].first),
        lambda model: model.blocks[2].norm.eval(),
        lambda model: model.blocks[0].linear.register_full_backward_hook(
            lambda *_: seen.append(model)
        ),
    ]
    for change in changes:
        for _ in range(12):  # it waits longer each time before it learns again
            x = cloud(100, 4, device)
            assert_same_step(fast, net, plain, lambda model: [model(x)["fine"].features])  # noqa: B023
        change(net), change(plain)
    assert_same_step(fast, net, plain, lambda model: [model(x)["fine"].features])
    assert seen == [net, plain]


def test_minkowski_layers_follow_their_kernel_generator(device):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = ME.MinkowskiConvolution(4, 4, 1, dimension=3)
            self.part = nn.Sequential(
                ME.MinkowskiConvolution(4, 4, 3, dimension=3),
                ME.MinkowskiBatchNorm(4),
                ME.MinkowskiReLU(),
            )

        def forward(self, x, dilation):
            if dilation:
                self.part[0].kernel_generator.kernel_dilation = dilation
            return self.part(self.first(x)) + x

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
