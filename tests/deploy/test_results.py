"""A saved model gives the optimised model's results, on clouds that it has not seen."""

import pytest
import torch

import sparseconv as sc

import networks
import random_networks
import support
from deploy import cases
from deploy.cases import CASES, assert_near, assert_same, outputs_of


def saved(case, path, device, dtype=None):
    """The optimised model, and each cloud with what that gives for it."""
    model = case.model().to(device)
    sc.save_program(model, case.given(cases.example().to(device)), path, dtype=dtype)
    fast = sc.optimize_for_inference(model, dtype=dtype)
    clouds = {name: x.to(device) for name, x in cases.clouds(case.inside).items()}
    if case is CASES["minkowski classifier"]:  # which an optimised model then pools eagerly
        del clouds["a sample missing"]
    return [(x, fast(case.given(x))) for x in clouds.values()]


@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize("name", CASES)
def test_a_loaded_program_gives_the_optimised_models_bits(name, dtype, native, path):
    expected = saved(CASES[name], path, native, dtype)
    loaded = sc.load_program(path, native)
    for x, want in expected:
        got = loaded(CASES[name].given(x))
        assert type(got) is type(want)
        assert_same(outputs_of(got), outputs_of(want))
        for member in ("stride", "tensor_stride", "spatial_shape", "batch_size"):
            if not isinstance(want, torch.Tensor | dict | tuple) and hasattr(want, member):
                assert getattr(got, member) == getattr(want, member)


@pytest.mark.parametrize("name", CASES)
def test_the_runner_gives_them_too(name, native, path):
    cases.runner()
    dtype = torch.float16 if native == "cuda" else None
    expected = saved(CASES[name], path, native, dtype)
    is_sampled = name in ("U-Net", "minkowski classifier") or native == "cpu"
    for x, want in expected if is_sampled else expected[2:3]:  # a CUDA context takes a second
        samples = torch.tensor(max(x.batch_size, CASES[name].least_samples))
        got = cases.through_runner(path, x, "--device", native, samples=samples)
        assert_same(got, outputs_of(want))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_types(dtype, native, path):
    expected = saved(CASES["U-Net"], path, native, dtype)
    loaded = sc.load_program(path, native)
    for x, want in expected:
        assert_same(outputs_of(loaded(x)), outputs_of(want))


def test_a_gpu_follows_torchs_setting_for_tf32(path):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    model, x = CASES["U-Net"].model().cuda(), cases.example().cuda()
    sc.save_program(model, x, path)
    loaded, fast, results = sc.load_program(path, "cuda"), sc.optimize_for_inference(model), []
    for allowed in (True, False):
        with support.tf32(allowed):
            results.append(loaded(x).features)
            assert torch.equal(results[-1], fast(x).features)
    assert not torch.equal(*results)


def through_onnx(session, x):
    given = {"coords": x.coords.numpy(), "features": x.features.numpy()}
    names = [each.name for each in session.get_outputs()]
    found = dict(zip(names, map(torch.from_numpy, session.run(None, given)), strict=True))
    suffixes = [name.removeprefix("out_coords") for name in names[::2]]
    return {each: (found[f"out_features{each}"], found[f"out_coords{each}"]) for each in suffixes}


def exported(model, example, path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    sc.export_onnx(model, example, path)
    onnx.checker.check_model(path, full_check=True)
    assert {each.domain for each in onnx.load(path).opset_import} == {""}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


@pytest.mark.parametrize("name", CASES)
def test_onnx_runtime_agrees(name, tmp_path):
    case = CASES[name]
    model = case.model().eval()
    session = exported(model, case.given(cases.example()), tmp_path / "model.onnx")
    for x in cases.clouds(case.inside).values():
        with torch.no_grad():
            want = outputs_of(model(case.given(x)))
        if x.batch_size < case.least_samples:  # the graph knows of no sample without a site
            want = {key: (features[:0], coords) for key, (features, coords) in want.items()}
        assert_near(through_onnx(session, x), want)


def test_minkowskis_global_pooling_has_no_row_for_a_missing_sample(native, path):
    model = CASES["minkowski classifier"].model().to(native)
    x = networks.minkowski(cases.clouds()["a sample missing"].to(native))
    sc.save_program(model, x, path)
    got = sc.load_program(path, native)(x)
    assert got.C[:, 0].tolist() == [0, 2]
    assert_near(outputs_of(got), outputs_of(model(x).detach()), 1e-6)


def test_coordinates_at_the_ends_of_int32_have_no_false_neighbours(path, tmp_path):
    model = sc.nn.Sequential(sc.nn.Conv3d(4, 4, 3), sc.nn.Conv3d(4, 4, 2, 2), sc.nn.Conv3d(4, 4, 3))
    x = cases.tensor_at(torch.tensor(cases.EXTREMES).int())
    want = outputs_of(model(x).detach())
    sc.save_program(model, cases.example(), path)
    assert_near(outputs_of(sc.load_program(path)(x)), want)
    assert_near(through_onnx(exported(model, cases.example(), tmp_path / "m.onnx"), x), want)


@pytest.mark.parametrize("site", [[0, 1, 8, 1], [0, 1, -1, 1]])
def test_onnx_runtime_refuses_a_site_outside_a_dense_result(site, tmp_path):
    session = exported(cases.Lambda(lambda x: x.dense(8)), cases.example(), tmp_path / "m.onnx")
    with pytest.raises(Exception, match="invalid indice"):
        through_onnx(session, cases.tensor_at(torch.tensor([site]).int()))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 4e-3), (torch.float64, 1e-12)])
def test_onnx_keeps_the_models_type(dtype, tolerance, tmp_path):
    model, x = CASES["classifier"].model().eval().to(dtype), cases.example().to(dtype)
    session = exported(model, x, tmp_path / "model.onnx")
    assert_near(through_onnx(session, x), outputs_of(model(x).detach()), tolerance)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("front_end", random_networks.FRONT_ENDS)
def test_random_networks(front_end, seed, path, tmp_path):
    model = random_networks.RandomNetwork(front_end, seed, unknown=0).eval()
    x = cases.tensor_at(support.random_coords(400, batch_size=3))
    with torch.no_grad():
        want = outputs_of(model(x.with_features(x.features.clone())))
    sc.save_program(model, cases.example(), path)
    assert_near(outputs_of(sc.load_program(path)(x)), want)
    assert_near(through_onnx(exported(model, cases.example(), tmp_path / "m.onnx"), x), want)
