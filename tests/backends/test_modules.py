"""What is said when a native module is missing or does not suit the card, and which kernels do."""

import sys
from types import SimpleNamespace

import pytest
import torch

from sparseconv import backends
from sparseconv.backends import _modules, _select
from sparseconv.backends.portable import Portable

CARD = torch.device("cuda", 0)


@pytest.fixture
def first_use(monkeypatch, tmp_path):
    """Gives the warning of a GPU tensor's first use, with ``module`` as the CUDA module."""
    monkeypatch.setattr(_modules, "_FOLDER", tmp_path)
    monkeypatch.setattr(torch.version, "hip", None)
    for name in ("_native", "_automatic"):
        monkeypatch.setattr(_select, name, getattr(_select, name).__wrapped__)

    def use(module):
        monkeypatch.setitem(sys.modules, "sparseconv.backends._cuda", module)
        with pytest.warns(UserWarning, match="the slower portable one is used") as caught:
            assert isinstance(_select.backend_for(CARD), Portable)
        return str(caught[0].message)

    return use


def test_a_module_that_was_never_built(first_use):
    assert "(it was not built)" in first_use(None)
    assert backends.describe()["cuda module"] == "not available (it was not built)"


def test_a_failed_build_gives_its_error(first_use, tmp_path):
    (tmp_path / "_cuda.failed").write_text("nvcc is 11.4")
    assert "failed when sparseconv was installed: nvcc is 11.4" in first_use(None)
    assert "nvcc is 11.4" in backends.describe()["cuda module"]


@pytest.mark.parametrize(
    ("capability", "error", "expected"),
    [
        (
            (12, 0),
            "no kernel image is available for execution on the device",
            ["is sm_120", "code for sm_75, sm_90a only", "SPARSECONV_CUDA_ARCHS=120"],
        ),
        ((7, 0), "no kernel image is available", ["is sm_70", "sm_75 (Turing) or later"]),
        ((9, 0), "driver version is insufficient", ["insufficient", "a driver for CUDA 13.0"]),
    ],
)
def test_a_build_that_does_not_suit_the_card(first_use, monkeypatch, capability, error, expected):
    def target(stream):
        raise RuntimeError(f"CUDA error: {error}")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr("sparseconv.backends.cuda.raw_stream", lambda index: 0)
    core = SimpleNamespace(
        architectures="75-real 90a-real", toolkit="13.0", Settings=lambda *_: None, target=target
    )
    warning = first_use(core)
    assert [part for part in expected if part not in warning] == []
    assert backends.describe()["cuda module"] == "built with CUDA 13.0 for sm_75, sm_90a"


@pytest.mark.parametrize(
    ("major", "code", "has_hopper", "expected"),
    [
        (7, 75, True, 75),
        (8, 75, False, 75),
        (8, 80, True, 80),
        (8, 86, True, 80),
        (8, 89, False, 80),
        (9, 80, False, 80),
        (9, 90, False, 80),
        (9, 90, True, 90),
        (10, 90, True, 80),
        (10, 100, True, 80),
        (11, 80, True, 80),
        (12, 90, True, 80),
        (12, 120, True, 80),
    ],
)
def test_only_hopper_takes_its_own_kernels(major, code, has_hopper, expected):
    core = pytest.importorskip("sparseconv.backends._cuda")
    assert core.kernel_target(major, code, has_hopper) == expected
