import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch

from sparseconv import blas

from blas.problems import KINDS, assert_matches, dense, every_dtype, exact, over, sparse

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CS. tensor support")


@every_dtype
@over("kind", KINDS)
@over("layout", ["coo", "csr"])
def test_conversions(device, dtype, kind, layout):
    a, twin = sparse((7, 6), 25, dtype, device, kind, layout)
    for same in (
        a,
        a.to_coo(),
        a.to_csr(),
        a.to_csr().to_coo(),
        a.T.T,
        blas.from_torch(a.to_torch()),
    ):
        assert_matches(same.to_dense(), twin, dtype)
    assert_matches(a.T.to_dense(), twin.mT, dtype)
    assert_matches(a.to_torch().cpu().to_dense(), twin, dtype)


@over("index", [torch.int32, torch.int64])
def test_csr_is_scipy_s(device, index):
    a, twin = sparse((7, 6), 25, device=device, index=index)
    got, want = a.to_csr(), a.to_scipy().tocsr()
    assert np.allclose(want.toarray(), twin)
    assert (got.row_offsets.dtype, got.cols.dtype) == (index, index)
    assert got.row_offsets.tolist() == want.indptr.tolist()
    assert got.cols.tolist() == want.indices.tolist()
    assert (got.to_scipy().format, got.to_torch().layout) == ("csr", torch.sparse_csr)


@over("form", ["coo", "csr", "csc", "lil"])
def test_from_scipy(device, form):
    a, twin = sparse((7, 6), 25, torch.complex64)
    got = blas.from_scipy(a.to_scipy().asformat(form), device)
    assert got.layout == ("csr" if form == "csr" else "coo")
    assert_matches(got.to_dense(), twin, torch.complex64)


@over("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
@over("batch", [(), (3,)])
def test_torch_sparse_tensors_are_operands(device, layout, batch):
    twin = dense(*batch, 6, 6)
    twin *= torch.rand(*batch, 36).argsort().view(twin.shape) < 14
    a, b = twin.to_sparse(layout=layout).to(device), dense(6, 6, device=device)
    assert_matches(blas.spmm(a, b), twin @ exact(b), b.dtype)
    assert_matches(blas.spgemm(a, a).to_dense(), twin @ twin, b.dtype)
    assert_matches(blas.sddmm(b, b, a).to_dense(), exact(b @ b) * (twin != 0), b.dtype)


def test_a_csr_batch_keeps_each_matrix_s_offsets(device):
    offsets = torch.tensor([[0, 2, 2], [0, 0, 2]], device=device)
    cols = torch.tensor([[0, 2], [1, 2]], device=device)
    a = blas.csr(offsets, cols, dense(2, 2, device=device), (2, 2, 3))
    assert torch.equal(a.row_offsets, offsets)
    assert (a.batch.tolist(), a.rows.tolist()) == ([[0, 0], [1, 1]], [[0, 0], [1, 1]])
    assert torch.equal(a.to_torch().crow_indices(), offsets)


@over("shape", [(0, 0), (3, 0), (0, 2, 2), (2, 0, 3)])
def test_empty_matrices_convert(device, shape):
    for size in {(0,), (*shape[:-2], 0)}:
        none = torch.zeros(size, dtype=torch.int64, device=device)
        a = blas.coo(none, none, none.float(), shape)
        assert a.to_dense().shape == a.to_torch().shape == a.to_csr().to_torch().shape == shape


def test_the_indices_are_the_matrix_s_own(device):
    rows = torch.tensor([0, 1], dtype=torch.int32, device=device)
    a = blas.coo(rows, rows, torch.ones(2, device=device), (2, 2))
    for indices in (rows, a.rows, a.cols):
        indices.fill_(10**9)
    assert (a @ a.values).tolist() == [1, 1]


def test_copies_work_after_a_product(device):
    (a, twin), b = sparse((7, 6), 25, device=device), dense(7, 2, device=device)
    want = a.T @ b
    for same in (copy.deepcopy(a.T), pickle.loads(pickle.dumps(a.T)), a.T.to("cpu").to(device)):
        assert torch.equal(same @ b, want)
    assert_matches(a.to(torch.float32).to_dense(), twin, torch.float32)


def test_a_matrix_dies_without_the_cycle_collector(device):
    a, _ = sparse((7, 6), 25, device=device)
    a.values.requires_grad_()
    (a @ dense(6, 2, device=device).requires_grad_()).sum().backward()
    kept = weakref.ref(a._structure.T.pattern.rows)
    gc.disable()
    try:
        del a
        assert kept() is None
    finally:
        gc.enable()


@pytest.mark.needs("torch.export")
def test_products_can_be_exported(device):
    pattern, _ = sparse((7, 7), 25, device=device)

    class Attention(torch.nn.Module):
        def forward(self, x):
            return blas.sddmm(x, x, pattern, transpose_b=True).T @ x

    x = dense(2, 7, 4, device=device)
    run = torch.export.export(Attention(), (torch.zeros_like(x),)).module()
    assert_matches(run(x), exact(Attention()(x)), x.dtype)


USES = {
    "to_dense": lambda a, b: a.to_dense(),
    "to_csr": lambda a, b: a.to_csr().values,
    "to_torch": lambda a, b: a.to_torch().values(),
    "spmm": lambda a, b: a @ b,
    "sddmm": lambda a, b: blas.sddmm(b, b, a, beta=1).values,
    "spgemm": lambda a, b: (a @ a).values,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_use_in_inference_mode_does_not_spoil_training(device, use):
    rows, cols = torch.tensor([[3, 0, 1, 2, 2, 0], [0, 1, 2, 3, 1, 2]], device=device)
    values = torch.randn(6, device=device, requires_grad=True)
    b = torch.randn(4, 4, device=device, requires_grad=True)
    used, fresh = (blas.coo(rows, cols, values, (4, 4)) for _ in range(2))
    with torch.inference_mode():
        use(used, b)
    got, want = (torch.autograd.grad(use(a, b).sin().sum(), values)[0] for a in (used, fresh))
    assert torch.equal(got, want)


@pytest.mark.parametrize("batch", [[], [[1, 0, 0]]])
def test_torch_s_claim_to_be_coalesced_is_checked(device, batch):
    indices = torch.tensor([*batch, [0, 1, 2] if batch else [2, 0, 1], [0, 1, 2]], device=device)
    parts = indices, torch.tensor([1.0, 2, 3], device=device), (2,) * len(batch) + (3, 3)
    claimed = torch.sparse_coo_tensor(*parts, is_coalesced=True, check_invariants=False)
    want = torch.sparse_coo_tensor(*parts, check_invariants=True).to_dense()
    assert torch.equal(blas.spmm(claimed, torch.eye(3, device=device)), want)


def test_complex_csr_values_keep_their_gradient_in_torch(device):
    values = torch.tensor([1j, 2], device=device, requires_grad=True)
    places = torch.arange(3, device=device)
    blas.csr(places, places[:2], values, (2, 2)).to_torch().values().abs().sum().backward()
    assert values.grad.tolist() == [1j, 1]
