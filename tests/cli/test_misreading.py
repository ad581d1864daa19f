"""Scans as they really come get the labels of a clean one, or a refusal that names the cure."""

import json
from pathlib import Path

import numpy as np
import pyproj
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sparseconv.cli import main
from sparseconv.datasets import StreetScenes
from sparseconv.io import PointCloud, read, write
from sparseconv.segmentation import label_scans, load
from sparseconv.segmentation.labelling.dense_tile import DenseTile
from sparseconv.segmentation.model.classifier import Classifier

STORED = Path(__file__).parents[1] / "segmentation/data"
CLASSES = "flat=2+11,building=6,vegetation=5"
QUICK = ["--minutes", 1e-6, "--device", "cpu"]


def street(seed, length=40):
    scene = StreetScenes(1, seed=seed, length=length, density=2)[0]
    later = np.uint8(1 + (scene.codes == 5))
    intensity = 1 + np.uint16(
        scene.attributes["intensity"] / scene.attributes["intensity"].max() * 4000
    )
    fields = {
        "intensity": intensity,
        "return_number": np.ones_like(later),
        "number_of_returns": later,
    }
    return scene.xyz.round(2) + 0.003, fields, np.where(scene.codes > 31, 1, scene.codes)


XYZ, FIELDS, CODES = street(4)
LABELLED = FIELDS | {"classification": CODES}


def saved(path, xyz=XYZ, fields=LABELLED):
    path.parent.mkdir(parents=True, exist_ok=True)
    write(path, PointCloud(xyz, fields))
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A model with the default features: height, returns and brightness."""
    folder = tmp_path_factory.mktemp("default")
    xyz, fields, codes = street(5)
    scan = saved(folder / "a.laz", xyz, fields | {"classification": codes})
    flags = ["--classes", CLASSES, "--epochs", "5", "--batch-size", "2", "--units", "m"]
    assert main(["train", str(scan), "--out", str(folder / "run"), *flags]) == 0
    assert load(folder / "run").features == ("height", "returns", "brightness")
    return folder / "run"


@pytest.fixture(scope="module")
def clean(run):
    return load(run).predict(XYZ, FIELDS)[1]


@pytest.fixture
def confidence(tmp_path, cli, run):
    def segment(scan, *flags, model=run):
        cli("segment", model, scan, "--out", tmp_path / "out", "--overwrite", *flags)
        return read(next((tmp_path / "out").glob(f"{scan.stem}.*"))).attributes["confidence"]

    return segment


@pytest.fixture
def refused(tmp_path, cli, capsys, run):
    """The errors of every command that gives a scan to a model, which must all fail."""

    def errors(scan):
        good, out = saved(tmp_path / "good.laz"), ["--out", tmp_path / "refused"]
        lines = []
        for command in [
            ["segment", run, scan, *out],
            ["evaluate", run, scan],
            ["train", good, "--val", scan, "--classes", CLASSES, *out, *QUICK],
            ["train", scan, "--init", run, *out, *QUICK],
        ]:
            assert main(list(map(str, command))) == 1, command
            lines.append(capsys.readouterr().err.splitlines()[-1])
        assert not (tmp_path / "refused").exists()
        assert all(f"{scan.name}: " in line for line in lines)
        return lines

    return errors


def with_noise(mark, value):
    """The street, and after it echoes from far below and above."""
    rng = np.random.default_rng(0)
    rows = np.r_[: len(XYZ), rng.choice(len(XYZ), 400)]
    xyz, fields = XYZ[rows], {name: values[rows] for name, values in LABELLED.items()}
    xyz[len(XYZ) :, 2] += rng.choice([-12, -4, 40], 400)
    fields["intensity"][len(XYZ) :] = 60000
    fields.setdefault(mark, np.zeros(len(rows), np.uint8))[len(XYZ) :] = value
    return xyz, fields


NOISE = [("classification", 7), ("classification", 18), ("withheld", 1)]


@pytest.mark.parametrize(("mark", "value"), NOISE)
def test_noise_changes_no_label(tmp_path, run, clean, confidence, mark, value):
    xyz, fields = with_noise(mark, value)
    labels, predicted = load(run).predict(xyz, fields)
    assert_array_equal(labels[len(XYZ) :], fields["classification"][len(XYZ) :])
    whole = confidence(saved(tmp_path / "a.laz", xyz, fields))
    streamed = confidence(saved(tmp_path / "b.ply", xyz, fields), "--memory", 1e-4)
    for values in (predicted, whole, streamed):
        assert_allclose(values, np.r_[clean, np.zeros(400)], atol=1e-3)


@pytest.mark.parametrize(("mark", "value"), NOISE[1:])
def test_noise_changes_no_score_and_no_weight(tmp_path, cli, run, mark, value):
    def outcome(scan):
        out = scan.with_suffix("")
        cli("train", scan, "--out", out, "--classes", CLASSES, *QUICK)
        cli("evaluate", run, scan, "--json", out / "scores.json")
        loss = json.loads((out / "log.json").read_text())[0]["loss"]
        return loss, json.loads((out / "scores.json").read_text())["miou"]

    noisy = saved(tmp_path / "noisy.ply", *with_noise(mark, value))
    assert outcome(noisy) == outcome(saved(tmp_path / "clean.ply"))


def test_the_noise_of_an_adjacent_file_changes_no_label(tmp_path, run, clean):
    xyz, fields = with_noise("classification", 7)
    east = xyz[:, 0] > np.median(XYZ[:, 0])
    for name, rows in [("east.laz", east), ("west.laz", ~east)]:
        saved(tmp_path / "in" / name, xyz[rows], {k: v[rows] for k, v in fields.items()})
    label_scans(load(run), tmp_path / "in", tmp_path / "out")
    expected = np.r_[clean, np.zeros(400)][east]
    assert_allclose(read(tmp_path / "out/east.laz").attributes["confidence"], expected, atol=1e-3)


def test_kept_codes_that_are_not_noise_are_still_seen(tmp_path, clean, confidence):
    kept = confidence(saved(tmp_path / "a.laz"), "--keep", "2,11")
    assert_allclose(kept, np.where(np.isin(CODES, [2, 11]), 0, clean), atol=1e-3)


@pytest.mark.parametrize("code", [7, 18])
def test_a_class_may_have_a_code_of_noise(tmp_path, cli, confidence, code):
    scan = saved(tmp_path / "a.las", XYZ, {"classification": np.where(CODES == 6, code, 1)})
    flags = ["--classes", f"other=1,building={code}", "--out", tmp_path / "run", *QUICK]
    assert f"building {np.sum(CODES == 6):,}" in cli("train", scan, *flags).out
    assert confidence(scan, model=tmp_path / "run").min() > 0
    assert load(tmp_path / "run").predict(read(scan))[1].min() > 0


@pytest.mark.parametrize(("unit", "size"), [("ft", 0.3048), ("cm", 0.01), ("mm", 0.001)])
def test_units_that_no_header_gives_are_asked_for(
    tmp_path, run, clean, confidence, refused, unit, size
):
    scan = saved(tmp_path / "a.ply", XYZ / size)
    assert all("give --units" in line for line in refused(scan))
    with pytest.raises(ValueError, match="units= in Python"):
        load(run).predict(read(scan))
    assert_allclose(confidence(scan, "--units", unit), clean, atol=1e-3)
    assert_allclose(load(run).predict(read(scan), units=unit)[1], clean, atol=1e-3)


def test_units_that_a_header_gives_are_used(tmp_path, run, clean, confidence):
    header = ",".join(["X (mm)", "Y (mm)", "Z (mm)", *FIELDS])
    table = np.column_stack([XYZ * 1000, *FIELDS.values()])
    np.savetxt(scan := tmp_path / "a.csv", table, "%.0f", ",", header=header, comments="")
    assert_allclose(confidence(scan), clean, atol=1e-3)
    assert_allclose(load(run).predict(read(scan))[1], clean, atol=1e-3)


def test_training_refuses_millimetres_mixed_units_and_a_scan_on_its_side(tmp_path, capsys):
    metres, feet = saved(tmp_path / "m.ply"), saved(tmp_path / "ft.ply", XYZ / 0.3048)
    flat = XYZ * [1, 1, 0.5]
    for scans, cure in [
        ([metres, feet], "--units"),
        ([saved(tmp_path / "mm.ply", XYZ * 1000)], "--units"),
        ([saved(tmp_path / "side.ply", flat[:, [1, 2, 0]])], "--up y"),
    ]:
        assert main(list(map(str, ["train", *scans, "--out", tmp_path / "run", *QUICK]))) == 1
        line = capsys.readouterr().err.splitlines()[-1]
        assert f"{scans[-1].name}: " in line
        assert cure in line


@pytest.mark.parametrize("version", [1, 2])
def test_older_models_give_their_labels_and_refuse_other_units(tmp_path, version):
    fields = dict(np.load(STORED / "format_1.npz"))
    xyz, *_ = (fields.pop(name) for name in ("xyz", "labels", "confidence"))
    segmenter = load(STORED / f"format_{version}.safetensors")
    (output,) = label_scans(
        segmenter, saved(tmp_path / "m.ply", xyz, fields), tmp_path / "out"
    ).values()
    with np.load(STORED / f"format_{version}.npz") as recorded:
        assert np.mean(read(output).attributes["classification"] == recorded["labels"]) > 0.999
    for size in (0.3048, 0.001):
        with pytest.raises(ValueError, match="give --units"):
            label_scans(segmenter, saved(tmp_path / "b.ply", xyz / size, fields), tmp_path / "out")


def test_geocentric_coordinates_are_refused(tmp_path, refused):
    to_earth = pyproj.Transformer.from_crs(pyproj.CRS(32633).to_3d(), 4978)
    xyz = np.stack(to_earth.transform(*(XYZ + np.array([5e5, 5e6, 0])).T), axis=1)
    assert all("geocentric" in line for line in refused(saved(tmp_path / "a.pcd", xyz)))


def test_metres_are_assumed_once_for_a_run(tmp_path, cli, run):
    for index in range(2):
        saved(tmp_path / f"data/{index}.ply", XYZ + index)
    data, val = tmp_path / "data", saved(tmp_path / "val.ply", XYZ + 5)
    for command in [
        ["segment", run, data, "--out", tmp_path / "out"],
        ["evaluate", run, data],
        ["train", data, "--val", val, "--out", tmp_path / "run", *QUICK],
    ]:
        assert cli(*command).err.count("assuming metres") == 1


X, Y, Z = XYZ.T
TURNED = {"y": (Y, Z, X), "x": (Z, X, Y), "-y": (-Y, -Z, X), "-z": (X, -Y, -Z)}


@pytest.mark.parametrize("up", TURNED)
def test_a_scan_that_is_not_upright_is_refused_until_its_axis_is_given(
    tmp_path, run, clean, confidence, refused, up
):
    scan = saved(tmp_path / "a.ply", np.stack(TURNED[up], axis=1))
    assert all(f"give --up {up}," in line for line in refused(scan))
    assert_allclose(confidence(scan, "--up", up), clean, atol=1e-3)
    assert_array_equal(read(tmp_path / "out/a.ply").xyz, read(scan).xyz)


@pytest.mark.parametrize("version", [1, 2])
def test_older_models_refuse_a_scan_on_its_side(version):
    segmenter = load(STORED / f"format_{version}.safetensors")
    segmenter = segmenter.without(*{"color", "user_data"}.intersection(segmenter.features))
    cloud = PointCloud(np.stack(TURNED["y"], axis=1), FIELDS)
    with pytest.raises(ValueError, match="give --up y"):
        segmenter.predict(cloud, units="m")
    expected, _ = segmenter.predict(XYZ, FIELDS)
    assert_array_equal(segmenter.predict(cloud, units="m", up="y")[0], expected)


def test_a_model_remembers_which_way_was_up(tmp_path, cli, refusal, confidence):
    upright, side = saved(tmp_path / "z.ply"), saved(tmp_path / "y.ply", np.stack(TURNED["y"], 1))
    for scan, up in [(upright, "z"), (side, "y"), (side, "none")]:
        cli("train", scan, "--up", up, "--out", tmp_path / up, *QUICK)
    assert_array_equal(
        confidence(side, model=tmp_path / "y"), confidence(upright, model=tmp_path / "z")
    )
    assert "give --up z" in refusal("evaluate", tmp_path / "y", upright, "--units", "m")
    assert "height" not in load(tmp_path / "none").features
    assert "does not suit" in refusal(
        "evaluate", tmp_path / "z", side, "--up", "none", "--units", "m"
    )


def test_a_narrow_strip_of_an_upright_scan_is_not_refused(run):
    for axis in (0, 1):
        rows = np.abs(XYZ[:, axis] - np.median(XYZ[:, axis])) < 1.5
        cloud = PointCloud(XYZ[rows], {name: values[rows] for name, values in FIELDS.items()})
        assert load(run).predict(cloud)[1].min() > 0


LINEAR = FIELDS["intensity"].astype(float)
SCALES = [
    ("signed12", LINEAR - 2048),
    ("signed16", LINEAR - 32768),
    ("db", 10 * np.log10(LINEAR / 5000)),
    ("db", 10 * np.log10(LINEAR * 100)),
]


@pytest.mark.parametrize(("scale", "values"), SCALES)
def test_an_unusual_scale_of_intensities_is_asked_for(
    tmp_path, run, refusal, clean, confidence, scale, values
):
    scan = saved(tmp_path / "a.ply", XYZ, LABELLED | {"intensity": values})
    flags = ["--units", "m", "--out", tmp_path / "o"]
    assert "give --intensity" in refusal("segment", run, scan, *flags)
    assert "give --intensity" in refusal("evaluate", run, scan, *flags[:2])
    if values.min() < 0:
        assert "give --intensity" in refusal("train", scan, *flags)
    with pytest.raises(ValueError, match="intensity= in Python"):
        load(run).predict(XYZ, FIELDS | {"intensity": values})
    assert_allclose(confidence(scan, "--intensity", scale), clean, atol=1e-3)


def test_a_declared_scale_of_intensities_is_used(tmp_path, clean, confidence):
    fields = {name: values for name, values in FIELDS.items() if name != "intensity"}
    scan = saved(tmp_path / "a.csv", XYZ, fields | {"Reflectance (dB)": SCALES[2][1]})
    assert_allclose(confidence(scan), clean, atol=1e-3)


@pytest.mark.parametrize(
    ("feature", "change"),
    [
        ("brightness", {"intensity": 0}),
        ("brightness", {"intensity": 255}),
        ("returns", {"return_number": 0, "number_of_returns": 0}),
        ("returns", {"return_number": 0}),
    ],
)
def test_a_field_that_was_not_measured_is_refused(
    tmp_path, cli, run, confidence, refused, feature, change
):
    blank = {name: np.full(len(XYZ), value, np.uint8) for name, value in change.items()}
    scan = saved(tmp_path / "a.ply", XYZ + 1, LABELLED | blank)
    assert all(f"takes the feature {feature!r}" in line for line in refused(scan))
    lacking = {name: values for name, values in FIELDS.items() if name not in change}
    expected = load(run).without(feature).predict(XYZ + 1, lacking)[1]
    assert_allclose(confidence(scan, "--without", feature), expected, atol=1e-4)
    output = cli("train", scan, tmp_path / "good.laz", "--out", tmp_path / "run", *QUICK)
    assert f"a.ply: it has nothing for the feature {feature!r}" in output.err
    assert feature not in load(tmp_path / "run").features


WIDTH = np.ptp(XYZ[:, 0])


@pytest.mark.parametrize("shift", [(WIDTH + 0.1, 0, -9), (WIDTH + 8, 0, -1), (0.85 * WIDTH, 3, 0)])
def test_unrelated_scans_in_local_coordinates_are_labelled_alone(tmp_path, run, clean, shift):
    xyz, fields, _ = street(6)
    saved(tmp_path / "in/a.laz")
    saved(tmp_path / "in/b.ply", xyz + shift, fields)
    label_scans(load(run), tmp_path / "in", tmp_path / "out")
    assert_allclose(read(tmp_path / "out/a.laz").attributes["confidence"], clean, atol=1e-4)


@pytest.mark.parametrize(("origin", "gap"), [(0, 0), (0, -4), (5e6, 6)])
def test_tiles_that_continue_each_other_or_share_a_map_are_context(tmp_path, run, origin, gap):
    xyz, middle = XYZ + np.array([0, origin, 0]), np.median(X)
    for name, rows in [("a.ply", middle > X), ("b.ply", middle + gap <= X)]:
        saved(tmp_path / "in" / name, xyz[rows], {k: v[rows] for k, v in FIELDS.items()})
    label_scans(load(run), tmp_path / "in", tmp_path / "out")
    both = (middle > X) | (middle + gap <= X)
    expected = load(run).predict(xyz[both], {k: v[both] for k, v in FIELDS.items()})[1]
    labelled = read(tmp_path / "out/a.ply").attributes["confidence"]
    assert_allclose(labelled, expected[X[both] < middle], atol=1e-3)


@pytest.mark.parametrize("version", [1, 2])
def test_a_dense_scan_goes_through_in_parts_and_gets_the_same_labels(
    tmp_path, monkeypatch, version
):
    fields = dict(np.load(STORED / "format_1.npz"))
    xyz, *_ = (fields.pop(name) for name in ("xyz", "labels", "confidence"))
    rng = np.random.default_rng(0)
    rows = rng.choice(np.flatnonzero(np.abs(xyz - np.median(xyz, 0))[:, :2].max(1) < 8), 45_000)
    xyz, fields = (
        xyz[rows] + rng.normal(0, 0.05, (len(rows), 3)),
        {k: v[rows] for k, v in fields.items()},
    )
    segmenter, sizes = load(STORED / f"format_{version}.safetensors", "cpu"), []
    expected = segmenter.predict(xyz, fields)[1]

    features = DenseTile._features
    monkeypatch.delattr(Classifier, "classify")
    monkeypatch.setattr(DenseTile, "_features", lambda s, p: sizes.append(len(p)) or features(s, p))
    label_scans(segmenter, saved(tmp_path / "a.ply", xyz, fields), tmp_path / "out", memory=0.012)
    assert max(sizes) <= 10_000
    assert_allclose(read(tmp_path / "out/a.ply").attributes["confidence"], expected, atol=2e-3)


def test_a_tile_of_too_many_voxels_is_refused(tmp_path, trained):
    xyz = np.random.default_rng(0).uniform(0, [45, 45, 900], (150_000, 3))
    with pytest.raises(ValueError, match="give a --memory of"):
        label_scans(
            load(trained.run),
            saved(tmp_path / "a.ply", xyz, {}),
            tmp_path / "out",
            units="m",
            up="z",
            memory=0.02,
        )
