"""The driver's calls, as the host double of rocSPARSE sees them. The other files check results."""

import gc

import pytest
import torch

import sparseconv as sc
from sparseconv import blas
from sparseconv.backends import _select, rocm

from blas.problems import dense, sparse
from support import assert_near, cloud

FIRST_CALL = b"size preprocess compute "


def test_a_matrix_is_preprocessed_once_and_a_batch_is_one_call(double):
    a, _ = sparse((6, 5), 12)
    for calls in (FIRST_CALL, b"compute "):
        a.with_values(dense(4, 12)) @ dense(4, 5, 3)
        assert double.double_calls() == calls
    assert double.double_stream() == 7


def test_sddmm_loops_over_a_batch_with_one_plan(double):
    blas.sddmm(dense(2, 6, 3), dense(3, 5), sparse((6, 5), 12)[0])
    assert double.double_calls() == FIRST_CALL + b"compute "


def test_each_stream_has_its_own_buffer(double, monkeypatch):
    a, _ = sparse((6, 5), 12)
    a @ dense(5, 3)
    monkeypatch.setattr(sc.backends.torch_internals, "raw_stream", lambda _: 8)
    a @ dense(5, 3)
    assert (double.double_calls(), double.double_stream()) == (2 * FIRST_CALL, 8)


def test_descriptors_are_few_and_die_with_the_matrix(double):
    gc.collect()
    before, a = double.double_descriptors(), sparse((6, 5), 12)[0]
    for width in range(1, 30):
        a @ dense(5, width)
    assert double.double_descriptors() == before + 3 * 8
    del a
    assert double.double_descriptors() == before


def test_pooling_runs_on_the_library(double):
    x, layer = cloud(100, 5), sc.nn.AvgPool3d(2)
    got = layer(x).features
    assert double.double_calls() == FIRST_CALL
    with sc.options(backend="portable"):
        assert_near(got, layer(x).features, 1e-6)


def test_a_failure_to_load_warns_and_falls_back(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(rocm, "library_file", lambda: str(tmp_path / "librocsparse.so"))
    monkeypatch.setattr(_select, "_native", _select._native.__wrapped__)
    with pytest.warns(UserWarning, match="rocm back end is not available.*portable one is used"):
        assert _select._automatic.__wrapped__(torch.device("cuda", 0)).name == "portable"
