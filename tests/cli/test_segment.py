import json
import shutil

import laspy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sparseconv.io import PointCloud, read, write
from sparseconv.segmentation import load
from sparseconv.segmentation.model.classifier import Classifier


def test_outputs_mirror_the_inputs_and_keep_every_other_field(tmp_path, cli, trained, write_street):
    names = {"a.las": 1, "deep/er/b c.LAZ": 7}
    for name, point_format in names.items():
        write_street(tmp_path / "in" / name, seed=1, point_format=point_format, tree=[3.5, 4])
    cli("segment", trained.run, tmp_path / "in", "--out", tmp_path / "out")

    written = {p for p in (tmp_path / "out").rglob("[!.]*") if p.is_file()}
    assert written == {tmp_path / "out" / name for name in names}
    for name in names:
        before, after = laspy.read(tmp_path / "in" / name), laspy.read(tmp_path / "out" / name)
        assert after.header.are_points_compressed == name.endswith("LAZ")
        assert after.header.parse_crs() == before.header.parse_crs()
        for field in set(before.point_format.dimension_names) - {"classification"}:
            assert_array_equal(after[field], before[field])
        labels, confidence = load(trained.run).predict(before.xyz, {})
        assert set(labels) == {11, 5, 6}
        assert_array_equal(after.classification, labels)
        assert_allclose(after.confidence, confidence, atol=1e-5)


def test_evaluate_scores_what_segment_writes(tmp_path, cli, trained, write_street):
    scan = write_street(tmp_path / "a.laz", seed=1)
    cli("segment", trained.run, scan, "--out", tmp_path / "out")
    output = cli("evaluate", trained.run / "model.safetensors", scan, "--json", tmp_path / "s.json")

    truth, labels = (laspy.read(p).classification for p in (scan, tmp_path / "out/a.laz"))
    truth, labels = np.where(truth == 2, 11, truth)[truth != 1], labels[truth != 1]
    iou = {
        name: 100 * np.sum((truth == c) & (labels == c)) / np.sum((truth == c) | (labels == c))
        for name, c in [("sol", 11), ("végétation", 5), ("bâtiment", 6)]
    }
    text = (tmp_path / "s.json").read_text("utf-8")
    assert {key: json.loads(text)[key] for key in ("miou", "accuracy", "iou")} == {
        "miou": pytest.approx(np.mean(list(iou.values()))),
        "accuracy": pytest.approx(100 * np.mean(truth == labels)),
        "iou": pytest.approx(iou),
    }
    assert "végétation" in text
    assert f"{iou['sol']:.1f}" in output.out


@pytest.mark.parametrize(
    ("flags", "codes"), [([], [7, 18]), (["--keep", "9,7"], [7, 9]), (["--keep", "none"], [])]
)
def test_kept_and_withheld_points(tmp_path, cli, trained, write_street, flags, codes):
    scan = write_street(tmp_path / "a.las", classification=[7, 18, 9, 1], withheld=[1, 0, 0, 0, 0])
    cli("segment", trained.run, scan, "--out", tmp_path / "out", *flags)
    before, after = laspy.read(scan), laspy.read(tmp_path / "out/a.las")
    kept = np.isin(before.classification, codes) | (before.withheld == 1)
    assert_array_equal(after.classification == before.classification, kept)
    assert_array_equal(after.confidence == 0, kept)


def test_another_label_field_and_an_earlier_confidence(tmp_path, cli, trained, write_street):
    scan = write_street(tmp_path / "a.las", confidence=np.uint8(200))
    cli("segment", trained.run, scan, "--out", tmp_path / "out", "--label-field", "guess")
    after = laspy.read(tmp_path / "out/a.las")
    assert sorted(after.point_format.extra_dimension_names) == [
        "confidence",
        "confidence_2",
        "guess",
    ]
    assert_array_equal(after.classification, laspy.read(scan).classification)
    assert set(after.guess) == {11, 5, 6}
    assert set(after.confidence) == {200}
    assert ((after.confidence_2 >= 1 / 3) & (after.confidence_2 <= 1)).all()
    flags = ["--label-field", "guess", "--accept-predictions"]
    assert "100.0" in cli("evaluate", trained.run, tmp_path / "out", *flags).out


def test_feet_get_the_same_labels_and_stay_feet(tmp_path, cli, trained, write_street):
    write_street(tmp_path / "in/metres.las")
    write_street(tmp_path / "in/assumed.las", crs=None)
    write_street(tmp_path / "in/feet.las", crs="EPSG:2992", unit=0.3048)
    told = write_street(tmp_path / "told.las", crs=None, unit=0.3048)
    (notice,) = cli(
        "segment", trained.run, tmp_path / "in", "--out", tmp_path / "o"
    ).err.splitlines()
    assert "assumed.las" in notice
    assert "assuming metres" in notice
    assert not cli("segment", trained.run, told, "--out", tmp_path / "o", "--units", "ft").err

    expected = laspy.read(tmp_path / "o/metres.las").classification
    for name in ("assumed", "feet", "told"):
        assert np.mean(laspy.read(tmp_path / f"o/{name}.las").classification == expected) > 0.999
    assert_array_equal(laspy.read(tmp_path / "o/told.las").xyz, laspy.read(told).xyz)


def test_a_code_too_large_is_refused_before_inference(
    tmp_path, cli, refusal, write_street, monkeypatch
):
    scan, run = write_street(tmp_path / "a.las", point_format=3), tmp_path / "run"
    options = ["--classes", "a=64+2,b=6", "--epochs", 1, "--model", "MinkUNetTiny"]
    cli("train", scan, "--out", run, *options)
    monkeypatch.delattr(Classifier, "classify")
    command = ["segment", run, scan, "--out", tmp_path / "out"]
    assert "0 to 31, which 64 is not; name a new field with --label-field" in refusal(*command)
    assert "needs a name" in refusal(*command, "--label-field", "")
    assert not (tmp_path / "out").exists()


def test_outputs_never_collide_or_replace_an_input(tmp_path, refusal, trained, write_street):
    first, second = (write_street(tmp_path / name / "a.las") for name in "xy")
    before = first.read_bytes()
    (tmp_path / "link").symlink_to(first.parent)
    assert "both be written" in refusal("segment", trained.run, first, second, "--out", tmp_path)
    for out in (first.parent, tmp_path / "link"):
        assert "overwrite the input" in refusal("segment", trained.run, first, "--out", out)
    assert "is a file" in refusal("segment", trained.run, first, "--out", second)
    assert "overwrite the input" in refusal("evaluate", trained.run, first, "--json", first)
    assert first.read_bytes() == before


def test_one_bad_file_does_not_stop_the_rest(tmp_path, refusal, trained):
    shutil.copytree(trained.data, tmp_path / "in")
    (tmp_path / "in/0\n.laz").write_bytes((tmp_path / "in/a.laz").read_bytes()[:5000])
    laspy.create().write(tmp_path / "in/empty.las")
    line = refusal("segment", trained.run, tmp_path / "in", "--out", tmp_path / "o", "--units", "m")
    assert r"0\n.laz: the file is cut off" in line
    assert sorted(path.name for path in (tmp_path / "o").glob("[!.]*")) == ["a.laz", "empty.las"]


@pytest.mark.parametrize(
    ("name", "flags", "unsure"),
    [("a.las", [], 1), ("a.las", ["--label-field", "guess"], -1), ("a.csv", [], 1)],
)
def test_probabilities_and_a_least_confidence(tmp_path, cli, trained, name, flags, unsure):
    write(tmp_path / name, PointCloud(xyz := read(trained.data / "a.laz").xyz))
    labels, confidence = load(trained.run).predict(xyz)
    least = float(np.median(confidence)) + 1e-7
    options = ["--out", tmp_path / "out", "--probabilities", "--min-confidence", least, *flags]
    cli("segment", trained.run, tmp_path / name, *options)
    after = read(tmp_path / "out" / name).attributes
    expected = np.where(confidence < least, unsure, labels)
    assert np.mean(after[flags[-1] if flags else "classification"] == expected) > 0.999
    table = np.stack([after[f"probability_{code}"] for code in (11, 5, 6)])
    assert_allclose(table.sum(axis=0), 1, atol=1e-5)
    assert_allclose(table.max(axis=0), confidence, atol=1e-4)
    assert np.mean(np.array([11, 5, 6])[table.argmax(axis=0)] == labels) > 0.999
