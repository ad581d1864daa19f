import os
import stat
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from sparseconv.io import PointCloud, files, write
from sparseconv.io.files import atomic_write, refuse_overwriting

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400])
@pytest.mark.parametrize("suffix", [".laz", ".ply", ".pcd", ".csv", ".npy", ".npz"])
def test_rewriting_keeps_the_permissions(tmp_path, suffix, mode):
    (path := tmp_path / f"a{suffix}").touch()
    path.chmod(mode)
    write(path, PointCloud(np.ones((2, 3))))
    assert mode_of(path) == mode


def test_a_private_file_is_private_while_it_is_rewritten(tmp_path):
    (path := tmp_path / "a").touch(0o600)
    with atomic_write(path):
        assert [mode_of(file) for file in tmp_path.iterdir()] == [0o600, 0o600]


def test_a_new_file_has_the_usual_permissions(tmp_path):
    (tmp_path / "usual").touch()
    with atomic_write(tmp_path / "a"):
        pass
    assert mode_of(tmp_path / "a") == mode_of(tmp_path / "usual")


def test_rewriting_keeps_the_owner_and_group(tmp_path):
    (path := tmp_path / "a").touch(0o640)
    try:
        os.chown(path, 1234, 5678)
    except OSError:
        pytest.skip("only the superuser can give a file away")
    with atomic_write(path):
        pass
    assert (path.stat().st_uid, path.stat().st_gid, mode_of(path)) == (1234, 5678, 0o640)


@pytest.mark.parametrize("outcome", ["replaced", "refused", "old file removed"])
def test_windows_replaces_through_the_call_that_keeps_access_lists(tmp_path, monkeypatch, outcome):
    """Against a double of ReplaceFileW, with the outcomes that Microsoft documents."""
    calls = []

    def replace_file(old, new, *_):
        calls.append(old)
        if outcome == "replaced":
            os.replace(new, old)
        elif outcome == "old file removed":
            os.unlink(old)
        return outcome == "replaced"

    kernel = SimpleNamespace(ReplaceFileW=replace_file)
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(files, "ctypes", SimpleNamespace(WinDLL=lambda name: kernel))
    monkeypatch.delattr(os, "chown")
    for data in (b"first", b"second"):
        with atomic_write(path := tmp_path / "a") as stream:
            stream.write(data)
    assert (calls, path.read_bytes(), list(tmp_path.iterdir())) == ([str(path)], b"second", [path])


@pytest.mark.parametrize("refusals", [3, 99])
def test_windows_waits_a_while_for_a_file_that_is_open(tmp_path, monkeypatch, refusals):
    pauses, replace = [], os.replace

    def refusing(new, old):
        if len(pauses) < refusals:
            raise PermissionError(13, "The file is being used by another process")
        replace(new, old)

    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=pauses.append))
    monkeypatch.setattr(os, "replace", refusing)
    outcome = pytest.raises(PermissionError, match="another process")
    with nullcontext() if refusals == 3 else outcome, atomic_write(tmp_path / "a"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["a"] * (refusals == 3)


def test_files_without_numbers_are_told_apart_by_their_names(tmp_path, monkeypatch):
    (a := tmp_path / "a").touch()
    (b := tmp_path / "b").touch()
    real = Path.stat
    monkeypatch.setattr(
        Path, "stat", lambda path, **given: os.stat_result((real(path, **given)[0], *[0] * 9))
    )
    refuse_overwriting([a], [b])
    with pytest.raises(ValueError, match="would overwrite the input"):
        refuse_overwriting([a], [tmp_path / ".." / tmp_path.name / "a"])
