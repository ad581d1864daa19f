"""Reading and writing point clouds. The file's suffix chooses the format."""

from .cloud import PointCloud
from .formats import read, write
from .open3d import from_open3d, to_open3d

__all__ = ["PointCloud", "from_open3d", "read", "to_open3d", "write"]
