"""Eager, optimised, compiled and exported runs agree in values, gradients and statistics."""

import copy

import pytest
import torch

import sparseconv as sc
from sparseconv.program import runner

from networks import randomised
from random_networks import CHANNELS, FRONT_ENDS, RandomNetwork
from support import assert_near, cloud, leaf, times_planned


@pytest.fixture
def always_native(monkeypatch):
    monkeypatch.setattr(runner, "LEAST_STEPS", 1)


def exact_type(device):
    """The executor's widest type there, and the error to expect of it."""
    is_native = sc.backends.select(torch.empty(0, device=device)).name == "cuda"
    return (torch.float32, 2e-3) if is_native else (torch.float64, 1e-9)


def network(front_end, seed, device, dtype, **settings):
    return randomised(RandomNetwork(front_end, seed, **settings)).to(device, dtype)


def outcome(run, net, x, used=slice(None)):
    """The outputs, the gradients of the ``used`` ones, and the buffers, by name."""
    x = leaf(x)
    outputs, named = run(x), dict(net.named_parameters(), input=x.features)
    found = {f"output {place}": out for place, out in enumerate(outputs)}
    if torch.is_grad_enabled():
        loss = sum(out.double().sin().sum() for out in outputs[used])
        found |= zip(
            named, torch.autograd.grad(loss, [*named.values()], allow_unused=True), strict=True
        )
    return found | {name: buffer.clone() for name, buffer in net.named_buffers()}


def assert_agree(got, want, tolerance):
    """A gradient that should be zero, as that of a bias before a norm, is only rounding."""
    assert got.keys() == want.keys()
    for name, expected in want.items():
        assert (got[name] is None) == (expected is None), name
        if expected is not None:
            assert (got[name].shape, got[name].dtype) == (expected.shape, expected.dtype), name
            error = (got[name].double() - expected.double()).norm()
            assert error <= tolerance * max(expected.double().norm(), 1), name


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("seed", range(12))
def test_optimised_for_training(device, front_end, seed, monkeypatch):
    if seed % 3:
        monkeypatch.setattr(runner, "LEAST_STEPS", 1)
    dtype, tolerance = exact_type(device)
    net = network(front_end, seed, device, dtype, unknown=seed % 2 / 6)
    plain, fast = copy.deepcopy(net), sc.optimize_for_training(net)
    for rows, mode, used in [
        (150, True, slice(4)),
        (90, True, slice(1, 3)),
        (120, False, slice(4)),
    ]:
        x = cloud(rows, CHANNELS, device, dtype)
        got = outcome(fast.train(mode), net, x, used)
        assert_agree(got, outcome(plain.train(mode), plain, x, used), tolerance)
    with torch.no_grad():
        assert_agree(outcome(fast.train(), net, x), outcome(plain.train(), plain, x), tolerance)
    assert times_planned(fast) or sc.backends.select(x.features).name == "portable" or not seed % 3


@pytest.mark.usefixtures("always_native")
@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("seed", range(12, 20))
def test_optimised_for_inference(device, front_end, seed):
    dtype, tolerance = exact_type(device)
    net = network(front_end, seed, device, dtype, unknown=seed % 2 / 6).eval()
    fast = sc.optimize_for_inference(net)
    for rows in (150, 1, 0, 400, 151):
        x = cloud(rows, CHANNELS, device, dtype)
        with torch.no_grad():
            assert_agree(outcome(fast, net, x), outcome(net, net, x), tolerance)


@pytest.mark.usefixtures("always_native")
@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("seed", range(20, 24))
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_under_autocast(device, front_end, seed, dtype):
    """Half types round differently when fused, so the measure is the eager model's own error.

    Rounding may also change which row is a maximum, so an unlucky cloud gets a second chance.
    """
    net = network(front_end, seed, device, torch.float32, steps=8, unknown=0)
    exact, plain, optimised = copy.deepcopy(net), copy.deepcopy(net), sc.optimize_for_training(net)

    def error_over_eager(x):
        want = outcome(exact, exact, x)
        fast, eager = (
            outcome(torch.autocast(device, dtype)(run), owner, x)
            for run, owner in ((optimised, net), (plain, plain))
        )
        names = [name for name, value in want.items() if value is not None]
        assert [fast[name].dtype for name in names] == [eager[name].dtype for name in names]
        ours, theirs = (
            torch.cat([(found[name].double() - want[name]).flatten() for name in names]).norm()
            for found in (fast, eager)
        )
        return ours / theirs

    assert any(error_over_eager(cloud(600, CHANNELS, device)) < 3 for _ in range(2))


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.compiler.reset()
    return request.param


@pytest.mark.parametrize(
    ("front_end", "seed"), [("nn", 30), ("torch", 31), ("minkowski", 32), ("spconv", 33)]
)
@pytest.mark.needs("torch.compile")
def test_compiled(place, front_end, seed):
    net = network(front_end, seed, place, torch.float64, steps=5)
    plain, compiled = copy.deepcopy(net), torch.compile(net, backend="aot_eager")
    x = cloud(150, CHANNELS, place, torch.float64)
    assert_agree(outcome(compiled, net, x), outcome(plain, plain, x), 1e-9)


@pytest.mark.parametrize("seed", range(40, 44))
@pytest.mark.needs("torch.export")
def test_exported(place, seed):
    """The drop-in's tensors cannot be exported, nor torch's norms on an unknown number of rows."""
    net = network("nn", seed, place, torch.float64, steps=7).train(seed % 2 == 0)
    x, shapes = cloud(150, CHANNELS, place, torch.float64), torch.export.ShapesCollection()
    shapes[x.features] = shapes[x.coords] = {0: torch.export.Dim("voxels")}
    exported = torch.export.export(copy.deepcopy(net), (x,), dynamic_shapes=shapes).module()
    for rows in (90, 200):
        x = cloud(rows, CHANNELS, place, torch.float64)
        got, want = outcome(exported, exported, x), outcome(net, net, x)
        assert_agree({name: got[name] for name in want}, want, 1e-9)


@pytest.mark.needs("torch.export")
def test_an_exported_u_net_hashes_each_grid_once_and_has_the_bits_of_an_eager_one(place):
    variant = sc.models.Variant((8,) * 8, (1,) * 8, stem=8, stem_size=3)
    net = randomised(sc.models.MinkUNet(CHANNELS, 2, variant)).to(place, torch.bfloat16).eval()
    x, shapes = (
        cloud(300, CHANNELS, place, torch.bfloat16, extent=40),
        torch.export.ShapesCollection(),
    )
    shapes[x.features] = shapes[x.coords] = {0: torch.export.Dim("voxels")}
    with torch.no_grad():
        program = torch.export.export(net, (x,), dynamic_shapes=shapes)
        assert torch.equal(program.module()(x).features, net(x).features)
    operators = [node.target for node in program.graph.nodes]
    assert operators.count(torch.ops.sparseconv.hash_table.default) == 5
    assert_near(sc.optimize_for_inference(net)(x).features, net(x).features, 1e-2)
