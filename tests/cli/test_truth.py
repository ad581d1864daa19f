"""What counts as the truth, and what a model is chosen on."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from sparseconv.datasets import StreetScenes
from sparseconv.io import PointCloud, read, write
from sparseconv.segmentation import load
from sparseconv.segmentation.labelling.signature import count_corrections, signed

QUICK = ["--minutes", 1e-6, "--device", "cpu", "--units", "m"]


def log_of(run):
    return json.loads((run / "log.json").read_text())


def keeps_the_last(run):
    model, last = (load_file(run / f"{name}.safetensors") for name in ("model", "last"))
    return all(torch.equal(model[name], last[name]) for name in last)


@pytest.fixture
def predicted(tmp_path, cli, trained, write_street):
    """A survey with true labels, and a copy with predicted ones inside it."""
    write_street(tmp_path / "survey/a.laz", seed=1)
    cli("segment", trained.run, tmp_path / "survey", "--out", tmp_path / "survey/predicted")
    return tmp_path / "survey/predicted/a.laz"


def test_predictions_beside_the_truth_are_skipped(tmp_path, cli, trained, predicted):
    survey, truth = tmp_path / "survey", tmp_path / "survey/a.laz"
    output = cli("evaluate", trained.run, survey)
    assert "predicted/a.laz: skipped" in output.err
    assert output.out == cli("evaluate", trained.run, truth).out
    for data, run in [(survey, "a"), (truth, "b")]:
        cli("train", data, "--out", tmp_path / run, *QUICK)
    assert log_of(tmp_path / "a")[0]["loss"] == log_of(tmp_path / "b")[0]["loss"]


@pytest.mark.parametrize("name", ["a.las", "a.ply", "a.csv", "a.pcd", "a.npz"])
def test_predictions_are_known_after_cropping_and_conversion(
    tmp_path, cli, refusal, trained, predicted, name
):
    cloud = read(predicted)
    fields = {key: cloud.attributes[key][100:] for key in ("classification", "confidence")}
    write(scan := tmp_path / name, PointCloud(cloud.xyz[100:], fields))
    out = ["--out", tmp_path / "run", *QUICK]
    for command in [
        ["evaluate", trained.run, scan, "--units", "m"],
        ["train", scan, *out],
        ["train", trained.data, "--val", scan, *out],
    ]:
        assert "a model's predictions, not the truth" in refusal(*command)
    cli("evaluate", trained.run, scan, "--accept-predictions")


def test_corrected_predictions_and_the_truth_beside_predictions_count(
    tmp_path, cli, trained, predicted
):
    cloud = read(predicted)
    labels = cloud.attributes["classification"]
    wrong = np.count_nonzero(labels[:500] != 5)
    labels[:500] = 5
    write(predicted, cloud)
    assert f"{wrong} of them corrected" in cli("evaluate", trained.run, predicted).err
    truth, out = tmp_path / "survey/a.laz", tmp_path / "guessed"
    cli("segment", trained.run, truth, "--out", out, "--label-field", "guess")
    assert cli("evaluate", trained.run, out) == cli("evaluate", trained.run, truth)


def test_predictions_of_the_earlier_release_are_known_by_its_journal(
    tmp_path, refusal, trained, write_street
):
    write_street(tmp_path / "out/deep/a.laz", confidence=np.float32([0.5, 0.9]))
    (tmp_path / "out/.sparseconv-journal").write_text('\n["deep/a.laz", "0123"]')
    assert "predictions" in refusal("evaluate", trained.run, tmp_path / "out/deep")


def test_a_signature_costs_no_precision_and_is_not_found_by_chance():
    rng = np.random.default_rng(0)
    confidence, labels = np.r_[0, 1, rng.random(998)].astype(np.float32), rng.integers(0, 70, 1000)
    marked = signed(confidence, labels, "classification")
    assert np.abs(marked - confidence).max() < 1e-5
    assert (marked[0], marked.max() <= 1) == (0, True)
    assert count_corrections({"scalar_Confidence": marked}, "Classification", labels) == 0
    assert count_corrections({"confidence": marked}, "label", labels) is None
    for others in [confidence, confidence.round(1), *(np.full(1000, v / 100) for v in range(101))]:
        assert count_corrections({"confidence": others}, "classification", labels) is None


@pytest.mark.parametrize("how", ["inside", "linked", "converted"])
def test_validation_scans_are_not_trained_on(tmp_path, cli, write_street, how):
    own, val = write_street(tmp_path / "data/a.laz"), write_street(tmp_path / "val/b.laz", seed=1)
    if how == "inside":
        val = shutil.move(val.parent, own.parent)
    elif how == "linked":
        (own.parent / "c.laz").hardlink_to(val)
    else:
        cloud = read(val)
        fields = {name: values[::-1] for name, values in cloud.attributes.items()}
        write(own.parent / "c.ply", PointCloud(cloud.xyz[::-1], fields))
    for data, run in [(own.parent, "a"), (own, "b")]:
        cli("train", data, "--val", val, "--out", tmp_path / run, *QUICK)
    assert log_of(tmp_path / "a")[0]["loss"] == log_of(tmp_path / "b")[0]["loss"]


def test_validating_on_all_the_data_holds_out_blocks_instead(tmp_path, cli, trained):
    output = cli("train", trained.data, "--val", trained.data, "--out", tmp_path / "a", *QUICK)
    assert "blocks of them are held out instead" in output.err
    cli("train", trained.data, "--out", tmp_path / "b", *QUICK)
    assert log_of(tmp_path / "a")[0]["validation"] == log_of(tmp_path / "b")[0]["validation"]


@pytest.mark.parametrize("radius", [1.5, 6])
def test_held_out_blocks_have_a_class_that_is_in_one_place(tmp_path, cli, radius):
    scene = StreetScenes(1, length=40, density=3)[0]
    codes = np.where(scene.codes == 6, 6, 2)
    codes[np.abs(scene.xyz - np.median(scene.xyz, axis=0))[:, :2].max(axis=1) < radius] = 9
    write(tmp_path / "a.ply", PointCloud(scene.xyz, {"classification": codes}))
    cli("train", tmp_path / "a.ply", "--out", tmp_path / "run", *QUICK)
    assert list(log_of(tmp_path / "run")[0]["validation"]["iou"]) == ["ground", "building", "water"]


def test_held_out_blocks_do_not_choose_the_model(trained):
    assert keeps_the_last(trained.run)


def test_validation_that_lacks_a_class_does_not_choose_the_model(
    tmp_path, cli, trained, write_street
):
    # All is called vegetation, so the score falls as the model learns.
    val = write_street(tmp_path / "val.laz", seed=1, classification=[5])
    flags = ["--classes", "a=2+11,b=5,c=6", "--epochs", 6, "--batch-size", 1, "--voxel-size", 1.5]
    output = cli("train", trained.data, "--val", val, "--out", tmp_path / "run", *flags)
    assert "validation has no points of a, c" in output.err
    scores = [
        entry["validation"]["miou"] for entry in log_of(tmp_path / "run") if "validation" in entry
    ]
    assert scores[-1] < max(scores)
    assert keeps_the_last(tmp_path / "run")


def test_leaving_out_code_0_is_explained(tmp_path, cli, refusal, write_street):
    scan = write_street(tmp_path / "a.laz", classification=[0, 1])
    line = refusal("train", scan, "--out", tmp_path / "run", *QUICK)
    assert "code 0 means never classified" in line
    cli("train", scan, "--out", tmp_path / "run", *line.split()[-2:], *QUICK)
    assert list(load(tmp_path / "run").classes.values()) == [(0,), (1,)]
    scan = write_street(tmp_path / "b.laz", classification=[0, 1, 2])
    count = np.count_nonzero(read(scan).attributes["classification"] == 0)
    assert (
        f"in no class: code 0 {count:,}" in cli("train", scan, "--out", tmp_path / "b", *QUICK).out
    )
