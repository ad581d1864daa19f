"""Labelling many files: context, resuming, and what can go wrong along the way."""

import errno
import io
import os
import shutil
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from sparseconv.datasets import StreetScenes
from sparseconv.io import PointCloud, files, read, write
from sparseconv.segmentation import label_scans, load
from sparseconv.segmentation.model.classifier import Classifier

XYZ = StreetScenes(1, seed=2, length=40, density=2)[0].xyz.round(2) + 0.003
EAST, NORTH = (XYZ[:, axis] > np.median(XYZ[:, axis]) for axis in (0, 1))
ON_A_MAP = np.array([770_000, 6_277_000, 0])
QUARTERS = {
    "a.laz": EAST & NORTH,
    "b.las": EAST & ~NORTH,
    "c.ply": ~EAST & NORTH,
    "d.npz": ~EAST & ~NORTH,
}


@pytest.fixture
def survey(tmp_path):
    (tmp_path / "in").mkdir()
    for name, rows in QUARTERS.items():
        write(tmp_path / "in" / name, PointCloud(XYZ[rows]))
    return tmp_path / "in"


def joined(folder, field):
    values = np.zeros(len(XYZ))
    for name, rows in QUARTERS.items():
        values[rows] = read(folder / name).attributes[field]
    return values


@pytest.mark.parametrize("memory", [1, 1e-6])
def test_four_files_get_the_labels_of_one(tmp_path, cli, trained, survey, memory):
    labels, confidence = load(trained.run).predict(XYZ)
    cli("segment", trained.run, survey, "--out", tmp_path / "out", "--memory", memory)
    assert np.mean(joined(tmp_path / "out", "classification") == labels) > 0.995
    assert_allclose(joined(tmp_path / "out", "confidence"), confidence, atol=1e-3)
    cli("segment", trained.run, survey, "--out", tmp_path / "out", "--no-context")
    assert np.abs(joined(tmp_path / "out", "confidence") - confidence).max() > 0.05


@pytest.mark.parametrize("origin", [np.zeros(3), ON_A_MAP])
def test_files_over_one_place_are_not_each_other_s_context(tmp_path, trained, origin):
    for name, shift in [("a.ply", 0), ("b.ply", 9)]:
        write(tmp_path / name, PointCloud(XYZ + origin + shift * np.eye(3)[0]))
    outputs = label_scans(load(trained.run), tmp_path, tmp_path / "out")
    expected = load(trained.run).predict(XYZ + origin)[1]
    assert_allclose(read(outputs[tmp_path / "a.ply"]).attributes["confidence"], expected, atol=1e-5)


X, Y = (XYZ - np.median(XYZ, axis=0))[:, :2].T
CUTS = {
    "along a diagonal": X > Y,
    "on a turned grid": (X > Y) + 2 * (X > -Y),
    "around an island": np.hypot(X, Y) < 8,
    "with a few points astray": (X > 0) | ((X > -3) & (np.arange(len(X)) % 200 == 0)),
}


@pytest.mark.parametrize("cut", CUTS)
def test_files_whose_boxes_overlap_get_the_labels_of_one(tmp_path, trained, cut):
    parts = {tmp_path / f"{part}.ply": CUTS[cut] == part for part in np.unique(CUTS[cut])}
    for path, rows in parts.items():
        write(path, PointCloud(XYZ[rows] + ON_A_MAP))
    outputs = label_scans(load(trained.run), parts, tmp_path / "out")
    expected = load(trained.run).predict(XYZ + ON_A_MAP)[1]
    for path, rows in parts.items():
        assert_allclose(read(outputs[path]).attributes["confidence"], expected[rows], atol=1e-3)


def test_resume_skips_what_the_same_model_made_of_the_same_input(tmp_path, cli, trained, survey):
    def labelled(*flags, run=trained.run):
        lines = cli("segment", run, survey, "--out", out, "--resume", *flags).out.splitlines()
        return "".join(
            name[0] for name, line in zip(QUARTERS, lines, strict=True) if "points" in line
        )

    out = survey / "labelled"
    assert labelled() == "abcd"
    assert labelled(run=shutil.copy(trained.run / "model.safetensors", tmp_path)) == ""
    (out / "a.laz").unlink()
    (out / "c.ply").write_text("cut short")
    with open(out / ".sparseconv-journal", "a") as journal:
        journal.write('\n["b.l')
    assert labelled("--overwrite") == "ac"
    write(survey / "d.npz", PointCloud(XYZ[QUARTERS["d.npz"]][1:]))
    assert labelled() == "abcd"
    assert labelled("--keep", "9") == "abcd"
    cli("train", trained.data, "--out", tmp_path / "run", "--init", trained.run, "--minutes", 1e-6)
    assert labelled("--keep", "9", run=tmp_path / "run") == "abcd"


def test_a_full_disk_leaves_no_part_of_a_file(tmp_path, refusal, trained, survey, monkeypatch):
    class Full(io.FileIO):
        def write(self, data):
            if self.tell() + memoryview(data).nbytes > 1000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    monkeypatch.setattr(files, "open", lambda path, mode, **_: Full(path, "x+"), raising=False)
    (tmp_path / "out").mkdir()
    for name in QUARTERS:
        (tmp_path / "out" / name).write_text("earlier")
        flags = ["--out", tmp_path / "out", "--units", "m", "--overwrite"]
        line = refusal("segment", trained.run, survey / name, *flags)
        assert f"{name}: No space left" in line or "is the disk full" in line
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["earlier"] * 4


def test_empty_and_bad_tiles_do_not_disturb_their_neighbours(tmp_path, trained, survey):
    write(survey / "empty.laz", PointCloud(XYZ[:0]))
    write(survey / "lost.pcd", PointCloud(XYZ[:5] * np.nan))
    (survey / "0.ply").write_text("ply\n")
    with pytest.raises(ValueError, match=r"1 of 7 files failed:\n.*0\.ply: the file is cut off"):
        label_scans(load(trained.run), [survey], tmp_path / "out")
    assert not len(read(tmp_path / "out/empty.laz").attributes["confidence"])
    assert read(tmp_path / "out/lost.pcd").attributes["classification"].tolist() == [-1] * 5
    assert_allclose(
        joined(tmp_path / "out", "confidence"), load(trained.run).predict(XYZ)[1], atol=1e-3
    )


@pytest.mark.parametrize("memory", [1, 1e-6])
def test_a_stray_point_100_km_away_changes_nothing(tmp_path, cli, trained, memory):
    expected = load(trained.run).predict(XYZ)[1]
    write(tmp_path / "a.ply", PointCloud(np.vstack([XYZ, [-1e5, 1e5, -50]])))
    flags = ["--out", tmp_path / "o", "--units", "m", "--memory", memory]
    assert not cli("segment", trained.run, tmp_path / "a.ply", *flags).err
    assert_allclose(read(tmp_path / "o/a.ply").attributes["confidence"][:-1], expected, atol=1e-3)


@pytest.mark.parametrize("name", ["b.las", "c.ply"])
def test_a_tile_with_a_stray_point_still_has_its_neighbours(tmp_path, trained, survey, name):
    stray = [1e5, 1e5, 0]
    write(survey / name, PointCloud(np.vstack([XYZ[QUARTERS[name]], stray])))
    label_scans(load(trained.run), survey, tmp_path / "out")
    expected = load(trained.run).predict(XYZ)[1]
    for file, rows in QUARTERS.items():
        confidence = read(tmp_path / "out" / file).attributes["confidence"]
        assert_allclose(confidence[: rows.sum()], expected[rows], atol=0.02)


@pytest.mark.parametrize("scale", [0.2, 20])
def test_a_density_far_from_the_training_data_s_gets_a_notice(tmp_path, cli, trained, scale):
    write(tmp_path / "a.ply", PointCloud(XYZ * scale))
    notice = cli(
        "segment", trained.run, tmp_path / "a.ply", "--out", tmp_path / "o", "--units", "m"
    ).err
    density = len(XYZ) / len(np.unique(np.floor(XYZ[:, :2] * scale), axis=0))
    assert f"a.ply: its density is {round(density, 2):.1f} points a square metre" in notice


def test_a_fault_of_the_library_keeps_its_traceback(tmp_path, cli, trained, monkeypatch):
    monkeypatch.setattr(Classifier, "classify", lambda *_: np.zeros(2) + np.zeros(3))
    with pytest.raises(ValueError, match="broadcast"):
        cli("segment", trained.run, trained.data, "--out", tmp_path)


def test_broken_links_are_bad_files_like_any_other(tmp_path, trained, survey):
    (survey / "0.laz").symlink_to("gone.laz")
    (survey / "1.laz").symlink_to("1.laz")
    with pytest.raises(ValueError, match=r"2 of 6 files failed:\n.*0\.laz: No such.*\n.*1\.laz: "):
        label_scans(load(trained.run), survey, tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").glob("[!.]*")) == list(QUARTERS)


def test_a_file_that_is_moved_away_meanwhile_fails_alone(tmp_path, trained, survey, monkeypatch):
    classify = Classifier.classify

    def meddling(*args):
        (survey / "d.npz").unlink(missing_ok=True)
        return classify(*args)

    monkeypatch.setattr(Classifier, "classify", meddling)
    with pytest.raises(ValueError, match=r"1 of 4 files failed:\n.*d\.npz: No such file"):
        label_scans(load(trained.run), survey, tmp_path / "out")


def test_resume_notices_an_input_that_was_replaced_while_in_use(tmp_path, trained, monkeypatch):
    scan, classify = tmp_path / "a.ply", Classifier.classify

    def meddling(*args):
        write(scan, PointCloud(XYZ[:10]))
        return classify(*args)

    write(scan, PointCloud(XYZ))
    with monkeypatch.context() as patch:
        patch.setattr(Classifier, "classify", meddling)
        label_scans(load(trained.run), scan, tmp_path / "out")
    label_scans(load(trained.run), scan, tmp_path / "out", resume=True)
    assert len(read(tmp_path / "out/a.ply")) == 10


def test_running_out_of_memory_names_the_file_and_frees_its_tile(
    tmp_path, refusal, trained, survey, monkeypatch
):
    tiles, classify = [], Classifier.classify

    def greedy_once(self, points, *rest):
        assert not tiles or tiles[0]() is None
        tiles.append(weakref.ref(points))
        if len(tiles) == 1:
            torch.empty(2**60, dtype=torch.uint8)
        return classify(self, points, *rest)

    monkeypatch.setattr(Classifier, "classify", greedy_once)
    line = refusal("segment", trained.run, survey, "--out", tmp_path / "out", "--units", "m")
    assert "a.laz: out of memory" in line
    assert len(list((tmp_path / "out").glob("[!.]*"))) == 3


def test_an_output_folder_that_cannot_be_made_is_refused_at_once(
    tmp_path, refusal, trained, survey, monkeypatch
):
    command = ["segment", trained.run, survey, "--out"]
    assert "a.laz is a file" in refusal(*command, survey / "a.laz/out")
    monkeypatch.setattr(os, "access", lambda *_: False)  # modes do not stop root
    assert f"{tmp_path} is not writable" in refusal(*command, tmp_path / "new/out")


def test_label_scans_refuses_the_command_line_s_forms(tmp_path, trained):
    with pytest.raises(TypeError, match="expected a Segmenter, got str"):
        label_scans(str(trained.run), trained.data, tmp_path)
    with pytest.raises(TypeError, match="keep takes whole numbers"):
        label_scans(load(trained.run), trained.data, tmp_path, keep="18")
