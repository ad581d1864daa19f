"""The libraries behind the formats. Each is loaded when its format is first used."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any

from .errors import MissingExtraError

FIRST_PROCESS = os.getpid()
"""Any other was forked from it, maybe after a library had started its threads."""

# By module: what needs it, and what to install.
_LIBRARIES = {
    "charset_normalizer": ("text files", "charset-normalizer"),
    "laspy": ("LAS and LAZ files", "laspy[lazrs]"),
    "lazrs": ("LAS and LAZ files", "laspy[lazrs]"),
    "lzf": ("compressed PCD files", "python-neo-lzf"),
    "onnx": ("ONNX files", "onnx"),
    "pye57": ("E57 files", "pye57"),
    "pyproj": ("coordinate systems", "pyproj"),
}


def require(module: str) -> Any:
    """The module, or an error with the command that installs it."""
    purpose, package = _LIBRARIES[module]
    try:
        return import_module(module)
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError):
            state, option = "is not installed", ""
        else:
            state, option = f"does not load ({error})", "--force-reinstall "
        # Double quotes are the ones that every shell knows.
        name = f'"{package}"' if "[" in package else package
        raise MissingExtraError(
            f"{purpose} need {module}, which {state}; run: pip install {option}{name}"
        ) from error
