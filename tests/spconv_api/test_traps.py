"""What published projects ask of spconv beyond its documentation."""

import importlib
import itertools
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import sparseconv as sc
import sparseconv.spconv.pytorch as spconv

from networks import SpconvBlock, SpconvUNet
from spconv_api.reference import convolved, on, pairs_of, rebuilt, tensor
from support import assert_near

# Imports


@pytest.mark.usefixtures("installed")
def test_every_name_that_a_toolkit_imports_at_once_is_there():
    names = {}
    exec(
        "from spconv.pytorch import (SparseConv2d, SparseConv3d, SparseConv4d, SubMConv2d, "
        "SubMConv3d, SubMConv4d, SparseConvTranspose2d, SparseConvTranspose3d, SparseModule, "
        "SparseInverseConv2d, SparseInverseConv3d, SparseSequential, ops)",
        names,
    )
    assert names["SubMConv4d"] is spconv.SubMConv4d
    assert names["ops"].get_conv_output_size([41, 8], [3, 3], [2, 2], [0, 1], [1, 1]) == [20, 4]


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("name", ["VoxelGenerator", "VoxelGeneratorV2"])
def test_the_voxel_generators_of_version_1_do_not_exist(name):
    assert not hasattr(importlib.import_module("spconv.utils"), name)
    with pytest.raises(ImportError):
        exec(f"from spconv.utils import {name}")


def test_the_version_reads_as_a_number_and_as_text():
    assert float(sc.spconv.__version__[2:]) >= 2.2
    assert sc.spconv.__version__ >= "2.0.0"


def check_names(queue):
    import cumm.tensorview
    import spconv
    import spconv.pytorch.conv
    from spconv.core import ConvAlgo
    from spconv.pytorch.modules import SparseModule

    spconv.constants.SPCONV_USE_DIRECT_TABLE = False
    ours = sc.spconv.pytorch
    assert spconv.pytorch.conv.SubMConv3d is spconv.pytorch.SubMConv3d is ours.SubMConv3d
    assert SparseModule is spconv.pytorch.modules.SparseModule is ours.SparseModule
    assert ConvAlgo is ours.ConvAlgo
    assert cumm.tensorview is sc.spconv.cumm.tensorview
    queue.put(spconv.pytorch.SubMConv3d)


SCRIPT = """
import multiprocessing
import sparseconv as sc

{}

if __name__ == "__main__":
    sc.spconv.install()
    context = multiprocessing.get_context("spawn")
    check_names(queue := context.SimpleQueue())
    worker = context.Process(target=check_names, args=(queue,))
    worker.start(), worker.join()
    assert worker.exitcode == 0 and queue.get() is queue.get() is sc.spconv.pytorch.SubMConv3d
"""


def test_each_class_is_one_object_under_all_its_names_in_spawned_workers_too(tmp_path):
    for name in ("spconv", "cumm"):  # as if the real ones were installed
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the real one was imported')")
    source = importlib.import_module("inspect").getsource(check_names)
    (tmp_path / "train.py").write_text(SCRIPT.format(source))
    subprocess.run([sys.executable, tmp_path / "train.py"], check=True, timeout=300)


# Tensors


@pytest.mark.parametrize("form", [list, torch.clone, lambda shape: shape.cpu().numpy()])
def test_a_shape_of_any_form_that_just_holds_the_sites_drops_edge_cells(device, form):
    indices = torch.tensor([[0, 0, 0], [0, 4, 1], [0, 3, 3]], device=device).int()
    shape = form(indices[:, 1:].amax(0) + 1)
    x = spconv.SparseConvTensor(torch.ones(3, 1, device=device), indices, shape, 1)
    assert [(type(n), n) for n in x.spatial_shape] == [(int, 5), (int, 4)]
    y = spconv.SparseConv2d(1, 1, 2, 2).to(device)(x)
    assert (y.indices.tolist(), y.spatial_shape) == ([[0, 0, 0], [0, 1, 1]], [2, 2])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("strided", [False, True])
def test_indices_edited_in_place_reach_later_layers_but_no_record(device, mode, strided):
    first = spconv.SparseConv3d if strided else spconv.SubMConv3d
    first, later = on(device, first(3, 3, 3, 2, 1, indice_key="k")), spconv.SubMConv3d(3, 2, 3)
    later = on(device, later)
    with mode():
        x = tensor(device, 200)
        untouched, y = first(rebuilt(x)), first(x)
        before, record = later(y).features, y.indice_dict["k"]
        y.indices[:, 1:] *= 2
        assert torch.equal(later(y).features, later(rebuilt(y)).features)
        assert not torch.equal(later(y).features, before)
        assert torch.equal(record.indice_pairs, untouched.indice_dict["k"].indice_pairs)
    if mode is torch.enable_grad:
        grads = (torch.autograd.grad(z.features.sin().sum(), x.features) for z in (y, untouched))
        torch.testing.assert_close(*grads, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_buffer_of_indices_that_is_refilled_behind_torchs_back(device, mode):
    layer = on(device, spconv.SubMConv3d(3, 2, 3))
    with mode():
        x = tensor(device, 200)
        earlier = layer(x)
        x.indices.data.copy_(x.indices.flip(0))
        again = spconv.SparseConvTensor(x.features, x.indices, x.spatial_shape, 2)
        assert torch.equal(layer(again).features, layer(rebuilt(x)).features)
        assert not torch.equal(layer(again).features, earlier.features)


def test_indices_edited_through_numpy():
    layer = spconv.SubMConv3d(3, 3, 3).double()
    y = layer(tensor("cpu", 200))
    y.indices.numpy()[:, 1:] *= 2
    assert torch.equal(layer(y).features, layer(rebuilt(y)).features)


def test_features_of_another_row_count_and_then_their_indices(device):
    layer, other = on(device, spconv.SubMConv3d(3, 3, 3)), tensor(device, 90)
    y = layer(tensor(device)).replace_feature(other.features)
    with pytest.raises(ValueError, match=f"features have {len(other.indices)} rows"):
        layer(y)
    y.indices = other.indices
    assert torch.equal(layer(y).features, layer(other).features)


def from_members(x, features):
    members = x.indices, x.spatial_shape, x.batch_size, x.grid, x.voxel_num, x.indice_dict
    new = spconv.SparseConvTensor(x.features.reshape(len(x.features), -1), *members)
    new._features = features
    for name in [
        "benchmark",
        "benchmark_record",
        "thrust_allocator",
        "_timer",
        "force_algo",
        "int8_scale",
    ]:
        setattr(new, name, getattr(x, name))
    return new


@pytest.fixture
def maps_built(device, monkeypatch):
    backend, built = sc.backends.select(torch.empty(0, device=device)), []
    build = backend.neighbours
    monkeypatch.setitem(vars(backend), "neighbours", lambda *a: built.append(1) or build(*a))
    return built


def test_a_tensor_rebuilt_after_each_operation_keeps_its_maps(device, maps_built):
    layer = on(device, spconv.SubMConv3d(3, 3, 3))
    y = layer(x := tensor(device))
    heads = from_members(y, y.features.unsqueeze(1))
    assert heads.features.shape == (len(x.indices), 1, 3)
    assert heads.indice_dict is y.indice_dict
    y = from_members(heads, heads._features[:, 0])
    del heads, x
    z = layer(y)
    assert len(maps_built) == 1
    assert torch.equal(z.features, layer(rebuilt(y)).features)


def test_keys_that_are_assigned_to_a_new_tensor(device):
    down = on(device, spconv.SparseConv3d(3, 3, 2, 2, indice_key="k"))
    up = on(device, spconv.SparseInverseConv3d(3, 3, 2, "k"))
    y = down(tensor(device))
    new = spconv.SparseConvTensor(y.features, y.indices, y.spatial_shape, y.batch_size)
    new.indice_dict, new.grid = y.indice_dict, y.grid
    assert torch.equal(up(new).features, up(y).features)


def test_replace_feature_is_listed_and_features_can_be_assigned(device):
    x, layer = tensor(device), on(device, spconv.SubMConv3d(3, 2, 3))
    assert "replace_feature" in x.__dir__()
    copy, want = x.shadow_copy(), layer(x.replace_feature(x.features.sin())).features
    x.features = x.features.sin()
    assert torch.equal(layer(x).features, want)
    assert not torch.equal(copy.features, x.features)


def test_mixed_scenes_put_two_rows_on_one_site(device):
    x, net = tensor(device, 300), on(device, SpconvUNet(3, 2))
    x.indices[:, 0], x.batch_size = 0, 1
    assert len(x.indices.unique(dim=0)) < len(x.indices)
    runs = [net(rebuilt(x)) for _ in range(2)]
    assert torch.equal(runs[0].indices, x.indices)
    runs = [[y.features, *torch.autograd.grad(y.features.sin().sum(), x.features)] for y in runs]
    torch.testing.assert_close(*runs, rtol=0, atol=0)


# Row order


def test_a_u_net_gives_its_input_rows_in_their_order(device):
    x, net = tensor(device, 200), on(device, SpconvUNet(3, 2))
    order = torch.randperm(len(x.indices), device=device)
    shuffled = net(x.select_by_index(order))
    assert torch.equal(shuffled.indices, x.indices[order])
    assert_near(shuffled.features, net(x).features[order], 1e-10)


@pytest.mark.parametrize(
    "layer", [spconv.SparseConv3d(3, 3, 3, 2, 1), spconv.SparseConvTranspose3d(3, 3, 2, 2)]
)
def test_new_sites_are_in_order_of_sample(device, layer):
    y = on(device, layer)(tensor(device, 6000, shape=(20, 20, 20), batch_size=4))
    assert y.indices[:, 0].unique_consecutive().tolist() == [0, 1, 2, 3]


def test_an_output_that_is_sorted_and_unsorted_before_its_inverse(device):
    down = on(device, spconv.SparseConv3d(3, 3, 2, 2, indice_key="k"))
    middle, up = spconv.SubMConv3d(3, 3, 3), spconv.SparseInverseConv3d(3, 3, 2, "k")
    middle, up, y = on(device, middle), on(device, up), down(tensor(device, 200))
    order = y.indices[:, 0].argsort(descending=True, stable=True)
    z = spconv.SparseConvTensor(y.features[order], y.indices[order], y.spatial_shape, 2)
    z = up(y.replace_feature(middle(z).features[order.argsort()]))
    assert_near(z.features, up(middle(y)).features, 1e-12)


def test_the_pairs_of_a_record_pool_coordinates(device):
    x = tensor(device, 200, shape=(8, 8, 8))
    y = on(device, spconv.SparseConv3d(3, 3, 2, 2, indice_key="k", algo=spconv.ConvAlgo.Native))(x)
    inputs, outputs = y.indice_dict["k"].indice_pairs
    inputs, outputs = inputs[inputs != -1].long(), outputs[inputs != -1].long()
    assert sorted(inputs.tolist()) == list(range(len(x.indices)))
    assert torch.equal(x.indices[inputs, 1:] // 2, y.indices[outputs, 1:])


# Keys


def test_layers_with_no_key_share_their_maps(device, maps_built):
    blocks = SpconvBlock(3), SpconvBlock(3, "k"), spconv.SparseConv3d(3, 3, 3, 2), SpconvBlock(3)
    on(device, spconv.SparseSequential(*blocks))(tensor(device))
    assert len(maps_built) == 3


def test_a_key_serves_size_1_and_outlasts_an_inverse(device):
    net = spconv.SparseSequential(
        spconv.SubMConv3d(3, 3, 1, indice_key="fine"),
        spconv.SubMConv3d(3, 3, 3, indice_key="fine"),
        spconv.SparseConv3d(3, 3, 2, 2, indice_key="down"),
        spconv.SparseInverseConv3d(3, 3, 2, "down"),
    )
    last, x = on(device, spconv.SubMConv3d(3, 2, 3, indice_key="fine")), tensor(device)
    y = on(device, net)(x)
    assert last(y).indice_dict["fine"] is y.indice_dict["fine"]
    operands = (each.cpu() for each in (y.features, last.weight, last.bias))
    want = convolved(*operands, pairs_of(last, x.indices, x.indices), len(x.indices))
    assert_near(last(y).features, want, 1e-12)


# Modules and weights


def test_no_layer_is_an_instance_of_another():
    kinds = [getattr(spconv, name) for name in spconv.__all__ if name[-2:] in ("2d", "3d")]
    assert not any(issubclass(a, b) for a, b in itertools.permutations(kinds, 2))
    weight = spconv.SubMConv3d(64, 32, 3).weight
    nn.init.kaiming_normal_(weight, mode="fan_out", nonlinearity="relu")
    assert weight.shape == (32, 3, 3, 3, 64)
    assert weight.std().item() == pytest.approx((2 / (32 * 9 * 64)) ** 0.5, rel=0.05)


class OwnPointwise(spconv.SparseConv3d):
    def forward(self, input):
        features = input.features.mm(self.weight.view(self.out_channels, self.in_channels).T)
        out = spconv.SparseConvTensor(
            features, input.indices, input.spatial_shape, input.batch_size
        )
        out.indice_dict, out.grid = input.indice_dict, input.grid
        return out


@pytest.mark.parametrize("optimise", [nn.Module.eval, sc.optimize_for_inference])
def test_an_overridden_forward_is_called(device, optimise):
    first, own = spconv.SubMConv3d(3, 3, 3), OwnPointwise(3, 2, 1, bias=False)
    net, x = on(device, spconv.SparseSequential(first, own, nn.ReLU())), tensor(device)
    want = (first(x).features @ own.weight.view(2, 3).T).relu()
    assert_near(optimise(net)(x).features, want, 1e-12)


def test_sparse_module_as_a_second_base(device):
    class Dense(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.conv = spconv.SubMConv3d(width, width, 3)

    class Sparse(Dense, spconv.SparseModule):
        def __init__(self, width):
            spconv.SparseModule.__init__(self)
            Dense.__init__(self, width)

        def forward(self, x):
            return self.conv(x)

    net, x = on(device, spconv.SparseSequential(OrderedDict(block=Sparse(3)))), tensor(device)
    assert torch.equal(net(x).features, net.block.conv(x).features)


@pytest.mark.parametrize("optimise", [nn.Module.train, sc.optimize_for_training])
def test_weights_that_are_replaced_through_data(device, optimise):
    net = spconv.SparseSequential(*(spconv.SubMConv3d(3, 3, k) for k in (3, 1) * 3)).to(device)
    x, run = tensor(device), optimise(net)
    run(x.replace_feature(x.features.float()))
    for parameter in net.parameters():
        parameter.data = -parameter.data.half()
    got = run(x.replace_feature(x.features.half())).features
    assert got.dtype is torch.float16
    assert_near(got, net.double()(x).features, 5e-3)


def test_a_loader_that_converts_old_weights_by_their_shape():
    net = SpconvUNet(3, 2)
    kinds = spconv.conv.SparseConvolution
    keys = [f"{name}.weight" for name, each in net.named_modules() if isinstance(each, kinds)]
    assert len(keys) == 12
    for key in keys:
        layer = net.get_submodule(key.removesuffix(".weight"))
        old = torch.empty(*layer.kernel_size, layer.in_channels, layer.out_channels)
        assert old.permute(4, 0, 1, 2, 3).shape == net.state_dict()[key].shape


def test_a_toolkit_that_replaces_how_sparse_modules_load(monkeypatch):
    def load(self, state, prefix, metadata, strict, missing, unexpected, errors):
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state, prefix, metadata, strict, missing, unexpected, errors)
        for name, own in itertools.chain(self._parameters.items(), self._buffers.items()):
            if own is not None:
                saved = state[prefix + name]
                own.data.copy_(saved if metadata.get("version") == 2 else saved.movedim(-1, 0))

    monkeypatch.setattr(spconv.SparseModule, "_version", 2, raising=False)
    monkeypatch.setattr(spconv.SparseModule, "_load_from_state_dict", load, raising=False)
    first, second = (spconv.SparseConv3d(2, 4, 3, bias=False) for _ in range(2))
    assert list(first.state_dict()) == ["weight"]
    second.load_state_dict(first.state_dict())
    assert torch.equal(second.weight, first.weight)
    second.load_state_dict({"weight": -first.weight.movedim(0, -1)})
    assert torch.equal(second.weight, -first.weight)


def test_a_voxel_generator_in_a_loader_takes_numpy_settings_by_keyword():
    make = sc.spconv.utils.Point2VoxelCPU3d(
        vsize_xyz=np.array([0.5, 0.5, 1]),
        coors_range_xyz=np.array([0, -1, 0, 2, 1, 1], np.float32),
        num_point_features=3,
        max_num_points_per_voxel=2,
        max_num_voxels=np.int64(5),
    )
    points = np.float32([[1.7, -0.9, 0.5], [np.nan, 0, 0], [2, 0, 0], [1.6, -0.8, 0.1]])
    voxels, indices, counts = make.point_to_voxel(sc.spconv.cumm.tensorview.from_numpy(points))
    assert (indices.numpy().tolist(), counts.numpy().tolist()) == ([[0, 0, 3]], [2])
    assert np.array_equal(voxels.numpy()[0], points[[0, 3]])
