import json
import struct
import subprocess
import sys

import laspy
import numpy as np
import pytest
import torch
from PIL import Image

from sparseconv.cli import _demo
from sparseconv.datasets import StreetScenes
from sparseconv.segmentation import load
from sparseconv.segmentation.training.loop import Budget


def test_info_runs_as_a_module():
    command = [sys.executable, "-m", "sparseconv", "info"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert torch.__version__ in output
    assert laspy.__version__ in output


def test_a_short_demo_writes_its_cloud_picture_and_model(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(_demo, "_BUDGET", Budget(steps=3))
    monkeypatch.setattr(_demo, "_TRAINING_STREETS", StreetScenes(1, density=3))
    monkeypatch.setattr(_demo, "_NEW_STREET", StreetScenes(1, seed=1, density=3))
    output = cli("demo", "--out", tmp_path).out

    truth, labelled = (laspy.read(tmp_path / f"street_{n}.laz") for n in ("truth", "labelled"))
    accuracy = 100 * np.mean(truth.classification == labelled.classification)
    assert f"accuracy {accuracy:.1f}" in " ".join(output.split())
    assert list(load(tmp_path / "street_model").classes) == list(StreetScenes.classes)
    red, green, blue = np.asarray(Image.open(tmp_path / "street.png"), int).transpose(2, 0, 1)
    for houses_trees_or_cars in (red - green > 60, green - red > 40, blue - red > 80):
        assert houses_trees_or_cars.sum() > 1000


def test_train_passes_its_flags_on(tmp_path, cli, write_street):
    scan, run = write_street(tmp_path / "a.las", kind=np.int16([0, 300])), tmp_path / "run"
    flags = ["--label-field", "kind", "--features", "intensity,gps_time", "--voxel-size", 2]
    flags += ["--minutes", 1e-6, "--val", scan, "--model", "MinkUNetTiny", "--device", "cpu"]
    assert "validation mIoU" in cli("train", scan, "--out", run, *flags).out
    segmenter = load(run)
    assert dict(segmenter.classes) == {"class_0": (0,), "class_300": (300,)}
    assert (segmenter.features, segmenter.voxel_size) == (("intensity", "gps_time"), 2)
    assert len(json.loads((run / "log.json").read_text())) == 1
    assert "already finished" in cli("train", scan, "--out", run, *flags, "--resume").out
    assert "class_300" in cli("evaluate", run, scan).out


def test_train_refuses_an_existing_run(tmp_path, refusal, trained):
    before = (trained.run / "model.safetensors").read_bytes()
    assert "already exists" in refusal("train", trained.data, "--out", trained.run)
    assert "cannot resume" in refusal("train", trained.data, "--out", trained.run, "--resume")
    assert "no checkpoint" in refusal("train", trained.data, "--out", trained.data, "--resume")
    assert (trained.run / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--classes", "a=2,b=2"], "the code 2 is in both"),
        (["--classes", "a=200,b=201"], "no point has a code"),
        (["--epochs", "0"], "at least 1"),
        (["--epochs", "1", "--minutes", "1"], "not allowed with"),
        (["--voxel-size", "nan"], "positive number"),
        (["--voxel-size", "1e-30"], "1e-30"),
        (["--model", "UNet"], "MinkUNet34C"),
        (["--features", "smell"], "no feature 'smell'"),
        (["--features", "color"], "needs the attribute 'red'"),
        (["--features", "classification"], "cannot also be a feature"),
        (["--label-field", "kind"], "no label field 'kind'"),
        (["--units", "km"], "invalid choice"),
        (["--device", "cuda:99"], "not available"),
        (["--device", "abacus"], "cpu, cuda or cuda:N"),
    ],
)
def test_bad_flags_leave_no_run(tmp_path, refusal, trained, flags, cause):
    assert cause in refusal("train", trained.data, "--out", tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", ["train", "segment", "evaluate"])
def test_bad_files_get_one_line_that_names_them(tmp_path, refusal, trained, write_street, command):
    good = write_street(tmp_path / "good.las").read_bytes()
    (tmp_path / "folder").mkdir()
    (tmp_path / "empty.las").touch()
    (tmp_path / "cut.las").write_bytes(good[:-100])
    (tmp_path / "nan.las").write_bytes(good[:131] + struct.pack("<d", np.nan) + good[139:])
    write_street(tmp_path / "degrees.las", crs="EPSG:4326")
    before = [] if command == "train" else [trained.run]
    after = [] if command == "evaluate" else ["--out", tmp_path / "out"]
    for name, cause in {
        "missing.las": "No such file",
        "folder": "has no point clouds",
        "empty.las": "is empty",
        "cut.las": "cut off",
        "nan.las": "non-finite",
        "degrees.las": "in degrees",
    }.items():
        line = refusal(command, *before, tmp_path / name, *after)
        assert f"{name}: " in line
        assert cause in line
    assert not (tmp_path / "out").exists()


def test_a_bad_model_gets_one_line(tmp_path, refusal, trained):
    assert "No such file" in refusal("evaluate", tmp_path, trained.data)
    (tmp_path / "model.safetensors").write_text("weights")
    assert "damaged" in refusal("segment", tmp_path, trained.data, "--out", tmp_path / "out")
