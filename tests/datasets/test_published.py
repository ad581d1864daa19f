"""The published layouts, on miniature copies that are written without the library."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sparseconv.cli import main
from sparseconv.datasets import S3DIS, LabelledFiles, ModelNet40, ScanNet, SemanticKITTI

XYZ = np.random.default_rng(0).uniform(0, 4, (60, 3)).astype(np.float32)
MOVED = XYZ + 1  # for training, which would leave out a copy of a validation scan


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)


def names(dataset, root):
    return [path.relative_to(root).as_posix() for path in dataset.paths]


def kitti(root):
    for number in ("00", "08", "10", "11"):
        folder = root / "dataset/sequences" / number
        xyz = XYZ if number == "08" else MOVED
        put(folder / "velodyne/000000.bin", np.c_[xyz, XYZ[:, 0] / 4].tobytes())
        if number != "11":
            labels = np.resize([252 + (7 << 16), 60, 52] if number == "08" else [10, 70], 60)
            put(folder / "labels/000000.label", labels.astype("<u4").tobytes())
    return root


def scannet(root):
    for folder, scene in [("scans", "0000_00"), ("scans", "0011_00"), ("scans_test", "0707_00")]:
        stem = f"{folder}/scene{scene}/scene{scene}_vh_clean_2"
        header = "ply\nformat ascii 1.0\nelement vertex 60\n"
        header += "".join(f"property float {axis}\n" for axis in "xyz") + "property uchar red\n"
        rows = [" ".join(map(str, point)) for point in (MOVED if scene == "0000_00" else XYZ)]
        put(root / f"{stem}.ply", header + "end_header\n" + "".join(f"{r} 9\n" for r in rows))
        if folder == "scans":
            codes = np.resize([39, 13, 1] if scene == "0011_00" else [2, 5], 60)
            body = "".join(f"{row} 77 {code}\n" for row, code in zip(rows, codes, strict=True))
            put(root / f"{stem}.labels.ply", f"{header}property ushort label\nend_header\n{body}")
    put(root / "scannetv2_train.txt", "scene0000_00\r\n")
    put(root / "Tasks/Benchmark/scannetv2_val.txt", "scene0011_00\n")
    return root


def s3dis(root):
    rooms = {"Area_1/office_1": ["chair_1", "floor_1"], "Area_5/hallway_6": ["stairs_1", "wall_3"]}
    for room, objects in rooms.items():
        put(root / room / f"{room[7:]}.txt", "not read")
        xyz = MOVED if "office" in room else XYZ
        for name, part in zip(objects, np.split(xyz, 2), strict=True):
            put(
                root / room / f"Annotations/{name}.txt",
                "".join(f"{x} {y} {z} 1 185 187\n" for x, y, z in part),
            )
    return root


def test_semantic_kitti(tmp_path):
    sequences = kitti(tmp_path) / "dataset/sequences"
    for split, expected in {"train": ["00", "10"], "val": ["08"], "test": ["11"]}.items():
        assert [name[:2] for name in names(SemanticKITTI(tmp_path, split), sequences)] == expected
    (scene,) = SemanticKITTI(sequences, "val")
    assert_array_equal(scene.xyz, XYZ)
    assert list(scene.attributes) == ["remission"]
    assert SemanticKITTI.classes.indices(scene.codes[:3]).tolist() == [0, 8, -1]
    assert_array_equal(LabelledFiles(sequences / "08")[0].codes, scene.codes)
    assert set(SemanticKITTI(tmp_path, "test")[0].codes) == {-1}

    put(sequences / "00/labels/000000.label", bytes(8))
    (sequences / "10/labels/000000.label").unlink()
    for index, cause in enumerate(["8 bytes, but 60 labels take 240", "are missing"]):
        with pytest.raises(ValueError, match=cause):
            SemanticKITTI(tmp_path)[index]


def test_scannet_takes_colours_from_the_mesh_and_not_from_the_labels(tmp_path):
    (scene,) = ScanNet(scannet(tmp_path) / "scans", "val")
    assert "scene0011_00" in scene.name
    assert {name: set(values) for name, values in scene.attributes.items()} == {"red": {9}}
    assert ScanNet.classes.indices(scene.codes[:3]).tolist() == [19, -1, 0]
    assert set(ScanNet(tmp_path, "test")[0].codes) == {-1}
    (tmp_path / "scannetv2_train.txt").unlink()
    with pytest.raises(ValueError, match=r"copy scannetv2_train\.txt here"):
        ScanNet(tmp_path)
    assert len(ScanNet(tmp_path, "all")) == 2


def test_s3dis_and_the_faults_of_its_archive(tmp_path, caplog):
    assert names(S3DIS(s3dis(tmp_path)), tmp_path) == ["Area_1/office_1"]
    assert names(S3DIS(tmp_path, test_area=1), tmp_path) == ["Area_5/hallway_6"]
    wall = tmp_path / "Area_5/hallway_6/Annotations/wall_3.txt"
    put(wall.with_stem("wall_3 (1)"), wall.read_bytes())
    put(
        wall,
        b"\n19.3 -9.1\x100 1.7 1 2 3\n" + wall.read_bytes().replace(b"185 187", b"185\x00187", 1),
    )
    (scene,) = S3DIS(tmp_path, "test")
    assert "left out one damaged line" in caplog.text
    assert_allclose(scene.xyz, XYZ, rtol=1e-6)
    assert scene.codes.tolist() == [12] * 30 + [2] * 30
    assert set(scene.attributes["blue"]) == {187}
    put(wall, "1 2 3 4 5 6\n1 2 3")
    with pytest.raises(ValueError, match=r"wall_3\.txt: .*cut off"):
        S3DIS(tmp_path, "test")[0]


def test_modelnet_spreads_points_by_area(tmp_path):
    # Two rectangles, of areas 4 at z = 0 and 1 at z = 1, in a box whose diagonal is 3 long.
    corners = "0 0 0\n2 0 0\n2 2 0\n0 2 0\n0 0 1\n1 0 1\n1 1 1\n0 1 1\n"
    for name in ("xbox/train/xbox_0001.off", "bed/test/bed_0516.off", "bed/test/._bed_0516.off"):
        put(tmp_path / name, f"OFF8 2 0\n{corners}4 0 1 2 3\n4 7 6 5 4\n")
    (shape,) = ModelNet40(tmp_path, points=4000)
    x, _, z = (1.5 * shape.xyz + [1, 1, 0.5]).T
    top = z > 0.5
    assert_allclose(z, top, atol=1e-12)
    assert_allclose([top.mean(), x[top].mean(), x[~top].var()], [0.2, 0.5, 1 / 3], atol=0.03)
    assert_array_equal(shape.attributes["nz"], np.where(top, -1, 1))
    assert (set(shape.codes), set(ModelNet40(tmp_path, "test")[0].codes)) == ({39}, {2})
    assert_array_equal(shape.xyz, ModelNet40(tmp_path, "all", points=4000)[1].xyz)
    assert not np.array_equal(shape.xyz, ModelNet40(tmp_path, points=4000, seed=1)[0].xyz)
    assert main(["train", str(tmp_path), "--out", str(tmp_path / "run")]) == 1


def test_a_wrong_root_or_split_is_refused(tmp_path):
    with pytest.raises(ValueError, match="expected ScanNet, with its scenes in scans/"):
        ScanNet(s3dis(tmp_path))
    with pytest.raises(ValueError, match="splits train, val, test, all, got 'dev'"):
        S3DIS(tmp_path, "dev")
    with pytest.raises(ValueError, match="no scene here is in the val split"):
        S3DIS(tmp_path / "Area_1", "val")


@pytest.mark.parametrize(
    ("layout", "trained", "scored"),
    [
        (kitti, ["car", "vegetation"], ["car", "road"]),
        (scannet, ["floor", "chair"], ["wall", "otherfurniture"]),
        (s3dis, ["floor", "chair"], ["wall", "clutter"]),
    ],
)
def test_the_commands_take_the_standard_classes_and_splits(tmp_path, layout, trained, scored):
    root, run, scores = str(layout(tmp_path / "data")), str(tmp_path / "run"), tmp_path / "s.json"
    flags = ["--minutes", "1e-6", "--model", "MinkUNetTiny", "--val", root]
    assert main(["train", root, "--out", run, *flags]) == 0
    (report,) = json.loads((tmp_path / "run/log.json").read_text())
    assert list(report["validation"]["iou"]) == scored
    for split, classes in [([], scored), (["--split", "train"], trained)]:
        assert main(["evaluate", run, root, "--json", str(scores), *split]) == 0
        assert list(json.loads(scores.read_text())["iou"]) == classes
