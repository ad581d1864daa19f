import random

import pytest
import torch
from torch.func import functional_call

import sparseconv as sc

from support import (
    PRECISIONS,
    assert_near,
    cells_of,
    cloud,
    dense_convolution,
    double,
    leaf,
    lookup_convolution,
    offsets_of,
    random_coords,
    sites_of,
    with_gradients,
)

GEOMETRIES = {
    "submanifold": (sc.nn.Conv, {"kernel_size": 3}),
    "pointwise": (sc.nn.Conv, {"kernel_size": 1}),
    "stem": (sc.nn.Conv, {"kernel_size": 5}),
    "uneven": (sc.nn.Conv, {"kernel_size": (3, 2, 1), "dilation": (2, 1, 1)}),
    "down": (sc.nn.Conv, {"kernel_size": 2, "stride": 2}),
    "overlapping": (sc.nn.Conv, {"kernel_size": 3, "stride": (2, 3, 1)}),
    "up": (sc.nn.ConvTranspose, {"kernel_size": 2, "stride": 2}),
    "up-overlapping": (sc.nn.ConvTranspose, {"kernel_size": 3, "stride": 2}),
    "mirrored": (sc.nn.ConvTranspose, {"kernel_size": 3}),
}


def problem(kind, geometry, rows, channels, device, dtype, dims=3, extent=8):
    layer = kind(*channels, dims=dims, **geometry).to(device, dtype)
    grid = cloud(rows, 1, device, dims=dims, extent=extent, low=-extent // 2).grid
    if kind is sc.nn.ConvTranspose:
        grid = grid.strided(layer.stride)
    return layer, leaf(sc.SparseTensor(torch.randn(len(grid), channels[0]).to(device, dtype), grid))


def assert_matches_dense(layer, x, tolerance, onto=None):
    y, inputs = layer(x, onto), [x.features, layer.weight, layer.bias]
    wide = [double(tensor) for tensor in inputs]
    want = with_gradients(dense_convolution(layer, *wide, x, y), wide)
    for got, expected in zip(with_gradients(y.features, inputs), want, strict=True):
        assert got.dtype == x.dtype
        assert_near(got, expected, tolerance)
    return y


@pytest.mark.parametrize("channels", [(3, 5), (11, 9)], ids=["narrow", "wider"])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_matches_dense_torch(conv_device, precision, name, channels):
    precision.require(conv_device)
    layer, x = problem(*GEOMETRIES[name], 300, channels, conv_device, precision.dtype)
    assert_matches_dense(layer, x, precision.tolerance)


@pytest.mark.parametrize(
    ("rows", "channels"),
    [(1, (8, 8)), (127, (32, 96)), (128, (96, 33)), (129, (17, 130)), (700, (136, 264))],
)
def test_tile_edges_and_channel_counts(conv_device, precision, rows, channels):
    precision.require(conv_device)
    geometry = {"kernel_size": 3}
    layer, x = problem(sc.nn.Conv, geometry, rows, channels, conv_device, precision.dtype, 2, 20)
    assert_matches_dense(layer, x, precision.tolerance)


@pytest.mark.parametrize("seed", range(12))
def test_random_geometry(conv_device, seed):
    draw = random.Random(seed)
    dims, groups = draw.randint(1, 3), draw.choice([1, 1, 2])
    geometry = {
        "kernel_size": [draw.randint(1, 4) for _ in range(dims)],
        "stride": [draw.randint(1, 3) for _ in range(dims)],
        "dilation": [draw.randint(1, 2) for _ in range(dims)],
        "groups": groups,
    }
    kind = draw.choice([sc.nn.Conv, sc.nn.ConvTranspose])
    channels = groups * draw.randint(1, 5), groups * draw.randint(1, 5)
    layer, x = problem(kind, geometry, 90, channels, conv_device, torch.float64, dims, 6)
    y = assert_matches_dense(layer, x, 1e-13)
    if kind is sc.nn.Conv:
        assert sites_of(y.coords) == cells_of(x.coords, layer.stride)


@pytest.mark.parametrize("dims", range(1, 8))
@pytest.mark.parametrize("low", [-1, -(2**31), 2**31 - 3])
def test_any_dimension_at_the_ends_of_int32(device, dims, low):
    size = (3, 2, 3, 1, 2, 1, 3)[:dims]
    coords = random_coords(60, 3, dims, low=low)
    far = coords.clone()
    far[:, 1] = ~far[:, 1]  # a step past one end of int32 would wrap onto these
    coords = torch.cat([coords, far]).unique(dim=0)
    x = sc.SparseTensor(torch.randn(len(coords), 2).double().to(device), coords.to(device))
    layer = sc.nn.Conv(2, 3, size, bias=False, dims=dims).to(device, torch.float64)
    offsets = offsets_of(size, [1] * dims)
    want = lookup_convolution(x.features, coords, layer.weight, coords, offsets)
    assert_near(layer(x).features, want, 1e-13)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_gradcheck(device, name):
    layer, x = problem(*GEOMETRIES[name], 14, (2, 3), device, torch.float64, extent=3)

    def run(features, weight, bias):
        state = {"weight": weight, "bias": bias}
        return functional_call(layer, state, x.with_features(features)).features

    inputs = x.features, layer.weight, layer.bias
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize("kind", [sc.nn.Conv, sc.nn.ConvTranspose])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (2, 2), (3, 2)])
def test_expand_reaches_what_a_dense_layer_does(device, kind, size, stride):
    geometry = {"kernel_size": size, "stride": stride, "expand": True}
    layer, x = problem(kind, geometry, 9, (2, 2), device, torch.float64, dims=2)
    y = assert_matches_dense(layer, x, 1e-13)
    axis = torch.arange(-8, 8, y.stride[0])
    coords = torch.cartesian_prod(torch.arange(2), axis, axis)
    everywhere = sc.Grid(coords.to(device), stride=y.stride)
    ones = [torch.ones_like(double(t)) for t in (x.features, layer.weight)]
    reached = dense_convolution(layer, *ones, None, x, everywhere)[:, 0] > 0
    assert sorted(sites_of(y.coords)) == sites_of(coords[reached])


@pytest.mark.parametrize("name", ["submanifold", "down", "up"])
def test_onto_sets_the_sites_and_their_order(conv_device, name):
    layer, x = problem(*GEOMETRIES[name], 100, (8, 8), conv_device, torch.float16)
    target = cloud(150, 1, conv_device, stride=2 if name == "down" else 1, extent=5)
    y = assert_matches_dense(layer, x, PRECISIONS["float16"].tolerance, target)
    assert y.grid is target.grid


def test_half_types_are_rounded_once(conv_device):
    """Each of 26 neighbours adds 1 to 2048, which a float16 sum would never notice."""
    x = cloud(27, 1, conv_device, torch.float16, extent=3, batch_size=1)
    layer = sc.nn.Conv3d(1, 1, 3, bias=False).to(conv_device, torch.float16)
    torch.nn.init.ones_(layer.weight).data[0] = 2048
    assert layer(x.with_features(torch.ones_like(x.features))).features.max() == 2074


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: sc.nn.Conv3d(3, 2, 3)(x), ValueError, "expected 3 input channels, got 2"),
        (lambda x: sc.nn.Conv3d(2, 2, 3).double()(x), TypeError, "float32.*float64"),
        (lambda x: sc.nn.Conv3d(2, 2, 3)(x.to(torch.int32)), TypeError, "got torch.int32"),
        (lambda x: sc.nn.Conv3d(2, 2, 3).to("meta")(x), ValueError, "cpu.*meta"),
        (lambda x: sc.nn.Conv3d(2, 2, 3)(x.features), TypeError, "SparseTensor, got Tensor"),
        (lambda x: sc.nn.Conv(2, 2, 3, dims=2)(x), ValueError, "2 spatial axes.*has 3"),
        (lambda x: sc.nn.Conv3d(2, 2, 3)(x, x.coords), TypeError, "onto must be"),
        (lambda x: sc.nn.ConvTranspose3d(2, 2, 2, 2)(x), ValueError, "no parent.*onto.*expand"),
        (lambda x: sc.nn.ConvTranspose3d(2, 2, 3, 3)(x), ValueError, "does not divide"),
        (lambda x: sc.nn.Conv3d(2, 2, (3, 3)), ValueError, "one value or 3"),
        (lambda x: sc.nn.Conv3d(2, 2, 100), ValueError, "32768 offsets"),
        (lambda x: sc.nn.Conv3d(2, 3, 3, groups=2), ValueError, "groups must divide"),
        (lambda x: sc.nn.Conv(2, 2, 3), ValueError, "dims must be from 1 to 7"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(cloud(10, 2, stride=2))
