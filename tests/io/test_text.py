import csv

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sparseconv.io import PointCloud, read, write

XYZ = [[1289.15, 4978.612, -0.76], [1290.5, 4979.125, 12.5], [1291.255, 4980, 1.75]]
PLAIN = "x,y,z,i\n1289.15,4978.612,-0.76,12\n1290.5,4979.125,12.5,8\n1291.255,4980,1.75,15\n"
ROWS = PLAIN.splitlines()
FORMS = {
    "plain": PLAIN,
    "no header": PLAIN.partition("\n")[2],
    "upper case": PLAIN.upper(),
    "units": PLAIN.replace("x,y,z", "Easting (m),Northing [m],Elevation (m)"),
    "units in a row": PLAIN.replace("i\n", "i\nm,m,m,-\n"),
    "comments": "# by us\n" + PLAIN.replace("8\n", "8\n# 1 2 3 4 and on\n"),
    "comment header": "//" + PLAIN.replace(",", " "),
    "tabs": PLAIN.replace(",", "\t"),
    "aligned": PLAIN.replace(",", "  \t "),
    "bars": PLAIN.replace(",", " | "),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "decimal commas and spaces": PLAIN.replace(",", " ").replace(".", ","),
    "quoted decimal commas": "".join(
        '"' + r.replace(",", '" "').replace(".", ",").replace(" ", ",") + '"\n' for r in ROWS
    ),
    "grouped": PLAIN.replace(",", ";")
    .replace(".", ",")
    .replace("12", "1.2", 1)
    .replace("49", "4\u202f9"),
    "lines quoted whole": "".join(f'"{row}"\n' for row in ROWS),
    "titles and gaps": "Site 4, 2 May\nFlown on 2 5 2024\n,,,\n\n"
    + PLAIN.replace("8\n", "8\n\n,,,\n"),
    "separators at the end": PLAIN.replace("\n", ",\n"),
    "joined files": f"{ROWS[0]}\n{ROWS[1]}\n{ROWS[0]}\n{ROWS[2]}\n{ROWS[3]}",
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "minus sign": PLAIN.replace("-", "\u2212"),
}


def saved(tmp_path, text, name="a.txt", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_points_and_takes_a_new_column(tmp_path, caplog, form, encoding):
    cloud = read(saved(tmp_path, FORMS[form], encoding=encoding))
    assert cloud.xyz.tolist() == XYZ
    assert [values.tolist() for values in cloud.attributes.values()] == [[12, 8, 15]]
    cloud.attributes["new"] = np.array([0.5, -1, 2])
    write(tmp_path / "b.txt", cloud)
    again = read(tmp_path / "b.txt")
    assert again.xyz.tolist() == XYZ
    assert [values.tolist() for values in again.attributes.values()] == [[12, 8, 15], [0.5, -1, 2]]
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_the_same_in_pieces(tmp_path, in_pieces, form, encoding):
    in_pieces(saved(tmp_path, FORMS[form], encoding=encoding), steps=[1, 8])


def test_writing_back_keeps_the_layout_and_every_unchanged_cell(tmp_path):
    lines = [
        "Levé 7",
        "Nr;Höhe;Y;X;Z;Time",
        '007;"a;b";2,50;1,0;3;1700000000123456789',
        "008;;5;4;;2",
    ]
    cloud = read(saved(tmp_path, "\r\n".join(lines), "a.csv", "cp1252"))
    assert_array_equal(cloud.xyz, [[1, 2.5, 3], [4, 5, np.nan]])
    assert cloud.attributes["Höhe"].tolist() == ["a;b", ""]
    assert cloud.attributes["Time"].tolist() == [1700000000123456789, 2]
    cloud.attributes["p"] = np.float32([0.1, 1])
    write(tmp_path / "b.csv", cloud)
    added = ["", ";p", ";0,1", ";1,0"]
    expected = "".join(f"{line}{more}\r\n" for line, more in zip(lines, added, strict=True))
    assert (tmp_path / "b.csv").read_bytes() == expected.encode("cp1252")


def test_text_stays_text(tmp_path):
    words = ["=1+1", 'say "a", b', "two\nlines", "'@home", "#3", "é"]
    write(tmp_path / "a.csv", PointCloud(np.ones((6, 3)), {"=name": words}))
    with open(tmp_path / "a.csv", newline="", encoding="utf-8") as stream:
        cells = [row[3] for row in csv.reader(stream)]
    assert cells == ["'=name", "'=1+1", *words[1:3], "''@home", *words[4:]]
    assert read(tmp_path / "a.csv").attributes["=name"].tolist() == words


@pytest.mark.parametrize(
    ("name", "row", "attributes"),
    [
        ("a.xyz", "9 8 7", ["red", "green", "blue"]),
        ("a.xyz", "0.6 0 0.8", ["nx", "ny", "nz"]),
        ("a.xyz", "9 8 7 2", ["column_4", "column_5", "column_6", "column_7"]),
        ("a.xyz", "9 8 7 oak", ["red", "green", "blue", "column_7"]),
        ("a.pts", "9 8 7 2", ["intensity", "red", "green", "blue"]),
    ],
)
def test_bare_columns_are_named_only_beyond_doubt(tmp_path, name, row, attributes):
    assert list(read(saved(tmp_path, f"1.5 2 3 {row}\n", name)).attributes) == attributes


def test_a_pts_file_has_as_many_points_as_its_blocks_promise(tmp_path):
    text = "2\n1 2 3\n4 5 6\n1\n7 8 9\n"
    assert read(saved(tmp_path, text, "a.pts")).xyz[:, 0].tolist() == [1, 4, 7]
    with pytest.raises(ValueError, match="promises 3 points and has 2"):
        read(saved(tmp_path, text[:-6], "a.pts"))


@pytest.mark.parametrize(
    ("text", "option", "first"),
    [
        ("1,250\t2,500\t3\n", {"decimal": ","}, [1.25, 2.5, 3]),
        ("1,250\t2,500\t3\n", {"decimal": "."}, [1250, 2500, 3]),
        ("1,5,2,5,3,5\n", {"decimal": "."}, [1, 5, 2]),
        ("1 .5 .6 .7\n2 .5 .6 .7\n3 .5 .6 .7\n", {"columns": list("nyxz")}, [0.6, 0.5, 0.7]),
        ("P1 .5 .6 .7\nP2 .5 .6 .7\n", {"columns": ["id", "x", "y", "z"]}, [0.5, 0.6, 0.7]),
        ("a,b,c,d\n1,2,3,4\n", {"columns": list("txyz")}, [2, 3, 4]),
        ("Northing,Easting,RL\n1,2,3\n", {"columns": list("yxz")}, [2, 1, 3]),
        ("depth,x,y\n1,2,3\n", {"columns": list("zxy")}, [2, 3, 1]),
        ("lat,lon,alt\n43.6,3.8,20\n", {"columns": list("yxz")}, [3.8, 43.6, 20]),
    ],
)
def test_doubt_names_the_option_that_settles_it(tmp_path, text, option, first):
    with pytest.raises(ValueError, match=f"--{next(iter(option))}"):
        read(saved(tmp_path, text))
    assert read(tmp_path / "a.txt", **option).xyz[0].tolist() == first


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PLAIN[:-9], "line 4 has 2 values"),
        (PLAIN.replace("4979.125", "oops"), "line 3: expected a number for y, got 'oops'"),
        ("1 2\n3 4 5\n6 7 8\n", "line 2 has 3 values, but line 1 has 2"),
        ("1 oops oops\n3 4 5\n6 7 8\n", "line 1: expected a number for y"),
        (PLAIN.replace(".", ","), "header has 4 names, but line 2 has 7|line 4 has"),
        ("x;y;z\n1.5;2,5;3\n", "got '2,5'; the decimal mark is '.'"),
        ("about 1 2 3\n3 4 5\n6 7 8\n", "line 2 has 3 values, but line 1 has 4"),
        (PLAIN + "Total,1,2,3\n", "line 5 sums up"),
        (PLAIN + '1,2,3,"open\n', "line 5 opens a quotation"),
        ("x,y,z,a,a\n1,2,3,4,5\n", "two fields are called 'a'"),
        ("Dear reader,\nno points here.\n", "at least three numbers"),
    ],
)
def test_damage_is_refused_by_line(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(saved(tmp_path, text))


def test_three_names_may_be_in_any_language(tmp_path):
    assert read(saved(tmp_path, "Rechts;Hoch;Z\n1;2;3\n")).xyz.tolist() == [[1, 2, 3]]


def test_a_new_attribute_may_not_pass_for_a_coordinate(tmp_path):
    cloud = read(saved(tmp_path, "E,N,H\n1,2,3\n"))
    cloud.attributes["height"] = np.array([9.0])
    with pytest.raises(ValueError, match="'height' would be read back as a coordinate"):
        write(tmp_path / "b.txt", cloud)


def test_a_word_among_numbers_gets_a_notice(tmp_path, caplog):
    cloud = read(saved(tmp_path, PLAIN.replace(",8\n", ",#REF!\n")))
    assert cloud.attributes["i"].tolist() == ["12", "#REF!", "15"]
    assert "line 3: expected a number for i" in caplog.text


@pytest.mark.parametrize("line", [2, 3])
def test_a_spreadsheet_s_error_does_not_pass_for_a_comment(tmp_path, line):
    rows = ["x,y,z", "1.5,2,3", "4.5,5,6", "7.5,8,9"]
    rows[line - 1] = "#DIV/0!,2,3"
    (tmp_path / "a.csv").write_text("\n".join(rows))
    with pytest.raises(ValueError, match=f"line {line}: expected a number for x, got '#DIV/0!'"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize(("row", "places"), [(",-,-,-,", 1), ("-,-,-,-,-", 1), ("P0,-,-,-,", 2)])
def test_a_row_of_dashes_is_a_point_only_if_it_has_a_name(tmp_path, row, places):
    cloud = read(saved(tmp_path, f"name,x,y,z,remark\n{row}\nP1,1.5,2,3,kerb\n", "a.csv"))
    assert len(cloud) == places
    assert cloud.xyz[-1].tolist() == [1.5, 2, 3]
