"""Errors, what is left out, containers, checkpoints and copies."""

import copy
import importlib
import pickle
import sys
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparseconv as sc
import sparseconv.spconv.pytorch as spconv
from sparseconv.spconv._left_out import LEFT_OUT

from spconv_api.reference import on, tensor


@pytest.mark.usefixtures("installed")
def test_each_name_that_is_left_out_says_so_and_what_to_use():
    y = spconv.SubMConv3d(3, 3, 3, indice_key="k").double()(tensor("cpu"))
    owners = {"SparseConvTensor": y, "IndiceData": y.indice_dict["k"]}
    for full, advice in LEFT_OUT.items():
        owner, _, name = full.rpartition(".")
        with pytest.raises(AttributeError, match=f"leaves out {full}") as raised:
            getattr(owners.get(owner) or importlib.import_module(owner), name)
        assert advice in str(raised.value)
        if owner not in owners:
            with pytest.raises(ImportError, match=f"leaves out {full}"):
                exec(f"from {owner} import {name}")
    for package in ("spconv", "sparseconv.spconv"):
        with pytest.raises(ImportError, match=r"leaves out spconv\.pytorch\.quantization.*float16"):
            importlib.import_module(f"{package}.pytorch.quantization.fake_q")
    with pytest.raises(AttributeError, match="has no attribute 'SubMConv5d'"):
        _ = spconv.SubMConv5d


def test_install_must_come_before_the_real_import(monkeypatch):
    monkeypatch.setitem(sys.modules, "spconv", types.ModuleType("spconv"))
    with pytest.raises(RuntimeError, match="must come first"):
        sc.spconv.install()


def changed(x, **members):
    x = x.shadow_copy()
    for name, value in members.items():
        setattr(x, name, value)
    return x


def subm(size=3, key=None, **settings):
    return spconv.SubMConv3d(3, 3, size, indice_key=key, **settings)


@pytest.mark.parametrize(
    ("layer", "spoil", "error", "message"),
    [
        (subm(key="down"), None, ValueError, "'down' is that of a layer that makes new sites"),
        (subm(5, "same"), None, ValueError, r"size \[3, 3, 3\], got \[5, 5, 5\]"),
        (subm(3, "same", dilation=2), None, ValueError, r"dilation \[1, 1, 1\], got \[2, 2, 2\]"),
        (subm(2), None, ValueError, "odd sizes"),
        (spconv.SparseConv3d(3, 3, 2, 2, indice_key="down"), None, ValueError, "share a key"),
        (spconv.SparseMaxPool3d(2, indice_key="same"), None, ValueError, "share a key"),
        (spconv.SparseInverseConv3d(3, 3, 3, "same"), None, ValueError, "a submanifold layer"),
        (spconv.SparseInverseConv3d(3, 3, 2, "up"), None, ValueError, r"'up'.*\['down', 'same'\]"),
        (spconv.SparseConv3d(3, 3, 5), None, ValueError, r"\[3, 4, 3\] would become \[-1, 0, -1\]"),
        (spconv.SubMConv2d(3, 3, 3), None, ValueError, "expected 2 spatial axes"),
        (spconv.SubMConv3d(4, 3, 3), None, ValueError, "expected 4 input channels, got 3"),
        (subm(), lambda y: y.features, TypeError, "expected a SparseConvTensor, got Tensor"),
        (subm(), lambda y: y.replace_feature(y.features.float()), TypeError, "float32.*float64"),
        (subm(1), lambda y: y.replace_feature(y.features.long()), TypeError, "int64"),
        (subm(), lambda y: y.replace_feature(y.features[None]), ValueError, r"\[N, C\]"),
        (subm(3, "same"), lambda y: y.replace_feature(y.features[:2]), ValueError, "have 2 rows"),
        (subm(3, "same"), lambda y: changed(y, spatial_shape=[9] * 3), ValueError, "spatial shape"),
        (subm(), lambda y: changed(y, indices=y.indices.long()), TypeError, "int32"),
        (subm(), lambda y: changed(y, indices=y.indices[:, :3]), ValueError, "2 spatial axes"),
        (subm(), lambda y: changed(y, indices=y.indices - 1), ValueError, "cannot be -1"),
        (spconv.ToDense(), lambda y: changed(y, spatial_shape=[1] * 3), ValueError, "need shape"),
        (spconv.ToDense(), lambda y: changed(y, batch_size=1), ValueError, "indices need 2"),
        (spconv.AddTable(), lambda y: [y, changed(y, batch_size=1)], ValueError, "2 samples"),
    ],
)
def test_a_clear_error_and_then_the_next_call_works(device, layer, spoil, error, message):
    net = spconv.SparseSequential(
        spconv.SparseConv3d(3, 3, 2, 2, indice_key="down"), subm(key="same")
    )
    y = on(device, net)(tensor(device, 200))
    want = net[1](y).dense()
    with pytest.raises(error, match=message):
        on(device, copy.deepcopy(layer))(y if spoil is None else spoil(y))
    assert torch.equal(net[1](y).dense(), want)


FEATURES, INDICES = torch.ones(1, 2), torch.zeros(1, 3, dtype=torch.int32)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: subm(groups=3), ValueError, "groups must be 1"),
        (lambda: subm((3, 3)), ValueError, "kernel_size must have one value or 3"),
        (lambda: spconv.SparseConv2d(1, 1, 3, 0), ValueError, "stride must be from 1"),
        (lambda: spconv.SparseConv2d(1, 1, 1, 1, 1), ValueError, "takes no padding"),
        (lambda: spconv.SparseConvTensor(FEATURES, INDICES.long(), [2, 2], 1), TypeError, "int32"),
        (lambda: spconv.SparseConvTensor(FEATURES, INDICES, [2], 1), ValueError, "2 spatial axes"),
        (lambda: spconv.SparseConvTensor(FEATURES, INDICES, [2, 2], 0), ValueError, "batch_size"),
        (lambda: spconv.SparseConvTensor(FEATURES[0], INDICES, [2, 2], 1), ValueError, "N, C"),
        (lambda: spconv.utils.PointToVoxel([1, 1], [0, 1], 2, 9, 9), ValueError, "low and a high"),
        (lambda: spconv.utils.PointToVoxel([0], [0, 1], 2, 9, 9), ValueError, "positive"),
        (lambda: spconv.utils.PointToVoxel([1], [0, 1], 3, 9, 9)(FEATURES), ValueError, "P, 3"),
        (lambda: spconv.SparseSequential(nn.ReLU())[1], IndexError, "out of range"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_sequence_skips_torchs_layers_on_zero_rows_and_runs_their_hooks():
    net, seen = spconv.SparseSequential(nn.BatchNorm1d(3), nn.ReLU()), []
    net.add(nn.Linear(3, 2))
    for module in net.double():
        module.register_forward_hook(lambda module, args, out: seen.append(out.shape[1]))
    assert net(tensor("cpu")).features.shape[1] == 2
    assert seen == [3, 3, 2]
    assert net[-1] is net.get_submodule("2")
    assert net(tensor("cpu", 0)).features.shape == (0, 3)


@pytest.mark.parametrize(
    "kind", [spconv.SparseMaxPool3d, lambda *a, **k: spconv.SparseConv3d(3, 3, *a, **k)]
)
def test_the_most_voxels_are_recorded_and_a_checkpoint_may_lack_them(device, kind):
    layer = on(device, kind(2, 2, record_voxel_count=True))
    counts = [len(layer(tensor(device, rows)).indices) for rows in (20, 200, 40)]
    state = layer.state_dict()
    most = state.pop("max_num_voxels_during_training")
    assert (most.dtype, most.tolist()) == (torch.int32, [max(counts)])
    layer.load_state_dict(state)
    assert layer.get_max_num_voxels().tolist() == [0]


def test_a_sum_by_coordinate_keeps_keys_only_on_the_same_rows(device):
    layer, add = on(device, subm(key="k")), spconv.functional.sparse_add
    x = tensor(device, 200)
    ordered = layer(add(x))
    part = x.select_by_index(torch.arange(9, device=device))
    assert list(add(part, ordered).indice_dict) == ["k"]
    assert not add(layer(x), part).indice_dict
    assert torch.equal(add(part, ordered).dense(), part.dense() + ordered.dense())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("repeats", [0, 9])
def test_a_copied_tensor_keeps_its_keys(device, clone, repeats):
    down = on(device, spconv.SparseConv3d(3, 3, 3, 2, indice_key="k"))
    up = on(device, spconv.SparseInverseConv3d(3, 2, 3, "k"))
    with torch.no_grad():
        y = down(tensor(device, repeats=repeats))
        got, want = clone(up)(clone(y)), up(y)
    assert torch.equal(got.features, want.features)
    assert torch.equal(got.indices, want.indices)


def test_a_re_entrant_checkpoint_raises_where_it_would_lose_a_gradient():
    layer, x = subm().double(), tensor("cpu")
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        checkpoint(layer, x, use_reentrant=True)


def test_a_layer_that_the_compiler_gives_up_on():
    class Skipped(spconv.SubMConv3d):
        forward = torch.compiler.disable(spconv.SubMConv3d.forward, recursive=False)

    layer, x = Skipped(3, 3, 3).double(), tensor("cpu")
    got = torch.compile(lambda x: layer(x), backend="eager")(x)
    assert torch.equal(got.features, layer(x).features)


def test_export_and_fx_are_refused():
    class Net(spconv.SparseSequential):
        def forward(self, features, indices):
            return super().forward(spconv.SparseConvTensor(features, indices, [8] * 3, 2)).features

    x = tensor("cpu")
    with pytest.raises(RuntimeError, match=r"cannot be exported|export .* needs torch"):
        torch.export.export(Net(subm()).double(), (x.features, x.indices))
    for net in (Net(subm()), spconv.SparseSequential(subm())):
        with pytest.raises(TypeError, match=r"leaves out torch\.fx"):
            torch.fx.symbolic_trace(net)
