"""Models that only wire layers together, and their comparison with a plain copy."""

import copy
import random
import sys
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import sparseconv as sc
import sparseconv.minkowski as ME
import sparseconv.spconv.pytorch as spconv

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
