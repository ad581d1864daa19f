"""What a file holds is still there after rewriting it, or writing it in another format."""

import csv
import dataclasses
import struct

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct
from numpy.testing import assert_allclose, assert_array_equal

from sparseconv.datasets import LabelledFiles
from sparseconv.io import PointCloud, read, write
from sparseconv.io.class_names import ClassNames
from sparseconv.io.fields import class_names, field_values, intensity_scale, with_class_names
from sparseconv.io.pieces import rows_of
from sparseconv.io.units import metres_per_unit

XYZ = np.round(np.random.default_rng(0).random((20, 3)) * 50 + [770_500, 6_277_000, 40], 3)
SUFFIXES = [".las", ".laz", ".ply", ".pcd", ".csv", ".xyz", ".npy", ".npz"]
FOOT, US_FOOT = 0.3048, 1200 / 3937


def through(tmp_path, cloud, *suffixes):
    for index, suffix in enumerate(suffixes):
        write(tmp_path / f"{index}{suffix}", cloud)
        cloud = read(tmp_path / f"{index}{suffix}")
    return cloud


def as_las(tmp_path, cloud):
    write(tmp_path / "out.las", cloud)
    return laspy.read(tmp_path / "out.las")


def from_text(tmp_path, text, name="in.csv", **hints):
    (tmp_path / name).write_text(text, "utf-8")
    return read(tmp_path / name, **hints)


def from_las(tmp_path, system=None, keys=None, doubles=()):
    las = laspy.create(point_format=1 if keys else 6)
    if system:
        las.header.add_crs(pyproj.CRS(system))
    if keys:
        directory = GeoKeyDirectoryVlr()
        directory.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in keys.items()]
        directory.geo_keys += [GeoKeyEntryStruct(k, 34736, 1, i) for i, k in enumerate(doubles)]
        directory.geo_keys_header.number_of_keys = len(directory.geo_keys)
        numbers = struct.pack(f"<{len(doubles)}d", *dict(doubles).values())
        las.vlrs.extend([directory, laspy.VLR("LASF_Projection", 34736, "", numbers)])
    las.x, las.y, las.z = XYZ.T
    las.write(tmp_path / "in.las")
    return read(tmp_path / "in.las")


def units(cloud):
    return metres_per_unit(cloud, None, None)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "system", ["EPSG:2154", "EPSG:2263+5703", "+proj=tmerc +lon_0=-7.5 +ellps=GRS80 +units=ft"]
)
def test_a_coordinate_system_survives_every_format(tmp_path, suffix, system):
    cloud = from_las(tmp_path, system)
    again = through(tmp_path, cloud, suffix, ".ply", suffix)
    assert as_las(tmp_path, again).header.parse_crs() == pyproj.CRS(system)
    assert_allclose(units(again), units(cloud), rtol=1e-12)


def test_geotiff_keys_keep_their_system_and_their_own_units(tmp_path):
    cloud = through(tmp_path, from_las(tmp_path, keys={1024: 1, 3072: 26912, 4099: 9002}), ".ply")
    assert as_las(tmp_path, cloud).header.parse_crs().to_epsg() == 26912
    assert_allclose(units(read(tmp_path / "out.las")), [1, 1, FOOT])


def test_a_projection_that_geotiff_keys_spell_out_becomes_wkt(tmp_path):
    """These are the parameters of EPSG:2992, Oregon's Lambert projection in feet."""
    keys = {1024: 1, 2048: 4269, 3072: 32767, 3075: 8, 3076: 9002}
    doubles = {3078: 43, 3079: 45.5, 3085: 41.75, 3084: -120.5, 3086: 1312335.958, 3087: 0}
    cloud = through(tmp_path, from_las(tmp_path, keys=keys, doubles=doubles), ".ply")
    move = pyproj.Transformer.from_crs(as_las(tmp_path, cloud).header.parse_crs(), 2992)
    assert_allclose(move.transform(636_000, 849_000), (636_000, 849_000), rtol=0, atol=1e-3)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("head", "factors"),
    [
        ("X (ft),Y (ft),Z (ft)", [FOOT] * 3),
        ("x,y,z\nmm,mm,mm", [0.001] * 3),
        ("x,y,z\nm,m,US survey feet", [1, 1, US_FOOT]),
        ("x,y,z\nft,ft,m", [FOOT, FOOT, 1]),
        ("X\uff08cm\uff09,Y\uff08cm\uff09,Z\uff08cm\uff09", [0.01] * 3),
    ],
)
def test_units_and_remarks_survive_every_format(tmp_path, suffix, head, factors):
    cloud = from_text(tmp_path, f"Levé 7\n{head}\n1.5,2,3\n# datum changed here\n4.5,5,6\n")
    again = through(tmp_path, cloud, suffix, suffix)
    assert_allclose(units(again), factors, rtol=1e-12)
    assert_allclose(again.xyz, cloud.xyz)
    write(tmp_path / "last.txt", again)
    text = (tmp_path / "last.txt").read_text("utf-8")
    assert (text.count("Levé 7"), text.count("datum changed here")) == (1, 1)


def test_other_programs_read_the_files_that_carry_a_coordinate_system(tmp_path):
    cloud = dataclasses.replace(from_las(tmp_path, "EPSG:2154"), attributes={})
    for name in ("a.csv", "a.xyz", "a.npy", "a.npz"):
        write(tmp_path / name, cloud)
    assert_array_equal(np.loadtxt(tmp_path / "a.csv", delimiter=",", skiprows=1), cloud.xyz)
    assert_array_equal(np.loadtxt(tmp_path / "a.xyz"), cloud.xyz)
    assert_array_equal(np.load(tmp_path / "a.npy"), cloud.xyz)
    with np.load(tmp_path / "a.npz") as arrays:
        assert arrays.files == ["xyz"]


def test_rewriting_text_keeps_its_units_and_remarks_in_place(tmp_path, in_pieces):
    text = "Site 4\nx,y,z\nft,ft,ft\n# first\n1.5,2,3\n# between\n4.5,5,6\n# last\n"
    cloud = from_text(tmp_path, text)
    labelled = in_pieces(tmp_path / "in.csv").read_text()
    assert (
        labelled
        == "Site 4\nx,y,z,new\nft,ft,ft,\n# first\n1.5,2,3,0\n# between\n4.5,5,6,1\n# last\n"
    )
    write(tmp_path / "b.csv", rows_of(cloud, slice(1)))
    assert sorted((tmp_path / "b.csv").read_text().splitlines()) == sorted(
        text.replace("4.5,5,6\n", "").splitlines()
    )


def test_renamed_columns_keep_the_units_of_their_header(tmp_path, in_pieces):
    from_text(tmp_path, "A (ft),B (ft),C (ft)\n1.5,2,3\n4.5,5,6\n")
    assert_allclose(units(read(in_pieces(tmp_path / "in.csv", columns=list("yxz")))), FOOT)


@pytest.mark.parametrize("suffix", [".csv", ".xyz"])
@pytest.mark.parametrize(
    ("column", "names"),
    [
        ("name", ["007", "07", "7"]),
        ("tag", ["007", "07", "7"]),
        ("tag", ["007", "012", "100"]),
        ("Point ID", ["1.10", "1.1", "1.2"]),
        ("id", ["7", "8", ""]),
        ("id", ["7", "7.5", "8"]),
        ("id", ["12E3", "5", "6"]),
        ("id", ["123456789012345678901", "5", "6"]),
    ],
)
def test_point_names_survive_a_selection_that_is_moved(tmp_path, suffix, column, names):
    rows = "".join(f"{name},{index}.5,2,3\n" for index, name in enumerate(names))
    some = rows_of(from_text(tmp_path, f"{column},x,y,z\n{rows}"), np.array([1, 0]))
    some.xyz += 1
    write(path := tmp_path / f"b{suffix}", some)
    rows = csv.reader(path.read_text().splitlines()[1:], delimiter="," if suffix == ".csv" else " ")
    assert [row[0 if suffix == ".csv" else 3] for row in rows] == names[1::-1]


@pytest.mark.parametrize("before", ["", "\t", "\r", " ", "\n", " \t ", "\u00a0", "\0"])
@pytest.mark.parametrize("formula", ["=1+1", "+A1", "-A1", "@SUM(A1)", "\uff1d1"])
def test_no_text_is_written_as_a_formula(tmp_path, before, formula):
    text = before + formula
    write(tmp_path / "a.csv", PointCloud(XYZ[:1], {text: np.array([text])}))
    lines = (tmp_path / "a.csv").read_bytes().decode().replace('"', "")
    assert lines.count(f",'{text}") == 2


def test_rewriting_and_remarks_make_no_formula(tmp_path):
    write(tmp_path / "a.csv", from_text(tmp_path, 'x,y,z,a,b\n1,2,3,"\t=1+1",-5\n1,2,3,-,-6\n'))
    assert (tmp_path / "a.csv").read_text() == "x,y,z,a,b\n1,2,3,'=1+1,-5\n1,2,3,-,-6\n"
    mesh = from_text(tmp_path, "OFF\n# by us,=1+1\n1 0 0\n1 2 3\n", "a.off")
    cloud = through(tmp_path, mesh, ".csv")
    assert "by us,'=1+1" in (tmp_path / "0.csv").read_text()
    assert cloud._source.metadata().remarks == ("by us,=1+1",)


RGB = np.array([[0, 128, 255]] * 20)


@pytest.mark.parametrize(
    "attributes",
    [
        dict(zip(["red", "green", "blue"], RGB.astype(np.uint8).T, strict=True)),
        dict(zip(["red", "green", "blue"], RGB.T / 255, strict=True)),
        dict(zip(["red", "green", "blue"], RGB.T * 257, strict=True)),
        dict(zip(["R", "G", "B"], RGB.T, strict=True)),
        dict(zip(["colorRed", "colorGreen", "colorBlue"], RGB.T * 1.0, strict=True)),
        {"rgb": np.full(20, 0x0080FF, np.uint32)},
        {"colors": RGB.astype(np.float32) / 255},
    ],
    ids=["bytes", "fractions", "16 bits", "letters", "e57", "packed", "vectors"],
)
def test_a_new_las_has_16_bit_colours(tmp_path, attributes):
    las = as_las(tmp_path, PointCloud(XYZ, attributes))
    assert_array_equal(np.c_[las.red, las.green, las.blue], RGB * 257)


@pytest.mark.parametrize(
    ("attributes", "number", "total"),
    [
        ({}, 1, 1),
        ({"return_number": 0, "number_of_returns": 0}, 1, 1),
        ({"return_number": 3}, 3, 3),
        ({"number_of_returns": 2}, 1, 2),
        ({"returnIndex": 1, "returnCount": 3}, 2, 3),
        ({"scalar_ReturnNumber": 2.0, "scalar_NumberOfReturns": 4.0}, 2, 4),
    ],
)
def test_a_new_las_counts_returns_from_one(tmp_path, attributes, number, total):
    las = as_las(tmp_path, PointCloud(XYZ, {n: np.full(20, v) for n, v in attributes.items()}))
    assert (set(las.return_number), set(las.number_of_returns)) == ({number}, {total})
    assert las.header.number_of_points_by_return[number - 1] == 20


@pytest.mark.parametrize(
    ("name", "codes"),
    [("scalar_Classification", 6.0), ("Classification", 6), ("label", 259), ("class", 3)],
)
@pytest.mark.parametrize(
    ("field", "values"),
    [("scalar_Intensity", np.arange(1.0, 21)), ("remission", np.linspace(0.05, 1, 20))],
)
def test_labels_and_intensities_are_not_hidden_in_las(tmp_path, name, codes, field, values):
    las = as_las(tmp_path, PointCloud(XYZ, {name: np.full(20, codes), field: values}))
    assert_array_equal(las[field], values)
    assert_allclose(las.intensity / las.intensity[-1], values / values[-1], atol=1e-4)
    assert set(LabelledFiles(tmp_path / "out.las")[0].codes) == {codes}


@pytest.mark.parametrize("values", [np.linspace(0.05, 1, 20), np.arange(1, 21) * 10_000])
def test_intensities_that_las_cannot_hold_are_stretched_and_kept(tmp_path, values):
    las = as_las(tmp_path, PointCloud(XYZ, {"intensity": values}))
    assert_allclose(las.intensity / 65535, values / values[-1], atol=1e-5)
    assert_array_equal(las.original_intensity, values)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("name", "text", "ratio"),
    [
        ("a.pts", "2\n1.5 2 3 -1048\n4.5 5 6 1952\n", 4),
        ("a.csv", "x,y,z,intensity\nm,m,m,dB\n1.5,2,3,-20\n4.5,5,6,-10\n", 10),
        ("a.csv", "x,y,z,Reflectance (dB)\n1.5,2,3,-20\n4.5,5,6,-10\n", 10),
    ],
)
def test_the_scale_of_intensities_survives_every_format(tmp_path, suffix, name, text, ratio):
    cloud = through(tmp_path, from_text(tmp_path, text, name), suffix)
    weak, strong = intensity_scale(cloud).linear(field_values(cloud.attributes, "intensity"))
    assert strong / weak == pytest.approx(ratio, rel=1e-3)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("stray", [-9999, -3.4028235e38, 1e30, 1.7e308, -99_999_999, 0])
def test_a_no_data_coordinate_moves_no_other_point(tmp_path, axis, stray):
    xyz = XYZ.copy()
    xyz[0, axis] = stray
    if abs(stray - XYZ[1, axis]) > 4e6:
        with pytest.raises(ValueError, match=f"{'xyz'[axis]} runs from .* 'no data'"):
            write(tmp_path / "a.las", PointCloud(xyz))
    else:
        assert_allclose(as_las(tmp_path, PointCloud(xyz)).xyz, xyz, rtol=0, atol=5e-4)


def test_moved_points_are_not_rounded_to_the_scale_of_their_file(tmp_path):
    cloud = from_las(tmp_path)
    cloud.xyz = (cloud.xyz - cloud.xyz.mean(axis=0)) / 1000
    assert_allclose(as_las(tmp_path, cloud).xyz, cloud.xyz, rtol=0, atol=1e-7)


def test_scaled_64_bit_integers_are_written_back_unrounded(tmp_path):
    las = laspy.create(point_format=6)
    las.add_extra_dim(laspy.ExtraBytesParams("t", "i8", scales=[1e-9], offsets=[0]))
    las.x = las.y = las.z = np.zeros(2)
    las.points.array["t"] = stored = [2**60 + 1, 2**60 + 3]
    las.write(tmp_path / "in.las")
    assert as_las(tmp_path, read(tmp_path / "in.las")).points.array["t"].tolist() == stored


def test_a_selection_from_a_ply_file_keeps_the_elements_that_name_no_vertex(tmp_path):
    text = (
        "ply\nformat ascii 1.0\nelement vertex 2\nproperty float x\nproperty float y\n"
        "property float z\nelement edge 1\nproperty int vertex1\nproperty int vertex2\n"
        "element camera 1\nproperty float focal\nend_header\n1 2 3\n4 5 6\n0 1\n35\n"
    )
    write(tmp_path / "b.ply", rows_of(from_text(tmp_path, text, "a.ply"), slice(1)))
    written = (tmp_path / "b.ply").read_text()
    assert written.endswith("element camera 1\nproperty float focal\nend_header\n1.0 2.0 3.0\n35\n")
    assert "edge" not in written


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_metres_and_the_units_of_other_columns_survive_every_format(tmp_path, suffix):
    cloud = from_text(tmp_path, "x,y,z,Max. height\nm,m,m,ft\n1.5,2,3,40\n")
    again = through(tmp_path, cloud, suffix, ".xyz")
    assert again._source.metres_per_unit() == (1, 1)
    assert (tmp_path / "1.xyz").read_text().count("column Max. height: ft") == 1


def test_titles_and_comments_are_written_back_as_text(tmp_path):
    text = '{0}=A1,-----,-2.5\nx,y,z\n1.5,2,3\n# by us,{0}@SUM(A1),"{0}+A1"\n#4,-5,6\n'
    through(tmp_path, from_text(tmp_path, text.format("")), ".csv", ".csv")
    assert (tmp_path / "1.csv").read_text() == text.format("'")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (([0, 1, 0], [2, 2, 1]), ([1, 2, 1], [2, 2, 1])),
        (([1, 2, 0], [2, 2, 0]), ([1, 2, 1], [2, 2, 1])),
        (([1, 2, np.nan], [2, 2, np.nan]), ([1, 2, 1], [2, 2, 1])),
    ],
    ids=["counted from 0", "0 for unknown", "NaN for unknown"],
)
def test_no_point_of_a_new_las_is_return_zero(tmp_path, given, expected):
    fields = dict(zip(["return_number", "number_of_returns"], given, strict=True))
    las = as_las(tmp_path, PointCloud(XYZ[:3], fields))
    assert (list(las.return_number), list(las.number_of_returns)) == expected


@pytest.mark.parametrize("suffix", [".las", ".ply", ".pcd", ".npz"])
def test_class_names_are_only_text(tmp_path, suffix):
    codes = {"survey (ft)": (1,), "EPSG:2263; units: mm": (2, 3), "地面地面地面地面": (4,)}
    write(tmp_path / f"a{suffix}", PointCloud(np.eye(3) * 500, {"classification": [1, 2, 4]}))
    cloud = read(tmp_path / f"a{suffix}")
    for names in (ClassNames("kind", {"kept": [1]}), ClassNames("classification", {"old": [9]})):
        cloud = with_class_names(cloud, names)
    write(tmp_path / f"b{suffix}", with_class_names(cloud, ClassNames("classification", codes)))
    cloud = read(tmp_path / f"b{suffix}")
    assert class_names(cloud, "classification") == codes
    assert class_names(cloud, "kind") == {"kept": (1,)}
    assert cloud._source.metres_per_unit() is None
