import pytest
import torch


@pytest.fixture(params=["cpu", "cuda"])
def native(request):
    """Each device that has an executor."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def path(tmp_path):
    return tmp_path / "program.safetensors"
