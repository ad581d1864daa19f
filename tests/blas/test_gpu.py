"""Streams, graphs and sizes that fill the card, on our kernels and on cuSPARSE."""

import pytest
import torch

import sparseconv as sc
from sparseconv import blas
from sparseconv.backends.cusparse import Cusparse

from blas.problems import assert_matches, dense, exact, over, sparse
from support import assert_near, cloud

pytestmark = pytest.mark.parametrize("device", ["cuda-own", "cuda-cusparse"], indirect=True)


@over("dtype", [torch.float16, torch.float32, torch.complex128])
@over("rows", [4, 50_000])
def test_large_products(device, dtype, rows):
    entries = [torch.randint(size, (400_000,), device=device) for size in (rows, 100_000)]
    values = torch.randn(400_000, dtype=dtype, device=device)
    b = torch.randn(2, 100_000, 16, dtype=dtype, device=device)
    grad = torch.randn(2, rows, 16, dtype=dtype, device=device)

    def results(dtype):
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (values, b)]
        out = blas.coo(*entries, inputs[0], (rows, 100_000)) @ inputs[1]
        return out, *torch.autograd.grad(out, inputs, grad.to(dtype))

    got = results(dtype)
    with sc.options(backend="portable"):
        want = results(torch.promote_types(dtype, torch.float64))
    for result, expected in zip(got, want, strict=True):
        assert_matches(result, exact(expected), dtype)


def test_a_prepared_product_does_not_wait_and_replays_in_a_graph(device):
    (a, twin), b = (
        sparse((300, 200), 900, torch.float32, device),
        torch.zeros(200, 8, device=device),
    )
    a @ b
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = a @ b
    b.normal_()
    graph.replay()
    assert_matches(out, twin @ exact(b), b.dtype)


def test_work_runs_on_the_current_stream(device):
    (a, twin), source = sparse((300, 200), 900, device=device), dense(200, 8, device=device)
    b, stream = torch.zeros_like(source), torch.cuda.Stream()
    a @ b
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)
        out = a @ b.copy_(source)
    stream.synchronize()
    assert_matches(out, twin @ exact(source), b.dtype)


@over("layer", [sc.nn.AvgPool3d(2), sc.nn.SumPool3d(3, 1), sc.nn.GlobalAvgPool()])
def test_pooling(device, layer):
    x = cloud(20_000, 64, device, extent=40)

    def features():
        out = layer(x)
        return getattr(out, "features", out)

    got = features()
    with sc.options(backend="portable"):
        assert_near(got, features(), 1e-5)


def test_a_sparse_product_that_cusparse_refuses_is_done_in_parts(device, monkeypatch):
    at_once = Cusparse._at_once

    def refusing(self, a, *others):
        if len(a.row_offsets) > 4:
            raise self.core.InsufficientResourcesError
        return at_once(self, a, *others)

    monkeypatch.setattr(Cusparse, "_at_once", refusing)
    a, left = sparse((61, 40), 50, device=device, kind="values")
    b, right = sparse((40, 27), 60, device=device)
    assert_matches((a @ b).to_dense(), left @ right, a.dtype)
