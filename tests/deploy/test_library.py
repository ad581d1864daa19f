"""The installed library: its C API, its headers and its CMake package."""

import ctypes
import runpy
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import sparseconv as sc

import support
from deploy import cases, library
from deploy.library import Context, LibraryError, Program

SEGMENTER = cases.DATA / "format_1_segmenter.safetensors"
EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp"


def labels_of(x, device):
    return sc.load_program(SEGMENTER, device)(x.to(device))["labels"].features.cpu()


def test_threads_share_a_program_with_a_context_and_a_stream_each(native):
    program, clouds = Program(SEGMENTER, native), [*cases.clouds().values()]
    expected = [labels_of(x, native) for x in clouds]
    # On a GPU, the buffers are the host's for some threads and the device's for others.
    places = {place: [x.to(place) for x in clouds] for place in {"cpu", native}}

    def work(place):
        context, found = Context(program, torch.cuda.Stream() if native == "cuda" else None), []
        for x in places[place] * 2:
            context.run(x)
            found.append(context.read(0, 5, place))
        return found

    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(work, ["cpu", native] * 2):
            for (features, coords), x, want in zip(found, clouds * 2, expected * 2, strict=True):
                assert torch.equal(features.cpu(), want)
                assert torch.equal(coords.cpu(), x.coords)


@pytest.mark.parametrize("dtype", library.DTYPES[1:])
def test_features_are_converted_on_their_way_in_and_out(dtype, native):
    context, x = Context(Program(SEGMENTER, native)), cases.example().to(dtype)
    context.run(x)
    assert torch.equal(context.read(0, 5, dtype=dtype)[0], labels_of(x, native).to(dtype))


def test_errors_have_a_status_and_leave_the_context_usable(native, path):
    def refused(status, message, function, *arguments, **options):
        with pytest.raises(LibraryError, match=message) as error:
            function(*arguments, **options)
        assert error.value.args[0] == status

    program, x, invalid = Program(SEGMENTER, native), cases.example(), library.INVALID_ARGUMENT
    context = Context(program)
    refused(library.INVALID_FILE, "No such file", Program, path, native)
    refused(invalid, "max_voxels must be", Context, program, max_voxels=-1)
    refused(invalid, "cloud is null", library.call, "run", context.handle, None, None)
    refused(invalid, "there are no results", context.read, 0, 5)
    context.run(x)
    refused(invalid, "there is no output 2, only 2", context.read, 2, 5)
    refused(
        invalid, "has 150 rows, but the buffers have room for 9", context.read, 0, 5, capacity=9
    )
    refused(invalid, "expected 4 channels, got 3", context.run, support.cloud(5, 3))
    refused(invalid, "there are no results", context.read, 0, 5)
    context.run(x)
    assert torch.equal(context.read(0, 5)[0], labels_of(x, native))


def test_the_callers_allocator_gives_all_memory_and_may_refuse(native):
    held, limit = {}, 2**40

    def allocate(_, size):
        if size > limit:
            return None
        block = torch.empty(size + 256, dtype=torch.uint8, device=native)
        held[start := block.data_ptr() + -block.data_ptr() % 256] = block
        return start

    allocator = library.Allocator(
        library.ALLOCATE(allocate), library.RELEASE(lambda _, start: held.__delitem__(start))
    )
    context = Context(Program(SEGMENTER, native, allocator), max_voxels=6000)
    small, large = (cases.tensor_at(support.random_coords(n, 40)) for n in (3000, 20_000))
    context.run(small)
    assert context.bytes() < sum(map(len, held.values())) < 1.1 * context.bytes()

    limit = 0
    context.run(cases.tensor_at(support.random_coords(6000, 40)))
    with pytest.raises(LibraryError, match="no memory for") as error:
        context.run(large)
    assert error.value.args[0] == library.OUT_OF_MEMORY
    limit = 2**40
    context.run(large)
    assert torch.equal(context.read(0, 5)[0], labels_of(large, native))
    del context, error
    assert not held


@pytest.mark.parametrize("reduce", ["mean", "sum", "max", "first"])
@pytest.mark.parametrize(
    "limits", [{}, {"bounds": ([-3, -2, -1], [4, 2, 1.6]), "max_voxels": 90, "max_points": 3}]
)
@pytest.mark.parametrize("count", [0, 1, 5000])
def test_voxelisation_is_pythons(count, limits, reduce, native):
    context, records, size = (
        Context(Program(SEGMENTER, native)),
        torch.randn(count, 6),
        [0.3, 1, 0.7],
    )
    x, inverse = sc.voxelize(records[:, :3], records[:, -2:], size, reduce=reduce, **limits)
    for place in {"cpu", native}:
        coords, features, found = context.voxelize(records.to(place), size, reduce=reduce, **limits)
        assert torch.equal(coords, x.coords)
        assert torch.equal(found, inverse.int())
        torch.testing.assert_close(features, x.features)
    turned = context.voxelize(records, size, sample=3, reverses_axes=1, **limits)[0]
    assert torch.equal(turned, x.coords[:, [0, 3, 2, 1]] + torch.tensor([3, 0, 0, 0]))


@pytest.mark.parametrize(
    ("position", "size", "message"),
    [(np.nan, 1, "finite"), (np.inf, 1, "finite"), (3e9, 1, "fit in int32"), (0, 0, "positive")],
)
def test_voxelisation_refuses(position, size, message, native):
    records = torch.zeros(9, 5)
    records[7, 1] = position
    with pytest.raises(LibraryError, match=message):
        Context(Program(SEGMENTER, native)).voxelize(records, [size] * 3)


def test_it_needs_neither_python_nor_torch():
    needed = subprocess.check_output(["ldd", cases.runner()], text=True)
    names = " ".join(line.split()[0] for line in needed.splitlines())
    assert "libsparseconv" in names
    assert "python" not in names
    assert "torch" not in names
    library.library().sparseconv_version.restype = ctypes.c_char_p
    assert library.library().sparseconv_version().decode() == sc.__version__


def needs(program):
    return shutil.which(program) or pytest.skip(f"needs {program}")


def test_the_header_is_c():
    header = cases.runner().parents[1] / "include" / "sparseconv" / "sparseconv.h"
    options = "-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only", "-xc"
    subprocess.run([needs("cc"), *options, header], check=True)


def test_the_example_builds_against_the_package_and_labels_a_sweep(tmp_path):
    prefix, cmake = cases.runner().parents[1], needs("cmake")
    subprocess.run(
        [cmake, "-S", EXAMPLE, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}"], check=True
    )
    subprocess.run([cmake, "--build", tmp_path], check=True)
    export = runpy.run_path(str(EXAMPLE / "export.py"))
    export["main"](tmp_path)
    command = ["./label_sweep", "program.safetensors", "sweep.bin", str(export["METRES"])]
    labels = np.array(subprocess.check_output(command, cwd=tmp_path).split(), int)
    want = np.loadtxt(tmp_path / "python.txt", int)
    assert len(set(want)) > 1
    assert labels.shape == want.shape
    assert (labels == want).mean() > 0.999  # a voxel's mean is rounded otherwise
