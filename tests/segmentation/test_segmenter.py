"""The models in ``data`` must open and give their recorded answers in every later release.

They are small networks trained on generated streets, between them with every kind of feature.
``format_1.npz`` has part of another street, and each ``.npz`` has the labels and confidence that
its model gave that street when it was saved.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from sparseconv.segmentation import load
from sparseconv.segmentation.model.classifier import Classifier

MODEL = Path(__file__).parent / "data" / "format_1.safetensors"


@pytest.fixture(scope="module")
def recorded():
    attributes = dict(np.load(MODEL.with_suffix(".npz")))
    xyz, labels, confidence = (attributes.pop(name) for name in ("xyz", "labels", "confidence"))
    return xyz, attributes, labels, confidence


def test_format_1_gives_its_recorded_answers(recorded, device):
    xyz, attributes, expected_labels, expected_confidence = recorded
    segmenter = load(MODEL, device)
    assert segmenter.device.type == torch.device(device).type
    assert segmenter.features == ("height", "returns", "intensity", "color", "user_data")
    assert str(segmenter.classes) == "flat=2+11,building=6,vegetation=5+4,other=1+64+65"
    labels, confidence = segmenter.predict(xyz, attributes)
    assert (labels.dtype, confidence.dtype) == (np.int64, np.float32)
    assert_allclose(confidence, expected_confidence, atol=1e-3)
    assert np.mean(labels == expected_labels) > 0.999


def test_format_2_gives_its_recorded_answers(recorded, device):
    path = MODEL.with_stem("format_2")
    labels, confidence = load(path, device).predict(*recorded[:2])
    with np.load(path.with_suffix(".npz")) as expected:
        assert_allclose(confidence, expected["confidence"], atol=2e-3)
        assert np.mean(labels == expected["labels"]) > 0.999


def test_labels_follow_their_points_in_any_order_and_far_from_the_origin(recorded):
    xyz, attributes, _, expected = recorded
    order = np.random.default_rng(0).permutation(len(xyz))
    shuffled = {name: values[order] for name, values in attributes.items()}
    _, confidence = load(MODEL).predict(torch.from_numpy(xyz[order] + 2**32), shuffled)
    assert_allclose(confidence, expected[order], atol=1e-3)


def test_a_scan_too_large_for_one_pass_is_tiled(recorded, monkeypatch, device):
    xyz, attributes, *_ = recorded
    xyz = np.vstack([xyz + np.array([90 * i, 0, i]) for i in range(3)])
    attributes = {name: np.tile(values, 3) for name, values in attributes.items()}
    expected = load(MODEL, device).predict(xyz, attributes)[1]
    monkeypatch.setattr(Classifier, "capacity", lambda *_: len(xyz) - 1)
    assert_allclose(load(MODEL, device).predict(xyz, attributes)[1], expected, atol=1e-3)


@pytest.mark.parametrize("points", [0, 1])
def test_tiny_scans(recorded, points):
    xyz, attributes, *_ = recorded
    results = load(MODEL).predict(xyz[:points], {k: v[:points] for k, v in attributes.items()})
    assert [result.shape for result in results] == [(points,)] * 2


def test_points_that_are_not_finite_get_no_label_and_change_nothing(recorded):
    xyz, attributes, *_ = recorded
    holed = np.vstack([[np.nan, 0, 0], xyz, [0, 0, np.inf]])
    padded = {name: np.r_[np.nan, values, 9e4] for name, values in attributes.items()}
    labels, confidence = load(MODEL).predict(holed, padded)
    assert (labels[[0, -1]].tolist(), confidence[[0, -1]].tolist()) == ([-1, -1], [0, 0])
    assert_array_equal(confidence[1:-1], load(MODEL).predict(xyz, attributes)[1])


def test_bad_scans_are_refused_by_cause(recorded):
    xyz, attributes, *_ = recorded
    holed = np.vstack([[np.nan, 0, 0], xyz[1:]])
    for points, fields, cause in [
        (xyz[:, :2], attributes, r"\[N, 3\]"),
        (np.vstack([[0, 0, 1e12], xyz[1:]]), attributes, "too far apart"),
        (xyz * 1e30, attributes, "too far"),
        (xyz, None, "'returns' needs the attribute 'return_number'"),
        (xyz, attributes | {"intensity": xyz[:5, 0]}, "'intensity' has shape"),
        (xyz, attributes | {"intensity": holed[:, 0]}, "'intensity' has non-finite"),
    ]:
        with pytest.raises(ValueError, match=cause):
            load(MODEL).predict(points, fields)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": None}, "not a sparseconv model"),
        ({"format_version": "999"}, "version 999.*upgrade"),
        ({"format_version": "2", "point_width": "0", "views": "[]"}, "1 to 64 views"),
        ({"classes": None}, "metadata are damaged.*classes"),
        ({"architecture": "{"}, "metadata are damaged"),
        ({"voxel_size": "-1"}, "voxel size must be positive"),
        ({"features": '[{"name": "smell"}]'}, "unknown feature 'smell'"),
        ({"features": "[]"}, "weights do not fit"),
    ],
)
def test_damaged_metadata_are_refused(tmp_path, change, cause):
    with safe_open(MODEL, "pt") as file:
        metadata = {k: v for k, v in (file.metadata() | change).items() if v is not None}
    save_file(load_file(MODEL), tmp_path / "model.safetensors", metadata)
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{cause}"):
        load(tmp_path)


def test_damaged_bytes_and_pickles_are_refused(tmp_path):
    path, data = tmp_path / "model.safetensors", MODEL.read_bytes()
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        load(tmp_path)
    torch.save(load_file(MODEL), path)
    flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
    for damaged in (path.read_bytes(), b"", data[:100], data[:-4], flipped):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            load(tmp_path)


def test_the_metadata_are_plain_json():
    with safe_open(MODEL, "pt") as file:
        written = load(MODEL)._spec.to_metadata()
        same = file.metadata().keys() - {"format_version", "sha256"}
        assert all(written[key] == file.metadata()[key] for key in same)
        assert_array_equal(json.loads(file.metadata()["classes"])[0]["codes"], [2, 11])
