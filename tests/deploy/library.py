"""The C API of the installed library, through ctypes."""

import ctypes
from ctypes import POINTER, byref, c_double, c_int, c_int64, c_size_t, c_void_p
from functools import cache

import torch

from deploy import cases

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
OK, INVALID_ARGUMENT, INVALID_FILE, OUT_OF_MEMORY, DEVICE_ERROR = range(5)
ALLOCATE = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t)
RELEASE = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)


def struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": [*fields.items()]})


_DOUBLES = POINTER(c_double)
Allocator = struct(allocate=ALLOCATE, release=RELEASE, user=c_void_p)
Options = struct(threads=c_int, allow_tf32=c_int, max_voxels=c_int)
Cloud = struct(
    rows=c_int64, axes=c_int, channels=c_int, coords=c_void_p, features=c_void_p, dtype=c_int,
    samples=c_int, shape=c_void_p,
)  # fmt: skip
Points = struct(
    count=c_int64, axes=c_int, channels=c_int, positions=c_void_p, features=c_void_p,
    position_step=c_int, feature_step=c_int, sample=c_int,
)  # fmt: skip
VoxelGrid = struct(
    voxel_size=_DOUBLES, lower=_DOUBLES, upper=_DOUBLES, reduction=c_int, max_voxels=c_int,
    max_points=c_int, reverses_axes=c_int,
)  # fmt: skip


class LibraryError(Exception):
    """Its arguments are the status and the message."""


@cache
def library():
    prefix = cases.runner().parents[1]
    loaded = ctypes.CDLL(next(prefix.glob("lib*/**/libsparseconv.so")))
    loaded.sparseconv_last_error.restype = ctypes.c_char_p
    loaded.sparseconv_context_bytes.restype = c_size_t
    return loaded


def call(name, *arguments):
    if status := getattr(library(), f"sparseconv_{name}")(*arguments):
        raise LibraryError(status, library().sparseconv_last_error().decode())


def address(tensor):
    return c_void_p(tensor.data_ptr())


class Program:
    def __init__(self, path, device, allocator=None):
        self.handle, self._destroy = c_void_p(), library().sparseconv_program_destroy
        given = None if allocator is None else byref(allocator)
        call("program_open", bytes(path), -(device == "cpu"), given, byref(self.handle))

    def __del__(self):
        self._destroy(self.handle)


class Context:
    def __init__(self, program, stream=None, **options):
        self.handle, self._destroy = c_void_p(), library().sparseconv_context_destroy
        self.stream = c_void_p(stream and stream.cuda_stream)
        call("context_create", program.handle, byref(Options(1, **options)), byref(self.handle))

    def __del__(self):
        self._destroy(self.handle)

    def bytes(self):
        return library().sparseconv_context_bytes(self.handle)

    def run(self, x):
        sizes, dtype = (len(x), 3, x.features.shape[1]), DTYPES.index(x.dtype)
        cloud = Cloud(*sizes, address(x.coords), address(x.features), dtype)
        call("run", self.handle, byref(cloud), self.stream)

    def read(self, output, columns, device="cpu", dtype=torch.float32, capacity=None):
        call("output_rows", self.handle, output, byref(rows := c_int64()))
        coords = torch.empty(rows.value, 4, dtype=torch.int32, device=device)
        features = torch.empty(rows.value, columns, dtype=dtype, device=device)
        buffers = c_int64(capacity or rows.value), address(coords), address(features)
        call("read_output", self.handle, output, *buffers, DTYPES.index(dtype), self.stream)
        call("wait", self.handle, self.stream)
        return features, coords

    def voxelize(self, records, size, bounds=(None, None), reduce="mean", sample=0, **limits):
        """The first three floats of a record are its position, and the last two its features."""
        count, step = records.shape
        points = Points(count, 3, 2, address(records), address(records[:, -2:]), step, step, sample)
        arrays = [each and (c_double * 3)(*each) for each in (size, *bounds)]
        grid = VoxelGrid(*arrays, ["mean", "sum", "max", "first"].index(reduce), **limits)
        coords, features = records.new_empty(count, 4).int(), records.new_empty(count, 2)
        inverse, rows = records.new_empty(count).int(), c_int64()
        buffers = map(address, (coords, features, inverse))
        call(
            "voxelize", self.handle, byref(points), byref(grid), *buffers, byref(rows), self.stream
        )
        call("wait", self.handle, self.stream)
        return coords[: rows.value].cpu(), features[: rows.value].cpu(), inverse.cpu()
