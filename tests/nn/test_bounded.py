"""Padding, bounded grids and dense results agree with dense torch."""

import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F

import sparseconv as sc
from sparseconv.backends.contract import Expansion, Sites
from sparseconv.backends.portable import Portable
from sparseconv.backends.torch_internals import pytree
from sparseconv.geometry.window import Window

from networks import randomised
from support import assert_near, cloud, double, leaf, sites_of, steps_of, with_gradients


def bounded(device, shape, rows=60, stride=1, dtype=torch.float64):
    x = cloud(rows, 3, device, dtype, stride, extent=max(shape), dims=len(shape))
    x = sc.prune(x, (x.coords[:, 1:] < stride * torch.tensor(shape, device=device)).all(1))
    return leaf(sc.SparseTensor(x.features, x.coords, stride=stride, batch_size=2, shape=shape))


def index_of(x):
    return tuple((x.coords.cpu().long() // torch.tensor((1, *x.stride))).T)


def painted(features, x):
    dense = features.new_zeros(2, *x.grid.shape, features.shape[1])
    return dense.index_put(index_of(x), features).movedim(-1, 1)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("seed", range(9))
def test_an_expanding_layer_on_a_bounded_grid_is_a_dense_one(device, transposed, seed):
    rng, dims = random.Random(seed), 1 + seed % 3
    size, stride, dilation = ([rng.randint(1, most) for _ in range(dims)] for most in (4, 3, 2))
    window = {"stride": stride, "dilation": dilation, "padding": [rng.randint(0, 2) for _ in size]}
    kind = sc.nn.ConvTranspose if transposed else sc.nn.Conv
    layer = kind(3, 4, size, **window, expand=True, dims=dims, device=device, dtype=torch.float64)
    x = bounded(device, [rng.randint(7, 10) for _ in size], 12 * dims, 6 if transposed else 1)
    y = layer(x)

    def dense_layer(features, weight, bias):
        kernel = weight.unflatten(0, size[::-1]).permute(*range(dims + 1, -1, -1))
        op = getattr(F, f"conv{'_transpose' * transposed}{dims}d")
        kernel = kernel.transpose(0, 1) if transposed else kernel
        return op(painted(features, x), kernel, bias, **window)

    reached = dense_layer(torch.ones(len(x), 1), torch.ones(len(layer.weight), 1, 1), None)[:, 0]
    assert y.grid.shape == reached.shape[1:]
    assert sorted(sites_of(torch.stack(index_of(y), 1))) == sites_of(reached.nonzero())
    inputs = [x.features, layer.weight, layer.bias]
    copies = [double(each) for each in inputs]
    want = with_gradients(dense_layer(*copies) * (reached[:, None] > 0), copies)
    for pair in zip(with_gradients(y.dense(), inputs), want, strict=True):
        assert_near(*pair, 1e-12)


def test_pooling_and_units_take_a_padding(device):
    x = bounded(device, (7, 8, 9), 200)
    y = sc.nn.SumPool3d(2, padding=1, expand=True)(x)
    want = F.avg_pool3d(painted(x.features.cpu(), x), 2, padding=1, divisor_override=1)
    assert_near(y.dense(), want, 1e-12)
    unit = sc.nn.ConvNormAct(3, 4, 3, 2, padding=(0, 1, 1), expand=True).to(device, torch.float64)
    assert unit(x).grid.shape == (3, 4, 5)
    unit.conv.padding = 2
    assert unit(x).grid.shape == (5, 5, 6)
    with pytest.raises(ValueError, match="takes no padding"):
        sc.nn.Conv3d(1, 1, sc.nn.Kernel.cross(3), padding=1)
    with pytest.raises(ValueError, match="padding must be from 0"):
        sc.nn.Conv3d(1, 1, 3, padding=-1)


def test_a_shape_goes_with_its_grid(device):
    x = bounded(device, (7, 8, 9)).detach()
    coarse = sc.nn.AvgPool3d(2)(x)
    assert coarse.grid.shape == (4, 4, 5)
    assert sc.nn.Unpool3d(2)(coarse).grid.shape == (7, 8, 9)
    part = sc.prune(x, x.coords[:, 1] > 2)
    rebuilt = pytree.tree_unflatten(*pytree.tree_flatten(x))
    stored = pickle.loads(pickle.dumps(x))
    for y in (part, part + x, rebuilt, stored, copy.deepcopy(x), x.cpu(), sc.collate([x, part])):
        assert y.grid.shape == (7, 8, 9)
    unbounded = cloud(30, 3, device, torch.float64, extent=20)
    assert (x + unbounded).grid.shape is None
    with pytest.raises(ValueError, match="in the shape"):
        sc.collate([x, unbounded])
    with pytest.raises(ValueError, match="outside the shape"):
        sc.Grid(x.coords, shape=3)
    with pytest.raises(ValueError, match=r"\[7, 8, 9\] would become \[0, 1, 2\]"):
        sc.nn.SumPool3d(8, 1, expand=True)(x)


class Backbone(sc.nn.Sequential):
    def __init__(self):
        strided = (sc.nn.ConvNormAct(8, 8, 3, 2, expand=True) for _ in range(2))
        up = sc.nn.ConvNormAct(8, 8, 3, 2, padding=1, transposed=True, expand=True)
        pools = sc.nn.MaxPool3d(2), sc.nn.AvgPool3d(2, 1, expand=True)
        super().__init__(sc.nn.ConvNormAct(3, 8, 3), *strided, up, *pools)

    def forward(self, x):
        return super().forward(x).dense(4)


def test_one_program_serves_every_shape_and_ends_in_the_dense_tensor(device):
    net = randomised(Backbone()).to(device).eval()
    fast = sc.optimize_for_inference(net)
    for shape in [(16, 17, 18), (13, 20, 9), (16, 17, 18)]:
        x = bounded(device, shape, 600, dtype=torch.float32)
        got = fast(x)
        assert_near(got, net(x), 1e-5)
    assert steps_of(fast) == [["convolve"] * 4 + ["pool", "pool", "dense"]]


@pytest.mark.needs("torch.export")
def test_a_bounded_network_can_be_exported():
    net, x = randomised(Backbone()).double().eval(), bounded("cpu", (16, 17, 18), 300).detach()
    assert_near(torch.export.export(net, (x,)).module()(x), net(x), 1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int16])
@pytest.mark.parametrize("channels", [0, 1, 8, 19])
def test_dense_in_any_type_and_width(device, dtype, channels):
    x = bounded(device, (3, 5, 7), 200, stride=3)
    features = torch.randint(1, 99, (channels, len(x))).to(dtype).T
    got = x.with_features(features.to(device)).dense()
    assert got.is_contiguous()
    assert torch.equal(got.cpu(), painted(features, x))


@pytest.mark.needs("torch.func")
def test_the_derivatives_of_dense(device):
    x = bounded(device, (3, 4), 9)

    def run(features):
        return x.with_features(features).dense((5, 4), (-1, 0)).transpose(1, 2).sin()

    assert torch.autograd.gradcheck(run, x.features)
    assert torch.autograd.gradgradcheck(run, x.features, fast_mode=True)
    want = torch.autograd.functional.jacobian(run, x.features)
    assert_near(torch.func.jacrev(run)(x.features), want, 1e-12)


@pytest.mark.parametrize(
    ("size", "rows", "rule"),
    [
        (3, 40_000, ((2, 2, 2), (20, 99, 99), (), True)),
        (3, 3000, ((3, 1, 2), (), (), False)),
        (3, 3000, ((3, 3, 3), (), (), True)),
        (2, 20_000, ((1, 1, 1), (), (2, 2, 2), False)),
        (5, 300, ((1, 1, 1), (9, 9, 9), (1, 3, 1), False)),
    ],
)
def test_new_sites_come_in_the_order_of_the_definition_on_any_threads(device, size, rows, rule):
    coords = torch.randint(-9, 50, (rows, 4), dtype=torch.int32)
    coords[:, 0] %= 3
    expansion = Expansion(Window.box((size,) * 3, (1,) * 3).offsets((1,) * 3), *rule)
    backend, threads = sc.backends.select(coords.to(device)), torch.get_num_threads()
    if backend.name == "portable":
        pytest.skip("it is the definition")
    torch.set_num_threads(3)
    try:
        got = backend.reach(Sites(coords.to(device)), expansion).coords
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(got.cpu(), Portable().reach(Sites(coords), expansion).coords)
