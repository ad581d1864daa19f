"""The CPU's training-mode batch norm against torch's."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sparseconv.backends.contract import Norm, Tracking
from sparseconv.backends.cpu import load

EPS = 1e-3


def run(feats, weight, bias, residual, relu, grad):
    """The result, and the gradients of the features, weight, bias and residual."""
    kernels = load(feats.device).fused_norm(feats)
    norm = Norm(None, None, weight, bias, EPS)
    out, statistics = kernels.batch_norm(feats, norm, Tracking(None, 0.1), residual, relu)
    kept = out if relu and residual is not None else None
    return out, *kernels.batch_norm_backward(feats, kept, statistics, grad, relu)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(2, 1), (513, 7), (1300, 36)], ids=str)
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("relu", [False, True])
def test_matches_torch_on_strided_inputs(dtype, shape, with_residual, relu):
    feats, residual, grad = torch.randn(*shape, 3, dtype=dtype).unbind(2)
    weight, bias = torch.randn(shape[1], 2, dtype=dtype).T
    got = run(feats, weight, bias, residual if with_residual else None, relu, grad)

    inputs = [tensor.double().requires_grad_() for tensor in (feats, weight, bias, residual)]
    out = F.batch_norm(inputs[0], None, None, *inputs[1:3], training=True, eps=EPS)
    out = out + inputs[3] if with_residual else out
    out = out.relu() if relu else out
    expected = out, *torch.autograd.grad(out, inputs[: 3 + with_residual], grad.double())
    tolerance = 500 * torch.finfo(dtype).eps
    assert_close(got[: len(expected)], expected, rtol=tolerance, atol=tolerance, check_dtype=False)


@pytest.mark.parametrize("momentum", [0.3, None])
def test_running_statistics_of_features_far_from_zero(momentum):
    ours, theirs = (torch.nn.BatchNorm1d(5, momentum=momentum).double() for _ in range(2))
    norm = Norm(ours.running_mean, ours.running_var, None, None, EPS)
    for feats in torch.randn(3, 700, 5, dtype=torch.float64) + 1e8:
        kernels = load(feats.device).fused_norm(feats)
        kernels.batch_norm(feats, norm, Tracking(ours.num_batches_tracked, momentum), None, False)
        theirs(feats)
    assert_close(ours.state_dict(), theirs.state_dict())


def test_bits_do_not_depend_on_the_threads(monkeypatch):
    feats, residual, grad = torch.randn(3, 5000, 9, dtype=torch.float64)

    def results(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        return run(feats, None, None, residual, True, grad)

    assert_close(results(5), results(1), rtol=0, atol=0)
