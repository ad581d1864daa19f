"""No command destroys what it did not make, or what has been worked on since."""

import os
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sparseconv.cli import main
from sparseconv.io import PointCloud, read, write
from sparseconv.segmentation import label_scans, load
from sparseconv.segmentation.labelling.journal import Journal, Origin
from sparseconv.segmentation.model.classifier import Classifier
from sparseconv.segmentation.training.trainer import Trainer


@pytest.fixture
def done(tmp_path, cli, trained, write_street):
    """A command that has run once, with its input and its output."""
    scan, result = write_street(tmp_path / "north/a.las"), tmp_path / "out/a.las"
    command = ["segment", trained.run, scan, "--out", result.parent]
    cli(*command)
    return command, scan, result


@pytest.mark.parametrize("flags", [[], ["--resume"]])
@pytest.mark.parametrize(
    "event", ["other survey", "swapped input", "correction", "quiet edit", "foreign"]
)
def test_only_an_unedited_result_of_the_same_input_is_replaced(
    tmp_path, cli, refusal, write_street, done, event, flags
):
    command, scan, result = done
    if event == "other survey":
        command[2] = write_street(tmp_path / "south/a.las", seed=1)
    elif event == "swapped input":
        write_street(scan, seed=1)
    elif event == "correction":
        cloud = read(result)
        cloud.attributes["classification"][:9] = 9
        write(result, cloud)
    elif event == "quiet edit":
        status = result.stat()
        result.write_bytes(result.read_bytes()[:-1] + b"!")
        os.utime(result, ns=(status.st_atime_ns, status.st_mtime_ns))
        flags = [*flags, "--keep", "9"]
    else:
        (result.parent / ".sparseconv-journal").unlink()
    before = result.read_bytes()
    line = refusal(*command, *flags)
    assert "a.las: not replaced" in line
    assert "--overwrite" in line
    assert result.read_bytes() == before
    cli(*command, "--overwrite")
    assert_array_equal(read(result).xyz, read(command[2]).xyz)


def test_a_result_is_renewed_when_its_input_is_edited_or_everything_moves(
    tmp_path, cli, trained, done
):
    command, scan, result = done
    cloud = read(scan)
    cloud.attributes["classification"][:9] = 7
    write(scan, cloud)
    cli(*command)
    assert_array_equal(read(result).attributes["classification"][:9], 7)
    for name in ("north", "out"):
        shutil.copytree(tmp_path / name, tmp_path / "moved" / name, copy_function=shutil.copy)
    cli("segment", trained.run, tmp_path / "moved/north", "--out", tmp_path / "moved/out")


def test_a_mesh_of_the_output_s_name_is_kept(tmp_path, trained):
    xyz = read(trained.data / "a.laz").xyz
    np.savetxt(tmp_path / "a.pts", xyz, header=str(len(xyz)), comments="")
    write(tmp_path / "a.ply", PointCloud(xyz[:3], faces=np.array([[0, 1, 2]])))
    with pytest.raises(ValueError, match="not replaced"):
        label_scans(load(trained.run), tmp_path / "a.pts", tmp_path)
    assert len(read(tmp_path / "a.ply").faces) == 1


def test_an_edit_during_labelling_is_kept(refusal, done, monkeypatch):
    (command, _, result), classify = done, Classifier.classify
    monkeypatch.setattr(
        Classifier, "classify", lambda *a: result.write_text("mine") and classify(*a)
    )
    assert "meanwhile" in refusal(*command)
    assert result.read_text() == "mine"


def test_a_file_that_another_run_is_writing_is_left_to_it(refusal, done):
    command, _, result = done
    with Journal(result.parent).writing(result, Origin(), []):
        assert "another run is writing it" in refusal(*command, "--overwrite")


@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_a_second_run_in_one_folder_is_refused(tmp_path, cli, trained, monkeypatch, flags):
    command = ["train", trained.data, "--out", tmp_path / "run", "--minutes", 1e-6, *flags]
    statuses, start = [], Trainer.__init__

    def with_a_rival(*args):
        monkeypatch.undo()
        statuses.append(main(list(map(str, command))))
        start(*args)

    monkeypatch.setattr(Trainer, "__init__", with_a_rival)
    assert "another run is training" in cli(*command).err
    assert statuses == [1]
    assert not list((tmp_path / "run").glob(".*"))


@pytest.mark.parametrize("name", ["a.laz", "a.ply", "a.csv"])
def test_another_program_s_confidence_stays_and_ours_is_renewed(tmp_path, trained, name):
    xyz, segmenter = read(trained.data / "a.laz").xyz, load(trained.run)
    theirs = np.random.default_rng(0).random(len(xyz), np.float32)
    write(scan := tmp_path / name, PointCloud(xyz, {"confidence": theirs}))
    for out in ("once", "twice"):
        (scan,) = label_scans(segmenter, scan, tmp_path / out, memory=1e-3).values()
        fields = read(scan).attributes
        assert [key for key in fields if "confidence" in key] == ["confidence", "confidence_2"]
        assert_array_equal(fields["confidence"].astype(np.float32), theirs)
        assert_allclose(fields["confidence_2"], segmenter.predict(xyz)[1], atol=1e-3)


@pytest.mark.parametrize(("field", "flags"), [("kind", ["--label-field", "kind"]), ("label", [])])
def test_labels_go_to_the_field_that_was_trained_on(tmp_path, cli, trained, field, flags):
    las = read(trained.data / "a.laz")
    codes = np.where(las.attributes["classification"] == 6, 300, 0)
    write(tmp_path / "a.ply", PointCloud(las.xyz, {field: codes}))
    cli("train", tmp_path / "a.ply", "--out", tmp_path / "run", "--minutes", 1e-6, *flags)
    cli("segment", tmp_path / "run", trained.data, "--out", tmp_path / "out")
    after = read(tmp_path / "out/a.laz").attributes
    assert_array_equal(after["classification"], las.attributes["classification"])
    assert_array_equal(after[field], load(tmp_path / "run").predict(las)[0])


def test_reports_and_pictures_replace_only_their_own_kind(tmp_path, cli, refusal, trained):
    scan = trained.data / "a.laz"
    for command in (["evaluate", trained.run, scan, "--json"], ["view", scan, "--png"]):
        other = shutil.copy(scan, tmp_path / "other.laz")
        assert "holds something else" in refusal(*command, other)
        assert other.read_bytes() == scan.read_bytes()
        cli(*command, other, "--overwrite")
        cli(*command, other)


def test_the_demo_replaces_only_its_own_files(tmp_path, refusal):
    (tmp_path / "street_labelled.laz").write_text("corrected")
    assert "not replaced" in refusal("demo", "--out", tmp_path)
    assert (tmp_path / "street_labelled.laz").read_text() == "corrected"
