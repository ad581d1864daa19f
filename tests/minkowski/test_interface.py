"""Tensors, the manager, the ``*Function`` classes and the small helpers."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import sparseconv.minkowski as ME
from sparseconv.minkowski import MinkowskiFunctional
from sparseconv.minkowski.MinkowskiSparseTensor import _get_coordinate_map_key
from sparseconv.minkowski.utils.gradcheck import gradcheck

from networks import minkowski
from support import cloud, needs_fork, offsets_of, sites_of

REPEATS = [[0, 1], [0, 1], [0, -3], [2, 0], [0, -3]]


def test_inserting_and_striding(device):
    manager, coords = ME.CoordinateManager(D=1), torch.tensor(REPEATS, device=device)
    key, (index, inverse) = manager.insert_and_map(coords, [1])
    assert (index.tolist(), inverse.tolist()) == ([0, 2, 3], [0, 0, 1, 2, 1])
    assert key == ME.CoordinateMapKey([1], "") != manager.insert_and_map(coords)[0]
    coarse = manager.stride(key, 4)
    assert manager.get_coordinates(4).tolist() == [[0, 0], [0, -4], [2, 0]]
    assert [rows.tolist() for rows in manager.stride_map(key, coarse)] == [[0, 1, 2]] * 2
    assert manager.kernel_map(key, coarse, 4, 4, is_pool=True)[0].tolist() == [[0, 1, 2]] * 2
    batch, rows = manager.origin_map(key)
    assert (batch.tolist(), [each.tolist() for each in rows]) == ([0, 2], [[0, 1], [], [2]])
    assert manager.get_coordinates(manager.origin()).tolist() == [[0, 0], [2, 0]]
    with pytest.raises(ValueError, match=r"no coordinate map key:\[8\]"):
        manager.size(ME.CoordinateMapKey([8], ""))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("transposed", [False, True])
def test_kernel_map(device, stride, transposed):
    x = minkowski(cloud(30, 1, device, dims=2))
    y = ME.MinkowskiSumPooling(3, stride, dimension=2)(x)
    ends = (stride, 1) if transposed else (1, stride)
    got = x.coordinate_manager.kernel_map(*ends, stride, 3, is_transpose=transposed)
    fine = {site: row for row, site in enumerate(sites_of(x.C))}
    for k, (dx, dy) in enumerate(offsets_of((3, 3), (1, 1))):
        moved = [(b, p + dx, q + dy) for b, p, q in sites_of(y.C)]
        want = {(fine[site], row) for row, site in enumerate(moved) if site in fine}
        assert {tuple(pair[:: -1 if transposed else 1]) for pair in got[k].T.tolist()} == want


def test_merged_rows_can_be_recovered(device):
    x = ME.SparseTensor(torch.arange(5)[:, None], torch.tensor(REPEATS), device=device)
    assert x.unique_index.tolist() == [0, 2, 3]
    assert x.cat_slice(x).F.tolist() == [[value] * 2 for value in (0, 0, 2, 3, 2)]
    assert x.slice(x).C.tolist() == REPEATS
    assert [len(rows) for rows in x.decomposed_coordinates] == [2, 0, 1]


def test_callers_and_tensors_cannot_reach_each_other_s_memory():
    features, coords = -torch.ones(2, 1), torch.tensor([[0, 0], [0, 1]], dtype=torch.int32)
    x = ME.MinkowskiReLU(inplace=True)(ME.SparseTensor(features, coords))
    x.C.zero_(), coords.zero_()
    assert features.tolist() == [[-1], [-1]]
    assert ME.MinkowskiReLU()(x).C.tolist() == [[0, 0], [0, 1]]


def test_a_pruned_sample_keeps_its_global_row(device):
    x = minkowski(cloud(40, 2, device, batch_size=3))
    kept = ME.MinkowskiPruning()(x, x.C[:, 0] == 1)
    assert ME.MinkowskiGlobalMaxPooling()(kept).F.any(1).tolist() == [False, True, False]
    assert [len(rows) > 0 for rows in kept.decomposed_features] == [False, True, False]


def test_maps_pruned_at_two_strides_keep_apart():
    x, pool, prune = (
        minkowski(cloud(60, 1)),
        ME.MinkowskiSumPooling(2, 2, dimension=3),
        ME.MinkowskiPruning(),
    )
    coarse = pool(x)
    prune(coarse, coarse.C[:, 0] == 0)
    assert pool(prune(x, x.C[:, 0] == 1)).C[:, 0].unique().tolist() == [1]


def test_a_function_leaves_a_set_key_alone():
    x = minkowski(cloud(30, 1))
    mask, prune = x.C[:, 0] == 0, ME.MinkowskiPruningFunction.apply
    key = ME.MinkowskiPruning()(x, mask).coordinate_map_key
    before, keys = key.get_key(), (x.coordinate_map_key, key, x.coordinate_manager)
    assert torch.equal(prune(x.F, mask, *keys), x.F[mask])
    assert key.get_key() == before
    with pytest.raises(ValueError, match="other rows"):
        prune(x.F, ~mask, *keys)


def test_the_shared_manager():
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        a, b = (minkowski(cloud(20, 1, batch_size=size)) for size in (2, 3))
        assert a.coordinate_manager is b.coordinate_manager is ME.global_coordinate_manager()
        assert [len(ME.MinkowskiGlobalPooling()(x)) for x in (a, b, a + b)] == [2, 3, 3]
    finally:
        ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode(0))
        ME.clear_global_coordinate_manager()
    with pytest.raises(ValueError, match="share a coordinate manager"):
        a + minkowski(cloud(20, 1))


def test_dense_forms(device):
    dense = torch.randn(2, 3, 4, 5, device=device) * (torch.rand(2, 1, 4, 5, device=device) > 0.5)
    x = ME.to_sparse(dense.movedim(1, -1), "BXXC")
    assert len(x) == dense[:, 0].count_nonzero()
    assert torch.equal(ME.MinkowskiToDenseTensor(dense.shape)(x), dense)
    assert torch.equal(ME.MinkowskiToSparseTensor()(dense).dense()[0], dense)
    assert torch.equal(
        x.sparse(torch.tensor([0, 0]), torch.tensor([3, 4]))[0].to_dense(), dense.movedim(1, -1)
    )
    assert not ME.to_sparse(0 * dense).dense(dense.shape)[0].any()
    wide = ME.SparseTensor(torch.ones(1, 1), torch.tensor([[0, 4]]), 2, device=device)
    assert [wide.dense(contract_stride=flag)[0].shape[2] for flag in (True, False)] == [3, 5]


def test_functions_agree_with_layers(device):
    x = minkowski(cloud(14, 2, device, torch.float64, extent=4, dims=2)).requires_grad_()
    key, manager = x.coordinate_map_key, x.coordinate_manager

    def check(function, want, *arguments):
        assert torch.equal(function().apply(*arguments), want)
        assert gradcheck(function(), arguments, fast_mode=True)

    down = ME.MinkowskiConvolution(2, 2, 3, 2, dimension=2).to(device, torch.float64)
    up = ME.MinkowskiConvolutionTranspose(2, 3, 3, 2, dimension=2).to(device, torch.float64)
    y = down(x).detach().requires_grad_()
    for function, layer, source in [
        (ME.MinkowskiConvolutionFunction, down, x),
        (ME.MinkowskiConvolutionTransposeFunction, up, y),
    ]:
        settings = layer.kernel, layer.kernel_generator, layer.convolution_mode
        check(
            function, layer(source).F, source.F, *settings, source.coordinate_map_key, None, manager
        )
    for function, layer, source in [
        (ME.MinkowskiLocalPoolingFunction, ME.MinkowskiMaxPooling(3, 2, dimension=2), x),
        (
            ME.MinkowskiLocalPoolingTransposeFunction,
            ME.MinkowskiPoolingTranspose(2, 2, dimension=2),
            y,
        ),
    ]:
        want, out_key = layer(source), _get_coordinate_map_key(source)
        settings = layer.pooling_mode, layer.kernel_generator, source.coordinate_map_key
        check(function, want.F, source.F, *settings, out_key, manager)
        assert out_key == want.coordinate_map_key

    pool, mask = ME.MinkowskiGlobalAvgPooling(), x.C[:, 1] > 1
    pooled = pool(x).detach().requires_grad_()
    keys, times = (key, pooled.coordinate_map_key, manager), ME.BroadcastMode(1)
    check(ME.MinkowskiGlobalPoolingFunction, pooled.F, x.F, pool.pooling_mode, *keys)
    check(ME.MinkowskiBroadcastFunction, x.F * pooled.F[x.C[:, 0]], x.F, pooled.F, times, *keys)
    normed = ME.MinkowskiInstanceNorm(2).to(device, torch.float64)(x).F
    check(ME.MinkowskiInstanceNormFunction, normed, x.F, key, None, manager)
    check(ME.MinkowskiPruningFunction, x.F[mask], x.F, mask, key, ME.CoordinateMapKey(3), manager)
    check(ME.MinkowskiUnionFunction, 2 * x.F, [key, key], None, manager, x.F, x.F)
    rows, groups = torch.tensor([[0, 1, 1, 2], [0, 0, 0, 2]], device=device)
    maxima = torch.stack([x.F[:2].amax(0), 0 * x.F[0], x.F[2]])
    check(ME.MinkowskiDirectMaxPoolingFunction, maxima, rows, groups, x.F, 3)


def test_interpolation_reports_its_weights(device):
    x = ME.SparseTensor(
        torch.tensor([[1.0], [5.0]]), torch.tensor([[0, 0], [0, 2]]), 2, device=device
    )
    queries = torch.tensor([[0, 0.5], [1, 0.5], [0, 3.0]], device=device)
    out, (sites, points), weights = ME.MinkowskiInterpolation(True, True)(x, queries)
    assert out.flatten().tolist() == [2, 0, 2.5]
    assert torch.stack([sites, points, weights]).tolist() == [
        [0, 1, 1],
        [0, 0, 2],
        [0.75, 0.25, 0.5],
    ]


def test_a_custom_kernel(device):
    offsets = torch.tensor([[1]], dtype=torch.int32)
    shift = ME.KernelGenerator(
        region_type=ME.RegionType.CUSTOM, region_offsets=offsets, dimension=1
    )
    layer = ME.MinkowskiConvolution(1, 1, kernel_generator=shift).to(device)
    x = ME.SparseTensor(
        torch.tensor([[1.0], [5.0]]), torch.tensor([[0, 0], [0, 2]]), 2, device=device
    )
    assert layer(x).F.flatten().tolist() == pytest.approx([5 * layer.kernel.item(), 0])


def test_activations_and_losses_are_torch_s():
    x, needs = (
        minkowski(cloud(9, 4)),
        {"Threshold": (0.1, 2), "Softmax": (1,), "Softmin": (1,), "LogSoftmax": (1,)},
    )
    for kind in ME.MinkowskiNonlinearityBase.__subclasses__():
        name = kind.__name__.removeprefix("Minkowski")
        if name != "AdaptiveLogSoftmaxWithLoss":
            arguments = needs.get(name, ())
            want = getattr(torch.nn, name)(*arguments).eval()(x.F)
            assert torch.equal(kind(*arguments).eval()(x).F, want)
    assert torch.equal(MinkowskiFunctional.leaky_relu(x, 0.5).F, torch.maximum(x.F, x.F / 2))
    assert MinkowskiFunctional.l1_loss(x, x.F + 1).item() == pytest.approx(1)
    waves = ME.MinkowskiSinusoidal(4, 2)
    torch.testing.assert_close(waves(x).F, (x.F @ waves.kernel + waves.bias).sin() * waves.coef)


def test_hashes_and_summary(capsys):
    rows = np.array([[-1, 2], [0, 4]])
    want = [14695981039346656037] * 2
    for column in rows.T.tolist():
        want = [(h * 1099511628211 ^ v) % 2**64 for h, v in zip(want, column, strict=True)]
    assert ME.utils.fnv_hash_vec(rows).tolist() == want
    assert ME.utils.ravel_hash_vec(rows).tolist() == [0, 5]
    net = torch.nn.Sequential(
        ME.MinkowskiLinear(2, 3), ME.MinkowskiBatchNorm(3).requires_grad_(False)
    )
    assert ME.utils.summary(net, minkowski(cloud(7, 2))) == (15, 9)
    assert capsys.readouterr().out.count("[7, 3]") == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ME.SparseTensor(x.F), "either coordinates"),
        (lambda x: ME.SparseTensor(x.F[1:], x.C), r"\[9, 4\], got \[8, 2\]"),
        (lambda x: ME.SparseTensor(x.F, -x.C), "batch index"),
        (lambda x: ME.SparseTensor(x.F, x.C * torch.nan), "int32"),
        (lambda x: ME.SparseTensor(x.F, None, 2, x.coordinate_map_key, x._manager), "is .2, 2, 2"),
        (
            lambda x: ME.SparseTensor(
                x.F, 0 * x.C, quantization_mode=ME.SparseTensorQuantizationMode(3)
            ),
            "NO_QUANTIZATION",
        ),
        (lambda x: ME.MinkowskiConvolution(2, 2, 3), "dimension .* got None"),
        (lambda x: ME.MinkowskiConvolution(3, 2, 3, dimension=3)(x), "3 input channels, got 2"),
        (lambda x: ME.MinkowskiConvolution(2, 2, 1, dimension=2)(x), "2 spatial axes.* 3"),
        (lambda x: ME.MinkowskiAvgPooling(2, 2, dimension=2)(x), "2 spatial axes.* 3"),
        (lambda x: ME.MinkowskiConvolutionTranspose(2, 2, 2, 2, dimension=3)(x), "not divide"),
        (lambda x: ME.MinkowskiReLU()(x.F), "got torch.Tensor"),
        (lambda x: ME.KernelGenerator(3, axis_types=[0, 1], dimension=2), "axis_types"),
        (lambda x: ME.KernelGenerator(2, region_type=ME.RegionType(1), dimension=2), "odd"),
        (lambda x: ME.MinkowskiGlobalPooling(ME.PoolingMode(0)), "GLOBAL .* LOCAL_SUM"),
        (lambda x: ME.MinkowskiBroadcast()(x, x), "one site a sample"),
        (lambda x: ME.to_sparse(x.F[None], coordinates=x.C), "to_sparse_all"),
        (lambda x: x.dense(torch.Size([2, 2, 1, 1, 1])), "need shape"),
        (lambda x: ME.spmm(x.C[:, 0] + 5, x.C[:, 0], x.F[:, 0], (5, 9), x.F), "from 0 to 4, got 5"),
    ],
)
def test_errors_name_what_arrived(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(minkowski(cloud(9, 2)))


def through_a_worker(x):
    options = {"collate_fn": copy.copy, "multiprocessing_context": "fork", "timeout": 120}
    return next(iter(DataLoader([x], None, num_workers=1, **options)))


@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        pytest.param(through_a_worker, marks=needs_fork),
    ],
)
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_a_copy_remembers_its_finer_maps(clone):
    y = ME.MinkowskiAvgPooling(2, 2, dimension=3)(minkowski(cloud(50, 2)))
    up = ME.MinkowskiConvolutionTranspose(2, 2, 3, 2, dimension=3)
    got, want = up(clone(y)), up(y)
    assert torch.equal(got.C, want.C)
    assert torch.equal(got.F, want.F)


UNEDITED = """
from MinkowskiOps import to_sparse
import MinkowskiEngine as ME
import MinkowskiEngine.MinkowskiFunctional as MF
import MinkowskiEngine.MinkowskiPooling as pooling
from MinkowskiEngine.MinkowskiOps import SparseTensor, cat
from MinkowskiEngine.modules.resnet_block import BasicBlock
from MinkowskiEngineBackend._C import RegionType
from MinkowskiEngine.diagnostics import print_diagnostics
from MinkowskiCommon import get_minkowski_function
from MinkowskiEngine.utils.gradcheck import gradcheck

def collate(batch):
    assert SparseTensor is ME.SparseTensor and pooling.MinkowskiAvgPooling is ME.MinkowskiAvgPooling
    assert isinstance(BasicBlock(1, 1, dimension=1).conv1, ME.MinkowskiConvolution)
    return MF.relu(to_sparse(batch[0]))
"""
LAUNCHER = """
import torch
import sparseconv.minkowski

if __name__ == "__main__":
    sparseconv.minkowski.install()
    import unedited

    options = dict(num_workers=1, collate_fn=unedited.collate, multiprocessing_context="spawn")
    (x,) = torch.utils.data.DataLoader([torch.tensor([[[-1.0, 0.0, 2.0]]])], **options)
    print(type(x) is sparseconv.minkowski.SparseTensor, x.F.tolist())
"""


def test_install_reaches_spawned_workers(tmp_path, monkeypatch):
    (tmp_path / "unedited.py").write_text(UNEDITED)
    (tmp_path / "launcher.py").write_text(LAUNCHER)
    monkeypatch.setenv(
        "PYTHONPATH", ME.__path__[0].removesuffix("sparseconv/minkowski"), prepend=":"
    )
    done = subprocess.run(
        [sys.executable, tmp_path / "launcher.py"], capture_output=True, text=True
    )
    assert done.stdout == "True [[0.0], [2.0]]\n", done.stderr


@pytest.mark.parametrize("name", ["utils", "modules", "diagnostics"])
def test_install_leaves_common_names_to_the_project(name):
    script = f"import sys, sparseconv.minkowski as ME; ME.install(); print({name!r} in sys.modules)"
    script += f"; import importlib.util; print(importlib.util.find_spec({name!r}))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\nNone\n"


def test_install_does_not_replace_an_imported_engine(monkeypatch):
    monkeypatch.setitem(sys.modules, "MinkowskiEngine", np)
    with pytest.raises(RuntimeError, match="already imported"):
        ME.install()


def test_assigning_a_key_moves_the_tensor():
    sites = torch.tensor([[0, 0], [0, 1], [0, 2]])
    x, layer = ME.SparseTensor(torch.ones(3, 1), sites), ME.MinkowskiSumPooling(3, dimension=1)
    apart = ME.SparseTensor(torch.ones(3, 1), 5 * sites, coordinate_manager=x.coordinate_manager)
    assert torch.equal(x.C, sites.int())
    x.coordinate_map_key = apart.coordinate_map_key
    assert torch.equal(x.C, apart.C)
    assert layer(x).F.flatten().tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="a row for each"):
        x.coordinate_map_key = x.coordinate_manager.stride(x.coordinate_map_key, 16)


@pytest.mark.parametrize("copied", [lambda layer: layer, copy.deepcopy])
def test_assigning_one_axis_of_a_generator(copied):
    x = ME.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0, 0], [0, 0, 2]]))
    layer = copied(ME.MinkowskiSumPooling(3, dimension=2))
    assert layer(x).F.flatten().tolist() == [1, 1]
    layer.kernel_generator.kernel_dilation[1] = 2
    assert layer(x).F.flatten().tolist() == [2, 2]
