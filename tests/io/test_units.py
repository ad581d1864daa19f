import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct
from numpy.testing import assert_allclose

from sparseconv.io import PointCloud, read, write
from sparseconv.io.columns import Hints
from sparseconv.io.fields import intensity_scale, with_linear_intensity
from sparseconv.io.scans import open_scan
from sparseconv.io.units import in_metres, metres_per_unit

FOOT, US_FOOT = 0.3048, 0.3048006096012192
XYZ = np.array([[10.0, 20, 30], [11, 22, 33]])


def cloud_in(tmp_path, system, xyz=XYZ, wkt=None, wkt_bit=False):
    """``system`` is a name to write as WKT, a dict of GeoTIFF keys, or None."""
    las = laspy.create(point_format=6 if isinstance(system, str) else 1)
    if isinstance(system, str):
        las.header.add_crs(pyproj.CRS(system))
    elif system:
        directory = GeoKeyDirectoryVlr()
        directory.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in system.items()]
        directory.geo_keys_header.number_of_keys = len(system)
        las.vlrs.append(directory)
    if wkt:
        las.vlrs.append(laspy.VLR("LASF_Projection", 2112, "", wkt))
        las.header.global_encoding.wkt = wkt_bit
    las.x, las.y, las.z = xyz.T
    las.write(tmp_path / "a.las")
    return read(tmp_path / "a.las")


@pytest.mark.parametrize(
    ("system", "horizontal", "vertical"),
    [
        ("EPSG:2154", 1, 1),
        ("EPSG:2992", FOOT, FOOT),
        ("EPSG:2263", US_FOOT, US_FOOT),
        ("EPSG:2991+6360", 1, US_FOOT),
        ("EPSG:2263+5715", US_FOOT, 1),
        ({1024: 1, 3072: 2263, 4096: 4979}, US_FOOT, 1),
        ({1024: 1, 3072: 2263}, US_FOOT, US_FOOT),
        ({1024: 1, 3072: 26912, 4099: 9002}, 1, FOOT),
        ({1024: 1, 3072: 26912, 4096: 6360}, 1, US_FOOT),
        ({1024: 1, 2048: 4269, 3072: 32767, 3076: 9003}, US_FOOT, US_FOOT),
    ],
)
def test_units_come_from_the_coordinate_system(tmp_path, caplog, system, horizontal, vertical):
    metres = in_metres(cloud_in(tmp_path, system), None, "a")
    assert_allclose(metres, XYZ * [horizontal, horizontal, vertical], rtol=1e-12)
    assert not caplog.text


@pytest.mark.parametrize(("wkt_bit", "unit"), [(False, 1), (True, US_FOOT)])
def test_the_header_chooses_between_keys_and_wkt_in_any_encoding(tmp_path, wkt_bit, unit):
    wkt = pyproj.CRS(2263).to_wkt("WKT1_GDAL").replace("Long Island", "Île").encode("latin-1")
    cloud = cloud_in(tmp_path, {1024: 1, 3072: 2154}, wkt=wkt + b"\0", wkt_bit=wkt_bit)
    assert_allclose(in_metres(cloud, None, "a"), XYZ * unit, rtol=1e-12)


def test_metres_are_assumed_with_a_notice(tmp_path, caplog):
    cloud = cloud_in(tmp_path, None)
    assert_allclose(in_metres(cloud, "us-ft", "a"), XYZ * US_FOOT)
    assert not caplog.text
    assert_allclose(in_metres(cloud, None, "a"), XYZ)
    assert "assuming metres" in caplog.text


def test_given_units_override_the_file_with_a_notice(tmp_path, caplog):
    assert_allclose(in_metres(cloud_in(tmp_path, "EPSG:2154"), "ft", "a"), XYZ * FOOT)
    assert "says otherwise" in caplog.text


@pytest.mark.parametrize("units", [None, "m"])
@pytest.mark.parametrize(
    "system", ["EPSG:4326", "EPSG:4326+5703", {1024: 2}, {2048: 4326}, {1024: 2, 3072: 0}]
)
def test_degrees_are_refused(tmp_path, system, units):
    with pytest.raises(ValueError, match="in degrees"):
        in_metres(cloud_in(tmp_path, system), units, "a")


def test_units_can_vouch_for_coordinates_that_cannot_be_degrees(tmp_path):
    cloud = cloud_in(tmp_path, "EPSG:4326", XYZ + 5000)
    assert_allclose(in_metres(cloud, "m", "a"), XYZ + 5000)


def test_undeclared_degrees_are_recognised():
    cloud = PointCloud([[3.8, 43.6, 20], [3.801, 43.601, 45]])
    with pytest.raises(ValueError, match="look like degrees"):
        in_metres(cloud, None, "a")


def test_geocentric_coordinates_are_refused(tmp_path):
    with pytest.raises(ValueError, match="geocentric"):
        in_metres(cloud_in(tmp_path, "EPSG:4978"), None, "a")


ROWS = "10,20,30\n11,22,33\n"
PLY = "ply\nformat ascii 1.0\n{}\nelement vertex 1\n{}end_header\n10 20 30\n".format(
    "{}", "".join(f"property float {axis}\n" for axis in "xyz")
)
PCD = "# .PCD v0.7\n{}\nFIELDS x y z\nPOINTS 1\nDATA ascii\n10 20 30\n"


def declared(tmp_path, name, text, units=None, **hints):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return metres_per_unit(read(tmp_path / name, **hints), units, "a").tolist()


@pytest.mark.parametrize(
    ("head", "horizontal", "vertical"),
    [
        ("X (ft),Y (ft),Z (ft)", FOOT, FOOT),
        ("x_mm,y_mm,z_mm", 0.001, 0.001),
        ("X in cm,Y in cm,Z in cm", 0.01, 0.01),
        ("X [in],Y [in],Z [in]", 0.0254, 0.0254),
        ("Easting (US survey feet),Northing (ftUS),Elevation (m NAVD88)", US_FOOT, 1),
        ("Easting_ft_us,Northing_ft_us,Elevation", US_FOOT, US_FOOT),
        ("Rechts [cm],Hoch [cm],Höhe [cm]", 0.01, 0.01),
        ("x,y,z\nft,ft,ft", FOOT, FOOT),
        ("x,y,z\n[m],[m],[feet]", 1, FOOT),
        ("x,y,z\n# mm,mm,mm", 0.001, 0.001),
        ("Units: US Survey Feet\nx,y,z", US_FOOT, US_FOOT),
        ("Units,Feet,\nx,y,z", FOOT, FOOT),
        ("Site 4 coordinates (mm)\nx,y,z", 0.001, 0.001),
        ("# All coordinates are in millimetres.", 0.001, 0.001),
        ("# Horizontal units: metres; vertical units: feet\n# Angle units: degrees", 1, FOOT),
        ("# NAD83 / Long Island (EPSG:2263)\nx (ft),y (ft),z (ft)", US_FOOT, US_FOOT),
    ],
)
def test_units_come_from_a_text_header(tmp_path, caplog, head, horizontal, vertical):
    factors = declared(tmp_path, "a.csv", f"{head}\n{ROWS}")
    assert_allclose(factors, [horizontal, horizontal, vertical], rtol=1e-12)
    assert not caplog.text


@pytest.mark.parametrize(
    ("comment", "unit"),
    [
        ("units feet", FOOT),
        ("Unit = mm", 0.001),
        ("coordinates in centimeters", 0.01),
        ("crs EPSG:2263", US_FOOT),
        ("accuracy 5 mm", 1),
        ("flown at 3000 ft", 1),
        ("range units: mm", 1),
        ("converted from EPSG:2263", 1),
        ("points in front of the wall", 1),
    ],
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.ply", PLY.format("comment {}")),
        ("a.ply", PLY.format("obj_info {}")),
        ("a.pcd", PCD.format("# {}")),
        ("a.off", "OFF\n# {}\n1 0 0\n10 20 30\n"),
        ("a.xyz", "// {}\n10 20 30\n"),
    ],
)
def test_units_come_from_comments_that_state_them(tmp_path, name, text, comment, unit):
    assert_allclose(declared(tmp_path, name, text.format(comment)), unit, rtol=1e-12)


def test_units_follow_their_columns_and_an_archive_s_note(tmp_path):
    text = f"RL (ft),N (m),E (m)\n{ROWS}"
    assert declared(tmp_path, "a.csv", text, columns=list("zyx")) == [1, 1, FOOT]
    np.savez(tmp_path / "a.npz", xyz=XYZ, units="mm")
    assert_allclose(in_metres(read(tmp_path / "a.npz"), None, None), XYZ / 1000)


@pytest.mark.parametrize(
    ("head", "settled"),
    [("x,y,z (ft)", [0.01, 0.01, FOOT]), ("# units: m\nx (ft),y (ft),z (ft)", [0.01] * 3)],
)
def test_unclear_units_are_refused_until_they_are_given(tmp_path, head, settled):
    with pytest.raises(ValueError, match="give --units"):
        declared(tmp_path, "a.csv", f"{head}\n{ROWS}")
    assert declared(tmp_path, "a.csv", f"{head}\n{ROWS}", "cm") == settled


@pytest.mark.parametrize(
    ("head", "cause"),
    [("x (deg),y (deg),z (m)", "in degrees"), ("# crs EPSG:4978\nx,y,z", "geocentric")],
)
def test_a_text_header_can_say_that_its_points_are_no_map(tmp_path, head, cause):
    with pytest.raises(ValueError, match=cause):
        declared(tmp_path, "a.csv", f"{head}\n{ROWS}")


@pytest.mark.parametrize(
    ("name", "text", "linear"),
    [
        ("a.pts", "2\n1 2 3 5\n4 5 6 -2048\n", [2053, 0]),
        ("a.pts", "2\n1 2 3 5\n4 5 6 200\n", [5, 200]),
        ("a.csv", "x,y,z,Reflectance [dB]\n1,2,3,-10\n4,5,6,0\n", [0.1, 1]),
        ("a.csv", "x,y,z,intensity\nm,m,m,dB\n1,2,3,20\n4,5,6,0\n", [100, 1]),
    ],
)
def test_intensities_have_the_scale_that_their_file_declares(tmp_path, name, text, linear):
    (path := tmp_path / name).write_text(text)
    write(tmp_path / "b.ply", read(path))
    for cloud in (read(path), open_scan(path, Hints(), 1).head, read(tmp_path / "b.ply")):
        attributes = with_linear_intensity(read(path).attributes, intensity_scale(cloud))
        assert_allclose(attributes["intensity"], linear)


@pytest.mark.parametrize("units", [None, "m"])
def test_geocentric_numbers_are_refused_without_a_system_to_say_so(units):
    to_earth = pyproj.Transformer.from_crs(4979, 4978)
    for place in np.random.default_rng(0).uniform([-90, -180, -400], [90, 180, 8000], (50, 3)):
        with pytest.raises(ValueError, match="geocentric"):
            in_metres(PointCloud(XYZ % 50 + to_earth.transform(*place)), units, None)
    # This place in Sweden is, in UTM, an Earth's radius from the origin.
    in_metres(PointCloud(XYZ % 50 + [500_000, 6_358_000, 300]), units, None)
