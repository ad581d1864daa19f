import ctypes
import os
import subprocess
from pathlib import Path

import pytest
import torch

import sparseconv as sc
from sparseconv.backends import _select, rocm, torch_internals

# name: the device, and the options
ENGINES = {
    "portable": ("cpu", {"backend": "portable"}),
    "cpu": ("cpu", {"backend": "cpu"}),
    "rocsparse": ("cpu", {}),
    "cuda-portable": ("cuda", {"backend": "portable"}),
    "cuda-own": ("cuda", {"backend": "cuda"}),
    "cuda-cusparse": ("cuda", {"backend": "cuda", "spmm": "cusparse"}),
}


@pytest.fixture(scope="session")
def double_file(tmp_path_factory):
    """The host double of rocSPARSE, built against the real headers."""
    pytest.importorskip("sparseconv.backends._rocm", reason="the ROCm module is not built")
    places = [Path(root, "include") for root in (os.environ.get("ROCM_PATH", "/opt/rocm"), "/usr")]
    headers = [place for place in places if (place / "rocsparse/rocsparse.h").exists()]
    if not headers:
        pytest.skip("needs rocSPARSE's headers under ROCM_PATH or /usr")
    file = tmp_path_factory.mktemp("rocm") / "librocsparse.so"
    source = Path(__file__).with_name("rocsparse_double.cpp")
    flags = "-std=c++17", "-O1", "-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", f"-I{headers[0]}"
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", file], check=True)
    return str(file)


@pytest.fixture
def double(double_file, monkeypatch):
    """Makes the ROCm back end serve the CPU's tensors, on stream 7, and gives its library."""
    monkeypatch.setattr(rocm, "library_file", lambda: double_file)
    monkeypatch.setattr(torch_internals, "raw_stream", lambda _: 7)
    backend = rocm.load(torch.device("cuda", 0))
    monkeypatch.setattr(_select, "_automatic", lambda _: backend)
    library = ctypes.CDLL(double_file)
    library.double_calls.restype = ctypes.c_char_p
    library.double_calls()
    return library


@pytest.fixture(params=ENGINES)
def device(request):
    """Each back end and each vendor's library, as the device to put tensors on."""
    device, options = ENGINES[request.param]
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param == "rocsparse":
        request.getfixturevalue("double")
    with sc.options(**options):
        yield device
