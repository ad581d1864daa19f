"""Each format loads its own library, and only when it is used."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sparseconv as sc
from sparseconv.cli import _info, main
from sparseconv.io import libraries
from sparseconv.io.errors import MissingExtraError

WITHOUT_LIBRARIES = """
import sys
sys.modules.update(dict.fromkeys("charset_normalizer laspy lazrs lzf pye57 pyproj".split()))
import sparseconv as sc, sparseconv.cli, sparseconv.datasets, sparseconv.segmentation
for suffix in (".ply", ".pcd", ".npy", ".npz"):
    sc.io.write(sys.argv[1] + "/b" + suffix, sc.io.PointCloud([[1.5, 2, 3]]))
    assert sc.io.read(sys.argv[1] + "/b" + suffix).xyz.tolist() == [[1.5, 2, 3]]
for name in sys.argv[2:]:
    try:
        sc.datasets.LabelledFiles(sys.argv[1] + "/" + name)[0]
    except ImportError as error:
        print(error)
"""
ONLY_E57_MISSING = """
import sys
sys.modules.update(dict.fromkeys(["pye57", "pyquaternion", "lzf"]))
import sparseconv as sc
from sparseconv.cli import main
scene, data = sc.datasets.StreetScenes(1)[0], sys.argv[1] + "/data"
cloud = sc.io.PointCloud(scene.xyz[::40], {"classification": scene.codes[::40]})
for suffix in (".las", ".laz", ".ply", ".csv"):
    sc.io.write(f"{data}/{suffix[1:]}{suffix}", cloud)
run, out = sys.argv[1] + "/run", sys.argv[1] + "/out"
assert main(["train", data + "/laz.laz", "--epochs", "1", "--out", run]) == 0
sys.exit(main(["segment", run, data, "--out", out]))
"""


def python(script, *words):
    command = [sys.executable, "-c", script, *map(str, words)]
    return subprocess.check_output(command, text=True, cwd=Path(sc.__file__).parents[1])


def test_a_missing_library_stops_only_its_format_and_names_the_command(tmp_path):
    ply = "ply\nformat ascii 1.0\ncomment crs EPSG:2154\nelement vertex 1\n"
    ply += "".join(f"property float {name}\n" for name in ("x", "y", "z", "label"))
    pcd = "FIELDS x y z\nPOINTS 1\nDATA binary_compressed\n\r\0\0\0\x0c\0\0\0" + "\x0b" * 13
    files = {
        "a.las": ("LASF", '"laspy[lazrs]"'),
        "a.laz": ("LASF", '"laspy[lazrs]"'),
        "a.e57": ("ASTM-E57", "pye57"),
        "a.csv": ("1,2,3", "charset-normalizer"),
        "a.pcd": (pcd, "python-neo-lzf"),
        "a.ply": (ply + "end_header\n1 2 3 4\n", "pyproj"),
    }
    for name, (text, _) in files.items():
        (tmp_path / name).write_bytes(text.encode())
    messages = python(WITHOUT_LIBRARIES, tmp_path, *files).splitlines()
    commands = [message.partition("is not installed; run: ")[2] for message in messages]
    assert commands == [f"pip install {package}" for _, package in files.values()]


def test_the_main_job_runs_without_the_libraries_that_lack_wheels(tmp_path):
    (tmp_path / "data").mkdir()
    python(ONLY_E57_MISSING, tmp_path)
    for scan in (tmp_path / "data").iterdir():
        confidence = sc.io.read(tmp_path / "out" / scan.name).attributes["confidence"]
        assert len(confidence) == len(sc.io.read(scan))
        assert np.any(confidence > 0)


def test_a_library_that_does_not_load_gets_its_cause(monkeypatch):
    def broken(name):
        raise ImportError("libxerces-c.so: cannot open shared object file")

    monkeypatch.setattr(libraries, "import_module", broken)
    with pytest.raises(MissingExtraError, match=r"libxerces.*pip install --force-reinstall pye57"):
        libraries.require("pye57")


def test_info_lists_a_library_that_is_not_installed(monkeypatch, capsys):
    def version(name):
        return importlib.metadata.version("no such package" if name == "pye57" else name)

    monkeypatch.setattr(_info, "version", version)
    assert main(["info"]) == 0
    assert "not installed (pip install pye57)" in capsys.readouterr().out
