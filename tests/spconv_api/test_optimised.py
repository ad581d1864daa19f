"""Unedited models under the optimisers."""

import copy

import pytest
import torch
from torch import nn

import sparseconv as sc
import sparseconv.spconv.pytorch as spconv

from networks import SpconvBlock, SpconvUNet, randomised, spconv_unit
from spconv_api.reference import tensor
from support import assert_near, steps_of, times_planned


class Backbone(nn.Module):
    """A stage of a detector, which takes a dict and adds to it."""

    def __init__(self):
        super().__init__()
        self.stem = spconv_unit(
            spconv.SubMConv3d(3, 8, 3, padding=1, bias=False, indice_key="subm")
        )
        self.stages = nn.ModuleList(
            spconv.SparseSequential(spconv_unit(down), SpconvBlock(8, key))
            for down, key in [
                (spconv.SparseConv3d(8, 8, 3, 2, 1, bias=False, indice_key="down"), "res"),
                (spconv.SparseConv3d(8, 8, 3, 2, (0, 1, 1), bias=False), None),
            ]
        )
        self.last = spconv_unit(spconv.SparseConv3d(8, 8, (3, 1, 1), (2, 1, 1), bias=False))

    def forward(self, batch):
        members = batch["features"], batch["coords"].int(), batch["shape"], batch["batch_size"]
        x, batch["levels"] = self.stem(spconv.SparseConvTensor(*members)), []
        for stage in self.stages:
            batch["levels"].append(x := stage(x))
        batch["encoded"] = self.last(x)
        return batch


class BirdsEye(nn.Module):
    def forward(self, batch):
        dense = batch["encoded"].dense()
        batch["plan"] = dense.view(len(dense), -1, *dense.shape[3:])
        return batch


def batch_of(device, shape, rows=500, repeats=0):
    x = tensor(device, rows, shape=shape, repeats=repeats)
    features = x.features.detach().float()
    return {"features": features, "coords": x.indices.float(), "shape": shape, "batch_size": 2}


def is_native(device):
    return sc.backends.select(torch.empty(0, device=device)).name != "portable"


def test_a_detector_with_its_dense_output_is_one_program(device):
    net = randomised(nn.Sequential(Backbone(), BirdsEye())).to(device).eval()
    fast = sc.optimize_for_inference(net)
    for rows in (500, 0, 300, 500):
        batch = batch_of(device, (21, 14, 15), rows)
        with torch.no_grad():
            want = net(batch.copy())
        assert fast(batch) is batch
        assert_near(batch["plan"], want["plan"], 1e-5)
        for got, level in zip(batch["levels"], want["levels"], strict=True):
            assert torch.equal(got.indices, level.indices)
            assert_near(got.features, level.features, 1e-5)
    assert steps_of(fast) == [["convolve"] * 8 + ["dense"]]
    assert times_planned(fast) == is_native(device)


def test_one_plan_serves_every_shape(device):
    net = randomised(SpconvUNet(3, 2)).to(device).eval()
    fast = sc.optimize_for_inference(net)
    for shape in [(9, 9, 9), (8, 11, 7), (10, 6, 13), (9, 9, 9)]:
        x = tensor(device, 400, shape=shape)
        x.features = x.features.detach().float()
        got = fast(x).features
        assert_near(got, net(x).features, 1e-5)
    assert len(steps_of(fast)) == 1
    assert times_planned(fast) == is_native(device)


def test_no_sites_are_found_outside_the_program(device, monkeypatch):
    if not is_native(device):
        pytest.skip("the twin in Python finds them as an eager call does")
    fast = sc.optimize_for_inference(nn.Sequential(Backbone(), BirdsEye()).to(device))
    fast(batch_of(device, (21, 14, 15)))
    backend = sc.backends.select(torch.empty(0, device=device))
    for method in ("reach", "neighbours", "to_dense"):
        monkeypatch.setitem(vars(backend), method, None)
    assert fast(batch_of(device, (21, 14, 15)))["plan"].shape == (2, 16, 4, 4)


def test_a_level_that_outgrows_its_plan(device):
    grow = (spconv.SparseConvTranspose3d(3, 3, 3, 1, 1), *(nn.Tanh() for _ in range(5)))
    net = spconv.SparseSequential(*grow).to(device)
    fast = sc.optimize_for_inference(net)
    for extent in (8, 60):  # crowded sites reach few others
        x = tensor(device, 900, shape=[extent] * 3)
        x.features = x.features.detach().float()
        got, want = fast(x), net(x.select_by_index(slice(None)))
        assert torch.equal(got.indices, want.indices)
        assert_near(got.features, want.features, 1e-5)
    assert times_planned(fast) == 2 * is_native(device)


@pytest.mark.parametrize("repeats", [0, 40])
def test_training_a_detector(device, repeats):
    net = randomised(nn.Sequential(Backbone(), BirdsEye())).to(device)
    plain, fast = copy.deepcopy(net), sc.optimize_for_training(net)
    for shape in [(21, 14, 15), (23, 12, 12)]:
        batch = batch_of(device, shape, 1500, repeats)
        for run in (fast, plain):
            out = run(batch.copy())
            (out["plan"].sin().sum() + out["levels"][0].features.sum()).backward()
    got, want = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (net, plain))
    assert_near(got, want, 1e-3)
    torch.testing.assert_close(net.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_u_net_trains_as_one_program(device):
    net, x = SpconvUNet(3, 2).to(device), tensor(device, 400)
    fast = sc.optimize_for_training(net)
    with torch.autocast(device, torch.bfloat16):
        y = fast(x.replace_feature(x.features.detach().float()))
    y.features.float().sin().sum().backward()
    assert y.features.dtype is torch.bfloat16
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())
    assert len(steps_of(fast)) == 1


def test_ties_of_a_maximum_inside_a_program(device):
    pools = (spconv.pool.SparseMaxPool(3, 3, 2, 1), spconv.pool.SparseMaxPool(3, 3, subm=True))
    net = spconv.SparseSequential(*pools, *pools, nn.ReLU(), nn.Tanh(), spconv.SubMConv3d(3, 2, 1))
    fast, x = sc.optimize_for_training(net.to(device)), tensor(device, 200, shape=(16, 16, 16))
    x.features = x.features.detach().round().float().requires_grad_()
    got, want = (torch.autograd.grad(run(x).features.sum(), x.features)[0] for run in (fast, net))
    assert_near(got, want, 1e-5)
    assert steps_of(fast)[0].count("rectified_max") == 4


def test_the_features_of_an_input_are_converted(device):
    net, x = randomised(SpconvUNet(3, 2)).to(device, torch.float64).eval(), tensor(device, 300)
    got = sc.optimize_for_inference(net, dtype=torch.float32)(x).features
    assert (got.dtype, x.features.dtype) == (torch.float32, torch.float64)
    assert_near(got, net(x).features, 1e-5)
