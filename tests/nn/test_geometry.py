"""Both front ends against dense torch, on geometry drawn at random."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import sparseconv as sc
import sparseconv.minkowski as ME

from networks import minkowski
from support import (
    assert_near,
    cloud,
    dense_convolution,
    dense_pooling,
    double,
    leaf,
    lookup_convolution,
    offsets_of,
    sites_of,
    with_gradients,
)


def assert_all_near(got, inputs, reference, tolerance=1e-12):
    """``reference`` takes float64 copies of ``inputs``."""
    wide = [double(tensor) for tensor in inputs]
    want = with_gradients(reference(*wide), wide)
    for pair in zip(with_gradients(got, inputs), want, strict=True):
        assert_near(*pair, tolerance)


def drawn(seed, dims, device):
    rng = random.Random(seed)
    size, stride, dilation = ([rng.randint(1, most) for _ in range(dims)] for most in (4, 3, 2))
    x = cloud(rng.choice([1, 7, 60]), 4, device, torch.float64, extent=6, dims=dims, low=-3)
    return rng, (size, stride, dilation), leaf(x)


def native(y):
    return sc.SparseTensor(y.F, y.C, stride=y.tensor_stride, batch_size=2)


@pytest.mark.parametrize("seed", range(24))
def test_convolutions(device, seed):
    dims, transposed = seed % 3 + 1, seed % 2
    rng, (size, stride, dilation), x = drawn(seed, dims, device)
    source = minkowski(x)
    if transposed:
        source = ME.MinkowskiSumPooling(stride, stride, dimension=dims)(source)
        x = leaf(sc.SparseTensor(source.F, x.grid.strided(stride)))
    kind = getattr(sc.nn, f"Conv{'Transpose' * transposed}{dims}d")
    for groups in (rng.choice([2, 4]), 1):
        layer = kind(4, rng.choice([4, 8]), size, stride, dilation=dilation, groups=groups)
        y = layer.to(device, torch.float64)(x)
        inputs = x.features, layer.weight, layer.bias
        assert_all_near(y.features, inputs, lambda *t: dense_convolution(layer, *t, x, y))  # noqa: B023

    kind = ME.MinkowskiConvolutionTranspose if transposed else ME.MinkowskiConvolution
    theirs = kind(4, layer.out_channels, size, stride, dilation, True, dimension=dims)
    z = theirs.to(device, torch.float64)(source)

    def reference(features, kernel, bias):
        weight = kernel.view(layer.weight.shape)
        return dense_convolution(layer, features, weight, bias[0], native(source), native(z), False)

    assert sites_of(z.C) == sites_of(y.coords)
    assert_all_near(z.F, (source.F, theirs.kernel, theirs.bias), reference)


@pytest.mark.parametrize("seed", range(20))
def test_a_window_as_large_as_its_stride_reads_and_reaches_every_site(device, seed):
    rng, dims = random.Random(seed), seed % 3 + 1
    stride = [rng.randint(1, 5) for _ in range(dims)]
    size = [s + rng.choice([0, 0, 1, 2]) for s in stride]
    x = leaf(cloud(80, 2, device, torch.float64, extent=11, dims=dims, low=-5))
    down = sc.nn.Conv(2, 2, size, stride, dims=dims, device=device, dtype=torch.float64)
    up = sc.nn.ConvTranspose(2, 2, size, stride, bias=False, dims=dims).to(device, torch.float64)
    for layer in (down, sc.nn.SumPool(size, stride, dims=dims)):
        assert torch.autograd.grad(layer(x).features.sum(), x.features)[0].all()
    assert up(down(x)).features.all()


@pytest.mark.parametrize("seed", range(12))
def test_pooling(device, seed):
    _, (size, stride, _), x = drawn(seed, 3, device)
    size, name = stride if seed % 4 == 0 else size, ("Sum", "Avg", "Max")[seed % 3]
    layer = getattr(sc.nn, f"{name}Pool3d")(size, stride)
    theirs = getattr(ME, f"Minkowski{name}Pooling")(size, stride, dimension=3)
    for y, covers in ((layer(x), True), (native(theirs(minkowski(x))), False)):
        assert_all_near(
            y.features, [x.features], partial(dense_pooling, layer, x=x, y=y, covers_cell=covers)
        )


@pytest.mark.parametrize("seed", range(9))
def test_unpooling_is_the_transpose_of_summing(device, seed):
    dims = seed % 3 + 2
    _, (size, stride, _), x = drawn(seed, dims, device)
    size = stride if seed % 2 else size
    pooled = getattr(sc.nn, f"SumPool{dims}d")(size, stride)(x)
    coarse = pooled.with_features(torch.randn_like(pooled.features))
    (want,) = torch.autograd.grad(pooled.features, x.features, coarse.features)
    kind = getattr(sc.nn, f"Unpool{dims}d")
    assert_near(kind(size, stride)(coarse).features, want, 1e-13)
    grown = kind(size, stride, expand=True)(coarse)
    assert_near(kind(size, stride)(coarse, grown).features, grown.features, 1e-13)
    assert_near(grown.features.sum(0), torch.tensor(size).prod() * coarse.features.sum(0), 1e-12)

    theirs = ME.MinkowskiSumPooling(size, stride, dimension=dims)(source := minkowski(x))
    (want,) = torch.autograd.grad(theirs.F, source.F, coarse.features)
    theirs._F = coarse.features
    assert_near(ME.MinkowskiPoolingTranspose(size, stride, dimension=dims)(theirs).F, want, 1e-13)


@pytest.mark.parametrize(
    "offsets",
    [
        [(0, 0), (1, 0), (2, 0), (-2, 0), (-1, 0), (0, 1), (0, -1)],
        [(1, 2), (-1, -2)],
        [(1, 0), (0, 0), (-1, 0)],
        [(3, -1)],
    ],
)
@pytest.mark.parametrize("kind", [sc.nn.Conv2d, sc.nn.ConvTranspose2d])
def test_kernels_of_any_shape(conv_device, precision, kind, offsets):
    precision.require(conv_device)
    assert sc.nn.Kernel.cross((3, 1), 2) == sc.nn.Kernel([(0, 0), (1, 0), (-1, 0)])
    layer = kind(3, 2, sc.nn.Kernel(offsets), dilation=(1, 2), bias=False)
    x = leaf(cloud(90, 3, conv_device, precision.dtype, stride=2, dims=2))
    y, sign = layer.to(conv_device, precision.dtype)(x), 1 if kind is sc.nn.Conv2d else -1
    steps = [(sign * 2 * dx, sign * 4 * dy) for dx, dy in offsets]

    def reference(features, weight):
        return lookup_convolution(features, x.coords, weight, x.coords, steps)

    assert_all_near(y.features, (x.features, layer.weight), reference, precision.tolerance)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sc.nn.Kernel([(0,), (0,)]), "distinct"),
        (lambda: sc.nn.Kernel([(0,), (0, 1)]), r"lengths \[1, 2\]"),
        (lambda: sc.nn.Kernel([(0.5,)]), "integers"),
        (lambda: sc.nn.Kernel.cross(2), "odd"),
        (lambda: sc.nn.Conv2d(1, 1, sc.nn.Kernel.cross(3)), "2 spatial axes, its kernel 3"),
        (lambda: sc.nn.MaxPool3d(sc.nn.Kernel.cross(3)), "needs a stride"),
    ],
)
def test_bad_kernels(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(("rows", "channels"), [(1, 1), (300, 37), (2049, 8), (4500, 72)])
def test_depthwise_of_size_seven(device, precision, rows, channels):
    precision.require(device)
    layer = sc.nn.Conv2d(channels, channels, 7, groups=channels).to(device, precision.dtype)
    x = leaf(cloud(rows, channels, device, precision.dtype, extent=64, dims=2))
    b, p, q = x.coords.cpu().long().T

    def reference(features, weight, bias):
        dense = features.new_zeros(2, 64, 64, channels).index_put((b, p, q), features)
        kernel = weight.view(7, 7, 1, channels).permute(3, 2, 1, 0)
        return F.conv2d(dense.movedim(-1, 1), kernel, bias, padding=3, groups=channels)[b, :, p, q]

    inputs = x.features, layer.weight, layer.bias
    assert_all_near(layer(x).features, inputs, reference, precision.tolerance)


def test_channelwise_in_four_dimensions(device):
    layer = ME.MinkowskiChannelwiseConvolution(3, [3, 2, 1, 3], 2, dimension=4)
    x = leaf(cloud(120, 3, device, torch.float64, extent=4, dims=4, low=-2))
    y, offsets = layer.to(device, torch.float64)(minkowski(x)), offsets_of([3, 2, 1, 3], [1] * 4)

    def reference(features, kernel):
        return lookup_convolution(features, x.coords, kernel.diag_embed(), y.C, offsets)

    assert_all_near(y.F, (x.features, layer.kernel), reference)


@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_second_derivatives(device, stride):
    layer = sc.nn.Conv2d(2, 4, 3, stride, groups=2).to(device, torch.float64)
    x = leaf(cloud(12, 2, device, torch.float64, extent=4, dims=2))

    def run(features, weight, bias):
        state = {"weight": weight, "bias": bias}
        return torch.func.functional_call(layer, state, x.with_features(features)).features

    assert torch.autograd.gradgradcheck(run, (x.features, layer.weight, layer.bias), fast_mode=True)


@pytest.mark.needs("torch.export")
def test_depthwise_can_be_exported(device):
    layer, x = sc.nn.Conv3d(3, 3, 3, groups=3).to(device), cloud(50, 3, device)
    assert torch.equal(torch.export.export(layer, (x,)).module()(x).features, layer(x).features)
