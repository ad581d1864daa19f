"""Show the back ends, instruction set, GPU and library versions."""

from __future__ import annotations

import argparse
import platform
from importlib.metadata import PackageNotFoundError, version

import torch

import sparseconv
from sparseconv.backends import describe

_LIBRARIES = ("numpy", "laspy", "lazrs", "pye57", "pyproj", "safetensors")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has none."""


def _version(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        return f"not installed (pip install {library})"


def run(args: argparse.Namespace) -> int:
    lines = {
        "sparseconv": sparseconv.__version__,
        **describe(),
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        **{name: _version(name) for name in _LIBRARIES},
    }
    width = max(map(len, lines))
    for name, value in lines.items():
        print(f"{name:<{width}}  {value}")
    return 0
