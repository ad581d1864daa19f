"""The CUDA kernels at sizes that fill the card, against the portable back end in fp64."""

import copy
import random
from itertools import pairwise

import pytest
import torch

import sparseconv as sc
import sparseconv.minkowski as ME
from sparseconv import backends

from support import PRECISIONS, assert_near, cloud, cuda_target, leaf, tf32, with_gradients


def results(layer, x, **options):
    """The output, and the gradients of the features and the weight."""
    x = leaf(sc.SparseTensor(x.features, x.coords))
    with sc.options(**options):
        out = layer(x).features
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
        if layer.bias is not None:  # tried in every type, so one that each of them holds
            upstream = (8 * upstream).round() / 8
        return [out, *torch.autograd.grad(out, [x.features, layer.weight], upstream.to(out))]


def assert_exact(layer, x, precision):
    layer, x = layer.to(x.device, precision.dtype), x.to(precision.dtype)
    got, want = results(layer, x), results(layer.double(), x.to(torch.float64), backend="portable")
    for pair in zip(got, want, strict=True):
        assert_near(*pair, precision.tolerance)


@pytest.mark.parametrize(
    ("rows", "channels", "size", "stride"),
    [
        (150_000, (32, 32), 3, 1),
        (140_001, (4, 32), 5, 1),
        (60_000, (128, 96), 3, 1),
        (60_000, (64, 64), 3, 1),
        (50_000, (192, 128), 3, 1),
        (40_000, (384, 256), 3, 1),
        (2_000, (256, 512), 3, 1),
        (33_000, (512, 512), 3, 1),
        (300_000, (16, 32), 3, 1),
        (1_000, (264, 256), 4, 1),
        (150_000, (256, 128), 2, 2),
        (30_000, (40, 200), 1, 1),
    ],
)
def test_large_layers(gpu, precision, rows, channels, size, stride):
    layer = sc.nn.Conv3d(*channels, size, stride)
    assert_exact(
        layer, cloud(rows, channels[0], gpu, extent=round((3 * rows) ** (1 / 3))), precision
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_and_groups(gpu, precision, seed):
    rng = random.Random(seed)
    for _ in range(4):
        groups, rows = rng.choice([1, 2, 3, 4, 16, 40]), rng.choice([1, 70, 900, 20_000])
        a, b = (groups * rng.randint(1, 300 // groups) for _ in range(2))
        size, stride = rng.choice([(1, 1), (2, 2), (3, 1), (3, 1), (3, 2), ((1, 5, 7), 1)])
        x = cloud(rows, a, gpu, extent=round((rng.choice([1, 9]) * rows) ** (1 / 3)) + 1)
        assert_exact(sc.nn.Conv3d(a, b, size, stride, groups=groups), x, precision)


@pytest.mark.parametrize("inputs", [1, 4, 5, 8])
def test_layers_of_few_input_channels(gpu, precision, inputs):
    rng = random.Random(inputs)
    for outputs, size in [(32, 5), (7, 3), (64, 2), (40, (7, 3, 5)), (72, 5)]:
        rows = rng.choice([1, 127, 1024, 3001])
        x = cloud(rows, inputs, gpu, extent=round((4 * rows) ** (1 / 3)) + 1)
        assert_exact(sc.nn.Conv3d(inputs, outputs, size), x, precision)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (2, 2)])
def test_no_bit_depends_on_which_layers_have_used_a_map(gpu, precision, size, stride):
    """Each kind of kernel keeps its own view of the map there."""
    kinds = [(3, 16, 1), (8, 8, 1), (24, 4, 1), (32, 32, 1), (16, 16, 16), (8, 16, 2), (4, 96, 1)]
    grid = cloud(3000, 1, gpu, extent=20).grid
    cases = [
        (
            sc.nn.Conv3d(a, b, size, stride, groups=groups).to(gpu, precision.dtype),
            torch.randn(len(grid), a).to(gpu, precision.dtype).requires_grad_(),
        )
        for a, b, groups in kinds
    ]
    for layer, feats in 2 * cases:
        shared, fresh = (
            with_gradients(layer(sc.SparseTensor(feats, sites)).features, [feats, layer.weight])
            for sites in (grid, grid.coords)
        )
        assert all(map(torch.equal, shared, fresh))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_going_by_halves_of_the_offsets_changes_no_bit(gpu, dtype):
    """On Hopper, wide layers do so in a plan with room for many rows."""
    widths = 64, 512, 512, 256, 512, 64, 64
    net = torch.nn.Sequential(*(sc.nn.Conv3d(a, b, 3) for a, b in pairwise(widths))).to(gpu, dtype)
    x = cloud(3000, 64, gpu, dtype, extent=20)
    found = []
    for most in (None, 70_000):
        out = sc.optimize_for_training(net, max_voxels=most)(y := leaf(x)).features
        found.append([out, *torch.autograd.grad(out, y.features, torch.ones_like(out))])
    assert all(map(torch.equal, *found))
    assert torch.equal(found[1][0], net(x).features)


@pytest.mark.parametrize(
    ("rows", "a", "b"), [(0, 8, 8), (1, 3, 5), (700, 96, 20), (9000, 384, 256)]
)
@torch.no_grad()
def test_linear_layers_with_no_gradient(gpu, precision, rows, a, b):
    x = cloud(rows, a, gpu, precision.dtype, extent=40)
    linear = sc.nn.Linear(a, b).to(gpu, precision.dtype)
    want = x.features.double() @ linear.weight.double().T + linear.bias.double()
    assert_near(linear(x).features, want, precision.tolerance)
    pointwise = ME.MinkowskiConvolution(a, b, 1, dimension=3).to(gpu, precision.dtype)
    want = x.features.double() @ pointwise.kernel.double()
    assert_near(pointwise(ME.SparseTensor(x.features, x.coords)).F, want, precision.tolerance)


def errors_in_fp32(layer, x):
    exact = results(copy.deepcopy(layer).double(), x.to(torch.float64), backend="portable")
    return [
        [(got - want).norm() / want.norm() for got, want in zip(found, exact, strict=True)]
        for found in (results(layer, x), results(layer, x, convolution="gather_gemm_scatter"))
    ]


@pytest.mark.parametrize("values", ["normal", "positive", "mixed"])
@pytest.mark.parametrize(
    ("rows", "extent", "channels"),
    [(3000, 40, 3), (3000, 14, 32), (2000, 10, 512), (200_000, 50, 64)],
)
def test_fp32_on_tensor_cores_is_as_accurate_as_fma(gpu, values, rows, extent, channels):
    layer = sc.nn.Conv3d(channels, channels, 3, bias=False).cuda()
    x = cloud(rows, channels, gpu, extent=extent)
    if values == "positive":  # where rounding toward zero would add up
        x.features.abs_(), layer.weight.data.abs_()
    if values == "mixed":
        x.features.mul_(10 ** (8 * torch.rand_like(x.features) - 4))
    for split, plain in zip(*errors_in_fp32(layer, x), strict=True):
        assert split <= 2 * plain


def test_infinities_and_nans_in_fp32(gpu):
    layer, x = sc.nn.Conv3d(16, 8, 3, bias=False).cuda(), cloud(3000, 16, gpu, extent=20)
    layer.weight.data[:, :, 0], layer.weight.data[:, :, 1] = 0, 1  # which have no lower parts
    specials = [torch.inf, -torch.inf, torch.nan, torch.finfo().max]
    x.features[torch.arange(0, 3000, 75), torch.arange(40) % 12] = x.features.new_tensor(
        specials * 10
    )
    got, want = layer(x).features, results(layer, x, convolution="gather_gemm_scatter")[0]
    assert want.isinf().any()
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)

    x.features[x.features == torch.finfo().max] = 0
    got, want = (results(layer, x, convolution=name)[2] for name in ("auto", "gather_gemm_scatter"))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize(("channels", "groups"), [((16, 16), 16), ((20, 30), 5), ((96, 144), 3)])
def test_an_infinity_stays_in_its_group(gpu, precision, channels, groups):
    layer = sc.nn.Conv3d(*channels, 3, groups=groups).to(gpu, precision.dtype)
    x = cloud(900, channels[0], gpu, precision.dtype, extent=12)
    x.features[5, 1], x.features[700, -1] = torch.inf, torch.nan
    got, want = results(layer, x)[0], results(layer, x, backend="portable")[0]
    assert 0 < want.isnan().sum() <= 27 * channels[1] // groups
    torch.testing.assert_close(got, want, rtol=0, atol=20 * precision.tolerance, equal_nan=True)


@tf32()
def test_tf32_is_rounded_not_cut(gpu):
    """Cutting would shrink every layer's output by a few parts in ten thousand."""
    layer, x = sc.nn.Conv3d(64, 64, 3, bias=False).cuda(), cloud(1000, 64, gpu)
    got, want = layer(x).features, layer.double()(x.to(torch.float64)).features
    assert 1e-5 < (got - want).norm() / want.norm() < PRECISIONS["tf32"].tolerance
    assert abs(got.norm() / want.norm() - 1) < 3e-5


def test_what_a_card_cannot_do_is_refused(gpu):
    layer, x = sc.nn.Conv3d(8, 8, 3).cuda(), cloud(10, 8, gpu)
    with sc.options(convolution="implicit_gemm"), pytest.raises(ValueError, match="float64"):
        copy.deepcopy(layer).double()(x.to(torch.float64))
    with cuda_target(75), pytest.raises(TypeError, match="bfloat16 needs an Ampere"):
        layer.bfloat16()(x.to(torch.bfloat16))
    assert "cuSPARSE 1" in backends.describe()["cuda:0 back end"]
