"""A model is refused, with its line, where a program would keep something of its example."""

import contextlib
import inspect
import re

import pytest
import torch
from torch import nn

import sparseconv as sc
import sparseconv.minkowski as ME
import sparseconv.spconv.pytorch as spconv

import networks
from deploy import cases
from deploy.cases import Lambda, assert_near, outputs_of

OTHER = cases.example()
# By the operation that the message names. `y` is the result of a layer.
REFUSED = {
    "sin": lambda x, y: y.features.sin(),
    "mean": lambda x, y: y if y.features.mean() > 0 else x,
    "sum": lambda x, y: y if x.features.sum() > 0 else x,
    "len": lambda x, y: y if len(x) > 100 else x,
    "this use of a size": lambda x, y: y if y.features.shape[0] > 100 else x,
    "==": lambda x, y: y if x.coords.shape[0] == 150 else x,
    "max": lambda x, y: y if x.coords.max() > 3 else x,
    "__getitem__": lambda x, y: sc.prune(y, y.coords[:, 1] > 2),
    "numpy": lambda x, y: y.with_features(torch.from_numpy(y.features.numpy())),
    "batch_offsets": lambda x, y: y.batch_offsets,
    "dense": lambda x, y: y.dense(),
    "relu": lambda x, y: y.dense(8).relu(),
    "broadcast": lambda x, y: sc.broadcast(sc.nn.GlobalAvgPool()(y), y),
    "__add__": lambda x, y: y + OTHER,
    "with_features": lambda x, y: y.with_features(OTHER.features),
    "SumPool3d": lambda x, y: sc.nn.SumPool3d(1)(y, OTHER.grid),
    "InstanceNorm": lambda x, y: sc.nn.InstanceNorm(4)(y),
    "dropout": lambda x, y: nn.functional.dropout(y.features, 0.5, True),
}


def with_layer(function):
    return Lambda(lambda x, conv: function(x, conv(x)), sc.nn.Conv3d(4, 4, 3))


@pytest.mark.parametrize("export", ["save_program", "export_onnx"])
@pytest.mark.parametrize("operation", REFUSED)
def test_the_operation_and_its_line_are_named(operation, export, path):
    if export == "export_onnx":
        pytest.importorskip("onnx")
    function = REFUSED[operation]
    with pytest.raises(
        ValueError, match=f"^{export}: cannot save {re.escape(operation)},"
    ) as error:
        getattr(sc, export)(with_layer(function), cases.example(), path)
    assert f'File "{__file__}", line {function.__code__.co_firstlineno}\n' in str(error.value)
    assert inspect.getsource(function).strip() in str(error.value)
    assert not list(path.parent.iterdir())


def test_our_own_networks_name_their_lines(path):
    with pytest.raises(ValueError, match=r'(?s)cannot save __add__.*_completion\.py", line'):
        sc.save_program(sc.models.CompletionNet(4, (8, 8)), cases.example(), path)


def test_a_layer_is_named_by_its_place_in_the_model(path):
    model = nn.Sequential(sc.nn.Conv3d(4, 4, 3), nn.Sequential(sc.nn.ReLU(), sc.nn.GroupNorm(2, 4)))
    with pytest.raises(ValueError, match=r"cannot save GroupNorm, in the layer 1\.1 "):
        sc.save_program(model, cases.example(), path)


@pytest.mark.parametrize(
    ("given", "conv", "look"),
    [
        (networks.minkowski, ME.MinkowskiConvolution(4, 4, 3, 2, dimension=3), lambda y: y.C.any()),
        (networks.minkowski, ME.MinkowskiConvolution(4, 4, 3, dimension=3), len),
        (cases.as_spconv, spconv.SparseConv3d(4, 4, 3), lambda y: y.indices.any()),
        (cases.as_spconv, spconv.SubMConv3d(4, 4, 3), lambda y: y.indices.shape[0]),
    ],
)
def test_no_front_end_can_branch_on_its_sites(given, conv, look, path):
    model = Lambda(lambda x, conv: y if look(y := conv(x)) else x, conv)
    with pytest.raises(ValueError, match="which each cloud has its own of"):
        sc.save_program(model, given(cases.example()), path)


def test_a_model_cannot_catch_the_refusal(path):
    def forward(x, y):
        with contextlib.suppress(Exception):
            return y.features.sin()
        return y

    with pytest.raises(ValueError, match="cannot save sin"):
        sc.save_program(with_layer(forward), cases.example(), path)


@pytest.mark.parametrize("given", [cases.as_bounded, cases.as_spconv])
@pytest.mark.parametrize(
    "holds",
    [lambda n: n > 1, lambda n: n > 64, lambda n: n % 2, lambda n: n == 16, lambda n: n in (8, 9)],
)
def test_a_branch_on_the_batch_size(holds, given, path):
    def forward(x):
        return x.features.relu() if holds(x.batch_size) else x.features

    with pytest.raises(ValueError, match=r"(?s)relu.*at a batch size of 2 and another.*holds\("):
        sc.save_program(Lambda(forward), given(cases.example()), path)


def test_weights_that_are_drawn_on_each_call(path):
    model = with_layer(lambda x, y: nn.functional.linear(y.features, torch.randn(3, 4)))
    with pytest.raises(ValueError, match="another on each call"):
        sc.save_program(model, cases.example(), path)


def test_a_branch_on_the_shape_ties_the_program_to_that_shape(path):
    model = Lambda(lambda x, c: c(x) if x.spatial_shape[0] < 99 else x, spconv.SubMConv3d(4, 4, 3))
    sc.save_program(model, cases.as_spconv(x := cases.example()), path)
    with pytest.raises(ValueError, match=r"for the shape \[24, 24, 24\], got \[100, 24, 24\]"):
        sc.load_program(path)(cases.as_spconv(x, [100, 24, 24]))


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (torch.ones(3, 4), "got torch.float32"),
        ((OTHER, OTHER), "got SparseTensor, SparseTensor"),
        ((OTHER, 0.5), "got SparseTensor, float"),
        (ME.TensorField(OTHER.features, OTHER.coords.float()), "got TensorField"),
    ],
)
def test_an_example_holds_one_cloud_and_no_more(example, message, path):
    with pytest.raises(TypeError, match=message):
        sc.save_program(sc.nn.Conv3d(4, 4, 3), example, path)


def test_a_result_must_come_from_the_cloud(path):
    with pytest.raises(TypeError, match="returns a Tensor as 1"):
        sc.save_program(with_layer(lambda x, y: (y, torch.ones(3))), cases.example(), path)


def rebuilt(x, y):
    assert y.features.shape[0] == y.coords.shape[0]
    assert y.features.size(1) == 4
    assert y.features.is_contiguous()
    assert not y.features.requires_grad
    return sc.SparseTensor(y.features, y.coords.clone().to(x.device))


def copied(x, y):
    kept = y.features.clone()
    y.features.relu_()
    return kept.contiguous().detach(), y.features.view(-1, 4).to(x.device), y.coords


def pooled(x, y):
    summary = sc.nn.GlobalMaxPool()(y).features
    return summary.view(summary.size(0), -1), y.dense(9).flatten(1).double()


@pytest.mark.parametrize("function", [rebuilt, copied, pooled, lambda x, y: x])
def test_what_only_looks_like_a_look_at_the_cloud(function, path):
    model, x = with_layer(function), cases.clouds(inside=True)["a sample missing"]
    sc.save_program(model, cases.example(), path)
    with torch.no_grad():
        assert_near(outputs_of(sc.load_program(path)(x)), outputs_of(model(x)), 1e-6)


def test_weights_are_saved_as_each_layer_read_them(path):
    def forward(x, conv, normed):
        conv.weight.fill_(0.25)
        y = conv(x)
        conv.weight.fill_(-0.5)
        return normed(conv(y))

    normed = nn.utils.parametrizations.weight_norm(sc.nn.Conv3d(4, 4, 3))
    model, x = Lambda(forward, sc.nn.Conv3d(4, 4, 3), normed), cases.example()
    before = model.layers[0].weight.clone()
    sc.save_program(model, x, path)
    assert model.training
    assert torch.equal(model.layers[0].weight, before)
    with torch.no_grad():
        assert_near(outputs_of(sc.load_program(path)(x)), outputs_of(model(x)))
