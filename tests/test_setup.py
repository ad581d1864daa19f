"""What setup.py installs when a part of the build fails, with a stand-in for CMake."""

import runpy
import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path, PurePath
from types import SimpleNamespace

import pytest

setuptools = pytest.importorskip("setuptools")
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")

SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
# It fails, and prints $ERROR, if it has the argument $FAILING.
CMAKE = f"""#!/bin/sh
case " $* " in *" $FAILING "*) printf "%b" "$ERROR"; exit 1;; esac
[ "$1" != --build ] || : > "$2/$4{SUFFIX}"
"""
OLD_NVCC = (
    "CMake Error at cmake/cuda_targets.cmake:4 (message):\n  nvcc is\n  too old.\nCall Stack\n"
)
BAD_CODE = "[3/9] Building error.cu\ngemm.cu(3): error: no such type\nninja: build stopped\n"


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Gives the files that a build leaves beside the back ends."""
    for name, text in {"cmake": CMAKE, "nvcc": "#!/bin/sh\n", "c++": "#!/bin/sh\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "rocm/include/rocsparse").mkdir(parents=True)
    (tmp_path / "rocm/include/rocsparse/rocsparse.h").touch()
    (tmp_path / "objects").mkdir()
    shutil.copy(Path(__file__).parents[1] / "setup.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    for name in ("SPARSECONV_CUDA", "SPARSECONV_CUDA_ARCHS", "SPARSECONV_ROCM", "CXX", "CUDACXX"):
        monkeypatch.delenv(name, raising=False)
    header = PurePath("include/cutlass/cutlass.h")
    files = [SimpleNamespace(match=header.match, locate=lambda: header)]
    monkeypatch.setattr(metadata, "files", lambda name: files)
    monkeypatch.setitem(sys.modules, "pybind11", SimpleNamespace(get_cmake_dir=lambda: "."))

    def setup(ext_modules, cmdclass, **_):
        command = cmdclass["build_ext"](setuptools.Distribution({"ext_modules": ext_modules}))
        command.build_lib = "lib"
        command.ensure_finalized()
        command.run()

    monkeypatch.setattr(setuptools, "setup", setup)

    def run(failing="nothing", error="", **variables):
        places = {"PATH": ".", "ROCM_PATH": "rocm", "SPARSECONV_BUILD_DIR": "objects"}
        for name, place in places.items():
            monkeypatch.setenv(name, str(tmp_path / place))
        for name, value in {"FAILING": failing, "ERROR": error, **variables}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)  # or it would write to ours
        runpy.run_path("setup.py")
        built = (tmp_path / "lib/sparseconv/backends").iterdir()
        return {path.name.removesuffix(SUFFIX): path.read_text() for path in built}

    return run


@pytest.mark.parametrize(
    ("failing", "error", "module", "reason"),
    [
        ("-DSPARSECONV_CUDA=ON", OLD_NVCC, "_cuda", "nvcc is too old."),
        ("_cuda", BAD_CODE, "_cuda", "gemm.cu(3): error: no such type"),
        ("_rocm", "it just stopped\n", "_rocm", "it just stopped"),
    ],
)
def test_a_failed_module_is_left_out_with_its_reason(build, capsys, failing, error, module, reason):
    whole = {"_cpu": "", "_cuda": "", "_rocm": ""}
    assert build() == whole
    rest = {name: "" for name in whole if name != module}
    assert build(failing, error) == rest | {f"{module}.failed": reason}
    assert (
        f"WITHOUT its {module[1:]} module, whose build failed: {reason}" in capsys.readouterr().err
    )
    assert build() == whole


@pytest.mark.parametrize(
    ("failing", "variables"),
    [
        ("_cpu", {}),
        ("_cuda", {"SPARSECONV_CUDA": "1"}),
        ("_cuda", {"SPARSECONV_CUDA_ARCHS": "86"}),
        ("_rocm", {"SPARSECONV_ROCM": "1"}),
    ],
)
def test_a_module_that_was_asked_for_must_build(build, failing, variables):
    with pytest.raises(SystemExit, match=f"{failing[1:]} module failed: .*no such type"):
        build(failing, BAD_CODE, **variables)
