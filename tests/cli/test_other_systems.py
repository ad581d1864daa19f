"""The commands keep the rules of Windows and macOS, as far as Linux can show that."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import sparseconv as sc
from sparseconv.io import files
from sparseconv.segmentation.model.file import read_tensors

AS_ON_WINDOWS = """
import os, sys, warnings
from pathlib import Path

def refuse_open_files(event, args):
    if event in ("os.rename", "os.remove"):
        held = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        held += Path("/proc/self/maps").read_text("utf-8").split()
        for name in args[: 2 if event == "os.rename" else 1]:
            # A lock's file is left to its library, and a scratch file has no name there either.
            if os.path.realpath(name) in held and not str(name).endswith(".lock"):
                if event == "os.rename" or not str(name).endswith(".partial"):
                    raise SystemExit(f"{event} of {name}, which is open")

from sparseconv.cli import main
sys.addaudithook(refuse_open_files)
warnings.filterwarnings("error", category=EncodingWarning, module="sparseconv")
for line in sys.argv[1:]:
    assert main(line.split()) == 0, line
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_no_open_file_is_replaced_and_no_encoding_is_assumed(tmp_path, write_street):
    cloud = sc.io.read(write_street(tmp_path / "data" / "東.laz"))
    few = sc.io.PointCloud(cloud.xyz, {"classification": cloud.attributes["classification"]})
    (tmp_path / "others").mkdir()
    for suffix in ("ply", "pcd", "csv", "npy", "npz"):
        sc.io.write(tmp_path / "others" / f"a.{suffix}", few)
    train = "train data --out run --classes 地面=2+11,other=5+6 --features height --epochs 2"
    lines = [
        *(f"{train} --voxel-size 2{more}" for more in ("", " --resume")),
        *["segment run data others --out out --no-context --units m"] * 2,
        *["evaluate run data --json a.json --html a.html"] * 2,
    ]
    where = {"PYTHONIOENCODING": "cp1252", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-X", "warn_default_encoding", "-c", AS_ON_WINDOWS, *lines],
        cwd=tmp_path,
        env=os.environ | where,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    assert rb"\u5730\u9762" in done.stdout
    assert len(list((tmp_path / "out").glob("[!.]*"))) == 6


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_outputs_whose_names_differ_only_in_case_are_refused(
    tmp_path, monkeypatch, refusal, trained, write_street, system
):
    scans = write_street(tmp_path / "a" / "Tile.laz"), write_street(tmp_path / "b" / "tile.laz")
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform=system))
    line = refusal("segment", trained.run, *scans, "--out", tmp_path / "out", "--overwrite")
    assert "would both be written" in line


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_checkpoint_that_was_read_is_not_mapped(trained):
    tensors, _ = read_tensors(path := trained.run / "checkpoint")
    assert tensors
    assert str(path) not in Path("/proc/self/maps").read_text("utf-8")
