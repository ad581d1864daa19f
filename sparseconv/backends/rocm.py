"""The back end for AMD GPUs: the portable one, with SpMM and SDDMM on rocSPARSE."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import torch

from sparseconv.backends._modules import UnavailableError, import_native
from sparseconv.backends.contract import Backend, VendorLibrary
from sparseconv.backends.portable import Portable
from sparseconv.backends.torch_internals import current_stream
from sparseconv.backends.vendor import Vendor


class Rocsparse(Vendor):
    # These are its row-split algorithm, which in rocSPARSE 5 computes a batch's first product only.
    unbatched = ("csr_alg2", "csr_alg3")


class Rocm(Portable):
    name = "rocm"

    def __init__(self, library: VendorLibrary) -> None:
        self._library = library

    def __str__(self) -> str:
        return "rocSPARSE for SpMM and SDDMM, and the portable back end for the rest"

    def library(self, algorithm: str | None) -> VendorLibrary:
        return self._library


def library_file() -> str:
    """torch's own copy of rocSPARSE, or else the name that the system's loader looks for."""
    bundled = sorted(Path(torch.__file__).with_name("lib").glob("librocsparse.so*"))
    return str(bundled[0]) if bundled else "librocsparse.so.1"


def load(device: torch.device) -> Backend:
    """Raises UnavailableError if the module is not built, or rocSPARSE cannot be opened."""
    core = import_native("rocm")
    try:
        core.open(library_file())
    except RuntimeError as error:
        raise UnavailableError(str(error), "Install rocSPARSE") from error
    return Rocm(Rocsparse(core, partial(current_stream, device.index)))
