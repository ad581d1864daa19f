"""Parts of a model are replayed from an earlier record. The plain model is the reference."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparseconv as sc
import sparseconv.spconv.pytorch as spconv

from replays import (
    CALLS,
    OPTIMISERS,
    Hourglass,
    Minkowski,
    Native,
    Outer,
    Residual,
    Spconv,
    assert_same_step,
    calls_of,
    twins,
)
from support import assert_near, cloud, steps_of


def u_net():
    return sc.models.MinkUNet(4, 4, sc.models.Variant((8, 8, 8, 8), (1, 1, 1, 1), stem=8))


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
