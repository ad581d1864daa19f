"""`torch.compile`, and the operators that it sees."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import sparseconv as sc

from support import assert_near, cloud, leaf, with_gradients


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.compiler.reset()
    return request.param


class Pooled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = sc.nn.Conv3d(3, 3, 3, 2, groups=3)
        self.pools = torch.nn.ModuleList([sc.nn.AvgPool3d(2), sc.nn.MaxPool3d(3, 2)])
        self.summary = sc.nn.GlobalAvgPool()

    def forward(self, x):
        return self.summary(sc.cat([self.down(x), *(pool(x) for pool in self.pools)]))


NETWORKS = {
    "u-net": lambda: sc.models.MinkUNet(3, 2, sc.models.Variant((4, 4), (1, 1), 4, 3)),
    "pooled": Pooled,
    "attention": lambda: torch.nn.Sequential(
        sc.nn.Attention(3, 1, window=4, shift=2),
        sc.nn.SpaceToChannel((2, 1, 1)),
        sc.nn.Attention(6, 2, patch=16, curve="hilbert"),
        sc.nn.ChannelToSpace((2, 1, 1)),
        sc.nn.Subdivide((1, 1, 2)),
        sc.nn.Attention(3, 1),
    ),
    "small": lambda: torch.nn.Sequential(
        sc.nn.ConvNormAct(3, 4, 2, 2), sc.nn.ConvTranspose3d(4, 2, 2, 2)
    ),
}


@pytest.mark.parametrize(
    ("network", "compiler"),
    [
        ("u-net", "aot_eager"),
        ("pooled", "aot_eager"),
        ("attention", "aot_eager"),
        ("small", "inductor"),
    ],
)
@pytest.mark.needs("torch.compile")
def test_two_graphs_train_on_clouds_of_any_size(place, network, compiler):
    net, counter = NETWORKS[network]().to(place), CompileCounterWithBackend(compiler)
    eager, compiled = copy.deepcopy(net), torch.compile(net, backend=counter)
    for rows in (100, 150, 333, 70, 500):
        x = leaf(cloud(rows, 3, place, extent=12))
        got, want = (
            with_gradients(run(x).features, [x.features, *run.parameters()])
            for run in (compiled, eager)
        )
        for pair in zip([*got, *net.buffers()], [*want, *eager.buffers()], strict=True):
            assert_near(*pair, 1e-4)
    assert counter.frame_count == 2  # one for the first size, and one for all others


@pytest.mark.needs("torch.compile")
def test_a_cloud_whose_maps_are_built_is_not_frozen_in(place):
    net = NETWORKS["small"]().to(place).eval()
    compiled = torch.compile(net, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        for _ in range(3):
            x = cloud(100, 3, place)
            want = net(x).features
            assert_near(compiled(x).features, want, 1e-5)


def jit_trace(function, example):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.trace(function, example)


@pytest.mark.filterwarnings("ignore:Converting a tensor|Using len|.*torch.jit.trace")
@pytest.mark.parametrize("trace", [jit_trace, lambda f, x: make_fx(f)(x)])
def test_tracers_that_would_freeze_a_cloud_are_refused(trace):
    layer, x = sc.nn.Conv3d(3, 4, 3).requires_grad_(False), cloud(20, 3)
    want = layer(x).features
    with pytest.raises(RuntimeError, match=r"would freeze.*torch\.export"):
        trace(lambda features: layer(x.with_features(features)).features, x.features)
    assert torch.equal(layer(x).features, want)


def test_every_operator_passes_opcheck(place):
    ops, x = torch.ops.sparseconv, cloud(40, 8, place)
    feats, coords, offsets = x.features, x.coords, [0, 0, 0, 1, 0, 0]
    hashed = ops.hash_table(coords)
    table = ops.neighbours(coords, hashed, coords, offsets, [])
    rows, cols = ops.entries(table)
    starts = torch.searchsorted(rows, torch.arange(41, device=place), out_int32=True)
    pattern, weight = [rows, cols, starts], torch.randn(2, 8, 5, device=place)
    vector, *norm = torch.rand(5, 5, device=place)
    heads = [torch.randn(40, 2, 3, device=place) for _ in range(3)]
    labels = torch.arange(40, device=place) // 25
    arguments = {
        "cells": (coords, [2, 2, 2]),
        "reach": (coords, offsets, [1, 2, 1], [6, 6, 6], [], True),
        "order": (coords, True, [2, 0, 1], [1, 1, 1]),
        "attend": (*heads, labels, 16, 0.5),
        "attend_backward": (heads[0], *heads, labels, 16, 0.5),
        "hash_table": (coords,),
        "neighbours": (coords, hashed, coords, offsets, [2, 1, 1]),
        "transpose": (table, coords),
        "entries": (table,),
        "convolve": (feats, weight, table, False, 1, False, vector, *norm, 1e-5, None, True),
        "weight_gradient": (feats, feats, table, True, 2, torch.float32),
        "spmm": (pattern, torch.randn(len(rows), device=place), feats),
        "sddmm": (pattern, feats, feats),
        "average_weights": (pattern, torch.float32),
        "row_argmax": (pattern, feats),
        "route": (pattern, ops.row_argmax(pattern, feats), feats),
    }
    known = torch._C._dispatch_get_all_op_names()
    assert {name.partition("::")[2] for name in known if "sparseconv::" in name} == set(arguments)
    # On a GPU, sites that collide take their slots in any order. So two tables' bytes may differ,
    # and only what is found in them can be compared.
    but_bytes = {"test_utils": ("test_schema", "test_autograd_registration", "test_faketensor")}
    for name, args in arguments.items():
        checks = but_bytes if name == "hash_table" and coords.is_cuda else {}
        outcomes = torch.library.opcheck(getattr(ops, name), args, **checks)
        assert set(outcomes.values()) == {"SUCCESS"}
    assert torch.equal(ops.neighbours(coords, ops.hash_table(coords), coords, offsets, []), table)
