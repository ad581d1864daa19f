import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import sparseconv as sc
from sparseconv.io import PointCloud, from_open3d, read, to_open3d, write
from sparseconv.io import open3d as adapter

XYZ = np.array([[0.1, 0.1, 0.1], [0.4, 0.2, 0.3], [-0.7, 1.2, 0.1]]) + np.array([7e5, 6e6, 0])
FIELDS = {"red": [200, 100, 0], "green": [0, 0, 51], "blue": [0, 0, 255]}
FIELDS |= {"nx": [1.0, 0, 0], "ny": [0, 1.0, 0], "nz": [0, 0, 1.0]}


@pytest.fixture
def o3d():
    try:
        return adapter.import_open3d()
    except ImportError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        (ModuleNotFoundError("open3d"), r"pip install open3d"),
        (ImportError("libGL.so.1: cannot open"), r"libGL\.so\.1.*apt-get install libgl1"),
    ],
)
def test_what_is_missing_comes_with_the_command_that_installs_it(monkeypatch, failure, advice):
    def fail(name):
        raise failure

    monkeypatch.setattr(adapter, "import_module", fail)
    with pytest.raises(ImportError, match=advice):
        to_open3d(PointCloud(XYZ))


@pytest.mark.parametrize("faces", [None, [[2, 0, 1]]])
def test_clouds_and_meshes_go_there_and_back(o3d, faces):
    geometry = to_open3d(PointCloud(XYZ, FIELDS, faces=faces))
    assert_allclose((geometry.vertex_colors if faces else geometry.colors)[2], [0, 0.2, 1])
    cloud = from_open3d(geometry)
    assert_array_equal(cloud.xyz, XYZ)
    assert_array_equal(cloud.faces, faces)
    assert {name: values.tolist() for name, values in cloud.attributes.items()} == FIELDS
    assert len(from_open3d(o3d.t.geometry.PointCloud(XYZ))) == 3


def test_voxel_grids_have_the_voxels_of_voxelize(o3d):
    centres = np.array([[-0.75, 1.25, 0.25], [0.25, 0.25, 0.25]]) + np.array([7e5, 6e6, 0])
    cloud = from_open3d(to_open3d(PointCloud(XYZ, FIELDS), voxel_size=0.5))
    assert_array_equal(cloud.xyz, centres)
    assert cloud.attributes["red"].tolist() == [0, 150]
    x, _ = sc.voxelize(torch.from_numpy(XYZ), torch.ones(3, 1), 0.5)
    bare = from_open3d(to_open3d(x, voxel_size=0.5))
    assert_array_equal(bare.xyz, centres)
    assert not bare.attributes
    assert not len(from_open3d(to_open3d(PointCloud(XYZ[:0]), voxel_size=1)))


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("suffix", [".ply", ".pcd"])
def test_open3d_and_we_read_each_other_s_files(tmp_path, o3d, suffix, as_text):
    theirs, ours = str(tmp_path / f"a{suffix}"), str(tmp_path / f"b{suffix}")
    geometry = to_open3d(PointCloud(np.eye(3), FIELDS))
    o3d.io.write_point_cloud(theirs, geometry, write_ascii=as_text, compressed=True)
    cloud = read(theirs)
    cloud.attributes["classification"] = np.array([2, -1, 6])
    write(ours, cloud)
    for result in (o3d.io.read_point_cloud(ours), to_open3d(cloud)):
        for name in ("points", "colors", "normals"):
            assert_allclose(getattr(result, name), getattr(geometry, name))
