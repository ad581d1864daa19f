"""Scans that are streamed: in many pieces, through a scratch file, and in tiles."""

import itertools
import threading
import tracemalloc

import laspy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sparseconv.datasets import StreetScenes
from sparseconv.io import PointCloud, read, write
from sparseconv.segmentation import label_scans, load
from sparseconv.segmentation.labelling.tiled_scan import TiledScan
from sparseconv.segmentation.model.classifier import Classifier

STREET = StreetScenes(1, seed=3, length=50, density=1.5)[0].xyz


def avenue(streets):
    """In random order, rounded to centimetres, and far from the origin, as surveys are."""
    xyz = np.vstack([STREET + np.array([7e5 + 50 * i, 6e6, i / 2]) for i in range(streets)])
    return np.random.default_rng(0).permutation(xyz).round(2)


@pytest.fixture
def tile_sizes(monkeypatch):
    sizes, label_tile = [], TiledScan._label_tile

    def counted(self, tile, *rest):
        sizes.append(tile.runs["count"].sum())
        return label_tile(self, tile, *rest)

    monkeypatch.setattr(TiledScan, "_label_tile", counted)
    return sizes


@pytest.mark.parametrize("name", ["a.laz", "a.ply"])
def test_tiles_leave_no_seams_and_keep_the_order(tmp_path, trained, tile_sizes, name):
    xyz, segmenter = avenue(12), load(trained.run)
    fields = {"serial": np.arange(len(xyz), dtype="u4"), "classification": np.ones(len(xyz), "u1")}
    fields["classification"][::1000] = 7
    labels, confidence = segmenter.predict(xyz, fields)
    write(tmp_path / name, PointCloud(xyz, fields))
    tile_sizes.clear()
    label_scans(segmenter, tmp_path / name, tmp_path / "out", units="m", memory=0.002)

    assert len(tile_sizes) > 3
    assert max(tile_sizes) < 0.6 * len(xyz)
    after = read(tmp_path / "out" / name)
    assert_array_equal(after.xyz, read(tmp_path / name).xyz)
    assert_array_equal(after.attributes["serial"], fields["serial"])
    assert np.mean(after.attributes["classification"] == labels) > 0.999
    assert_allclose(after.attributes["confidence"], confidence, atol=0.01)


def test_a_scan_in_hundredths_of_a_foot_gets_the_labels_of_one_in_centimetres(tmp_path, trained):
    xyz, segmenter = avenue(3), load(trained.run)
    write(tmp_path / "a.ply", PointCloud((xyz / 0.3048).round(2)))
    label_scans(segmenter, tmp_path / "a.ply", tmp_path / "out", units="ft")
    labels = read(tmp_path / "out/a.ply").attributes["classification"]
    assert np.mean(labels == segmenter.predict(xyz)[0]) > 0.995


def test_a_scan_larger_than_the_memory_stays_within_it(tmp_path, trained):
    # The peak depends on how far each thread gets ahead, so two runs cannot be compared closely.
    segmenter, xyz, memory = load(trained.run, "cpu"), avenue(48), 0.018
    write(tmp_path / "a.laz", PointCloud(xyz))
    tracemalloc.start()
    try:
        label_scans(segmenter, tmp_path / "a.laz", tmp_path / "out", units="m", memory=memory)
        assert tracemalloc.get_traced_memory()[1] < memory * 1e9
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("step", ["prepare", "add", "_fetch", "_label_tile", "results"])
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_failure_at_any_step_ends_every_thread(tmp_path, trained, monkeypatch, step, error):
    original, calls = getattr(TiledScan, step), itertools.count()

    def failing(*args):
        if next(calls) == 2:
            raise error
        return original(*args)

    monkeypatch.setattr(TiledScan, step, failing)
    write(tmp_path / "a.laz", PointCloud(avenue(6)))
    before = set(threading.enumerate())
    # While the error is held, no collection can end a thread for us.
    with pytest.raises((ValueError, KeyboardInterrupt)) as _held:
        label_scans(load(trained.run), tmp_path, tmp_path / "out", units="m", memory=0.002)
    assert not [thread for thread in set(threading.enumerate()) - before if not thread.daemon]
    assert not list(tmp_path.glob("out/*"))


def test_an_input_that_changes_on_the_way_is_not_written(tmp_path, trained, monkeypatch):
    write(tmp_path / "a.las", PointCloud(STREET))
    classify = Classifier.classify

    def meddling(*args):
        laspy.read(tmp_path / "a.las")[1:].write(tmp_path / "a.las")
        return classify(*args)

    monkeypatch.setattr(Classifier, "classify", meddling)
    with pytest.raises(ValueError, match=r"a\.las changed while it was being read"):
        label_scans(load(trained.run), tmp_path / "a.las", tmp_path / "out", units="m")
    assert not list((tmp_path / "out").iterdir())
