"""A program takes a fine level's maps from a coarser one. Eager calls search a hash table."""

import copy
import random

import pytest
import torch
from torch import nn

import sparseconv as sc

from support import assert_near, cloud, times_planned, with_gradients

INT32 = torch.iinfo(torch.int32)


class Pyramid(nn.Module):
    """At each level, a layer of each of ``sizes``, and one of size ``down`` to the next."""

    def __init__(self, strides, sizes, down=2, dilation=1):
        super().__init__()

        def level():
            return sc.nn.Sequential(*(sc.nn.Conv3d(3, 3, size) for size in sizes))

        self.levels = nn.ModuleList(level() for _ in range(len(strides) + 1))
        self.downs = nn.ModuleList(sc.nn.Conv3d(3, 3, down, each) for each in strides)
        self.ups = nn.ModuleList(sc.nn.ConvTranspose3d(3, 3, down, each) for each in strides)
        self.last = sc.nn.Conv3d(3, 3, 3, dilation=dilation)
        for parameter in self.parameters():  # so that every level shows in the result
            parameter.data *= 3

    def forward(self, x):
        x, skips = self.levels[0](x), []
        for down, level in zip(self.downs, self.levels[1:], strict=True):
            skips.append(x)
            x = level(down(x))
        for up in reversed(self.ups):
            x = up(x) + skips.pop()
        return self.last(x)


def assert_same_as_eager(net, x, fast=None):
    fast, exact = fast or sc.optimize_for_training(net), copy.deepcopy(net).double()
    got = with_gradients(fast(x).features, [*net.parameters()])
    assert times_planned(fast)
    with sc.options(backend="portable"):
        out = exact(sc.SparseTensor(x.features.double(), x.coords, stride=x.stride))
        want = with_gradients(out.features, [*exact.parameters()])
    for pair in zip(got, want, strict=True):
        assert_near(*pair, 1e-4)


@pytest.mark.parametrize("seed", range(16))
def test_random_pyramids(native, seed):
    rng = random.Random(seed)
    strides = [rng.choice([2, 2, 2, 2, 3, (1, 2, 3), 4]) for _ in range(rng.randint(1, 4))]
    sizes = [3, *rng.sample([1, 2, 5, (3, 3, 5)], 2)]
    net = Pyramid(strides, sizes, rng.choice([2, 3, 5]), rng.choice([1, 2])).to(native)
    rows, extent = rng.choice([(1, 3), (300, 6), (700, 14), (900, 40)])
    x = cloud(rows, 3, native, stride=rng.choice([1, 1, 2]), extent=extent, low=-extent // 2)
    assert_same_as_eager(net, x)


@pytest.mark.parametrize("first", [3, (1, 2, 3)])
def test_below_a_level_whose_stride_is_odd(native, first):
    net = Pyramid([first, 2, 2], [5, 3], down=3).to(native)
    assert_same_as_eager(net, cloud(900, 3, native, extent=30, low=-17))


def test_nothing_wraps_around_the_ends_of_int32(native):
    x = cloud(500, 3, native, extent=8, low=-4)
    coords = x.coords.long()
    coords[:, 1:] += torch.where(coords[:, 1:] < 0, INT32.max + 1, INT32.min)
    net = Pyramid([2, 2], [5, 3]).to(native)
    assert_same_as_eager(net, sc.SparseTensor(x.features, coords))


def test_cells_that_outgrow_their_plan(native):
    net = Pyramid([2, 2], [5, 3]).to(native)
    fast = sc.optimize_for_training(net)
    for extent in (15, 60):
        assert_same_as_eager(net, cloud(6000, 3, native, extent=extent), fast)
    assert times_planned(fast) == 2


class Stems(nn.Module):
    """Narrow layers of size 5, onto their own sites and onto cells that have a map of size 3."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.same = sc.nn.Conv3d(inputs, outputs, 5)
        self.down = sc.nn.Conv3d(inputs, outputs, 5, 2)
        self.coarse = nn.Sequential(*(sc.nn.Conv3d(outputs, outputs, 3) for _ in range(4)))

    def forward(self, x):
        return self.same(x), self.coarse(self.down(x))


@pytest.mark.parametrize("channels", [(3, 20), (4, 32), (8, 64)])
@pytest.mark.parametrize("most", [None, 600_000])
@torch.no_grad()
def test_a_narrow_layer_that_reads_no_table_gives_the_same_bits(gpu, precision, channels, most):
    net = Stems(*channels).to(gpu, precision.dtype)
    fast = sc.optimize_for_inference(net, max_voxels=most)
    for rows, extent in [(5001, 22), (130, 5), (5001, 90)]:
        x = cloud(rows, channels[0], gpu, precision.dtype, extent=extent, low=-7)
        for got, want in zip(fast(x), net(x), strict=True):
            assert torch.equal(got.features, want.features)
