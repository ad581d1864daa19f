"""Builds the native modules with CMake and Ninja. Everything else is in pyproject.toml.

docs/install.md lists the variables that it reads. A GPU module that none of them asks for is built
where its tools are found, and left out, with the reason, if that fails.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CUTLASS, CUSPARSE = "nvidia-cutlass==4.2.0.0", "nvidia-cusparse==12.6.3.3"
COMPILER = (  # of one release: nvcc cannot assemble what a later nvvm emits
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
)
FROM_WHEELS = os.environ.get("SPARSECONV_CUDA") == "wheels"
WINDOWS = sys.platform == "win32"
ASKED_FOR = {
    "_cpu": True,
    "_cuda": os.environ.get("SPARSECONV_CUDA") in ("1", "wheels")
    or (bool(os.environ.get("SPARSECONV_CUDA_ARCHS")) and os.environ.get("SPARSECONV_CUDA") != "0"),
    "_rocm": os.environ.get("SPARSECONV_ROCM") == "1",
}


class BuildError(Exception):
    """Its text is the line that says best what went wrong."""


def tell(message: str) -> None:
    """pip hides the output of a build that succeeds, so this also goes straight to the terminal."""
    print(message, file=sys.stderr)
    if not sys.stderr.isatty():
        with suppress(OSError), open("CON" if WINDOWS else "/dev/tty", "w") as terminal:
            print(f"\n{message}", file=terminal)


def enter_visual_studio() -> None:
    """Take the variables of its developer prompt, without which Ninja finds no compiler."""
    installer = Path(os.environ.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio/Installer")
    if shutil.which("cl") or not installer.is_dir():
        return
    search = ["-latest", "-products", "*", "-utf8", "-find", r"VC\Auxiliary\Build\vcvarsall.bat"]
    script = subprocess.check_output([installer / "vswhere.exe", *search], encoding="utf-8").strip()
    if script:
        machine = sysconfig.get_platform().removeprefix("win-")
        lines = subprocess.check_output(f'cmd /u /c "{script}" {machine} >nul && set')
        pairs = (line.partition("=") for line in lines.decode("utf-16le").splitlines())
        os.environ.update({name: value for name, _, value in pairs if name and value})
        os.environ.setdefault("CXX", "cl")


def has_compiler() -> bool:
    if WINDOWS:
        enter_visual_studio()
    given = os.environ.get("CXX", "").strip()
    names = [given, given.split()[0]] if given else ["cl"] if WINDOWS else ["c++", "g++", "clang++"]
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
    home = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH", "/usr/local/cuda"))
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
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "probe.cu")
        probe.write_text("#include <cusparse.h>\n")
        return subprocess.run([nvcc, "-E", probe], capture_output=True, check=False).returncode == 0


def wheel_file(requirement: str, ending: str) -> str:
    """The file in one of NVIDIA's wheels whose path has that ``ending``."""
    try:
        files = metadata.files(requirement.partition("==")[0]) or []
    except metadata.PackageNotFoundError:
        raise BuildError(f"the build needs the package {requirement}") from None
    return next(Path(file.locate()).as_posix() for file in files if file.match(ending))


def cuda_requirements() -> list[str]:
    if NVCC:
        return [CUTLASS, *([] if toolkit_has_cusparse(NVCC) else [CUSPARSE])]
    return [CUTLASS, CUSPARSE, *COMPILER] if FROM_WHEELS else []


def cuda_settings() -> dict[str, object]:
    wanted = cuda_requirements()
    headers = [
        wheel_file(wheel, f"include/{header}").removesuffix(header)
        for wheel, header in ((CUTLASS, "cutlass/cutlass.h"), (CUSPARSE, "cusparse.h"))
        if wheel in wanted
    ]
    nvcc = Path(NVCC or wheel_file(COMPILER[0], "bin/nvcc" + ".exe" * WINDOWS))
    # The wheels keep their libraries in lib, and nvcc looks in lib64.
    libraries = {} if NVCC or WINDOWS else {"CMAKE_CUDA_FLAGS": f"-L{nvcc.parents[1] / 'lib'}"}
    return {
        "SPARSECONV_CUDA": "ON",
        "CMAKE_CUDA_COMPILER": nvcc.as_posix(),
        "SPARSECONV_CUDA_HEADERS": ";".join(headers),
        **libraries,
    }


def usable_cores() -> int:
    """A container may have few of its machine's, and each CUDA job takes gigabytes."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def cmake(*arguments: str | Path) -> None:
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen(["cmake", *arguments], **pipes) as process:
        output = ""
        for line in process.stdout:
            print(line.encode("ascii", "replace").decode(), end="", flush=True)
            output += line
    if process.returncode:
        # CMake's own message is a paragraph, and a compiler's is a line.
        cause = r"(?m)^CMake Error.*:\n((?:  .*\n)+)|^(.*\b(?:error|fatal|Killed)[ :].*)"
        found = re.search(cause, output)
        reason = (found[1] or found[2]) if found else output.strip().rpartition("\n")[2]
        raise BuildError(" ".join(reason.split())[:400])


class CMakeBuild(build_ext):
    def run(self) -> None:
        self.failures: dict[str, str] = {}
        super().run()
        # The back ends read these, to say why a module is missing.
        for name in MODULES:
            module = Path(self.get_ext_fullpath(f"sparseconv.backends.{name}"))
            note = module.with_name(f"{name}.failed")
            note.unlink(missing_ok=True)
            if name in self.failures:
                module.unlink(missing_ok=True)
                note.write_text(self.failures[name], encoding="utf-8")
                tell(
                    f"sparseconv is installed WITHOUT its {name[1:]} module, whose build failed: "
                    f"{self.failures[name]}\nGPU tensors will use the slower portable back end. "
                    f"Set SPARSECONV{name.upper()}=1 to insist on the module, or =0 to skip it."
                )

    @contextmanager
    def building(self, name: str) -> Iterator[None]:
        try:
            yield
        except BuildError as error:
            if ASKED_FOR[name]:
                sys.exit(f"The build of sparseconv's {name[1:]} module failed: {error}")
            self.failures[name] = str(error)

    def configure(self, build: Path, more: dict[str, object]) -> None:
        import pybind11

        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": build.as_posix(),
            "Python_EXECUTABLE": Path(sys.executable).as_posix(),
            "pybind11_DIR": Path(pybind11.get_cmake_dir()).as_posix(),
            **({"SPARSECONV_ROCM": "ON", "SPARSECONV_ROCM_HEADERS": ROCM} if ROCM else {}),
            **more,
        }
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        # --fresh: the cache would name tools in an earlier build's temporary environment.
        cmake("--fresh", "-GNinja", "-S", ROOT, "-B", build, *defines)

    def build_extensions(self) -> None:
        build = Path(os.environ.get("SPARSECONV_BUILD_DIR") or self.build_temp).resolve()
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(usable_cores())
        if MODULES["_cuda"]:
            with self.building("_cuda"):
                self.configure(build, cuda_settings())
        if not MODULES["_cuda"] or self.failures:
            with self.building("_cpu"):
                self.configure(build, {})
        for extension in self.extensions:
            name = extension.name.rpartition(".")[2]
            if name not in self.failures:
                with self.building(name):
                    cmake("--build", build, "--target", name, "--parallel", jobs)
                    target = Path(self.get_ext_fullpath(extension.name))
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(build / target.name, target)
        self.extensions = [
            one for one in self.extensions if one.name.rpartition(".")[2] not in self.failures
        ]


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
