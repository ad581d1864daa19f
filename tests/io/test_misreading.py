"""Files that could be taken for something else are read rightly, or refused with the cure."""

import io
import multiprocessing
import re
import struct
import tracemalloc

import laspy
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sparseconv.io import PointCloud, read, write
from sparseconv.io.columns import Hints
from sparseconv.io.scans import open_scan

from support import needs_fork

RNG = np.random.default_rng(0)
XYZ = np.round(RNG.random((60, 3)) * 50 + [770_500, 6_277_000, 40], 3)
NUMBERS = {
    "with gaps": np.delete(np.arange(1001, 1063), [7, 40]),
    "backwards": np.arange(60, 0, -1),
    "shuffled": RNG.permutation(60),
    "by tens": np.arange(60) * 10,
    "begun again": np.arange(60) % 25,
    "scattered": RNG.integers(10**6, size=60),
}


def save_table(path, table):
    if path.suffix == ".npy":
        np.save(path, table)
    else:
        np.savetxt(path, table, "%.10g", "," if path.suffix == ".csv" else " ")
    return path


@pytest.mark.parametrize("suffix", [".csv", ".xyz", ".pts", ".npy"])
@pytest.mark.parametrize("numbers", NUMBERS)
def test_point_numbers_are_not_taken_for_x(tmp_path, suffix, numbers):
    path = save_table(tmp_path / f"a{suffix}", np.c_[NUMBERS[numbers], XYZ])
    for load in (read, lambda path: open_scan(path, Hints(), 8)):
        with pytest.raises(ValueError, match="points' numbers; name the columns"):
            load(path)
    assert_array_equal(read(path, columns=["id", "x", "y", "z"]).xyz, XYZ)


@pytest.mark.parametrize("numbers", ["with gaps", "backwards", "shuffled", "by tens"])
def test_point_numbers_are_not_taken_for_x_among_whole_millimetres(tmp_path, numbers):
    with pytest.raises(ValueError, match="points' numbers"):
        read(save_table(tmp_path / "a.xyz", np.c_[NUMBERS[numbers], np.rint(XYZ * 1000)]))


@pytest.mark.parametrize("suffix", [".xyz", ".npy"])
@pytest.mark.parametrize("kind", ["raster", "wide raster", "voxels", "wall"])
def test_whole_coordinates_are_not_taken_for_point_numbers(tmp_path, suffix, kind):
    rng, rows = np.random.default_rng(1), np.arange(1200)
    x, y = {
        "raster": (rows % 30, rows // 30 + 0.5),
        "wide raster": (rows, np.full(1200, 7)),
        "voxels": rng.integers(100, size=(2, 1200)),
        "wall": (np.zeros(1200), rng.random(1200).round(3)),
    }[kind]
    table = np.c_[x, y, rng.random(1200).round(3), rng.integers(999, size=1200)]
    assert_array_equal(read(save_table(tmp_path / f"a{suffix}", table)).xyz, table[:, :3])


def test_an_array_that_we_write_is_never_one_that_we_refuse(tmp_path):
    xyz = np.c_[np.arange(60), XYZ[:, 1:]]
    write(tmp_path / "a.npy", PointCloud(xyz, {"column_4": XYZ[:, 0]}))
    assert_array_equal(read(tmp_path / "a.npy").xyz, xyz)


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("names", [["A1", "#7", "A2"], ["#1", "#2a", "#3"], ["#1", "B", "C"]])
@pytest.mark.parametrize("header", [True, False])
def test_a_name_that_begins_with_a_hash_is_a_point(tmp_path, in_pieces, separator, names, header):
    rows = [["name", "x", "y", "z"]] * header + [
        [n, "1.5", "2", f"{i}"] for i, n in enumerate(names)
    ]
    (path := tmp_path / "a.txt").write_text("".join(separator.join(row) + "\n" for row in rows))
    hints = {} if header else {"columns": ["name", "x", "y", "z"]}
    for cloud in (read(path, **hints), read(in_pieces(path, **hints))):
        assert cloud.attributes["name"].tolist() == names
        assert cloud.xyz[:, 2].tolist() == [0, 1, 2]


@pytest.mark.parametrize("rows", [("6", "#7"), ("A1", "#A2"), ("A1", "%2"), ("A1", "//A2")])
def test_a_point_that_may_be_struck_out_is_refused_until_it_is_quoted(tmp_path, rows):
    (path := tmp_path / "a.csv").write_text("id,x,y,z\n{},1,2,3\n{},4,5,6\n".format(*rows))
    with pytest.raises(ValueError, match="line 3 may be a comment or a point; put its name in"):
        read(path)
    path.write_text('id,x,y,z\n{},1,2,3\n"{}",4,5,6\n'.format(*rows))
    assert read(path).attributes["id"].tolist() == list(rows)


def test_coordinates_behind_a_comment_sign_are_a_comment(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,i\n1,2,3,4\n#5,6,7,8\n")
    assert read(tmp_path / "a.csv").xyz.tolist() == [[1, 2, 3]]


def test_a_first_point_is_not_taken_for_a_title_or_for_units(tmp_path):
    (path := tmp_path / "a.txt").write_text("name,x,y,z\nA,NA,NA,NA\nB,1,2,3\n")
    assert read(path).attributes["name"].tolist() == ["A", "B"]
    path.write_text("P1 1.5 2 3 big oak\nP2 4.5 5 6 oak\nP3 7.5 8 9 ash\n")
    with pytest.raises(ValueError, match="line 2 has 5 values, but line 1 has 6"):
        read(path, columns=["id", "x", "y", "z", "kind", "more"])


def rows_of_width(kind, count, ordered):
    rng = np.random.default_rng(2)
    xyz = (
        rng.normal(0, 0.05, (count, 3)).cumsum(axis=0)
        if ordered
        else rng.uniform(-4, 4, (count, 3))
    )
    xyz += (3, -5, 0) if ordered else 0
    color, unit = rng.integers(256, size=(count, 3)), rng.random((count, 3))
    more = {
        "nothing": [],
        "colours": [color],
        "colours up to 1": [unit],
        "colours and a label": [color, color[:, 0] % 13],
        "intensity and time": [unit[:, 0], unit[:, 1] + 100],
        "intensity, colours and a label": [color[:, 0], color, color[:, 0] % 13],
        "colours and normals": [color, 2 * unit - 1],
        "nine fractions": [unit, unit, unit],
        "remission": [unit[:, 0]],
        "intensity": [color[:, 0]],
        "decibels": [-10 - 20 * unit[:, 0]],
        "padding": [np.zeros(count)],
        "rings": [color[:, 0], np.arange(count) % 32],
    }[kind]
    return np.column_stack([xyz, *more]).astype("<f4")


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("count", [20, 1000, 12_600])
@pytest.mark.parametrize(
    "kind",
    [
        "nothing",
        "colours",
        "colours up to 1",
        "colours and a label",
        "intensity and time",
        "intensity, colours and a label",
        "colours and normals",
        "nine fractions",
    ],
)
def test_a_bin_file_of_another_width_is_refused_until_it_is_named(tmp_path, kind, count, ordered):
    (table := rows_of_width(kind, count, ordered)).tofile(path := tmp_path / "a.bin")
    with pytest.raises(ValueError, match="--columns"):
        read(path)
    assert_array_equal(read(path, columns=list("xyzabcdfgjkl")[: table.shape[1]]).xyz, table[:, :3])


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("count", [301, 1000, 12_600])
@pytest.mark.parametrize("kind", ["remission", "intensity", "decibels", "padding", "rings"])
def test_a_sweep_needs_no_names(tmp_path, kind, count, ordered):
    (table := rows_of_width(kind, count, ordered)).tofile(tmp_path / "a.bin")
    assert_array_equal(read(tmp_path / "a.bin").xyz, table[:, :3])


@pytest.mark.parametrize("width", [3, 4])
def test_a_bin_file_of_doubles_is_refused(tmp_path, width):
    np.random.default_rng(0).random((502, width)).tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match="float32"):
        read(tmp_path / "a.bin")


def save_las(path, point_format, count):
    las = laspy.create(point_format=point_format, file_version="1.4" if point_format > 5 else "1.2")
    las.x, las.y, las.z = np.random.default_rng(0).uniform(1, 100, (3, count))
    las.write(path)
    return path


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize("point_format", [1, 6])
@pytest.mark.parametrize(
    ("count", "counted"), [(900, 899), (900, 300), (50_400, 50_100), (50_400, 50_000), (50_400, 9)]
)
def test_a_las_header_that_counts_too_few_is_refused(
    tmp_path, suffix, point_format, count, counted
):
    path = save_las(tmp_path / f"a{suffix}", point_format, count)
    assert len(read(path)) == count
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, 247 if point_format > 5 else 107, counted)
    path.write_bytes(data)
    for load in (read, lambda path: list(open_scan(path, Hints(), 30_000).pieces())):
        with pytest.raises(ValueError, match=f"counts {counted} points, and leaves out"):
            load(path)


@pytest.mark.parametrize("rest", [bytes(500), b"\0\0LAStools".ljust(60, b"\0") + b"LASX" * 99])
def test_padding_or_an_index_may_follow_the_points_of_a_las_file(tmp_path, rest):
    path = save_las(tmp_path / "a.las", 1, 50)
    path.write_bytes(path.read_bytes() + rest)
    assert len(read(path)) == 50


def array_bytes(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.off", b"OFF\n2 0 0\n1 2 3\n4 5 6\n7 8 9\n", "1 more rows"),
        ("a.npy", array_bytes(XYZ) + XYZ.tobytes(), "counts 60 points"),
        ("a.npy", 2 * array_bytes(XYZ), "several arrays"),
        ("a.pcd", b"FIELDS x y z\nPOINTS 0\nDATA binary_compressed\n\r\0\0\0\x0c", "no points"),
    ],
    ids=["off", "npy", "two arrays", "compressed pcd"],
)
def test_other_headers_that_count_too_few_are_refused(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        read(tmp_path / name)


@pytest.mark.parametrize("counted", [b"10", b"57"])
def test_an_e57_scan_that_counts_too_few_is_refused(tmp_path, counted, crc32c):
    with pytest.importorskip("pye57").E57(str(path := tmp_path / "a.e57"), "w") as file:
        file.write_scan_raw({f"cartesian{a}": v for a, v in zip("XYZ", XYZ.T.copy(), strict=True)})
    data = b"".join(page[:1020] for page in re.findall(rb".{1024}", path.read_bytes(), re.S))
    data = data.replace(b'recordCount="60"', b'recordCount="%s"' % counted)
    path.write_bytes(b"".join(page + crc32c(page) for page in re.findall(rb".{1020}", data, re.S)))
    with pytest.raises(ValueError, match=f"counts {int(counted)} points"):
        read(path)


@pytest.mark.parametrize("quote", ["", '"'])
def test_one_long_remark_takes_only_its_own_memory(tmp_path, quote):
    remark = "long " * 40_000 + "end"
    rows = ["x,y,z,remark", *["1.5,2,3,tree"] * 2000, f"0.5,0,0,{quote}{remark}{quote}"]
    (path := tmp_path / "a.csv").write_text("\n".join(rows))
    tracemalloc.start()
    try:
        write(tmp_path / "b.xyz", read(path))
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
    assert read(tmp_path / "b.xyz").attributes["remark"][-2:].tolist() == ["tree", remark]
    with pytest.raises(ValueError, match="up to its longest, of 200003 characters"):
        write(tmp_path / "b.npz", read(path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("rows", [0, 9000])
@pytest.mark.parametrize("word", ["é", "Bjørn Ås", "São João", "5 € \u2013 “a”", "20 °C", "µ½"])
def test_text_is_decoded_wherever_its_first_accent_is(tmp_path, encoding, rows, word):
    text = "x,y,z,name\n" + "1.5,2,3,oak\n" * rows + f"4.5,5,6,{word}\n"
    (tmp_path / "a.csv").write_text(text, encoding)
    assert read(tmp_path / "a.csv").attributes["name"][-1] == word


@pytest.mark.parametrize("encoding", ["cp1250", "cp1251", "cp932"])
def test_text_in_another_code_page_is_written_back_as_it_came(tmp_path, encoding):
    word = {"cp1250": "žluťoučký", "cp1251": "дерево", "cp932": "基準点"}[encoding]
    (tmp_path / "a.csv").write_bytes(data := f"x,y,z,name\n1.5,2,3,{word}\n".encode(encoding))
    write(tmp_path / "b.csv", read(tmp_path / "a.csv"))
    assert (tmp_path / "b.csv").read_bytes() == data


def copy_file(source, target):
    write(target, read(source))


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reads_and_writes_laz_after_its_parent_has(tmp_path):
    cloud = read(path := save_las(tmp_path / "a.laz", 6, 120_000))
    child = multiprocessing.get_context("fork").Process(
        target=copy_file, args=(path, tmp_path / "b.laz")
    )
    child.start()
    child.join(120)
    child.kill()
    assert_array_equal(read(tmp_path / "b.laz").xyz, cloud.xyz)


def test_point_numbers_are_not_taken_for_x_in_a_bin_file(tmp_path):
    table = np.c_[NUMBERS["with gaps"], np.random.default_rng(0).random((60, 3))].astype("<f4")
    table.tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match="--columns"):
        read(tmp_path / "a.bin")


@pytest.mark.parametrize(
    "text",
    [
        "1,5000.1,5000.2,100,1,2\n5,5001.1,5001.2,101,1,2\n9,5001.4,5001.7,102,1,2\n",
        "1,5000,5000,100.5\n5,5011,5021,101.2\n19,5031,5007,102.7\n40,5002,5070,100.1\n",
    ],
    ids=["heights and codes that pass for colours", "whole x and y"],
)
def test_point_numbers_are_not_taken_for_x_in_a_short_survey(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match="points' numbers"):
        read(tmp_path / "a.csv")


def test_a_short_row_behind_a_comment_sign_is_not_dropped(tmp_path):
    (tmp_path / "a.csv").write_text("name,x,y,z,note\nB,4.5,5,6,oak\n#B2,1.5,2,3\n")
    with pytest.raises(ValueError, match="line 3 may be a comment or a point"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "text",
    [
        "name,x,y,z\n-,-,-,-\n#7,1.5,2,-3\n",
        "name,x,y,z\n#7,1.5,2,\u22123\n",
        "name,X\uff08m\uff09,Y\uff08m\uff09,Z\uff08m\uff09\n#7,1.5,2,-3\n",
    ],
    ids=["dashes for units", "minus sign", "full-width brackets"],
)
def test_a_table_as_people_type_it_has_the_same_points(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, "utf-8")
    assert read(tmp_path / "a.csv").xyz.tolist() == [[1.5, 2, -3]]
