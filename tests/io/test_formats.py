"""PLY, PCD, E57, OFF, sweeps and arrays, against files that are put together by other means."""

import contextlib
import dataclasses
import io
import re
import struct
import tracemalloc
import zipfile

import lzf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sparseconv.io import PointCloud, read, write
from sparseconv.io.columns import Hints
from sparseconv.io.e57.source import E57Source
from sparseconv.io.errors import InputError
from sparseconv.io.fields import field_values, vectors
from sparseconv.io.formats import find, writable_name
from sparseconv.io.scans import open_scan

SQUARE = [[0, 0, 0], [1, 0, 0], [1, 1, 0.5], [0, 1, 0]]
POLYGONS, TRIANGLES = [[2, 1, 0], [0, 1, 2, 3]], [[2, 1, 0], [0, 1, 2], [0, 2, 3]]


def ply(encoding):
    header = (
        f"ply\nformat {encoding} 1.0\ncomment levé\nelement face 2\n"
        "property list uchar int vertex_indices\nproperty short kind\nelement vertex 4\n"
        "property float x\nproperty float y\nproperty float z\nproperty uchar label\nend_header\n"
    )
    rows = [(f"B{len(p)}ih", len(p), *p, -7) for p in POLYGONS]
    rows += [("fffB", *point, 200 + i) for i, point in enumerate(SQUARE)]
    if encoding == "ascii":
        return (header + "".join(" ".join(map(str, row[1:])) + "\n" for row in rows)).encode()
    order = ">" if "big" in encoding else "<"
    return header.encode() + b"".join(struct.pack(order + row[0], *row[1:]) for row in rows)


def pcd(encoding):
    header = (
        "VERSION .7\nFIELDS x y z _ rgb pair\nSIZE 4 4 4 1 4 2\nTYPE F F F U F I\n"
        f"COUNT 1 1 1 2 1 2\nWIDTH 2\nHEIGHT 2\nVIEWPOINT 1 2 3 0 1 0 0\n"
        f"POINTS 4\nDATA {encoding}\n"
    ).encode()
    rows = [(*point, 0, 0, 0xFFC81E0A, i, -i) for i, point in enumerate(SQUARE)]
    if encoding == "ascii":
        return header + "".join(" ".join(map(str, row)) + "\n" for row in rows).encode()
    rows = [struct.pack("<fffBBIhh", *row) for row in rows]
    if encoding == "binary":
        return header + b"".join(rows)
    spans = [(0, 4), (4, 8), (8, 12), (12, 14), (14, 18), (18, 22)]
    plain = b"".join(row[start:end] for start, end in spans for row in rows)
    packed = lzf.compress(plain, 200)
    return header + struct.pack("<II", len(packed), len(plain)) + packed


def archive(save, *args, **arrays):
    stream = io.BytesIO()
    save(stream, *args, **arrays)
    return stream.getvalue()


OFF = b"COFF4 2 0 # glued\n0 0 0 1 2 3\n1 0 0 1 2 3\n\n1 1 .5 1 2 3\n0 1 0 1 2 3\n"
OFF += b"3 2 1 0 9 9 9\n4 0 1 2 3\n"
FILES = {
    **{f"{e}.ply": ply(e) for e in ("ascii", "binary_little_endian", "binary_big_endian")},
    **{f"{e}.pcd": pcd(e) for e in ("ascii", "binary", "binary_compressed")},
    "a.off": OFF,
    "a.npy": archive(np.save, SQUARE),
    "a.npz": archive(np.savez_compressed, points=SQUARE, label=[1, 2, 3, 4], pose=np.eye(2)),
    "a.pts": b"4\n0 0 0 -5\n1 0 0 6\n1 1 .5 7\n0 1 0 8\n",
    "a.csv": b'Site\nX;Y;Z;name\n0;0;0;"a;b"\n1;0;0;c\n1;1;0,5;d\n0;1;0;e\n',
}


def opened(tmp_path, name, data=None, **options):
    (tmp_path / name).write_bytes(FILES[name] if data is None else data)
    return read(tmp_path / name, **options)


def streamed(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    return list(open_scan(tmp_path / name, Hints(), 2).pieces())


@pytest.mark.parametrize("name", FILES)
def test_every_file_is_the_same_in_pieces(tmp_path, in_pieces, name):
    (tmp_path / name).write_bytes(FILES[name])
    in_pieces(tmp_path / name)


@pytest.mark.parametrize("name", FILES)
def test_every_file_has_the_square(tmp_path, name):
    cloud = opened(tmp_path, name)
    assert (cloud.xyz.dtype, cloud.xyz.tolist()) == (np.float64, SQUARE)
    assert all(a.dtype.isnative and a.flags.writeable for a in cloud.attributes.values())
    if name.endswith(("ply", "off")):
        assert cloud.faces.tolist() == TRIANGLES


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_ply_is_written_back_with_its_encoding_types_comments_and_polygons(tmp_path, encoding):
    cloud = opened(tmp_path, f"{encoding}.ply")
    assert cloud.attributes["label"].tolist() == [200, 201, 202, 203]
    write(tmp_path / "b.ply", cloud)
    (header, body), (new_header, new_body) = (
        data.split(b"end_header\n") for data in (ply(encoding), (tmp_path / "b.ply").read_bytes())
    )
    assert sorted(new_header.splitlines()) == sorted(header.splitlines())
    if encoding == "ascii":
        assert new_body.splitlines()[4:] == body.splitlines()[:2]
    else:
        assert new_body == body[-52:] + body[:-52]

    write(tmp_path / "c.ply", dataclasses.replace(cloud, faces=cloud.faces[:1]))
    assert read(tmp_path / "c.ply").faces.tolist() == TRIANGLES[:1]


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd_is_written_back_with_its_encoding_grid_viewpoint_and_colours(tmp_path, encoding):
    write(tmp_path / "b.pcd", opened(tmp_path, f"{encoding}.pcd"))
    tail = f"WIDTH 2\nHEIGHT 2\nVIEWPOINT 1 2 3 0 1 0 0\nPOINTS 4\nDATA {encoding}\n"
    assert tail.encode() in (tmp_path / "b.pcd").read_bytes()
    cloud = read(tmp_path / "b.pcd")
    assert cloud.attributes["pair"].tolist() == [[i, -i] for i in range(4)]
    assert vectors(cloud.attributes, ["red", "green", "blue"]).tolist() == [[200, 30, 10]] * 4


@pytest.mark.parametrize("points", [0, 1, 50])
@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".xyz", ".txt", ".csv", ".npy", ".npz"])
def test_a_new_cloud_keeps_every_bit(tmp_path, suffix, points):
    rng = np.random.default_rng(0)
    xyz = rng.normal(6e6, 100, (points, 3))
    xyz[1:2] = np.nan, np.inf, -np.inf
    attributes = {"file": rng.integers(-(2**40), 2**40, points), "é": rng.normal(size=points)}
    attributes["flag"] = rng.random(points) < 0.5
    if points and suffix not in (".xyz", ".txt", ".csv"):
        attributes["pair"] = rng.random((points, 2), np.float32)
    write(tmp_path / f"a{suffix}", PointCloud(xyz, attributes))
    cloud = read(tmp_path / f"a{suffix}")
    assert_array_equal(cloud.xyz, xyz)
    assert list(cloud.attributes) == list(attributes)
    for name, values in attributes.items():
        assert_array_equal(cloud.attributes[name], values)


def test_moved_points_are_not_rounded_to_the_type_that_they_had(tmp_path):
    cloud = opened(tmp_path, "binary.pcd")
    cloud.xyz += 6e6 + 0.001
    write(tmp_path / "b.pcd", cloud)
    assert_array_equal(read(tmp_path / "b.pcd").xyz, cloud.xyz)


@pytest.mark.parametrize("name", ["ascii.ply", "ascii.pcd"])
@pytest.mark.parametrize(
    ("text", "y"),
    [
        ("6277000.123", 6277000.123),
        ("512700.88", 512700.875),
        ("0.123456789", np.float32(0.123456789)),
    ],
)
def test_text_that_is_finer_than_its_declared_floats_is_not_rounded(tmp_path, name, text, y):
    cloud = opened(tmp_path, name, FILES[name].replace(b"\n1 1 0.5", f"\n1 {text} 0.5".encode()))
    write(tmp_path / f"copy-{name}", cloud)
    assert cloud.xyz[2, 1] == read(tmp_path / f"copy-{name}").xyz[2, 1] == np.float64(y)


@pytest.mark.parametrize(
    "header",
    [
        "ply\rformat binary_little_endian 1.0\relement vertex {}\r"
        "property uchar x\rproperty uchar y\rproperty uchar z\rend_header\r",
        "FIELDS x y z\nSIZE 1 1 1\nTYPE U U U\nPOINTS {}\nDATA binary\n",
    ],
    ids=["ply", "pcd"],
)
def test_binary_rows_that_the_header_does_not_count_are_refused(tmp_path, caplog, header):
    def counting(points):
        data = header.format(points).encode() + bytes([10, 2, 3, 4, 5, 6, 0, 0])
        return opened(tmp_path, "a.ply" if "ply" in header else "a.pcd", data).xyz.tolist()

    assert (counting(2), caplog.text) == ([[10, 2, 3], [4, 5, 6]], "")
    with pytest.raises(ValueError, match="leaves out 5 bytes"):
        counting(1)
    with pytest.raises(ValueError, match="counts no points"):
        counting(0)


@pytest.mark.parametrize("name", ["ascii.ply", "ascii.pcd", "a.off"])
@pytest.mark.parametrize("ending", [b"\r\n", b"\r"])
@pytest.mark.parametrize("mark", [b"", "\ufeff".encode()])
def test_text_reads_with_any_line_ending_and_a_byte_order_mark(tmp_path, name, ending, mark):
    assert opened(tmp_path, name, mark + FILES[name].replace(b"\n", ending)).xyz.tolist() == SQUARE


def test_an_off_file_needs_no_keyword(tmp_path):
    assert opened(tmp_path, "a.off", OFF.removeprefix(b"COFF")).faces.tolist() == TRIANGLES


def test_an_archive_keeps_its_names_and_its_other_arrays(tmp_path):
    cloud = opened(tmp_path, "a.npz")
    assert list(cloud.attributes) == ["label"]
    write(tmp_path / "b.npz", cloud)
    with np.load(tmp_path / "b.npz") as arrays:
        assert {name: values.tolist() for name, values in arrays.items()} == {
            "points": SQUARE,
            "label": [1, 2, 3, 4],
            "pose": [[1, 0], [0, 1]],
        }
    apart = archive(np.savez, Z=[3], X=[1], Y=[2])
    assert opened(tmp_path, "c.npz", apart).xyz.tolist() == [[1, 2, 3]]


def test_sweeps_of_four_and_five_values_are_told_apart(tmp_path):
    rows = np.random.default_rng(0).random((20, 5), np.float32) * np.float32([9, 9, 9, 1, 1])
    assert_array_equal(
        opened(tmp_path, "a.bin", rows[:, :4].tobytes()).attributes["remission"], rows[:, 3]
    )
    assert_array_equal(
        opened(tmp_path, "a.bin", rows.tobytes(), columns=list("ixyzt")).xyz, rows[:, 1:4]
    )
    rows[:, 4] = np.arange(20)
    for name in ("a.pcd.bin", "renamed.bin"):
        assert_array_equal(opened(tmp_path, name, rows.tobytes()).attributes["ring"], range(20))


def write_e57(path):
    fields = dict(
        zip(["cartesianX", "cartesianY", "cartesianZ"], np.array(SQUARE).T.copy(), strict=True)
    )
    with pytest.importorskip("pye57").E57(str(path), "w") as file:
        file.write_scan_raw(fields | {"cartesianInvalidState": np.int8([0, 2, 0, 0])})
        pose = {"rotation": np.sqrt([0.5, 0, 0, 0.5]), "translation": np.array([7e5, 6e6, 9])}
        file.write_scan_raw(fields | {"intensity": np.float32([1, 2, 3, 4])}, **pose)
    return path


def test_e57_scans_are_joined_by_their_poses_and_keep_invalid_points_as_nan(tmp_path):
    cloud = read(write_e57(tmp_path / "a.e57"))
    turned = [[7e5 - y, 6e6 + x, 9 + z] for x, y, z in SQUARE]
    assert_allclose(cloud.xyz, [SQUARE[0], [np.nan] * 3, *SQUARE[2:], *turned], rtol=0, atol=1e-6)
    assert cloud.attributes["intensity"].tolist() == [0, 0, 0, 0, 1, 2, 3, 4]


@pytest.mark.parametrize("suffix", [".e57", ".ply", ".csv"])
def test_a_field_that_an_e57_scan_lacks_is_not_taken_for_zero(tmp_path, suffix):
    cloud = read(write_e57(tmp_path / "a.e57"))
    if suffix != ".e57":
        write(tmp_path / f"b{suffix}", cloud)
        cloud = read(tmp_path / f"b{suffix}")
    assert_array_equal(field_values(cloud.attributes, "intensity"), [np.nan] * 4 + [1, 2, 3, 4])


@pytest.mark.parametrize(("copies", "key"), [(1, "crs"), (200, "crs_part")])
def test_a_coordinate_system_goes_into_short_ascii_comments_of_a_ply(tmp_path, copies, key):
    source = E57Source('AREA["6°E to 12°E"],' * copies)
    write(tmp_path / "a.ply", PointCloud(SQUARE, _source=source))
    header = (tmp_path / "a.ply").read_bytes().partition(b"end_header")[0].decode("ascii")
    assert max(map(len, header.splitlines())) < 1024
    parts = [line.partition(f"comment {key} ")[2] for line in header.splitlines()]
    assert "".join(parts).encode().decode("unicode_escape") == source.system


@pytest.mark.parametrize("name", [*(name for name in FILES if name != "a.csv"), "a.e57"])
@pytest.mark.parametrize("load", [opened, streamed])
def test_a_file_cut_anywhere_is_refused(tmp_path, name, load):
    data = FILES.get(name) or write_e57(tmp_path / name).read_bytes()
    # Text that lacks only the end of its last number is a valid file.
    end = len(data) - 3 if name.startswith("ascii") or name.endswith(("off", "pts")) else len(data)
    for size in range(0, end - 1, 1 + len(data) // 150):
        with pytest.raises(InputError, match=re.escape(name)):
            load(tmp_path, name, data[:size])


@pytest.mark.parametrize("count", [b"9", b"4000000000"])
@pytest.mark.parametrize("load", [opened, streamed])
def test_an_e57_scan_that_overstates_its_points_is_refused(tmp_path, count, load, crc32c):
    data = write_e57(tmp_path / "a.e57").read_bytes()
    text = b"".join(data[start : start + 1020] for start in range(0, len(data), 1024))
    # The indentation that follows makes room for the digits.
    pattern = rb'recordCount="4">\n {%d}' % max(len(count) - 2, 0)
    claim = b'recordCount="%s">' % count + b"\n" * (len(count) == 1)
    text = re.sub(pattern, claim, text, count=1)
    pages = [text[start : start + 1020] for start in range(0, len(text), 1020)]
    with pytest.raises(InputError, match=rf"(promises|cannot hold) {int(count)} points"):
        load(tmp_path, "a.e57", b"".join(page + crc32c(page) for page in pages))


def overstated_array():
    return FILES["a.npy"].replace(b"(4, 3), }" + b" " * 9, b"(4000000000, 3), }")


@pytest.mark.parametrize("name", [name for name in FILES if name != "a.csv"])
@pytest.mark.parametrize("load", [opened, streamed])
def test_billions_of_points_are_refused_without_making_room_for_them(tmp_path, name, load):
    data = re.sub(rb"(vertex |POINTS |OFF|^)4\b", rb"\g<1>4000000000", FILES[name], count=1)
    data = data.replace(b"WIDTH 2", b"WIDTH 2000000000")
    if name == "a.npy":
        data = overstated_array()
    elif name == "a.npz":
        with zipfile.ZipFile(stream := io.BytesIO(), "w") as members:
            members.writestr("xyz.npy", overstated_array())
        data = stream.getvalue()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"(promises|cannot be) (4|12)0{8}"):
            load(tmp_path, name, data)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", FILES)
def test_damaged_files_are_read_or_refused_and_nothing_else(tmp_path, name):
    rng, refused = np.random.default_rng(0), 0
    words = [b"", b"0", b"-1", b"4000000000", b"nan", b"1e999", b'"', b"\n", b",", b"\xff", b"list"]
    spans = [match.span() for match in re.finditer(rb"[\w.]+|.", FILES[name], re.S)]
    for _ in range(150):
        data = bytearray(FILES[name])
        for index in rng.integers(len(spans), size=rng.integers(1, 3)):
            data[slice(*spans[index])] = rng.choice([rng.bytes(1).hex().encode(), *words])
        refused += 1
        with contextlib.suppress(InputError):
            cloud = opened(tmp_path, name, data)
            refused -= 1
    assert 0 < refused < 150
    write(writable_name(tmp_path / f"last-{name}"), dataclasses.replace(cloud, attributes={}))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.npy", archive(np.save, np.array([{}])), "never unpickled"),
        ("a.npz", archive(np.savez, xyz=SQUARE, o=np.array([{}] * 4)), "never unpickled"),
        ("a.npz", archive(np.savez, a=SQUARE, b=SQUARE), "expected arrays x, y and z.*got a, b"),
        ("a.npy", archive(np.save, np.ones((3, 500))), "transpose it"),
        ("a.bin", bytes(18), "18 bytes are not rows"),
        ("a.off", OFF.replace(b"3 2 1 0", b"3 2 1 4"), "uses vertex 4, but there are 4"),
        ("a.ply", ply("ascii").replace(b"float z", b"float w"), "got x, y, w, label"),
        ("a.ply", ply("ascii").replace(b"vertex 4", b"vertex 3"), "1 more rows"),
        ("a.pcd", pcd("binary").replace(b"POINTS 4", b"POINTS 3"), "WIDTH x HEIGHT is 4"),
        ("a.e57", b"something else", "not an E57"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(tmp_path, name, data, cause):
    with pytest.raises(ValueError, match=cause):
        opened(tmp_path, name, data)


@pytest.mark.parametrize(
    ("name", "attributes", "cause"),
    [
        ("a.ply", {"time": [2**60]}, "need 64 bits"),
        ("a.pcd", {"name": ["oak"]}, "cannot hold the attribute 'name'"),
        ("a.csv", {"x": [1]}, "two fields are called 'x'"),
        ("a.npz", {"thing": [{}]}, "no pickling"),
        ("a.e57", {}, r"ends in \.las"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, name, attributes, cause):
    with pytest.raises(ValueError, match=cause):
        write(tmp_path / name, PointCloud([[1, 2, 3]], attributes))
    assert not list(tmp_path.iterdir())


def test_a_folder_is_searched_through_its_links_but_not_in_circles(tmp_path):
    for folder in ("survey", "elsewhere"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "scan.xyz").write_text("1 2 3\n")
    (tmp_path / "survey/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "survey")
    (tmp_path / "survey/up").symlink_to(tmp_path)
    names = find([tmp_path / "survey"]).values()
    assert [name.as_posix() for name in names] == ["linked/scan.xyz", "scan.xyz"]


def test_a_folder_gives_its_scans_and_not_its_notes(tmp_path, caplog):
    (tmp_path / "velodyne").mkdir()
    notes = {"README.txt": "Flown on 2 5 2024\nby us\nin rain", "poses.txt": "1 0 0 0\n"}
    for name, text in {**notes, "scan.txt": "1 2 3\n", "bad.xyz": "prose"}.items():
        (tmp_path / name).write_text(text)
    assert [path.name for path in find([tmp_path])] == ["bad.xyz", "scan.txt"]
    assert all(f"{name}: skipped" in caplog.text for name in notes)


@pytest.mark.parametrize("label", ["300", "-1", "1.5", "nan"])
def test_a_number_that_its_declared_type_cannot_hold_is_refused(tmp_path, label):
    properties = "".join(
        f"property {p}\n" for p in ("float x", "float y", "float z", "uchar label")
    )
    text = f"ply\nformat ascii 1.0\nelement vertex 1\n{properties}end_header\n0 0 0 {label}\n"
    (tmp_path / "a.ply").write_text(text)
    with pytest.raises(InputError, match=f"'{label}' to uint8"):
        read(tmp_path / "a.ply")
