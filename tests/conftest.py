import pytest
import torch

import sparseconv as sc
from sparseconv.backends import torch_older

import support

# name: device, options, and the GPU target whose kernels are forced
ENGINES = {
    "portable": ("cpu", {"backend": "portable"}, None),
    "cpu": ("cpu", {"backend": "cpu"}, None),
    "cuda-portable": ("cuda", {"backend": "portable"}, None),
    "cuda": ("cuda", {"backend": "auto"}, None),
    "cuda-scatter": ("cuda", {"backend": "cuda", "convolution": "gather_gemm_scatter"}, None),
    "cuda-sm80": ("cuda", {"backend": "cuda"}, 80),
    "cuda-sm75": ("cuda", {"backend": "cuda"}, 75),
}


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(tool): skip on a torch that is too old for the tool")


def pytest_runtest_setup(item):
    """test_older_torch.py checks that the tool is refused there."""
    for (tool,) in (mark.args for mark in item.iter_markers("needs")):
        if tool in torch_older.LACKING:
            pytest.skip(f"{tool} on sparse tensors needs torch {torch_older.FIRST_VERSIONS[tool]}")


def _engine(name):
    device, options, target = ENGINES[name]
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with sc.options(**options), support.cuda_target(target):
        # A test on the GPU may prepare its input on the CPU, so "auto" stands for "cuda".
        wanted = options["backend"].replace("auto", device)
        assert sc.backends.select(torch.empty(0, device=device)).name == wanted
        yield device


@pytest.fixture(params=["portable", "cpu", "cuda-portable", "cuda"])
def device(request):
    """Each back end, as the device to put tensors on."""
    yield from _engine(request.param)


@pytest.fixture(params=["cpu", "cuda"])
def native(request):
    """The back ends that have an executor."""
    yield from _engine(request.param)


@pytest.fixture(params=ENGINES)
def conv_device(request):
    """Each back end, and each of its convolution algorithms."""
    yield from _engine(request.param)


@pytest.fixture(params=["cuda", "cuda-scatter", "cuda-sm80"])
def gpu(request):
    yield from _engine(request.param)


@pytest.fixture(params=["float64", "float32", "tf32", "float16", "bfloat16"])
def precision(request):
    with support.tf32(request.param == "tf32"):
        yield support.PRECISIONS[request.param]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
