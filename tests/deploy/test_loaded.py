"""A loaded program as a module, and the clouds that it refuses."""

import copy
import gc
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sparseconv as sc
import sparseconv.spconv.pytorch as spconv

import networks
import support
from deploy import cases
from deploy.cases import CASES, assert_same, outputs_of

SEGMENTER = cases.DATA / "format_1_segmenter.safetensors"


def test_it_needs_none_of_the_models_code(path):
    model, x = CASES["spconv U-Net"].model(), cases.example()
    sc.save_program(sc.optimize_for_inference(model, dtype=torch.float64), cases.as_spconv(x), path)
    script = (
        "import sys, torch, sparseconv as sc; x = torch.ones(1, 4), torch.ones(1, 4).int(); "
        "y = sc.load_program(sys.argv[1])(*x); print(y.dtype, *y.features.shape)"
    )
    root = sc.__path__[0].removesuffix("sparseconv")
    printed = subprocess.check_output([sys.executable, "-c", script, path], text=True, cwd=root)
    assert printed.split() == ["torch.float64", "1", "5"]


def test_it_is_copied_pickled_and_moved(native):
    loaded, x = sc.load_program(SEGMENTER, native), cases.example().to(native)
    want = outputs_of(loaded(x))
    others = copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded)), loaded.cpu().to(native)
    for other in others:
        assert_same(outputs_of(other(x)), want)
    with pytest.raises(TypeError, match="keeps its type"):
        loaded.half()


def test_it_runs_between_the_graphs_of_torch_compile():
    loaded, x = sc.load_program(SEGMENTER), cases.example()
    compiled = torch.compile(lambda *cloud: 2 * loaded(*cloud)["summary"], backend="eager")
    assert torch.equal(compiled(x.features, x.coords), 2 * loaded(x)["summary"])


def test_results_outlive_later_calls_from_any_thread_and_stream(native):
    loaded = sc.load_program(SEGMENTER, native)
    clouds = [x.to(native) for x in cases.clouds().values()] * 3
    expected = [outputs_of(sc.load_program(SEGMENTER, native)(x)) for x in clouds]

    def call(x):
        with torch.cuda.stream(stream := torch.cuda.Stream() if native == "cuda" else None):
            y = loaded(x)
        return y, stream

    if native == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(call, clouds))
    for (y, stream), want in zip(results, expected, strict=True):
        if stream is not None:
            stream.synchronize()
        assert_same(outputs_of(y), want)


def test_memory_is_flat_once_the_largest_cloud_has_been_seen(native, path):
    sc.save_program(CASES["U-Net"].model(), cases.example(), path)
    loaded = sc.load_program(path, native)
    clouds = [cases.tensor_at(support.random_coords(n, 24)).to(native) for n in (9, 5000, 0, 700)]

    def held():
        for x in clouds:
            loaded(x)
        torch_bytes = torch.cuda.memory_allocated() if native == "cuda" else 0
        return loaded._running.session.bytes(), torch_bytes

    gc.disable()
    try:
        assert len({held() for _ in range(4)}) == 1
    finally:
        gc.enable()


def test_a_level_that_outgrows_its_room_is_planned_again(native, path):
    model = sc.nn.Sequential(sc.nn.Conv3d(4, 2, 3, expand=True), sc.nn.Conv3d(2, 2, 2, 2)).to(
        native
    )
    sc.save_program(model, cases.example(), path)
    loaded, fast = sc.load_program(path, native), sc.optimize_for_inference(model)
    for extent in (9, 90):  # as many sites, which spread into 27 times as many
        x = cases.tensor_at(support.random_coords(700, extent, batch_size=1)).to(native)
        assert_same(outputs_of(loaded(x)), outputs_of(fast(x)))


def test_one_program_serves_every_shape(native, path):
    model = spconv.SparseSequential(spconv.SparseConv3d(4, 4, 3, 2), spconv.SparseMaxPool3d(2))
    sc.save_program(model.to(native), cases.as_spconv(cases.example()), path)
    loaded, fast = sc.load_program(path, native), sc.optimize_for_inference(model)
    x = cases.clouds()["ten times"].to(native)
    for shape in ([9, 40, 13], cases.SHAPE, [7, 7, 7]):
        got, want = (each(cases.as_spconv(x, shape)) for each in (loaded, fast))
        assert got.spatial_shape == want.spatial_shape
        assert_same(outputs_of(got), outputs_of(want))


def test_a_result_on_the_inputs_sites_keeps_their_key(path):
    case, x = CASES["minkowski U-Net"], networks.minkowski(cases.example())
    sc.save_program(case.model(), x, path)
    y = sc.load_program(path)(x)
    assert (y.coordinate_map_key, y.coordinate_manager) == (
        x.coordinate_map_key,
        x.coordinate_manager,
    )


def ones(*sites, channels=4):
    return torch.ones(len(sites), channels), torch.tensor(sites).int()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (ones([0, 1, 2, 3], channels=5), "expected 4 channels, got 5"),
        (ones([0, 1, 2]), "expected coords of 3 axes, got 2"),
        (ones([0, 1, 2, 3], [0, 1, 2, 3]), r"the site \[0, 1, 2, 3\] is repeated"),
        (ones([-4, 1, 2, 3]), "cannot be negative, got -4"),
        (ones([2**31 - 1, 1, 2, 3]), "at most 1048576 samples"),
        ((*ones([3, 1, 2, 3]), 2), "has 2 samples, but coords need 4"),
        ((torch.ones(2, 4), ones([0, 1, 2, 3])[1]), r"features must be \[1, C\]"),
    ],
)
def test_a_bad_cloud_raises_and_the_next_one_runs(arguments, message, native):
    loaded, x = sc.load_program(SEGMENTER, native), cases.example().to(native)
    want = outputs_of(loaded(x))
    with pytest.raises(ValueError, match=message):
        loaded(*(each.to(native) if torch.is_tensor(each) else each for each in arguments))
    assert_same(outputs_of(loaded(x)), want)


@pytest.mark.parametrize(
    ("function", "site", "message"),
    [
        (lambda x: x.dense(8), [0, 2, 16, 2], r"\[0, 2, 16, 2\] is outside the shape \[8, 8, 8\]"),
        (lambda x: x.dense(8), [0, 2, -2, 2], "is outside the shape"),
        (sc.nn.SumPool3d(3, 1), [0, 2, 3, 2], r"is not on the tensor stride \[2, 2, 2\]"),
        (sc.nn.SumPool3d(3, 1, expand=True), [0, 2, 2**31 - 2, 2], "do not fit int32"),
        (
            lambda x: sc.SparseTensor(x.features, x.coords, stride=2, batch_size=2).dense(8),
            [2, 0, 0, 0],
            "at most 2 samples",
        ),
    ],
)
def test_sites_that_the_model_would_refuse(function, site, message, native, path):
    sc.save_program(cases.Lambda(function), support.cloud(20, 4, stride=2), path)
    with pytest.raises(ValueError, match=message):
        sc.load_program(path, native)(*(each.to(native) for each in ones(site)))


def test_another_stride_device_or_back_end():
    loaded = sc.load_program(SEGMENTER)
    with pytest.raises(ValueError, match=r"stride \(1, 1, 1\), got \(2, 2, 2\)"):
        loaded(support.cloud(5, 4, stride=2))
    with pytest.raises(ValueError, match="it is on cpu, but the cloud on meta"):
        loaded(*(each.to("meta") for each in ones([0, 0, 0, 0])))
    with sc.options(backend="portable"), pytest.raises(ValueError, match="needs the native"):
        loaded(cases.example())
