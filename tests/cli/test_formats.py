import json

import laspy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sparseconv.io import PointCloud, read, write
from sparseconv.segmentation import load


@pytest.fixture(scope="module")
def street(trained):
    las = laspy.read(trained.data / "a.laz")
    return las.xyz.astype(np.float32).astype(np.float64), np.array(las.classification)


@pytest.mark.parametrize("memory", [2, 0.0008], ids=["whole", "in pieces"])
def test_every_format_comes_out_as_itself_or_as_ply(tmp_path, cli, trained, street, memory):
    xyz, folder = np.vstack([street[0][:9], [np.nan, 0, 0], street[0][9:]]), tmp_path / "in"
    folder.mkdir()
    names = {f"a.{suffix}": f"a.{suffix}" for suffix in ("ply", "pcd", "xyz", "csv", "npy", "npz")}
    order = np.arange(len(xyz), dtype=np.float32)
    for name in names:
        write(
            folder / name,
            PointCloud(xyz, {"order": order, "Classification": np.ones(len(xyz), "u1")}),
        )
    np.c_[xyz, order].astype("<f4").tofile(folder / "b.bin")
    np.savetxt(folder / "c.pts", np.c_[xyz, order], header=str(len(xyz)), comments="")
    np.savetxt(folder / "d.off", xyz, header=f"OFF\n{len(xyz)} 0 0", comments="")
    fields = dict(
        zip(["cartesianX", "cartesianY", "cartesianZ"], np.nan_to_num(xyz).T.copy(), strict=True)
    )
    with pytest.importorskip("pye57").E57(str(folder / "e.e57"), "w") as file:
        file.write_scan_raw(fields | {"cartesianInvalidState": np.int8(order == 9)})
    names |= {"b.bin": "b.ply", "c.pts": "c.ply", "d.off": "d.ply", "e.e57": "e.ply"}
    cli("segment", trained.run, folder, "--out", tmp_path / "out", "--memory", memory)

    labels, confidence = load(trained.run).predict(street[0])
    assert {path.name for path in (tmp_path / "out").glob("[!.]*")} == set(names.values())
    for source, target in names.items():
        before, after = read(folder / source), read(tmp_path / "out" / target)
        field = "Classification" if source == target else "classification"
        assert_array_equal(after.xyz, before.xyz)
        assert_array_equal(after.attributes.pop(field), np.insert(labels, 9, -1))
        assert_allclose(after.attributes.pop("confidence"), np.insert(confidence, 9, 0), atol=1e-5)
        assert after.attributes.keys() == before.attributes.keys() - {field}
        for name, values in after.attributes.items():
            assert_array_equal(values, before.attributes[name])


def test_labels_and_features_are_found_under_other_names(tmp_path, cli, refusal, street):
    xyz, codes = street
    (tmp_path / "data").mkdir()
    codes, shade = np.where(codes == 6, 0, 7), np.arange(len(xyz)) % 200
    holed = np.vstack([[np.nan] * 3, xyz[1:]])
    write(tmp_path / "data/a.ply", PointCloud(holed, {"label": codes, "scalar_Intensity": shade}))
    np.savetxt(tmp_path / "data/b.xyz", np.c_[codes, xyz, shade])
    flags = ["--out", tmp_path / "run", "--minutes", 1e-6]
    flags += ["--features", "intensity", "--units", "m"]
    assert "--columns" in refusal("train", tmp_path / "data", *flags)
    columns = ["--columns", "class,x,y,z,remission"]
    output = cli("train", tmp_path / "data", *flags, *columns, "--model", "MinkUNetTiny").out
    assert f"class_0 {2 * np.sum(codes == 0) - (codes[0] == 0):,}," in output
    cli("evaluate", tmp_path / "run", tmp_path / "data", *columns, "--json", tmp_path / "s.json")
    assert list(json.loads((tmp_path / "s.json").read_text())["iou"]) == ["class_0", "class_7"]


def test_a_chosen_label_field_replaces_no_other(tmp_path, cli, trained, street):
    write(tmp_path / "a.npz", PointCloud(street[0], {"class": street[1]}))
    flags = ["--out", tmp_path / "o", "--label-field", "label"]
    cli("segment", trained.run, tmp_path / "a.npz", *flags)
    with np.load(tmp_path / "o/a.npz") as arrays:
        assert list(arrays) == ["xyz", "class", "label", "confidence"]
        assert_array_equal(arrays["class"], street[1])


def test_formats_that_become_one_ply_collide(tmp_path, refusal, trained):
    for name in ("a.ply", "a.e57"):
        (tmp_path / name).touch()
    assert "both be written" in refusal("segment", trained.run, tmp_path, "--out", tmp_path / "o")
