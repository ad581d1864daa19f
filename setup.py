"""Builds the native modules with CMake and Ninja. Everything else is in pyproject.toml.

SPARSECONV_CUDA        0 skips the CUDA module, 1 insists on it, and "wheels" builds it with
                       NVIDIA's compiler wheels. By default, nvcc decides.
SPARSECONV_CUDA_ARCHS  the GPU targets, such as "90a". By default, all of them.
SPARSECONV_ROCM        0 skips the ROCm module, 1 insists on it. By default, its headers decide.
SPARSECONV_BUILD_DIR   where the objects are compiled and kept. By default, pip chooses.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
TARGETS = {"75": "75-real", "80": "80", "90a": "90a-real"}  # 80 also embeds PTX, for later cards
CUTLASS, CUSPARSE = "nvidia-cutlass==4.2.0.0", "nvidia-cusparse==12.6.3.3"
COMPILER = (  # of one release: nvcc cannot assemble what a later nvvm emits
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
)
FROM_WHEELS = os.environ.get("SPARSECONV_CUDA") == "wheels"


def has_compiler() -> bool:
    names = os.environ["CXX"].split()[:1] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    if any(map(shutil.which, names)):
        return True
    if FROM_WHEELS or "1" in map(os.environ.get, ("SPARSECONV_CUDA", "SPARSECONV_ROCM")):
        sys.exit("A GPU module was asked for, but there is no C++ compiler on the PATH")
    print("There is no C++ compiler, so only the portable back end is installed.", file=sys.stderr)
    return False


def find_nvcc() -> str | None:
    wanted = os.environ.get("SPARSECONV_CUDA")
    if wanted in ("0", "wheels"):
        return None
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    places = [os.environ.get("CUDACXX", "nvcc"), home / "bin" / "nvcc"]
    nvcc = next(filter(None, map(shutil.which, places)), None)
    if nvcc is None and wanted == "1":
        sys.exit("SPARSECONV_CUDA=1, but there is no nvcc on the PATH or under CUDA_HOME")
    return nvcc


def find_rocsparse() -> Path | None:
    """The include folder that has rocSPARSE's headers."""
    wanted = os.environ.get("SPARSECONV_ROCM")
    if wanted == "0":
        return None
    places = [Path(root, "include") for root in (os.environ.get("ROCM_PATH", "/opt/rocm"), "/usr")]
    found = next((place for place in places if (place / "rocsparse/rocsparse.h").exists()), None)
    if found is None and wanted == "1":
        sys.exit("SPARSECONV_ROCM=1, but there is no rocsparse/rocsparse.h under ROCM_PATH or /usr")
    return found and found.resolve()


def toolkit_has_cusparse(nvcc: str) -> bool:
    probe = [nvcc, "-E", "-x", "cu", "-include", "cusparse.h", os.devnull]
    return subprocess.run(probe, capture_output=True, check=False).returncode == 0


def wheel_file(requirement: str, ending: str) -> str:
    """The file in one of NVIDIA's wheels whose path has that ``ending``."""
    files = metadata.files(requirement.partition("==")[0]) or []
    return next(str(file.locate()) for file in files if file.match(ending))


def cuda_requirements() -> list[str]:
    if NVCC:
        return [CUTLASS, *([] if toolkit_has_cusparse(NVCC) else [CUSPARSE])]
    return [CUTLASS, CUSPARSE, *COMPILER] if FROM_WHEELS else []


def cuda_settings() -> dict[str, object]:
    names = re.split(r"[;, ]+", os.environ.get("SPARSECONV_CUDA_ARCHS") or " ".join(TARGETS))
    if unknown := set(names) - set(TARGETS):
        sys.exit(f"SPARSECONV_CUDA_ARCHS: expected some of {list(TARGETS)}, got {sorted(unknown)}")
    wanted = cuda_requirements()
    headers = [
        wheel_file(wheel, f"include/{header}").removesuffix(header)
        for wheel, header in ((CUTLASS, "cutlass/cutlass.h"), (CUSPARSE, "cusparse.h"))
        if wheel in wanted
    ]
    nvcc = NVCC or wheel_file(COMPILER[0], "bin/nvcc")
    # The wheels keep their libraries in lib, and nvcc looks in lib64.
    libraries = {} if NVCC else {"CMAKE_CUDA_FLAGS": f"-L{Path(nvcc).parents[1] / 'lib'}"}
    return {
        "SPARSECONV_CUDA": "ON",
        "CMAKE_CUDA_COMPILER": nvcc,
        "CMAKE_CUDA_ARCHITECTURES": ";".join(TARGETS[name] for name in names),
        "SPARSECONV_CUDA_HEADERS": ";".join(headers),
        **libraries,
    }


def usable_cores() -> int:
    """A container may have few of its machine's, and each CUDA job takes gigabytes."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        import pybind11

        build = Path(os.environ.get("SPARSECONV_BUILD_DIR") or self.build_temp).resolve()
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": build,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            **(cuda_settings() if MODULES["_cuda"] else {}),
            **({"SPARSECONV_ROCM": "ON", "SPARSECONV_ROCM_HEADERS": ROCM} if ROCM else {}),
        }
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(usable_cores())
        # --fresh: the cache would name tools in an earlier build's temporary environment.
        subprocess.run(
            ["cmake", "--fresh", "-GNinja", "-S", ROOT, "-B", build, *defines], check=True
        )
        subprocess.run(["cmake", "--build", build, "--parallel", jobs], check=True)
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(build / target.name, target)


CXX = has_compiler()
NVCC, ROCM = (find_nvcc(), find_rocsparse()) if CXX else (None, None)
MODULES = {"_cpu": CXX, "_cuda": NVCC or FROM_WHEELS, "_rocm": ROCM}
MAPPED = ("models", "datasets")  # other projects own these names, so they install inside ours

setup(
    packages=sorted(
        {*find_packages(include=["sparseconv*"]), *(f"sparseconv.{name}" for name in MAPPED)}
    ),
    package_dir={"sparseconv": "sparseconv", **{f"sparseconv.{name}": name for name in MAPPED}},
    ext_modules=[Extension(f"sparseconv.backends.{name}", []) for name in MODULES if MODULES[name]],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=cuda_requirements(),
)
