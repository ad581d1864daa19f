"""torch's wrappers for several processes find the tensors of every front end."""

import copy
import gc
import sys

import pytest
import torch
from torch import distributed, nn
from torch.distributed._composable.fsdp import fully_shard  # public from torch 2.6
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import sparseconv as sc
import sparseconv.minkowski as ME
import sparseconv.spconv.pytorch as spconv

from networks import MinkUNet, SpconvUNet, minkowski, small_variant, spconv_tensor
from support import cloud


@pytest.fixture(autouse=True)
def _group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    gc.collect()  # a wrapper that outlives its group can deadlock: see Trainer.close
    distributed.destroy_process_group()


FRONT_ENDS = {
    "nn": (lambda: sc.models.MinkUNet(3, 2, small_variant()), lambda x: x),
    "minkowski": (lambda: MinkUNet(3, 2, small_variant()), minkowski),
    "spconv": (lambda: SpconvUNet(3, 2), spconv_tensor),
}


def train(run, inputs):
    optimiser = torch.optim.SGD(run.parameters(), 0.01)
    for x in inputs:
        optimiser.zero_grad()
        run(x).features.sin().mean().backward()
        optimiser.step()


def clouds(given, device="cpu"):
    return [given(cloud(rows, 3, device, torch.float64, extent=40)) for rows in (300, 200)]


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("optimised", [False, True])
@pytest.mark.parametrize("unused", [False, True])
def test_data_parallel(device, front_end, optimised, unused):
    build, given = FRONT_ENDS[front_end]
    net, inputs = build().to(device, torch.float64), clouds(given, device)
    if unused:
        net.spare = nn.Linear(2, 2, device=device, dtype=torch.float64)
    plain, run = copy.deepcopy(net), sc.optimize_for_training(net) if optimised else net
    train(nn.parallel.DistributedDataParallel(run, find_unused_parameters=unused), inputs)
    train(plain, inputs)
    assert_close(net.state_dict(), plain.state_dict())


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize(
    "parts", [(), (sc.nn.ConvNormAct, ME.MinkowskiConvolution, spconv.conv.SparseConvolution)]
)
@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch shards on the CPU from 2.6 on")
def test_fully_shard(front_end, parts):
    build, given = FRONT_ENDS[front_end]
    net, inputs, mesh = build().double(), clouds(given), init_device_mesh("cpu", (1,))
    plain = copy.deepcopy(net)
    for module in [*(each for each in net.modules() if isinstance(each, parts)), net]:
        fully_shard(module, mesh=mesh)
    train(net, inputs), train(plain, inputs)
    for got, want in zip(net.parameters(), plain.parameters(), strict=True):
        assert_close(got.full_tensor(), want)


def test_a_wrapped_model_cannot_be_optimised():
    build, _ = FRONT_ENDS["nn"]
    with pytest.raises(TypeError, match="optimise the model first"):
        sc.optimize_for_training(nn.parallel.DistributedDataParallel(build()))
    with pytest.raises(TypeError, match="sharded"):
        sc.optimize_for_training(fully_shard(build(), mesh=init_device_mesh("cpu", (1,))))
