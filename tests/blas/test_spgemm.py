import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sparseconv as sc
from sparseconv import blas
from sparseconv.blas import _terms

from blas.problems import KINDS, assert_matches, every_dtype, factors, over, sparse


@every_dtype
@over("layout", ["coo", "csr"])
@over("index", [torch.int32, torch.int64])
def test_formats_agree_with_scipy(device, dtype, layout, index):
    from scipy.sparse import csr_array

    a, left = sparse((31, 40), 90, dtype, device, layout=layout, index=index)
    b, right = sparse((40, 27), 110, dtype, device, layout=layout, index=index)
    got, want = a @ b, csr_array(left.numpy()) @ csr_array(right.numpy())
    want.sort_indices()
    assert (got.layout, got.cols.dtype) == ("csr", index)
    assert got.row_offsets.tolist() == want.indptr.tolist()
    assert got.cols.tolist() == want.indices.tolist()
    assert_matches(got.values, torch.from_numpy(want.data), dtype)


@every_dtype
@over("transpose_a", [False, True])
@over("transpose_b", [False, True])
def test_factors_and_transposes(device, dtype, transpose_a, transpose_b):
    a, left = sparse((7, 9) if transpose_a else (9, 7), 20, dtype, device)
    b, right = sparse((11, 7) if transpose_b else (7, 11), 25, dtype, device)
    (c, addend), (alpha, beta) = sparse((9, 11), 30, dtype, device), factors(dtype)
    got = blas.spgemm(a, b, alpha, beta, c, transpose_a, transpose_b)
    product = (left.T if transpose_a else left) @ (right.T if transpose_b else right)
    assert_matches(got.to_dense(), alpha * product + beta * addend, dtype)


@over("dtype", [torch.float32, torch.complex128])
@over("first", KINDS)
@over("second", KINDS)
def test_batches(device, dtype, first, second):
    a, left = sparse((9, 7), 21, dtype, device, first)
    b, right = sparse((7, 11), 25, dtype, device, second)
    c, addend = sparse((9, 11), 13, dtype, device, "values")
    assert_matches((a @ b).to_dense(), left @ right, dtype)
    assert_matches(blas.spgemm(a, b, beta=1, c=c).to_dense(), left @ right + addend, dtype)


def test_an_entry_whose_terms_cancel_stays(device):
    zeros, both = torch.zeros(2, dtype=torch.int64, device=device), torch.arange(2, device=device)
    values = torch.tensor([[1.0, -1], [0, 0], [1, 1]], device=device)
    a, b = blas.coo(zeros, both, values, (3, 1, 2)), blas.coo(both, zeros, values[2], (2, 1))
    assert (a @ b).values.tolist() == [[0], [0], [2]]


@over("size", [(0, 4, 0), (4, 0, 0), (4, 5, 0), (4, 5, 9)])
def test_empty(device, size):
    rows, inner, nnz = size
    a, _ = sparse((rows, inner), nnz, device=device, kind="values")
    got = a @ sparse((inner, 3), 0, device=device)[0]
    assert (got.shape, got.values.shape) == ((3, rows, 3), (3, 0))
    assert got.row_offsets.tolist() == [0] * (rows + 1)


def test_an_empty_batch(device):
    a, _ = sparse((4, 4), 9, device=device)
    got = a.with_values(a.values.new_empty(0, 9)) @ a
    assert got.to_dense().shape == (0, 4, 4)


def test_few_entries_among_the_most_columns(device):
    most, (rows, cols) = 2**31 - 2, torch.tensor([[0, 0, 1], [0, 1, 1]], device=device)
    far = torch.tensor([most - 1, 7, most - 1], device=device)
    values = torch.tensor([2.0, 3, 5], device=device)
    with sc.options(spmm="auto"):
        got = blas.coo(rows, cols, values, (2, 2)) @ blas.coo(rows, far, values, (2, most))
    assert (got.rows.tolist(), got.cols.tolist()) == ([0, 0, 1], [7, most - 1, most - 1])
    assert got.values.tolist() == [6, 19, 25]


def test_the_bits_are_the_same_on_every_run(device):
    a, _ = sparse((60, 60), 1500, torch.float32, device)
    first = (a @ a).values
    assert all(torch.equal((a @ a).values, first) for _ in range(3))


@pytest.fixture
def chunks_of(monkeypatch):
    def use(terms):
        monkeypatch.setattr(_terms, "CPU_CHUNK", terms)
        monkeypatch.setattr(_terms, "GPU_CHUNK", terms)

    return use


@over("chunk", [1, 7, 64])
@over("kind", KINDS)
@over("sizes", [(6, 5, 7), (1, 9, 30), (12, 1, 2)])
def test_chunks_may_end_anywhere(device, chunks_of, chunk, kind, sizes):
    chunks_of(chunk)
    a, left = sparse(sizes[:2], 14, torch.complex128, device, kind)
    b, right = sparse(sizes[1:], 17, torch.complex128, device)
    inputs = a.values.requires_grad_(), b.values.requires_grad_()
    got = (a @ b).to_dense()
    assert_matches(got, left @ right, torch.complex128)
    weights = torch.randn_like(got)
    want = torch.autograd.grad(a.to_dense() @ b.to_dense(), inputs, weights)
    torch.testing.assert_close(torch.autograd.grad(got, inputs, weights), want)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        out = operation(*args, **kwargs or {})
        sizes = (leaf.numel() for leaf in tree_leaves(out) if isinstance(leaf, torch.Tensor))
        self.elements = max(self.elements, *sizes, 0)
        return out


@over("kind", ["full", "one row", "one entry"])
def test_memory_goes_with_the_result_and_a_chunk(device, chunks_of, kind, request):
    """Each product has 64,000 terms or more, and at most 1,600 entries."""
    chunks_of(4000)
    places = torch.arange(1600, device=device)
    rows, cols = {
        "full": (places // 40, places % 40),
        "one row": (places * 0, places % 40),
        "one entry": (places * 0, places // 100),
    }[kind]
    values = torch.ones(1600, device=device, requires_grad=True)
    a, b = blas.coo(rows, cols, values, (40, 40)), blas.coo(cols, rows, values, (40, 40))
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with LargestTensor() as largest, hooks:
        product = a @ b
        if request.node.callspec.params["device"] == "cuda-cusparse":
            largest.elements = 0  # it sizes its own workspace, but the gradient is ours
        (gradient,) = torch.autograd.grad(product.values.sum(), values)
    assert largest.elements <= 4000 + 1600
    assert sum(tensor.numel() for tensor in saved) <= 2 * 1600
    want = a.to_dense() @ b.to_dense()
    torch.testing.assert_close(product.to_dense(), want)
    torch.testing.assert_close(gradient, torch.autograd.grad(want.sum(), values)[0])


def test_a_result_with_too_many_entries_is_refused_at_once():
    places, ones = torch.arange(50_000), torch.ones(50_000)
    column = blas.coo(places, places * 0, ones, (50_000, 1))
    with sc.options(backend="portable"), pytest.raises(ValueError, match="got 2500000000"):
        column @ column.T
