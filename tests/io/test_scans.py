"""Files that are read and copied in pieces, whose later pieces contradict their first."""

import os
import struct
import tracemalloc

import laspy
import numpy as np
import pytest

from sparseconv.io import PointCloud, read, write
from sparseconv.io.columns import Hints
from sparseconv.io.e57 import reader as e57
from sparseconv.io.errors import InputError
from sparseconv.io.formats import writable_name
from sparseconv.io.scans import open_scan
from sparseconv.io.units import metres_per_unit

STREAMED = [".ply", ".pcd", ".npy", ".xyz", ".csv", ".pts", ".bin", ".e57"]


def saved(path, data):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def scan_file(path, xyz):
    if path.suffix == ".pts":
        np.savetxt(path, xyz, "%.6f", header=str(len(xyz)), comments="")
    elif path.suffix == ".bin":
        np.c_[xyz, np.full(len(xyz), 0.5)].astype("<f4").tofile(path)
    elif path.suffix == ".e57":
        with pytest.importorskip("pye57").E57(str(path), "w") as file:
            file.write_scan_raw(cartesian(xyz))
    else:
        write(path, PointCloud(xyz))
    return path


def cartesian(xyz):
    return {f"cartesian{axis}": values for axis, values in zip("XYZ", xyz.T.copy(), strict=True)}


def random_xyz(points):
    return np.random.default_rng(0).uniform(0, 500, (points, 3)).round(3)


def mesh(polygons, lists=(2,) * 7):
    """Seven vertices with a list each, between a camera and faces."""
    header = (
        "ply\nformat binary_little_endian 1.0\nelement camera 1\nproperty short lens\n"
        "element vertex 7\nproperty float x\nproperty float y\nproperty float z\n"
        f"property list uchar uchar uv\nelement face {len(polygons)}\n"
        "property list uchar int vertex_indices\nend_header\n"
    )
    rows = [struct.pack(f"<3fB{n}B", i, 1, 2, n, *range(n)) for i, n in enumerate(lists)]
    rows += [struct.pack(f"<B{len(p)}i", len(p), *p) for p in polygons]
    return header.encode() + b"50" + b"".join(rows)


@pytest.mark.parametrize("suffix", STREAMED)
def test_a_scan_is_never_in_memory_whole(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(e57, "_POINTS_PER_READ", 1000)
    xyz = random_xyz(50_000)
    path = scan_file(tmp_path / f"a{suffix}", xyz)
    tracemalloc.start()
    try:
        scan = open_scan(path, Hints(), 1000)
        sizes = [len(piece.xyz) for piece in scan.pieces()]
        scan.copy(writable_name(tmp_path / f"b{suffix}"), lambda i, _: {"a": np.ones(sizes[i])})
        assert tracemalloc.get_traced_memory()[1] < xyz.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", STREAMED)
@pytest.mark.parametrize("points", [5, 20, 30])
def test_a_file_that_changes_between_passes_is_refused(tmp_path, suffix, points):
    scan = open_scan(path := scan_file(tmp_path / f"a{suffix}", random_xyz(20)), Hints(), 8)
    os.utime(scan_file(path, -random_xyz(points)), (0, 0))
    with pytest.raises(InputError, match="changed while it was being read"):
        list(scan.pieces())
    with pytest.raises(InputError, match="changed while it was being read"):
        scan.copy(tmp_path / "b.ply", lambda *_: {})
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("step", [1, 4, 100])
def test_degrees_are_judged_by_all_points(tmp_path, step):
    def units(xyz):
        head = open_scan(scan_file(tmp_path / "a.ply", np.array(xyz)), Hints(), step).head
        return metres_per_unit(head, None, None).tolist()

    pole = [[3 + i / 1e4, 43, i] for i in range(8)]
    assert units([*pole, [9, 43, 0]]) == units([*pole, [3, 91, 1e6]]) == [1, 1, 1]
    with pytest.raises(InputError, match="look like degrees"):
        units([[x, y, 0] for x, y, _ in pole] + [[np.nan, 500, 0], [3, 43, 20]])


@pytest.mark.parametrize("polygons", [[], [[0, 1, 6]] * 9, [[0, 1, 2]] * 8 + [[3, 4, 5, 6]]])
def test_other_elements_of_a_ply_file_are_copied(tmp_path, in_pieces, polygons):
    copy = read(in_pieces(saved(tmp_path / "a.ply", mesh(polygons) + b"uncounted")))
    assert np.array_equal(copy.faces, read(tmp_path / "a.ply").faces)


@pytest.mark.parametrize(
    ("values", "kind"),
    [([1, 2, -3], "i4"), ([1, 2, 2**31], "u4"), ([1, 2**31, -1], "f8"), ([-1, 2, 2**40], "f8")],
)
def test_one_type_in_ply_holds_the_integers_of_every_piece(tmp_path, in_pieces, values, kind):
    path = saved(tmp_path / "a.pts", "".join(f"1.5 2 3 {value}\n" for value in values))
    copy = read(in_pieces(path, {"new": np.array(values[::-1])}))
    assert [values.dtype for values in copy.attributes.values()] == [kind, kind]


def test_e57_scans_whose_fields_differ_share_their_pieces(tmp_path, in_pieces):
    xyz, shade = random_xyz(5), np.arange(5, dtype=np.float32)
    with pytest.importorskip("pye57").E57(str(tmp_path / "a.e57"), "w") as file:
        file.write_scan_raw(
            cartesian(xyz) | {"rowIndex": np.arange(5), "columnIndex": np.arange(5)}
        )
        pose = {"rotation": np.array([0.8, 0, 0, 0.6]), "translation": np.array([7e5, 6e6, 9])}
        file.write_scan_raw(cartesian(xyz) | {"intensity": shade}, **pose)
        grid = {"rowIndex": 1000 * np.arange(5), "columnIndex": np.arange(5)}
        file.write_scan_raw(cartesian(xyz) | grid)
    attributes = read(in_pieces(tmp_path / "a.e57")).attributes
    assert attributes["rowIndex"].tolist() == [*range(5), *[0] * 5, *range(0, 5000, 1000)]
    assert attributes["intensity"].tolist() == [*[0] * 5, *range(5), *[0] * 5]


@pytest.mark.parametrize(
    ("first", "last", "names", "kinds"),
    [
        ("-0", "0.5", "column_4", "f"),
        ("-0", "NA", "column_4", "f"),
        ("7", "2.0", "column_4", "i"),
        ("007", "oak", "column_4", "U"),
        ("oak", "7", "column_4", "U"),
        ("7", str(2**53 + 1), "column_4", "i"),
        ("7.0", str(2**53 + 1), "column_4", "f"),
        ("", "7", "column_4", "f"),
        ("7", '"two\nlines"', "column_4", "U"),
        ("7", "é", "column_4", "U"),
        ("9;8;7", "9;8;255", "red green blue", "iii"),
        ("9;8;7", "9;8;256", "column_4 column_5 column_6", "iii"),
        ("9;8;7;255", "9;8;7;254", "column_4 column_5 column_6 column_7", "iiii"),
        ("9;8;7;255", "9;8;7;oak", "red green blue column_7", "iiiU"),
        ("0;0;1", "9;8;7", "nx ny nz", "iii"),
        ("0;0;1", "0;oak;1", "column_4 column_5 column_6", "iUi"),
    ],
)
def test_the_last_row_of_text_has_its_say_in_every_piece(
    tmp_path, in_pieces, first, last, names, kinds
):
    rows = [f"1.5;2;3;{rest}\n" for rest in [first] * 11 + [last]]
    in_pieces(saved(tmp_path / "a.txt", "".join(rows).encode("cp1252")))
    attributes = read(tmp_path / "a.txt").attributes
    assert " ".join(attributes) == names
    assert "".join(values.dtype.kind for values in attributes.values()) == kinds


@pytest.mark.parametrize(("last", "x"), [("1,5", 1.25), ("1.5", 1250)])
def test_the_last_row_may_settle_the_decimal_mark(tmp_path, in_pieces, last, x):
    path = saved(tmp_path / "a.txt", "1,250\t2\t3\n" * 9 + f"{last}\t2\t3\n")
    assert read(in_pieces(path)).xyz[0, 0] == x


def test_text_keeps_the_cells_of_a_column_only_if_no_piece_changes_it(tmp_path, in_pieces):
    (path := tmp_path / "a.csv").write_text("x,y,z,a,b\n" + "1,2,3,07,07\n" * 5, "utf-16")
    copy = in_pieces(path, {"a": np.full(5, 7), "b": np.array([7, 7, 7, 7, 8])})
    assert copy.read_text("utf-16") == "x,y,z,a,b\n" + "1,2,3,07,7\n" * 4 + "1,2,3,07,8\n"


def test_the_first_point_may_follow_thousands_of_lines(tmp_path, in_pieces):
    path = saved(tmp_path / "a.csv", "x,y,z\n" + "\n" * 5000 + "#7,1,2,3\n" + "1,2,3\n" * 5)
    assert len(read(in_pieces(path))) == 5


@pytest.mark.filterwarnings("ignore:Stored array in format 3")
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("last", [255, 256])
def test_an_array_is_named_and_packed_by_all_its_rows(tmp_path, in_pieces, order, last):
    array = np.arange(72, dtype=np.float32).reshape(-1, 6).copy(order)
    array[-1, -1] = last
    np.save(tmp_path / "a.npy", array)
    assert np.array_equal(np.load(in_pieces(tmp_path / "a.npy", {})), array)
    assert np.load(in_pieces(tmp_path / "a.npy", {"高": np.ones(12)})).dtype.names[-1] == "高"


@pytest.mark.parametrize(("last", "name"), [(31, "ring"), (0.5, "remission")])
def test_a_sweep_has_rings_only_if_its_last_row_does(tmp_path, in_pieces, last, name):
    rows = np.full((8000, 5), 2, "<f4")
    rows[-1, -1] = last
    assert (
        name in read(in_pieces(saved(tmp_path / "a.bin", rows.tobytes()), steps=[999])).attributes
    )


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.ply", mesh([[0, 1, 2]] * 8 + [[0, 1, 7]]), "uses vertex 7"),
        ("a.ply", mesh([], [2] * 6 + [1]), "different lengths"),
        ("a.ply", mesh([[0, 1, 2]] * 8)[:-1], "cut off among its face rows"),
        ("a.pts", "1.5 2 3 4\n" * 5 + f"1 2 3 {2**60}\n", "need 64 bits"),
        ("a.pts", "1.5 2 3 4\n" * 5 + "1 2 3 oak\n", "'column_4': text"),
        ("a.pts", "2\n1 2 3\n1 2 3\n3\n1 2 3\n1 2 3\n", "promises 5 points and has 4"),
        ("a.txt", "1 2 3\n" * 5 + "1 2\n", "line 6 has 2 values, but line 1 has 3"),
        ("a.txt", "1 2 3\n" * 5 + "1 2 3 4\n", "line 6 has 4 values, but line 1 has 3"),
        ("a.txt", "1 2 3\n" * 5 + "1 oops 3\n", "line 6: expected a number for y"),
        ("a.txt", "1 2 3\n" * 5 + "Total 2 3\n", "line 6 sums up"),
        ("a.txt", "".join(f"{i} .5 .5 .5\n" for i in range(6)), "the points' numbers"),
    ],
    ids=lambda value: value if len(value) < 40 and "\n" not in str(value) else "",
)
@pytest.mark.parametrize("step", [1, 100])
def test_a_fault_in_the_last_piece_is_refused(tmp_path, name, data, cause, step):
    path = saved(tmp_path / name, data)
    with pytest.raises(InputError, match=cause):
        open_scan(path, Hints(), step).copy(writable_name(tmp_path / f"b{name}"), lambda *_: {})
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("point_format", range(11))
def test_a_laz_file_gives_the_fields_that_are_needed(tmp_path, point_format):
    las, rng = laspy.create(point_format=point_format), np.random.default_rng(0)
    las.x, las.y, las.z = rng.uniform(0, 100, (3, 300))
    highest = {"intensity": 999, "return_number": 5, "number_of_returns": 5, "classification": 9}
    fields = {name: rng.integers(top + 1, size=300) for name, top in highest.items()}
    fields |= {"withheld": rng.integers(2, size=300), "user_data": rng.integers(99, size=300)}
    for name, values in fields.items():
        las[name] = values
    las.write(tmp_path / "scan.laz")
    scan = open_scan(tmp_path / "scan.laz", Hints(), 100)
    for needed in ([], [*highest, "withheld"], ["intensity", "user_data"]):
        pieces = list(scan.pieces(needed))
        assert np.array_equal(np.concatenate([piece.xyz for piece in pieces]), las.xyz)
        for name in {*needed, *pieces[0].attributes} & fields.keys():
            found = np.concatenate([piece.attributes[name] for piece in pieces])
            assert np.array_equal(found, fields[name]), name
