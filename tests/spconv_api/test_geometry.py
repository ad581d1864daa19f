"""Random geometries agree with dense torch, and rows that share a site with the definition."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import sparseconv as sc
import sparseconv.spconv.pytorch as spconv

from spconv_api.reference import convolved, on, pairs_of, tensor
from support import assert_near, double, sites_of, with_gradients


def drawn(rng, dims):
    """A window, and a shape for which it has an output, transposed or not."""
    size, stride, dilation = ([rng.randint(1, most) for _ in range(dims)] for most in (4, 3, 2))
    size[0] += math.prod(size) == 1
    padding = [rng.randint(0, k // 2 + 1) for k in size]
    shape = [rng.randint(7, 9 if dims > 1 else 40) for _ in size]
    return {"kernel_size": size, "stride": stride, "padding": padding, "dilation": dilation}, shape


def painted(features, x):
    dense = features.new_zeros(x.batch_size, *x.spatial_shape, features.shape[1])
    return dense.index_put(tuple(x.indices.cpu().long().T), features).movedim(-1, 1)


def read(dense, y):
    return dense.movedim(1, -1)[tuple(y.indices.cpu().long().T)]


def dense_layer(layer, dense, weight, bias):
    kernel, dilation = weight.movedim(-1, 1), layer.dilation
    if layer.subm:
        padding = [k // 2 * d for k, d in zip(layer.kernel_size, dilation, strict=True)]
        return getattr(F, f"conv{layer.ndim}d")(dense, kernel, bias, 1, padding, dilation)
    window = {"stride": layer.stride, "padding": layer.padding, "dilation": dilation}
    if not layer.transposed:
        return getattr(F, f"conv{layer.ndim}d")(dense, kernel, bias, **window)
    out = getattr(F, f"conv_transpose{layer.ndim}d")(dense, kernel.transpose(0, 1), bias, **window)
    axes = zip(dense.shape[2:], layer.stride, layer.padding, layer.kernel_size, strict=True)
    return out[(..., *(slice((n - 1) * s - 2 * p + k) for n, s, p, k in axes))]


def assert_agree(got, inputs, reference):
    copies = [double(each) for each in inputs]
    want = with_gradients(reference(*copies), copies)
    for pair in zip(with_gradients(got, inputs), want, strict=True):
        assert_near(*pair, 1e-12)


@pytest.mark.parametrize("kind", ["SubMConv", "SparseConv", "SparseConvTranspose"])
@pytest.mark.parametrize("seed", range(12))
def test_convolutions_are_dense_ones(device, kind, seed):
    dims = 1 + seed % 3
    window, shape = drawn(random.Random(seed), dims)
    if kind == "SubMConv":
        window["kernel_size"] = [k | 1 for k in window["kernel_size"]]
    layer = on(device, getattr(spconv, f"{kind}{dims}d")(3, 4, **window))
    x = tensor(device, 20 * dims, shape=shape)
    y = layer(x)
    present = painted(torch.ones(len(x.indices), 1), x)
    reached = dense_layer(layer, present, torch.ones(1, *layer.kernel_size, 1), None)[:, 0]
    assert y.spatial_shape == list(reached.shape[1:])
    sites = x.indices if layer.subm else reached.nonzero()
    assert sorted(sites_of(y.indices)) == sorted(sites_of(sites))
    assert_agree(
        y.features,
        [x.features, layer.weight, layer.bias],
        lambda features, *weights: read(dense_layer(layer, painted(features, x), *weights), y),
    )


@pytest.mark.parametrize("kind", ["SparseConv", "SparseConvTranspose"])
@pytest.mark.parametrize("seed", range(12, 18))
def test_an_inverse_is_the_transpose_of_a_dense_layer(device, kind, seed):
    dims = 1 + seed % 3
    window, shape = drawn(random.Random(seed), dims)
    there = on(device, getattr(spconv, f"{kind}{dims}d")(3, 4, **window, indice_key="k"))
    back = on(device, getattr(spconv, f"SparseInverseConv{dims}d")(4, 2, there.kernel_size, "k"))
    x = tensor(device, 20 * dims, shape=shape)
    y = there(x)
    z = back(y := y.replace_feature(y.features.detach().requires_grad_()))
    assert z.indices is x.indices
    assert z.spatial_shape == shape

    def reference(features, weight, bias):
        probe = features.new_zeros(2, 2, *shape, requires_grad=True)
        out = dense_layer(there, probe, weight.transpose(0, -1), None)
        (dense,) = torch.autograd.grad(out, probe, painted(features, y), create_graph=True)
        return read(dense, x) + bias

    assert_agree(z.features, [y.features, back.weight, back.bias], reference)


@pytest.mark.parametrize("seed", range(18, 26))
def test_pooling_is_dense_pooling(device, seed):
    window, shape = drawn(random.Random(seed), 3)
    x, size = tensor(device, 200, shape=shape), window["kernel_size"]
    margins = [p for p in reversed(window["padding"]) for _ in range(2)]
    steps = window["stride"], 0, window["dilation"]

    def largest(features):
        return read(F.max_pool3d(F.pad(painted(features, x), margins), size, *steps), y).relu()

    def summed(features):
        ones = features.new_ones(3, 1, *size)
        return read(F.conv3d(F.pad(painted(features, x), margins), ones, None, *steps, 3), y)

    y = spconv.SparseMaxPool3d(**window)(x)
    assert_agree(y.features, [x.features], largest)
    y = spconv.SparseAvgPool3d(**window)(x)
    assert_agree(y.features, [x.features], lambda f: summed(f) / summed(torch.ones_like(f)))


@pytest.mark.parametrize("kind", ["SubMConv", "SparseConv", "SparseConvTranspose"])
@pytest.mark.parametrize("dims", [1, 2, 3, 4])
@pytest.mark.parametrize("repeats", [0, 25])
def test_layers_their_records_and_their_inverses_follow_the_definition(device, kind, dims, repeats):
    window = {"kernel_size": [3, 1, 3, 3][:dims], "stride": 2, "padding": 1, "dilation": 1}
    layer = on(device, getattr(spconv, f"{kind}{dims}d")(3, 4, **window, indice_key="k"))
    x = tensor(device, 70, shape=[4] * dims, repeats=repeats)
    y = layer(x)
    pairs, record = pairs_of(layer, x.indices, y.indices), y.indice_dict["k"]
    inputs = [x.features, layer.weight, layer.bias]
    assert_agree(y.features, inputs, lambda *each: convolved(*each, pairs, len(y.indices)))

    table, counts = record.indice_pairs.cpu(), record.indice_pair_num.tolist()
    assert (table.dtype, table.shape[2]) == (torch.int32, len(x.indices))
    listed = [(k, *pair) for k, n in enumerate(counts) for pair in table[:, k, :n].T.tolist()]
    assert sorted(listed) == sorted(pairs)
    assert all((table[:, k, n:] == -1).all() for k, n in enumerate(counts))
    if not layer.subm:
        back = on(
            device, getattr(spconv, f"SparseInverseConv{dims}d")(4, 2, layer.kernel_size, "k")
        )
        y = y.replace_feature(y.features.detach().requires_grad_())
        swapped, inputs = [(k, o, i) for k, i, o in pairs], [y.features, back.weight, back.bias]
        assert_agree(back(y).features, inputs, lambda *e: convolved(*e, swapped, len(x.indices)))


@pytest.mark.parametrize("repeats", [0, 30])
def test_each_row_that_ties_for_a_maximum_gets_the_whole_gradient(device, repeats):
    x = tensor(device, 200, repeats=repeats)
    x.features = features = x.features.detach().round().requires_grad_()
    layer = spconv.SparseMaxPool3d(3, 2, 1)
    y = layer(x)
    _, inputs, outputs = torch.tensor(pairs_of(layer, x.indices, y.indices)).T
    terms, upstream = features.detach().cpu()[inputs], torch.randn(y.features.shape).double()
    largest = torch.zeros_like(upstream).scatter_reduce(
        0, outputs[:, None].expand_as(terms), terms, "amax"
    )
    assert torch.equal(y.features.cpu(), largest)
    shares = (terms == largest[outputs]) * upstream[outputs]
    want = torch.zeros(features.shape).double().index_add(0, inputs, shares)
    assert_near(torch.autograd.grad(y.features, features, upstream.to(device))[0], want, 1e-12)


def test_a_mean_counts_rows_and_dense_keeps_the_last(device):
    indices = torch.tensor([[0, 1], [0, 0], [0, 1], [0, 3], [0, 1]], device=device).int()
    features = torch.tensor([[1.0], [2], [4], [8], [5]], device=device, requires_grad=True)
    x = spconv.SparseConvTensor(features, indices, [4], 1)
    assert spconv.SparseAvgPool1d(2)(x).features.tolist() == [[3], [8]]
    assert spconv.SparseGlobalAvgPool()(x).tolist() == [[4]]
    assert x.dense().tolist() == [[[2, 5, 0, 8]]]
    assert torch.autograd.grad(x.dense().sum(), features)[0].flatten().tolist() == [0, 1, 0, 1, 1]
    assert spconv.functional.sparse_add(x).features.tolist() == [[2], [10], [8]]


def test_samples_from_the_batch_size_on_are_dropped(device):
    x, layer = tensor(device, 90, batch_size=3), on(device, spconv.SparseConv3d(3, 2, 3, 2, 1))
    whole, means = layer(x), spconv.SparseGlobalAvgPool()(x)
    x.batch_size = 2
    y, is_kept = layer(x), whole.indices[:, 0] < 2
    assert not is_kept.all()
    assert torch.equal(y.indices, whole.indices[is_kept])
    assert_near(y.features, whole.features[is_kept], 1e-12)
    assert_near(spconv.SparseGlobalAvgPool()(x), means[:2], 1e-12)


def test_the_ends_of_int32(device):
    top = 2**31 - 1
    indices = torch.tensor([[0, top - 1], [0, top], [0, -top - 1], [0, 0]], device=device).int()
    x = spconv.SparseConvTensor(torch.ones(4, 1, device=device), indices, [top + 1], 1)
    layer = spconv.SparseConv1d(1, 1, 4, 3, 3, bias=False).to(device)
    y = layer(x)
    assert y.indices[:, 1].tolist() == [715827883, 715827882, 1, 0]
    pairs = pairs_of(layer, indices, y.indices)
    assert_near(y.features, convolved(torch.ones(4, 1), layer.weight.cpu(), 0, pairs, 4), 1e-6)
    with pytest.raises(ValueError, match="would become"):
        spconv.SparseConvTranspose1d(1, 1, 2, 2).to(device)(x)


def test_the_same_weights_in_our_own_layers(device):
    theirs = spconv.SparseSequential(
        spconv.SubMConv3d(3, 4, 3),
        spconv.SparseConv3d(4, 4, 3, 2, 1, indice_key="k"),
        spconv.SparseInverseConv3d(4, 2, 3, "k"),
    )
    ours = sc.nn.Sequential(
        sc.nn.Conv3d(3, 4, 3),
        sc.nn.Conv3d(4, 4, 3, 2, padding=1, expand=True),
        sc.nn.ConvTranspose3d(4, 2, 3, 2, padding=1),
    )
    on(device, ours).load_state_dict(
        {
            key: value.permute(3, 2, 1, 4, 0).flatten(0, 2) if value.ndim > 1 else value
            for key, value in on(device, theirs).state_dict().items()
        }
    )
    x = tensor(device, 200)
    native = sc.SparseTensor(x.features, x.indices, batch_size=2, shape=x.spatial_shape)
    assert_near(ours(native).dense(), theirs(x).dense(), 1e-12)


def test_a_layer_follows_its_settings(device):
    x, layer = tensor(device), on(device, spconv.SparseConv3d(3, 2, 3))
    other = on(device, spconv.SparseConv3d(3, 2, 3, (2, 1, 1), 1))
    other.load_state_dict(layer.state_dict())
    layer(x)
    layer.padding, layer.stride[0] = 1, 2
    assert torch.equal(layer(x).dense(), other(x).dense())
