"""Attention, against dense attention with a mask."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import sparseconv as sc
from sparseconv.backends import attention, torch_internals

from support import assert_near, cloud, double, leaf, random_coords, with_gradients

SCOPES = [
    {},
    {"window": 4},
    {"window": (3, 1, 100), "shift": (1, 5, -7)},
    {"patch": 150},
    {"patch": 32, "curve": "hilbert", "axes": (1, 0, 2)},
]


def mask_of(grid, window=None, shift=0, patch=None, curve="z", axes=None):
    coords = grid.coords.cpu().long()
    groups = coords[:, :1]
    if window is not None:
        cells = coords[:, 1:] // torch.tensor(grid.stride)
        groups = torch.cat([groups, (cells + torch.tensor(shift)) // torch.tensor(window)], 1)
    if patch is not None:
        runs, seen = torch.zeros_like(groups), {}
        for row in grid.order(curve, axes).tolist():
            earlier = seen.setdefault(int(groups[row]), [])
            runs[row] = len(earlier) // patch
            earlier.append(row)
        groups = torch.cat([groups, runs], 1)
    return (groups[:, None] == groups).all(2)


def dense_attention(q, k, v, mask, scale=None):
    scores = torch.einsum("nhc,mhc->hnm", q, k) * (scale or q.shape[2] ** -0.5)
    return torch.einsum("hnm,mhc->nhc", scores.masked_fill(~mask, -torch.inf).softmax(2), v)


def mixed_up_grid(rows, device, low=-3):
    """At stride 2, with samples that are interleaved and one that is missing."""
    coords = random_coords(rows, low=low)[torch.randperm(rows)] * 2
    return sc.Grid(coords.to(device), stride=2)


def operands(rows, device, dtype, heads=2, widths=(16, 16, 16)):
    return [torch.randn(rows, heads, each).to(device, dtype).requires_grad_() for each in widths]


def check(inputs, grid, scope, tolerance, scale=None):
    exact = [*map(double, inputs)]
    got = sc.attention(*inputs, grid, **scope, scale=scale)
    want = dense_attention(*exact, mask_of(grid, **scope), scale)
    assert got.dtype is inputs[0].dtype
    for pair in zip(with_gradients(got, inputs), with_gradients(want, exact), strict=True):
        assert_near(*pair, tolerance)


@pytest.mark.parametrize("scope", SCOPES, ids=str)
def test_values_and_gradients(device, precision, scope):
    precision.require(device)
    inputs = operands(400, device, precision.dtype)
    check(inputs, mixed_up_grid(400, device), scope, 2 * precision.tolerance)


@pytest.mark.parametrize("scope", [*SCOPES, {"patch": 50}, {"patch": 2**31 - 1}], ids=str)
def test_a_single_sample(device, scope):
    grid = sc.Grid(random_coords(200, batch_size=1).to(device))
    check(operands(200, device, torch.float32), grid, scope, 1e-5)


@pytest.mark.parametrize("widths", [(1, 1, 1), (5, 5, 12), (24, 24, 3), (136, 136, 136)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
def test_any_widths_and_a_scale(device, widths, dtype, tolerance):
    inputs = operands(100, device, dtype, 3, widths)
    check(inputs, mixed_up_grid(100, device), {"patch": 20}, tolerance, 0.1)


@pytest.mark.parametrize("low", [-(2**31), 2**31 - 8])
def test_windows_at_the_ends_of_int32(device, low):
    grid, inputs = (
        sc.Grid(random_coords(200, low=low).to(device)),
        operands(200, device, torch.float),
    )
    check(inputs, grid, {"window": (1, 3, 2**31 - 1), "shift": (9, -(2**31), 2**31 - 1)}, 1e-5)


@pytest.mark.parametrize("scope", SCOPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_not_even_a_nan_leaves_its_sample(device, scope, dtype):
    grid, inputs = mixed_up_grid(300, device), operands(300, device, dtype)
    want = with_gradients(sc.attention(*inputs, grid, **scope), inputs)
    for sample in (0, 2):
        others = grid.coords[:, 0] != sample
        spoilt = [
            x.detach().where(others[:, None, None], torch.nan).requires_grad_() for x in inputs
        ]
        got = with_gradients(sc.attention(*spoilt, grid, **scope), spoilt)
        assert all(torch.equal(a[others], b[others]) for a, b in zip(got, want, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_long_runs_give_the_same_bits_and_leave_torch_s_settings(device, dtype):
    grid, inputs = cloud(1500, 1, device, extent=12).grid, operands(1500, device, dtype)
    first, *others = (with_gradients(sc.attention(*inputs, grid), inputs) for _ in range(3))
    assert all(all(map(torch.equal, first, again)) for again in others)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_more_windows_than_a_launch_has_blocks(device, dtype):
    pairs = 70_000
    coords = torch.nn.functional.pad(torch.arange(2 * pairs, device=device)[:, None], (1, 0))
    q, k, v = operands(2 * pairs, device, dtype, 1, (2, 2, 2))
    out = sc.attention(q * 0, k, v, sc.Grid(coords), window=2)
    want = v.view(pairs, 2, 2).mean(1).repeat_interleave(2, 0)[:, None]
    for pair in zip(with_gradients(out, [v]), with_gradients(want, [v]), strict=True):
        assert_near(*pair, 1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_strided_operands_and_gradients(device, dtype):
    grid, inputs = mixed_up_grid(90, device), operands(90, device, dtype)
    want = torch.autograd.grad(sc.attention(*inputs, grid, window=4).sum(), inputs)
    turned = [x.permute(2, 1, 0).contiguous().permute(2, 1, 0) for x in inputs]
    out = sc.attention(*turned, grid, window=4)
    assert all(map(torch.equal, torch.autograd.grad(out, inputs, torch.ones_like(out)), want))


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and out.is_floating_point():
            self.elements = max(self.elements, out.numel())
        return out


def test_one_full_window_among_many_small_ones_costs_no_padding(device):
    lonely = torch.arange(1, 2001) * 1000
    coords = torch.nn.functional.pad(torch.cat([torch.arange(1000), lonely])[:, None], (1, 0))
    inputs = operands(3000, device, torch.float32, 1, (8, 8, 16))
    with Largest() as largest:
        out = sc.attention(*inputs, sc.Grid(coords.to(device)), window=1000)
        with_gradients(out, inputs)
    assert out.numel() <= largest.elements <= 2 * out.numel()


@pytest.mark.parametrize("scope", SCOPES[:2], ids=str)
def test_the_layer_is_torch_s_with_a_mask(device, scope):
    layer, x = sc.nn.Attention(12, 3, **scope).to(device), leaf(cloud(200, 12, device))
    dense = torch.nn.MultiheadAttention(12, 3, device=device)
    dense.in_proj_weight, dense.in_proj_bias = layer.qkv.weight, layer.qkv.bias
    dense.out_proj = layer.proj
    want = dense(*[x.features] * 3, attn_mask=~mask_of(x.grid, **scope).to(device))[0]
    inputs = [x.features, *layer.parameters()]
    for pair in zip(*(with_gradients(y, inputs) for y in (layer(x).features, want)), strict=True):
        assert_near(*pair, 1e-5)


def test_the_scope_may_be_assigned_or_given_for_a_call(device):
    layer, x = sc.nn.Attention(4, 2, patch=16).to(device), cloud(100, 4, device)
    plain, once = layer(x).features, layer(x, curve="hilbert").features
    x.grid.order().zero_()
    assert torch.equal(layer(x).features, plain)
    layer.curve = "hilbert"
    assert torch.equal(layer(x).features, once)
    assert not torch.equal(once, plain)
    assert "4, 2, patch=16, curve='hilbert'" in repr(layer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_fused_kernel_refuses_second_derivatives(device, dtype):
    grid, (q, k, v) = mixed_up_grid(20, device), operands(20, device, dtype)
    (slope,) = torch.autograd.grad(sc.attention(q, k, v, grid).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        slope.sum().backward()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.needs("torch.func")
def test_function_transforms(device):
    grid, (q, k, v) = mixed_up_grid(40, device), operands(40, device, torch.float32)

    def loss(q):
        return sc.attention(q, k.detach(), v.detach(), grid, patch=8).sin().sum()

    got = torch.vmap(torch.func.grad(loss))(torch.stack([q, -q]).detach())
    assert_near(got[0], torch.autograd.grad(loss(q), q)[0], 1e-5)


@pytest.mark.parametrize("allowed", [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
def test_torch_s_choice_of_kernel_holds_on_a_gpu(gpu, allowed):
    with sdpa_kernel(allowed):
        check(operands(400, gpu, torch.float16), mixed_up_grid(400, gpu), {"patch": 150}, 2e-3)


class DenseKernel:
    """Stands for a GPU's kernel, so that a CPU tests how runs are dealt to it."""

    @staticmethod
    def forward(q, k, v, offsets, most, scale):
        assert (offsets.dtype, offsets[-1], offsets.diff().max()) == (torch.int32, len(q), most)
        assert q.shape == v.shape
        assert q.shape[2] % 8 == 0
        runs = torch.repeat_interleave(offsets.diff())
        return dense_attention(q, k, v, runs[:, None] == runs, scale), offsets, None

    @staticmethod
    def backward(operands, log_sum, seeds, offsets, most, scale):
        grad, *inputs, _ = operands
        assert log_sum is offsets
        inputs = [x.detach().requires_grad_() for x in inputs]
        with torch.enable_grad():
            out = DenseKernel.forward(*inputs, offsets, most, scale)[0]
        return torch.autograd.grad(out, inputs, grad)


@pytest.mark.parametrize("scope", SCOPES, ids=str)
@pytest.mark.parametrize("most_sums", [1, 2**16, 2**27])
def test_runs_are_dealt_to_calls_of_a_kernel(monkeypatch, scope, most_sums):
    monkeypatch.setattr(attention, "_kernel_for", lambda *_: DenseKernel)
    monkeypatch.setattr(attention, "_MOST_SUMS", most_sums)
    inputs = operands(200, "cpu", torch.float64, 2, (5, 5, 3))
    check(inputs, mixed_up_grid(200, "cpu"), scope, 1e-13)


@pytest.mark.parametrize(
    "kernel", [torch_internals.FlashAttention, torch_internals.EfficientAttention]
)
@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch 2.4 has no meta kernels for them")
def test_the_gpu_s_kernels_are_called_as_this_torch_declares_them(kernel):
    x = torch.empty(10, 2, 16, dtype=torch.float16, device="meta")
    offsets = torch.empty(3, dtype=torch.int32, device="meta")
    out, log_sum, *seeds = kernel.forward(x, x, x, offsets, 6, 0.25)
    assert out.shape == x.shape
    x, log_sum, offsets, *seeds = (
        torch.zeros_like(t, device="cpu") for t in (x, log_sum, offsets, *seeds)
    )
    with pytest.raises(NotImplementedError, match="'CPU' backend"):  # once the arguments are read
        kernel.backward([x] * 5, log_sum, seeds, offsets, 6, 0.25)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q, g: sc.attention(q[1:], q, q, g), ValueError, r"\[10, heads.*\[9, 2, 4\]"),
        (lambda q, g: sc.attention(q, q[:, :1], q, g), ValueError, r"q \[10, 2, 4\], k \[10, 1"),
        (lambda q, g: sc.attention(q, q, q.double(), g), TypeError, "float32.*float64"),
        (lambda q, g: sc.attention(q, q, q.int(), g), TypeError, "got torch.int32"),
        (lambda q, g: sc.attention(q, q.to("meta"), q, g), ValueError, "meta.*cpu"),
        (lambda q, g: sc.attention(q, q, q, g.coords), TypeError, "expected a Grid"),
        (lambda q, g: sc.attention(q, q, q, g, window=(2, 2)), ValueError, "one value or 3"),
        (lambda q, g: sc.attention(q, q, q, g, patch=0), ValueError, "patch must be from 1"),
        (lambda q, g: sc.attention(q, q, q, g, scale=0), ValueError, "positive and finite, got 0"),
        (lambda q, g: sc.attention(q, q, q, g, shift=2), ValueError, "needs a window"),
        (lambda q, g: sc.nn.Attention(4, 2, window=2, patch=2), ValueError, "got both"),
        (lambda q, g: sc.nn.Attention(4, 2, curve="x"), ValueError, "got 'x'"),
        (lambda q, g: sc.nn.Attention(4, 3), ValueError, "got 3 for 4"),
        (lambda q, g: sc.nn.Attention(4, 2)(cloud(5, 3)), ValueError, "4 input channels, got 3"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.randn(10, 2, 4), sc.Grid(random_coords(10)))
