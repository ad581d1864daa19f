import sys

import numpy as np
import pytest
from PIL import Image

from sparseconv.io import PointCloud, write


@pytest.fixture
def scan(tmp_path, monkeypatch):
    """A flat square, a quarter of it labelled wrongly, with a point that is lost and one astray."""
    monkeypatch.setitem(sys.modules, "open3d", None)
    xyz = np.c_[np.mgrid[:200, :200].reshape(2, -1).T + 6e6, np.zeros(40000)]
    truth = np.where(xyz[:, 1] < 6e6 + 100, 3, 4)
    labels = np.where(xyz[:, 0] < 6e6 + 50, 6, 3)
    xyz[0], xyz[1, 0] = np.nan, 6.1e6
    write(tmp_path / "a.ply", PointCloud(xyz, {"classification": labels, "truth": truth}))
    write(tmp_path / "truth.npz", PointCloud(xyz[::-1], {"label": truth[::-1]}))
    return tmp_path / "a.ply"


def red_share(path):
    """Of the coloured pixels. The square is flat, so shares of it are shares of the picture."""
    red, green, blue = np.asarray(Image.open(path), int)[64:-84].transpose(2, 0, 1)
    reddish, greenish = red - green > 30, (green - red > 6) & (green - blue > 6)
    assert (reddish | greenish).mean() > 0.15
    return reddish.sum() / (reddish | greenish).sum()


def test_a_picture_by_label(tmp_path, cli, scan):
    output = cli("view", scan, "--png", tmp_path / "new/a.png").out
    assert "building  25.0%" in output
    assert red_share(tmp_path / "new/a.png") == pytest.approx(0.25, abs=0.04)


def test_a_picture_by_error(tmp_path, cli, scan):
    png = ["--png", tmp_path / "a.png"]
    assert "wrong  62.5%" in cli("view", scan, *png, "--truth-field", "truth").out
    flags = ["--truth", tmp_path / "truth.npz", "--classes", "plant=3+4,roof=6"]
    assert "wrong  25.0%" in cli("view", scan, *png, *flags).out
    assert red_share(tmp_path / "a.png") == pytest.approx(0.25, abs=0.04)


def test_a_single_point_without_labels(tmp_path, cli):
    (tmp_path / "a.xyz").write_text("1 2 3")
    assert "z = 3.00" in cli("view", tmp_path / "a.xyz", "--png", tmp_path / "a.png").out


def test_refusals(tmp_path, refusal, scan):
    png = ["--png", tmp_path / "a.png"]
    assert "pip install open3d (--png works" in refusal("view", scan)
    assert "overwrite the input" in refusal("view", scan, "--png", scan)
    assert "no label field 'kind'" in refusal("view", scan, *png, "--label-field", "kind")
    write(tmp_path / "other.ply", PointCloud(np.zeros((39999, 3)), {"label": np.ones(39999)}))
    assert "not have the points" in refusal("view", scan, *png, "--truth", tmp_path / "other.ply")
    assert "no field 'confidence'" in refusal("view", scan, *png, "--confidence")
    assert "the scan has x 6000000 to" in refusal("view", scan, *png, "--section", "-5,0,5,0")
    assert "lie apart" in refusal("view", scan, *png, "--section", "1,1,1,1")
    assert "four numbers" in refusal("view", scan, *png, "--section", "1,1,nan,2")
    assert not (tmp_path / "a.png").exists()


def reddish(path):
    """A mask of the picture's red pixels, and one of all that show a point."""
    red, green, blue = np.asarray(Image.open(path), int)[64:-118].transpose(2, 0, 1)
    return red - green > 30, np.maximum(abs(red - green), abs(green - blue)) > 8


@pytest.mark.parametrize("up", ["z", "y"])
def test_plans_and_sections_put_things_where_they_are(tmp_path, cli, up):
    """A field 100 by 50 with a roof 20 square and 10 high in its north-eastern corner."""
    x, y = np.mgrid[0:100:0.25, 0:50:0.25].reshape(2, -1)
    roof = (x > 80) & (y > 30)
    xyz = np.c_[x, y, 10 * roof] if up == "z" else np.c_[y, 10 * roof, x]
    write(tmp_path / "a.ply", PointCloud(xyz, {"classification": np.where(roof, 6, 3)}))
    view = ["view", tmp_path / "a.ply", "--png", tmp_path / "a.png", "--up", up]

    def roof_box():
        red, drawn = reddish(tmp_path / "a.png")
        corner, width = np.argwhere(drawn).min(axis=0), np.ptp(np.argwhere(drawn)[:, 1])
        return (np.quantile(np.argwhere(red), [0, 1], axis=0) - corner).ravel() * 100 / width

    cli(*view, "--plan")
    assert roof_box() == pytest.approx([0, 80, 20, 100], abs=1)
    westwards = "100,40,0,40" if up == "z" else "40,100,40,0"
    assert "building  19." in cli(*view, "--section", westwards, "--thickness", 1).out
    assert roof_box() == pytest.approx([0, 0, 0, 20], abs=1.5)
    assert "building" not in cli(*view, "--section").out


def test_a_picture_by_confidence(tmp_path, cli):
    xy = np.mgrid[:200, :200].reshape(2, -1).T
    confidence = np.where(xy[:, 0] < 50, 0.4, 0.99).astype(np.float32)
    confidence[-400:] = 0
    write(tmp_path / "a.ply", PointCloud(np.c_[xy, 0 * xy[:, 0]], {"confidence": confidence}))
    out = cli("view", tmp_path / "a.ply", "--confidence", "--plan", "--png", tmp_path / "a.png").out
    assert out.splitlines()[:5:3] == ["0 to 0.5  25.0%", "0.9 to 1  74.0%"]
    assert "none  1.0%" in out
    red, drawn = reddish(tmp_path / "a.png")
    assert red.sum() / drawn.sum() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(("ahead", "flags"), [(1, []), (-1, []), (1, ["--up", "none"])])
def test_a_depth_frame_is_drawn_as_its_camera_saw_it(tmp_path, cli, ahead, flags):
    """A sloping table, with a box before its upper left quarter."""
    rays = np.c_[(np.mgrid[:160, :120].reshape(2, -1).T - [80, 60]) / 140, np.ones(160 * 120)]
    box = (rays[:, 0] < -0.2) & (rays[:, 1] < -0.2)
    xyz = rays / (1 + rays[:, 1:2]) * np.where(box, 0.8, 1)[:, None] * [1, ahead, ahead]
    write(tmp_path / "a.ply", PointCloud(xyz, {"classification": np.where(box, 6, 3)}))
    cli("view", tmp_path / "a.ply", "--png", tmp_path / "a.png", *flags)
    red, drawn = reddish(tmp_path / "a.png")
    assert (np.argwhere(red).mean(axis=0) < 0.8 * np.argwhere(drawn).mean(axis=0)).all()
