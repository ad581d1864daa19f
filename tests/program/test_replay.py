"""Parts of a model are replayed from an earlier record. The plain model is the reference."""

import copy
import random
import sys
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import sparseconv as sc
import sparseconv.minkowski as ME
import sparseconv.spconv.pytorch as spconv

from support import assert_near, cloud, steps_of

CALLS = range(4)  # the second is remembered, and the rest can be replayed
OPTIMISERS = {"inference": sc.optimize_for_inference, "training": sc.optimize_for_training}


@contextmanager
def calls_of(function):
    calls = []

    def watch(frame, event, _):
        if event == "call" and frame.f_code is function.__code__:
            calls.append(frame.f_locals["self"])

    sys.setprofile(watch)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def twins(net, mode):
    """An optimised model, the model that it runs, and a plain copy."""
    net.train(mode == "training")
    plain, fast = copy.deepcopy(net), OPTIMISERS[mode](net)
    return fast, fast._model, plain


def assert_same_step(fast, net, plain, run):
    """``run(model)`` gives matrices. In training, gradients and statistics must agree too."""
    found = []
    for model, owner in ((fast, net), (plain, plain)):
        owner.zero_grad()
        with torch.set_grad_enabled(fast.training):
            out = run(model)
        if out[0].requires_grad:
            sum(each.sin().mean() for each in out if len(each)).backward()
        grads = {name: p.grad for name, p in owner.named_parameters() if p.grad is not None}
        found.append((out, grads, owner.state_dict()))
    assert_close(*found, atol=2e-4, rtol=2e-3)


def body():
    conv = sc.nn.Conv3d
    return nn.Sequential(conv(4, 4, 3), sc.nn.BatchNorm(4), sc.nn.SiLU(), conv(4, 4, 3))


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


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_u_net_is_not_called_again(device, is_whole):
    net = (u_net() if is_whole else Outer(u_net(), None)).to(device).eval()
    fast, extra = sc.optimize_for_inference(net), () if is_whole else (False,)
    for call, rows in enumerate((90, 300, 0, 9000, 1, 200)):
        x = cloud(rows, 4, device, extent=30)
        with calls_of(sc.models.MinkUNet.forward) as calls:
            got = fast(sc.SparseTensor(x.features, x.coords), *extra)
        assert len(calls) == (call < 2 or not rows)
        with torch.no_grad():
            want = net(x, *extra)
        assert_near(*((got.features, want.features) if is_whole else (got[0], want[0])), 1e-5)
    assert len(steps_of(fast)) == 1  # the first call's program serves the rest


def replace_feature(x, features):
    """As projects have it that serve both versions of spconv."""
    if "replace_feature" in x.__dir__():
        return x.replace_feature(features)
    x.features = features
    return x


class Native:
    def tensor(self, x):
        return sc.SparseTensor(x.features, x.coords)

    def layers(self, key):
        same, down = (sc.nn.Conv3d(4, 4, *sizes, bias=False) for sizes in ((3,), (2, 2)))
        return same, down, sc.nn.ConvTranspose3d(4, 4, 2, 2)

    def put(self, x, features):
        return x.with_features(features)


class Minkowski:
    def tensor(self, x):
        return ME.SparseTensor(x.features, x.coords)

    def layers(self, key):
        same, down = (
            ME.MinkowskiConvolution(4, 4, *sizes, dimension=3) for sizes in ((3,), (2, 2))
        )
        return same, down, ME.MinkowskiConvolutionTranspose(4, 4, 2, 2, dimension=3)

    def put(self, x, features):
        key, manager = x.coordinate_map_key, x.coordinate_manager
        return ME.SparseTensor(features, coordinate_map_key=key, coordinate_manager=manager)


class Spconv:
    def tensor(self, x):
        indices = x.coords - F.pad(x.coords[:, 1:].amin(0), (1, 0))
        shape = (indices[:, 1:].amax(0) + random.randint(4, 9)).tolist()
        return spconv.SparseConvTensor(x.features, indices, shape, 2)

    def layers(self, key):
        return (
            spconv.SubMConv3d(4, 4, 3, bias=False, indice_key=f"same{key}"),
            spconv.SparseConv3d(4, 4, 3, 2, 1, bias=False, indice_key=f"down{key}"),
            spconv.SparseInverseConv3d(4, 4, 3, indice_key=f"down{key}"),
        )

    def put(self, x, features):
        return replace_feature(x, features)


class Residual(spconv.SparseModule):
    def __init__(self, front, level):
        super().__init__()
        self.front, self.first, self.second = front, front.layers(level)[0], front.layers(level)[0]
        self.norm, self.linear, self.shortcut = nn.BatchNorm1d(4), nn.Linear(4, 4), None

    def forward(self, x):
        y = self.first(x)
        y = self.second(self.front.put(y, F.silu(self.norm(y.features))))
        if self.shortcut is not None:
            x = self.shortcut(x)
        return self.front.put(y, self.linear(y.features) + x.features)


class Hourglass(nn.Module):
    """It gives a tensor on the input's sites, and one on the coarsest."""

    def __init__(self, front):
        super().__init__()
        self.front, self.stem = front, front.layers(0)[0]
        self.blocks = nn.ModuleList(Residual(front, level) for level in range(3))
        _, downs, ups = zip(*map(front.layers, range(2)), strict=True)
        self.downs, self.ups = nn.ModuleList(downs), nn.ModuleList(ups)
        self.merge = nn.Linear(8, 4)

    def forward(self, x):
        x, skips = self.blocks[0](self.stem(x)), []
        for level in range(len(self.downs)):
            skips.append(x)
            x = self.blocks[level + 1](self.downs[level](x))
        coarsest = x
        for up in reversed(self.ups):
            x = up(x)
            both = torch.cat([x.features, skips.pop().features], dim=1)
            x = self.front.put(x, self.merge(both))
        return {"fine": x, "coarse": coarsest}


@pytest.mark.parametrize("mode", OPTIMISERS)
@pytest.mark.parametrize("front", [Native(), Minkowski(), Spconv()], ids=lambda x: type(x).__name__)
def test_users_own_wiring_is_replayed(device, front, mode):
    fast, net, plain = twins(Hourglass(front).to(device), mode)
    for call, rows in enumerate((90, 300, 2000, 40, 200)):
        x, seed = cloud(rows, 4, device, extent=14), random.random()

        def run(model, x=x, seed=seed):
            random.seed(seed)
            out = model(front.tensor(x))
            # Its keys, its parents or its manager's maps must serve a layer that comes later.
            later = copy.deepcopy(plain.ups[1])(out["coarse"])
            return [y.features for y in (*out.values(), later)]

        with calls_of(Residual.forward) as calls:
            assert_same_step(fast, net, plain, run)
        assert any(each in net.blocks for each in calls) == (call < 2)


def random_wiring(front, rng):
    """A block with a random ``forward``: shared layers, tensors used twice, and writes in place."""
    layers, norms = nn.ModuleList(), nn.ModuleList(nn.BatchNorm1d(4) for _ in range(3))
    kinds = [front.layers(level) for level in range(2)]
    levels, lines, has_gone_down = {"x": 0}, [], False
    for index in range(rng.randint(6, 14)):
        name, a = f"v{index}", rng.choice([*levels])
        b, level = rng.choice([v for v in levels if levels[v] == levels[a]]), levels[a]
        choice = rng.choice(["same", "same", "stride", "norm", "add", "cat", "in place"])
        if a == "x" or choice == "same" or (choice == "stride" and has_gone_down and not level):
            layers.append(rng.choice([kinds[level][0], front.layers(level)[0]]))
            value = f"self.layers[{len(layers) - 1}]({a})"
        elif choice == "stride":
            layers.append(kinds[0][1 + level])
            value, level, has_gone_down = f"self.layers[{len(layers) - 1}]({a})", 1 - level, True
        else:
            last = len(layers.append(nn.Linear(8, 4))) - 1
            features = {
                "norm": f"F.silu(self.norms[{rng.randrange(3)}]({a}.features))",
                "add": f"{a}.features + {b}.features",
                "cat": f"self.layers[{last}](torch.cat([{a}.features, {b}.features], 1))",
                "in place": f"torch.tanh_(({a}.features + {a}.features).add_({b}.features))",
            }[choice]
            value = f"self.front.put({a}, {features})"
        lines.append(f"    {name} = {value}")
        levels[name] = level
    results = ", ".join(rng.sample([*levels][1:], 2))
    scope = {"F": F, "torch": torch}
    exec("\n".join(["def forward(self, x):", *lines, f"    return {results}"]), scope)
    block = type("Block", (nn.Module,), {"forward": scope["forward"]})()
    block.front, block.layers, block.norms = front, layers, norms
    return block


class Around(nn.Module):
    def __init__(self, front, block):
        super().__init__()
        self.first, self.block, self.last = front.layers(0)[0], block, front.layers(0)[0]

    def forward(self, x, is_direct):
        x = x if is_direct else self.first(x)
        return [y.features for y in (*self.block(x), self.last(x))]


@pytest.mark.parametrize("seed", range(12))
def test_random_wiring(device, seed):
    rng, front = random.Random(seed), (Native, Minkowski, Spconv)[seed % 3]()
    models = twins(
        Around(front, random_wiring(front, rng)).to(device), [*OPTIMISERS][seed // 3 % 2]
    )
    for call in range(8):
        x, shapes = cloud(rng.randint(30, 300), 4, device), rng.random()

        def run(model, x=x, shapes=shapes, is_direct=call > 4):
            random.seed(shapes)
            return model(front.tensor(x), is_direct)

        assert_same_step(*models, run)


class Detector(nn.Module):
    """It writes to its argument and needs values, so only its stages can be replayed."""

    def __init__(self):
        super().__init__()
        front = Spconv()
        self.stem, self.first, self.down = (
            front.layers(0)[0],
            Residual(front, 0),
            front.layers(0)[1],
        )
        self.second = Residual(front, 1)

    def forward(self, batch):
        batch["fine"] = self.first(self.stem(batch["input"]))
        return [batch["fine"].features, self.second(self.down(batch["fine"])).dense()]


@pytest.mark.parametrize("mode", OPTIMISERS)
def test_the_stages_of_a_detector_are_replayed(device, mode):
    fast, net, plain = twins(Detector().to(device), mode)
    for call in CALLS:
        x = Spconv().tensor(cloud(200, 4, device))
        with calls_of(Residual.forward) as calls:
            assert_same_step(fast, net, plain, lambda model: model({"input": x}))  # noqa: B023
        assert (net.first in calls) == (net.second in calls) == (call < 2)


@pytest.mark.parametrize("mode", OPTIMISERS)
def test_rows_that_share_a_site_end_a_replay(device, mode):
    models = twins(Hourglass(Spconv()).to(device), mode)
    for call in range(7):
        x = Spconv().tensor(cloud(200, 4, device))
        if call in (3, 4):
            x.indices[1] = x.indices[0]
        assert_same_step(*models, lambda model: [y.features for y in model(x).values()])  # noqa: B023


@pytest.mark.parametrize("mode", OPTIMISERS)
def test_a_graph_that_started_on_a_wrong_guess_is_not_used(device, mode):
    """A strided layer first sums the rows that share a site, and then records the same steps."""
    front = Spconv()
    net = spconv.SparseSequential(front.layers(0)[1], Residual(front, 1), Residual(front, 1))
    models = twins(net.to(device), mode)
    for call in range(10):
        x = front.tensor(cloud(200, 4, device))
        if call in (4, 5, 8):
            x.indices[1] = x.indices[0]
        if call == 7:
            with pytest.raises(ValueError, match="input channels"):
                models[0](x.replace_feature(x.features[:, :3]))
        assert_same_step(*models, lambda model: [model(x).features])  # noqa: B023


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
