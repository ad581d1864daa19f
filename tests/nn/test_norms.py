import copy
import gc
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import distributed, nn

import sparseconv as sc
import sparseconv.minkowski as ME

from networks import minkowski
from support import assert_near, cloud, leaf, with_gradients


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_group_and_instance_norm(device, groups):
    layer = sc.nn.InstanceNorm(6) if groups == 6 else sc.nn.GroupNorm(groups, 6)
    layer.to(device, torch.float64)
    nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)
    x = leaf(cloud(90, 6, device, torch.float64, batch_size=3))
    samples = x.features.split(x.batch_offsets.diff().tolist())
    want = torch.cat(
        [F.group_norm(f.T[None], groups, layer.weight, layer.bias)[0].T for f in samples]
    )
    inputs = x.features, layer.weight, layer.bias
    for pair in zip(*(with_gradients(y, inputs) for y in (layer(x).features, want)), strict=True):
        assert_near(*pair, 1e-12)


def test_layer_norm_keeps_the_type(device):
    x = cloud(20, 6, device, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        y = sc.nn.LayerNorm(6).to(device)(x)
    assert y.dtype is torch.bfloat16
    assert_near(y.features, F.layer_norm(x.features.double(), [6]), 5e-3)


@pytest.mark.parametrize(
    "layer", [sc.nn.LayerNorm(4), sc.nn.InstanceNorm(4), sc.nn.SyncBatchNorm(4)]
)
def test_wrong_channels(layer):
    with pytest.raises(ValueError, match="expected 4 channels, got 3"):
        layer(cloud(5, 3))


@pytest.mark.parametrize("training", [False, True])
def test_a_batch_norm_has_the_channels_of_its_tensors(device, training):
    unit = sc.nn.ConvNormAct(2, 4, 3).to(device).train(training)
    narrow, x = sc.nn.BatchNorm(2).to(device).train(training), cloud(30, 2, device)
    for name in ("running_var", "bias", "running_mean", "weight"):
        setattr(unit.norm.bn, name, getattr(narrow.bn, name))
        with torch.no_grad(), pytest.raises(ValueError, match="expected 2 channels, got 4"):
            unit(x)
    assert torch.equal(unit.norm(x).features, narrow(x).features)


def test_activations_are_torch_s():
    x = cloud(20, 3)
    for name in ("ELU", "GELU", "LeakyReLU", "PReLU", "SiLU", "Sigmoid", "Tanh", "Dropout"):
        torch.manual_seed(1)
        got = getattr(sc.nn, name)()(x)
        torch.manual_seed(1)
        assert torch.equal(got.features, getattr(nn, name)()(x.features))
    assert torch.equal(sc.nn.Softmax()(x).features, x.features.softmax(1))


def test_sequential_takes_plain_layers():
    class Square(nn.Module):
        def forward(self, features):
            return features.square()

    conv, linear, x = sc.nn.Conv3d(3, 4, 3), nn.Linear(4, 2), cloud(20, 3)
    net = sc.nn.Sequential(
        conv,
        nn.Sequential(linear, sc.nn.ReLU()),
        nn.Identity(),
        sc.nn.Pointwise(Square()),
        nn.Tanh(),
    )
    assert torch.equal(net(x).features, linear(conv(x).features).relu().square().tanh())
    assert sc.nn.Sequential(nn.BatchNorm1d(3))(cloud(1, 3)).features.tolist() == [[0, 0, 0]]
    with pytest.raises(ValueError, match=r"must be \[20, C\]"):
        sc.nn.Sequential(nn.Flatten(0))(x)


def synchronised():
    """Name: a network for one process, and the same for several."""
    torch.manual_seed(0)
    ours = nn.Sequential(sc.nn.ConvNormAct(3, 4, 3), sc.nn.BatchNorm(4, momentum=None)).double()
    theirs = nn.Sequential(
        ME.MinkowskiConvolution(3, 4, 3, dimension=3), ME.MinkowskiBatchNorm(4)
    ).double()
    own = copy.deepcopy(ours)
    own[0].norm, own[1] = sc.nn.SyncBatchNorm(4), sc.nn.SyncBatchNorm(4, momentum=None)
    by_torch = nn.SyncBatchNorm.convert_sync_batchnorm
    tail = (layer for _ in range(4) for layer in (sc.nn.Conv3d(4, 4, 3), sc.nn.Tanh()))
    deep = nn.Sequential(*copy.deepcopy(ours), *tail).double()
    shared = nn.Sequential(*copy.deepcopy(own), *copy.deepcopy(deep[2:])).double()
    by_minkowski = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm
    return {
        "own": (ours, nn.parallel.DistributedDataParallel(own.double())),
        "torch": (ours, by_torch(copy.deepcopy(ours))),
        "minkowski by torch": (theirs, by_torch(copy.deepcopy(theirs))),
        "minkowski": (theirs, by_minkowski(copy.deepcopy(theirs))),
        "optimised": (deep, nn.parallel.DistributedDataParallel(sc.optimize_for_training(shared))),
    }


def step(name, net, x):
    """The output and the input's gradient."""
    x = leaf(x)
    net.zero_grad()
    out = net(minkowski(x) if name.startswith("minkowski") else x).features
    out.sin().sum().backward()
    return out, x.features.grad


def one_of_two(rank, store):
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    compare_with_one_process(rank)
    gc.collect()  # the wrappers must die before their group: see Trainer.close
    distributed.destroy_process_group()


def compare_with_one_process(rank):
    for name, (alone, shared) in synchronised().items():
        alone = copy.deepcopy(alone)
        for sizes in ((30, 50), (0, 40), (1, 1), (0, 0)):
            parts = [cloud(rows, 3, dtype=torch.float64, batch_size=1) for rows in sizes]
            mine = slice(sizes[0], None) if rank else slice(sizes[0])
            want, got = step(name, alone, sc.collate(parts)), step(name, shared, parts[rank])
            torch.testing.assert_close(got, [each[mine] for each in want])
            torch.testing.assert_close(list(shared.buffers()), list(alone.buffers()))
            for own, whole in zip(shared.parameters(), alone.parameters(), strict=True):
                distributed.all_reduce(own.grad)  # the wrapper has averaged, so this doubles it
                torch.testing.assert_close(own.grad, whole.grad)


def test_two_processes_equal_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # A spawned process could not import this file, and autograd does not survive a fork.
    script = f"import runpy, sys; sys.path[:] = {sys.path!r}; runpy.run_path({__file__!r})"
    script += "['one_of_two'](int(sys.argv[1]), sys.argv[2])"
    command = [sys.executable, "-c", script]
    runs = [subprocess.Popen([*command, str(rank), tmp_path / "store"]) for rank in range(2)]
    try:
        assert [run.wait(180) for run in runs] == [0, 0]
    finally:
        for run in runs:
            run.kill()
