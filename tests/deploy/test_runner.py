"""The command line of sparseconv-run."""

import sys

import pytest
import safetensors.torch
import torch

import sparseconv as sc
import sparseconv.spconv.pytorch as spconv

import support
from deploy import cases

SEGMENTER = cases.DATA / "format_1_segmenter.safetensors"


@pytest.fixture
def source(tmp_path):
    return cases.write_cloud(tmp_path / "in", cases.example())


def test_timing_reports_times_and_flat_memory(source, native, tmp_path):
    large = cases.write_cloud(tmp_path / "large", cases.tensor_at(support.random_coords(5000, 20)))
    options = "--time", 20, "--also", large, f"--device={native}", "--threads", 2
    done = cases.run(SEGMENTER, source, tmp_path / "out", *options)
    lines = (line.split(": ") for line in done.stdout.splitlines())
    figures = {name: float(value.split()[0]) for name, value in lines}
    assert 0 < figures["fastest"] <= figures["median"] <= figures["slowest"]
    assert 0 < figures["loading"] < figures["loading and first result"]
    assert figures["memory before"] == figures["memory after"] > 0
    assert len(safetensors.torch.load_file(tmp_path / "out")["coords"]) == 150


def test_an_input_may_have_wide_coords_samples_and_a_shape(path):
    model = spconv.SparseSequential(spconv.SparseConv3d(4, 3, 3, 2), spconv.SparseGlobalAvgPool())
    x = cases.example()
    sc.save_program(model, cases.as_spconv(x), path)
    more = {
        "coords": x.coords.long(),
        "samples": torch.tensor([4]),
        "shape": torch.tensor([5, 9, 7]),
    }
    want = sc.optimize_for_inference(model)(
        spconv.SparseConvTensor(x.features, x.coords, [5, 9, 7], 4)
    )
    cases.assert_same(cases.through_runner(path, x, **more), cases.outputs_of(want))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"coords": None}, 'it has no tensor "coords"'),
        ({"coords": torch.zeros(1, 4)}, "coords must be I32 or I64, got F32"),
        ({"coords": torch.full((1, 4), 2**31)}, "coords must fit in int32"),
        ({"coords": torch.zeros(4).int()}, "coords must be a matrix"),
        ({"features": torch.zeros(2, 4)}, "coords are I32 [1, 4], but features are F32 [2, 4]"),
        ({"features": torch.zeros(1, 4).int()}, "features must be F16, BF16, F32 or F64"),
        ({"features": torch.zeros(1, 7)}, "expected 4 channels, got 7"),
        ({"shape": torch.ones(2).int()}, "shape must have the length 3"),
    ],
)
def test_a_bad_input_leaves_the_old_output(tensors, message, source, tmp_path):
    given = {"coords": torch.zeros(1, 4).int(), "features": torch.zeros(1, 4), **tensors}
    safetensors.torch.save_file({k: v for k, v in given.items() if v is not None}, source)
    (target := tmp_path / "out").write_text("old")
    done = cases.run(SEGMENTER, source, target)
    assert done.returncode == 1
    assert message in done.stderr
    assert target.read_text() == "old"


def test_it_never_writes_over_its_inputs(source, path, tmp_path):
    path.write_bytes(SEGMENTER.read_bytes())
    link = tmp_path / "link"
    # On Windows, a symbolic link takes a privilege.
    (link.hardlink_to if sys.platform == "win32" else link.symlink_to)(source)
    before = source.read_bytes(), path.read_bytes()
    for target in (source, path, link):
        assert "would overwrite" in cases.run(path, source, target).stderr
    assert (source.read_bytes(), path.read_bytes()) == before


def test_a_name_may_have_any_letters(source, tmp_path):
    source, target = source.rename(tmp_path / "点云 é"), tmp_path / "облако"
    assert cases.run(SEGMENTER, source, target).returncode == 0
    assert {each.name for each in tmp_path.iterdir()} == {source.name, target.name}


def test_an_output_keeps_its_permissions_and_leaves_nothing_beside_it(source, tmp_path):
    (target := tmp_path / "out").touch(0o600)
    mode = target.stat().st_mode
    assert cases.run(SEGMENTER, source, target).returncode == 0
    assert target.stat().st_mode == mode
    assert "not a regular file" in cases.run(SEGMENTER, source, tmp_path).stderr
    assert "cannot write" in cases.run(SEGMENTER, source, tmp_path / "no" / "out").stderr
    assert {each.name for each in tmp_path.iterdir()} == {"in", "out"}


@pytest.mark.parametrize(
    "words",
    [
        "",
        "a b",
        "a b c --device gpu",
        "a b c --time",
        "a b c --time 0",
        "a b c --also d",
        "a b c -x",
    ],
)
def test_a_wrong_command_line_prints_the_usage(words):
    done = cases.run(*words.split())
    assert done.returncode == 2
    assert done.stderr.endswith(cases.run("--help").stdout)


def test_a_device_that_is_not_there(source, tmp_path):
    done = cases.run(SEGMENTER, source, tmp_path / "out", "--device", "cuda:63")
    assert done.returncode == 1
    assert "CUDA" in done.stderr
