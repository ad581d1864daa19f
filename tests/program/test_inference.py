import copy
import pickle
import threading
from contextvars import copy_context
from pathlib import Path

import pytest
import torch
from torch.nn.utils import prune

import sparseconv as sc

from support import EveryLayer, assert_near, cloud, steps_of, times_planned

SMALL = sc.models.Variant((16, 32, 32, 16), (1, 2, 1, 1), stem=16, stem_size=3)


def trained(net, device, dtype=torch.float32):
    for module in net.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                torch.nn.init.uniform_(tensor, 0.5, 1.5)
    return net.to(device, dtype).eval()


def scan(rows, device, dtype=torch.float32, fill=0.1):
    return cloud(rows, 3, device, dtype, extent=int((rows / fill / 2) ** (1 / 3)) + 2)


class Block(torch.nn.Module):
    """Written as users write them, one layer at a time."""

    def __init__(self, width):
        super().__init__()
        self.convs = torch.nn.ModuleList(sc.nn.Conv3d(width, width, 3) for _ in range(2))
        self.norms = torch.nn.ModuleList(sc.nn.BatchNorm(width) for _ in range(2))
        self.relu = sc.nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.norms[0](self.convs[0](x))
        self.relu(y)
        return self.relu(x + self.norms[1](self.convs[1](y)))


class Custom(torch.nn.Module):
    """A U-Net with ``middle`` applied at the bottom."""

    def __init__(self, middle):
        super().__init__()
        self.stem, self.down = sc.nn.Conv3d(3, 8, 3), sc.nn.Conv3d(8, 8, 2, 2)
        self.encoder = torch.nn.Sequential(*(Block(8) for _ in range(4)))
        self.decoder = torch.nn.Sequential(*(Block(8) for _ in range(4)))
        self.up, self.norm = sc.nn.ConvTranspose3d(8, 8, 2, 2), sc.nn.BatchNorm(16)
        self.middle = middle

    def forward(self, x, scale=1.0):
        skip = self.stem(x)
        y = self.decoder(self.middle(self.encoder(self.down(skip))))
        out = self.norm(sc.cat([self.up(y, skip), skip]))
        return {"coarse": y, "fine": out, "total": scale * out.features.sum(0)}


def overwrite(x):
    before = x + x
    x.features.mul_(-1)
    return sc.cat([before + x])


MIDDLES = {
    "nothing": lambda x: x,
    "across rows": lambda x: x.with_features(x.features - x.features.sum(0) / max(len(x), 1)),
    "branch": lambda x: x + x if len(x) % 2 else x,
    "prune": lambda x: sc.prune(x, x.coords[:, 1] % 4 == 0),
    "union": lambda x: sc.prune(x, x.coords[:, 1] % 4 == 0) + x,
    "pool": sc.nn.AvgPool3d(3, 1),
    "overwrite": overwrite,
}


@pytest.mark.parametrize("middle", MIDDLES)
def test_a_user_s_own_module(device, middle):
    net = trained(Custom(MIDDLES[middle]), device)
    fast = sc.optimize_for_inference(net)
    for rows in (300, 301, 0, 1, 700, 302):
        x = scan(rows, device)
        got, want = fast(x, scale=2.0), net(x, scale=2.0)
        assert_near(got["total"], want["total"], 1e-5)
        for name in ("coarse", "fine"):
            assert type(got[name]) is sc.SparseTensor
            assert torch.equal(got[name].coords, want[name].coords)
            assert_near(got[name].features, want[name].features, 1e-5)


def test_every_layer(conv_device, precision):
    precision.require(conv_device)
    net, x = trained(EveryLayer(3), conv_device), scan(400, conv_device)
    got = sc.optimize_for_inference(net, dtype=precision.dtype)(x)
    for pair in zip(got, net.double()(x.to(torch.float64)), strict=True):
        assert pair[0].dtype == precision.dtype
        assert_near(*pair, 5 * precision.tolerance)


def test_layers_are_fused():
    fast = sc.optimize_for_inference(Block(3))
    fast(scan(50, "cpu"))
    assert steps_of(fast) == [["convolve"] * 2]


def test_the_model_is_untouched_and_the_copy_its_own(device):
    net, x = sc.models.MinkUNet(3, 5, SMALL).to(device), scan(200, device)
    state = copy.deepcopy(net.state_dict())
    fast = sc.optimize_for_inference(net, dtype=torch.float64)
    first = fast(x).features
    assert net.training
    assert all(p.requires_grad for p in net.parameters())
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    torch.nn.init.zeros_(net.stem.conv.weight)
    for other in (fast.train(), copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert torch.equal(other(x).features, first)


@pytest.mark.parametrize("wrap", [lambda net: net, torch.nn.Sequential], ids=["alone", "inside"])
def test_state_dicts_pass_between_it_and_the_model(device, wrap):
    old, new, third = (trained(sc.models.MinkUNet(3, 5, SMALL), device) for _ in range(3))
    fast, x = wrap(sc.optimize_for_inference(old)), scan(200, device)
    fast(x), fast(x)
    fast.load_state_dict(wrap(new).state_dict())
    assert_near(fast(x).features, new(x).features, 1e-5)

    state = fast.state_dict()
    wrap(third).load_state_dict(state)
    assert torch.equal(third(x).features, new(x).features)
    key = next(iter(state))
    state.pop(key).zero_()
    assert fast.load_state_dict(state | {key + "s": 0}, strict=False) == ([key], [key + "s"])
    assert_near(fast(x).features, new(x).features, 1e-5)


def test_a_pruned_model(device):
    net, x = trained(sc.models.MinkUNet(3, 5, SMALL), device), scan(200, device)
    prune.l1_unstructured(net.downs[1].conv, "weight", 0.5)
    assert_near(sc.optimize_for_inference(net)(x).features, net(x).features, 1e-5)


def test_hooks_see_real_values(device):
    net, x, seen = trained(sc.models.MinkUNet(3, 5, SMALL), device), scan(200, device), []
    net.downs[1].conv.register_forward_hook(lambda module, args, y: seen.append(y))
    net(x), sc.optimize_for_inference(net)(x)
    assert_near(seen[1].features, seen[0].features, 1e-5)


def test_autocast_and_inference_mode(device):
    net = trained(sc.models.MinkUNet(3, 5, SMALL), device)
    fast, x = sc.optimize_for_inference(net), scan(500, device)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        got = fast(x).features
    assert got.dtype is torch.bfloat16
    assert_near(got, net(x).features, 2e-2)
    assert_near(fast(x).features, net(x).features, 1e-5)


def test_the_call_after_an_error_works(device):
    net, x = trained(sc.models.MinkUNet(3, 5, SMALL), device), scan(200, device)
    fast = sc.optimize_for_inference(net)
    for _ in range(2):
        with pytest.raises(ValueError, match="expected 3 input channels, got 2"):
            fast(x.with_features(x.features[:, :2]))
        assert_near(fast(x).features, net(x).features, 1e-5)


def test_bits_follow_no_capacity_and_results_stay_valid(gpu, precision):
    net = trained(sc.models.MinkUNet(3, 5, SMALL), gpu, precision.dtype)
    clouds = [scan(rows, gpu, precision.dtype) for rows in (20_000, 0, 130, 60_000, 20_001)]
    models = [sc.optimize_for_inference(net, max_voxels=most) for most in (None, 25_000, 300_000)]
    results = [[fast(x).features for x in clouds] for fast in models]
    assert list(map(times_planned, models)) == [3, 2, 1] or precision.dtype is torch.float64
    for x, first, *others in zip(clouds, *results, strict=True):
        assert all(torch.equal(first, other) for other in others)
        assert_near(first, net(x).features, 5 * precision.tolerance)


def test_a_level_that_outgrows_its_capacity(gpu):
    net = trained(sc.models.MinkUNet(3, 5, SMALL), gpu, torch.float16)
    fast = sc.optimize_for_inference(net, max_voxels=60_000)
    dense, sparse = (scan(50_000, gpu, torch.float16, fill) for fill in (0.9, 0.001))
    for x in (dense, sparse, dense, sparse):
        assert_near(fast(x).features, net(x).features, 3e-3)
    assert times_planned(fast) == 2


def test_two_threads_on_two_streams(gpu):
    net = trained(sc.models.MinkUNet(3, 5, SMALL), gpu, torch.float16)
    fast, clouds = (
        sc.optimize_for_inference(net),
        [scan(n, gpu, torch.float16) for n in (5000, 4500)],
    )
    want, got = [fast(x).features for x in clouds], [[], []]

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            got[index] += [fast(clouds[index]).features for _ in range(20)]

    threads = [threading.Thread(target=copy_context().run, args=(work, i)) for i in (0, 1)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    torch.cuda.synchronize()  # a call does not wait for its features, and this is another stream
    for results, expected in zip(got, want, strict=True):
        assert [torch.equal(result, expected) for result in results] == [True] * 20


class Adapted(torch.nn.Module):
    """Adds a low-rank update to its layer's weight for the length of a call."""

    def __init__(self):
        super().__init__()
        self.base = sc.nn.Conv3d(4, 4, 3)
        self.a, self.b = (torch.nn.Parameter(torch.randn(*s) / 8) for s in ((27, 4, 2), (2, 4)))

    def forward(self, x):
        weight = self.base.weight + self.a @ self.b
        return torch.func.functional_call(self.base, {"weight": weight}, x)


def test_weights_that_are_computed_at_each_call(device):
    normed = torch.nn.utils.parametrizations.weight_norm(sc.nn.Conv3d(4, 4, 3), dim=2)
    net = torch.nn.Sequential(*(Adapted() for _ in range(6)), normed).to(device)
    fast = sc.optimize_for_inference(net)
    for rows in (100, 120):
        x = cloud(rows, 4, device)
        assert_near(fast(x).features, net(x).features, 1e-5)


class Stage(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = sc.nn.Conv3d(4, 4, 3)

    def forward(self, batch):
        batch["levels"].append(self.conv(batch["x"]))
        batch["sum"] = batch.pop("x").features.sum()


@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_writes_to_the_caller_s_containers_arrive(device, dtype):
    net, x = Stage().to(device), cloud(100, 4, device)
    got, want = ({"x": x, "levels": [x]} for _ in range(2))
    sc.optimize_for_inference(net, dtype=dtype)(got), net(want)
    assert got.keys() == want.keys()
    assert got["levels"][0] is x
    assert_near(got["levels"][1].features, want["levels"][1].features, 1e-5)


def test_an_optimised_model_that_version_0_1_stored_opens():
    stored = torch.load(Path(__file__).with_name("optimised_by_0_1.pt"), weights_only=False)
    assert_near(stored["model"](stored["input"]).features, stored["output"], 1e-12)
