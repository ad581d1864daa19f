"""LAS and LAZ, checked against laspy's own view of the files and against recorded values."""

import dataclasses
import json
import struct
from pathlib import Path

import laspy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sparseconv.io import PointCloud, read, write
from sparseconv.io.columns import Hints
from sparseconv.io.scans import open_scan

DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data is absent")


def random_las(path, point_format=6, version="1.4", points=500, extra=()):
    """A file in which every bit of every point is random."""
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales, header.offsets = np.array([0.01, 0.02, 1 / 300]), np.array([7e5, 6e6, -3.0])
    header.add_extra_dims(list(extra))
    dtype = header.point_format.dtype()
    records = np.frombuffer(np.random.default_rng(0).bytes(points * dtype.itemsize), dtype).copy()
    las = laspy.LasData(header, laspy.PackedPointRecord(records, header.point_format))
    las.write(path)
    return las


def patch(path, offset, code, value):
    data = bytearray(path.read_bytes())
    struct.pack_into(f"<{code}", data, offset, value)
    path.write_bytes(data)


@pytest.mark.parametrize("suffix", [".las", ".LAZ"])
@pytest.mark.parametrize(
    ("point_format", "version"), [(0, "1.1"), (3, "1.2"), (1, "1.3"), (6, "1.4"), (8, "1.5")]
)
def test_a_round_trip_keeps_every_bit(tmp_path, point_format, version, suffix):
    extra = [
        laspy.ExtraBytesParams("triple", "3u2"),
        laspy.ExtraBytesParams("raw", "7u1"),
        laspy.ExtraBytesParams("scaled", "i2", scales=np.array([0.1]), offsets=np.array([5.0])),
    ]
    las = random_las(tmp_path / "in.las", point_format, version, extra=extra)
    cloud = read(tmp_path / "in.las")
    assert_array_equal(cloud.xyz, las.xyz)
    assert_array_equal(cloud.attributes["classification"], las.classification)
    assert_array_equal(cloud.attributes["scaled"], las.points.array["scaled"] * 0.1 + 5)

    write(tmp_path / f"out{suffix}", cloud)
    again = laspy.read(tmp_path / f"out{suffix}")
    assert again.points.array.tobytes() == las.points.array.tobytes()
    assert again.header.are_points_compressed == (suffix == ".LAZ")
    assert str(again.header.version) == version
    assert_array_equal(again.header.scales, las.header.scales)


def test_a_new_cloud_keeps_its_precision_and_attributes(tmp_path):
    rng = np.random.default_rng(1)
    xyz = rng.uniform(0, 900, (200, 3)) + np.array([770_000, 6_277_000, 0])
    attributes = {
        "classification": rng.integers(0, 256, 200),
        "red": rng.integers(0, 65536, 200),
        "normal": rng.normal(size=(200, 3)).astype(np.float32),
        "hauteur é": rng.normal(size=200),
        "flag": rng.random(200) < 0.5,
    }
    write(tmp_path / "a.laz", PointCloud(xyz, attributes))
    las = laspy.read(tmp_path / "a.laz")
    assert_allclose(las.xyz, xyz, rtol=0, atol=1e-6)
    for name, values in attributes.items():
        assert_array_equal(las[name], values)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize("points", [0, 1])
def test_tiny_clouds(tmp_path, suffix, points):
    write(tmp_path / f"a{suffix}", PointCloud(np.ones((points, 3)), {"k": np.ones(points)}))
    cloud = read(tmp_path / f"a{suffix}")
    assert_array_equal(cloud.xyz, np.ones((points, 3)))
    assert_array_equal(cloud.attributes["k"], np.ones(points))


def test_extra_dimensions_follow_the_attributes_and_keep_their_no_data(tmp_path):
    extra = [
        laspy.ExtraBytesParams("kept", "i4", "a description", no_data=[-9]),
        laspy.ExtraBytesParams("dropped", "u1"),
        laspy.ExtraBytesParams("retyped", "u1"),
    ]
    las = random_las(tmp_path / "a.las", extra=extra)
    cloud = read(tmp_path / "a.las")
    del cloud.attributes["dropped"]
    cloud.attributes["retyped"] = np.full(len(cloud), 0.5, np.float32)
    write(tmp_path / "b.las", cloud)
    again = laspy.read(tmp_path / "b.las")
    assert list(again.point_format.extra_dimension_names) == ["kept", "retyped"]
    assert_array_equal(again["kept"], las["kept"])
    assert_array_equal(again["retyped"], 0.5)
    descriptor = again.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs[0]
    assert (descriptor.no_data, descriptor.description) == ([-9], b"a description")


def scaled(name, kind, scale):
    return laspy.ExtraBytesParams(name, kind, scales=np.array([scale]), offsets=np.zeros(1))


def test_scaled_extra_dimensions_are_neither_rounded_nor_wrapped(tmp_path):
    las = random_las(
        tmp_path / "a.las", points=3, extra=[scaled("f", "f4", 2), scaled("i", "i8", 2)]
    )
    las.points.array["f"], las.points.array["i"] = [0.25, np.nan, -1.4], [2**63 - 1, -(2**63), 7]
    las.write(tmp_path / "a.las")
    cloud = read(tmp_path / "a.las")
    write(tmp_path / "b.las", cloud)
    assert laspy.read(tmp_path / "b.las").points.array.tobytes() == las.points.array.tobytes()
    cloud.attributes["i"][0] = np.nan
    with pytest.raises(ValueError, match="nan does not fit the scale and offset of 'i'"):
        write(tmp_path / "b.las", cloud)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_copy_in_pieces_keeps_the_stored_bits_of_every_other_field(tmp_path):
    extra = [scaled("f", "f4", 0.1), laspy.ExtraBytesParams("new", "u1"), scaled("i", "i8", 1e-9)]
    before = random_las(tmp_path / "a.las", extra=extra).points.array
    scan = open_scan(tmp_path / "a.las", Hints(), 250)
    scan.copy(tmp_path / "b.laz", lambda piece, _: {"new": np.full(250, piece + 0.5)})
    after = laspy.read(tmp_path / "b.laz").points.array
    assert after["new"].tolist() == [0.5] * 250 + [1.5] * 250
    for name in set(before.dtype.names) - {"new"}:
        assert after[name].tobytes() == before[name].tobytes(), name


def test_the_names_of_classes_keep_every_character(tmp_path):
    table = struct.pack("B15sB15s", 3, b"low-veg_1", 5, "Forêt".encode()).ljust(4096, b"\0")
    las = random_las(tmp_path / "a.laz")
    las.vlrs.extend([laspy.VLR("someone", 0, "", b"else"), laspy.VLR("LASF_Spec", 0, "", table)])
    las.write(tmp_path / "a.laz")
    write(tmp_path / "b.las", read(tmp_path / "a.laz"))
    assert table in (tmp_path / "b.las").read_bytes()
    assert_array_equal(laspy.read(tmp_path / "b.las").xyz, las.xyz)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_points_that_the_header_never_counted_do_not_read_as_an_empty_file(tmp_path, suffix):
    random_las(path := tmp_path / f"a{suffix}")
    patch(path, 247, "Q", 0)
    with pytest.raises(ValueError, match="counts no points"):
        read(path)


def test_a_long_run_of_raw_bytes_can_be_read_back(tmp_path):
    raw = np.arange(27, dtype=np.uint8).reshape(3, 9)
    write(tmp_path / "a.las", PointCloud(np.eye(3), {"raw": raw}))
    las = laspy.read(tmp_path / "a.las")
    assert_array_equal(np.c_[las["raw_0"], las["raw_1"]], raw)


def test_a_chunk_that_overstates_a_layer_is_refused(tmp_path):
    path = tmp_path / "a.laz"
    header = random_las(path).header
    (start,) = struct.unpack_from("<I", path.read_bytes(), 96)
    patch(path, start + 8 + header.point_format.size + 4, "I", 4 * 10**9)
    with pytest.raises(ValueError, match="chunk overstates its size"):
        read(path)


def test_version_1_0_and_text_that_is_not_ascii(tmp_path):
    las = random_las(tmp_path / "a.las", 1, "1.1")
    patch(tmp_path / "a.las", 25, "B", 0)
    patch(tmp_path / "a.las", 26, "32s", "Géomètre".encode("latin-1"))
    write(tmp_path / "b.las", read(tmp_path / "a.las"))
    assert "Géomètre".encode("latin-1") in (tmp_path / "b.las").read_bytes()[:58]
    assert_array_equal(laspy.read(tmp_path / "b.las").xyz, las.xyz)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_a_file_cut_anywhere_is_refused(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    las = random_las(path, points=40)
    las.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("someone", 1, "", b"x" * 50)])
    las.write(path)
    data = path.read_bytes()
    for size in range(0, len(data), 7):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=rf"a\{suffix}: .*(empty|cut off)"):
            read(path)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize(
    ("offset", "code", "value"),
    [(247, "Q", 5 * 10**9), (100, "I", 2**31), (243, "I", 2**31), (96, "I", 2**31), (104, "B", 63)],
    ids=["points", "records", "extended records", "offset", "point format"],
)
def test_a_header_that_overstates_is_refused(tmp_path, suffix, offset, code, value):
    path = tmp_path / f"a{suffix}"
    random_las(path)
    patch(path, offset, code, value)
    with pytest.raises(ValueError, match=r"damaged|cut off"):
        read(path)


def test_a_damaged_chunk_table_is_refused(tmp_path):
    path = tmp_path / "a.laz"
    random_las(path)
    data = path.read_bytes()
    (table,) = struct.unpack_from("<q", data, struct.unpack_from("<I", data, 96)[0])
    path.write_bytes(data[: table + 8] + b"\xf8" * 16)
    with pytest.raises(ValueError, match="damaged"):
        read(path)


def test_other_files_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing\.las"):
        read(tmp_path / "missing.las")
    for name, cause in [("a.las", "not a LAS"), ("a.doc", r"ends in \.las")]:
        (tmp_path / name).write_text("1 2 3\n" * 100)
        with pytest.raises(ValueError, match=cause):
            read(tmp_path / name)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"attributes": {"classification": np.full(500, 32)}}, "0 to 31, which 32 is not"),
        ({"attributes": {"intensity": np.full(500, 0.5)}}, "which 0.5 is not"),
        ({"attributes": {"x": np.zeros(500)}}, "reserved"),
        ({"attributes": {"n" * 33: np.zeros(500)}}, "1 to 32 bytes"),
        ({"attributes": {"words": np.full(500, "a")}}, "cannot hold the attribute 'words'"),
        ({"xyz": np.full((500, 3), np.nan)}, "500 of 500 points have non-finite"),
        ({"xyz": np.full((500, 3), 1e12)}, "do not fit"),
    ],
)
def test_a_failed_write_leaves_the_old_file_alone(tmp_path, change, cause):
    path = tmp_path / "a.las"
    random_las(path, 1, "1.2")
    before = path.read_bytes()
    with pytest.raises(ValueError, match=cause):
        write(path, dataclasses.replace(read(path), **change))
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_cloud_checks_its_shapes():
    with pytest.raises(ValueError, match=r"\[N, 3\], got \[4, 2\]"):
        PointCloud(np.zeros((4, 2)))
    with pytest.raises(ValueError, match=r"'a' has shape \(3,\), but there are 4"):
        PointCloud(np.zeros((4, 3)), {"a": np.zeros(3)})


@needs_data
def test_real_files_keep_their_bytes_and_records(tmp_path):
    expected = json.loads((DATA / "expected.json").read_text())
    names = [name for name in expected if name.endswith((".las", ".laz"))]
    assert names
    for name in names:
        write(tmp_path / Path(name).name, read(DATA / name))
        before, after = laspy.read(DATA / name), laspy.read(tmp_path / Path(name).name)
        assert after.points.array.tobytes() == before.points.array.tobytes(), name
        assert after.header.parse_crs() == before.header.parse_crs()
        records = [
            sorted((r.user_id, r.record_id) for r in [*las.vlrs, *(las.evlrs or [])])
            for las in (before, after)
        ]
        assert records[1] == [record for record in records[0] if record[0] != "copc"]


@needs_data
def test_copc_comes_out_plain_with_a_notice(tmp_path, caplog):
    write(tmp_path / "a.laz", read(DATA / "formats/las/simple.copc.laz"))
    assert "COPC input is written as plain LAZ" in caplog.text
