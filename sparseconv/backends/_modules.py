"""Imports the native modules, and says why one is missing."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from types import ModuleType

_FOLDER = Path(__file__).parent
_REMEDY = {
    "cpu": "Reinstall sparseconv with a C++ compiler on the PATH",
    "cuda": "Reinstall sparseconv with nvcc on the PATH, or with SPARSECONV_CUDA=wheels set",
    "rocm": "Reinstall sparseconv with rocSPARSE's headers under ROCM_PATH",
}


class UnavailableError(ImportError):
    """A native back end cannot serve a device."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason, remedy)
        self.reason, self.remedy = reason, remedy

    def __str__(self) -> str:
        return f"{self.reason}. {self.remedy}."


def import_native(name: str) -> ModuleType:
    """The module of the back end "cpu", "cuda" or "rocm"."""
    try:
        return import_module(f"sparseconv.backends._{name}")
    except ImportError as error:
        note = _FOLDER / f"_{name}.failed"  # which setup.py leaves
        if note.exists():
            raise UnavailableError(
                f"its build failed when sparseconv was installed: {note.read_text('utf-8')}",
                f"Reinstall sparseconv with SPARSECONV_{name.upper()}=1 to see the whole error",
            ) from error
        reason = "it was not built" if isinstance(error, ModuleNotFoundError) else str(error)
        raise UnavailableError(reason, _REMEDY[name]) from error
