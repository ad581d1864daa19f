"""cmake/cuda_targets.cmake, with stand-ins for nvcc and nvidia-smi."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "cmake/cuda_targets.cmake"
KNOWN = {
    "11.8": "35 50 70 75 80 86 87 89 90",
    "12.4": "50 70 75 80 86 87 89 90",
    "13.0": "75 80 86 87 88 89 90 100 110 103 120 121",
}
OURS, TORCH = "SPARSECONV_CUDA_ARCHS", "TORCH_CUDA_ARCH_LIST"

pytestmark = pytest.mark.skipif(
    sys.platform == "win32" or not shutil.which("cmake"), reason="needs CMake and a POSIX shell"
)


@pytest.fixture
def configure(tmp_path):
    def run(variables, *defines, nvcc="13.0"):
        programs = {
            "nvcc": f'[ $1 = --version ] && echo "Cuda compilation tools, release {nvcc}, V1" '
            f'|| printf "compute_%s\\n" {KNOWN[nvcc]}',
            "nvidia-smi": r'printf "8.9\n12.0\n8.9\n"',
        }
        for name, line in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
            (tmp_path / name).chmod(0o755)
        script = tmp_path / "script.cmake"
        script.write_text(f'cmake_minimum_required(VERSION 3.24)\ninclude("{SCRIPT}")\n')
        own = {"PATH": f"{tmp_path}:{os.environ['PATH']}", OURS: "", TORCH: ""}
        done = subprocess.run(
            ["cmake", "-DCMAKE_CUDA_COMPILER=nvcc", *defines, "-P", script],
            env=os.environ | own | variables,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise ValueError(" ".join(done.stderr.split()))
        return re.search("CUDA targets: (.*)", done.stdout)[1].replace(";", " ")

    return run


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "75-real 80 86-real 89-real 90a-real 100-real 120-real"),
        ({OURS: "75 80 90a"}, "75-real 80 90a-real"),
        ({OURS: "120,sm_86;90, 86"}, "86-real 90a-real 120-real"),
        ({OURS: "native"}, "89-real 120-real"),
        ({OURS: "89", TORCH: "7.5"}, "89-real"),
        ({TORCH: "8.6;8.9+PTX"}, "86-real 89"),
        ({TORCH: "9.0 9.0a 10.0a 12.0f"}, "90a-real 100-real 120-real"),
        ({TORCH: "9.0a+PTX"}, "90a-real 90-virtual"),
        ({TORCH: "5.2 6.1 7.0 7.5 8.7"}, "75-real 87-real"),
        ({TORCH: "6.0;7.0+PTX"}, "75-virtual"),
        ({TORCH: "Pascal;Turing;Ampere"}, "75 80 86"),
        ({TORCH: "Ampere+Tegra Ada"}, "87-real 89"),
        ({TORCH: "Blackwell"}, "100-real 103-real 120-real 121"),
    ],
)
def test_spellings(configure, variables, expected):
    assert configure(variables) == expected


@pytest.mark.parametrize("given", ["90a-real", "75-real 80 90a-real 90-virtual", "80-real 86"])
def test_cmake_s_own_list_comes_first_and_stays_as_it_is(configure, given):
    define = f"-DCMAKE_CUDA_ARCHITECTURES={given.replace(' ', ';')}"
    assert configure({OURS: "120"}, define) == given


def test_ptx_serves_the_cards_that_nvcc_does_not_know(configure):
    assert configure({}, nvcc="12.4") == "75-real 80 86-real 89-real 90a-real"
    assert configure({TORCH: "9.0;12.0"}, nvcc="12.4") == "80-virtual 90a-real"


@pytest.mark.parametrize(
    ("variables", "nvcc", "message"),
    [
        ({}, "11.8", "need nvcc 12.0 or later, but nvcc is 11.8"),
        ({OURS: "120"}, "12.4", "nvcc 12.4 cannot compile for sm_120"),
        ({OURS: "70 80"}, "12.4", "need sm_75 or later, got sm_70"),
        ({TORCH: "6.1;7.0"}, "12.4", "need sm_75 or later, but the targets are '6.1;7.0'"),
        ({TORCH: "8.6;Amper"}, "13.0", "got 'amper'"),
        ({OURS: "8"}, "13.0", "got '8'"),
    ],
)
def test_refusals(configure, variables, nvcc, message):
    with pytest.raises(ValueError, match=message):
        configure(variables, nvcc=nvcc)
