"""Clouds that a release pickled, one from each kind of file, still open and remember that file."""

import os
import pickle
from pathlib import Path

import pytest

from sparseconv.io import read, write

DATA = Path(__file__).parent / "data"
XYZ = [[1.5, 2, 3], [4.5, 5, 6], [7.5, 8, 10]]


@pytest.fixture(scope="module")
def clouds():
    return pickle.loads((DATA / "clouds-0.1.0.pickle").read_bytes())


@pytest.mark.parametrize("kind", ["new", "pcd", "npy", "npz", "ply", "csv", "bin", "e57"])
@pytest.mark.parametrize("suffix", [".las", ".ply", ".pcd", ".csv", ".npz"])
def test_a_pickled_cloud_is_written_in_any_format(tmp_path, clouds, kind, suffix):
    write(tmp_path / f"a{suffix}", clouds[kind])
    again = read(tmp_path / f"a{suffix}")
    assert again.xyz.round(6).tolist() == XYZ
    for name, values in clouds[kind].attributes.items():
        assert again.attributes[name].tolist() == values.tolist()


def test_a_pickled_cloud_keeps_its_faces_and_its_layout(tmp_path, clouds):
    assert clouds["ply"].faces.tolist() == [[0, 1, 2]]
    write(tmp_path / "a.csv", clouds["csv"])
    assert (tmp_path / "a.csv").read_text().startswith("Site 4\nx;y;z;i\n1,50;2;3;7\n# moved\n")


@pytest.mark.skipif(os.name != "posix", reason="the pickle holds a PosixPath")
def test_pickled_labelled_files_still_give_their_scenes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("x,y,z,label\n1.5,2,3,7\n")
    files = pickle.loads((DATA / "files-0.1.0.pickle").read_bytes())
    assert files[0].codes.tolist() == [7]
