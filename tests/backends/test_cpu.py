"""The native CPU back end against the portable one, on every instruction set that can run."""

import platform
import subprocess
import sys
from itertools import product

import pytest
import torch
from torch.testing import assert_close

import sparseconv as sc
from sparseconv.backends import _cpu
from sparseconv.backends.contract import INT32, Epilogue, Links, Norm, Pattern, Sites, accumulator
from sparseconv.backends.cpu import Cpu, load
from sparseconv.backends.portable import Portable

from support import cloud

PORTABLE = Portable()
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
# Around each instruction set's vectors, panels and tile rows, and wide enough for several strips.
CHANNELS = [
    (1, 1),
    (3, 5),
    (4, 32),
    (7, 17),
    (13, 40),
    (32, 49),
    (20, 96),
    (29, 16),
    (250, 240),
    (300, 275),
    (0, 3),
    (3, 0),
]
RAGGED_AND_WHOLE = 70, 80  # the weight gradient copies rows unless they are whole vectors


class OwnThreads(Cpu):
    """Uses several threads on any machine, whatever torch does."""

    threads = 3

    def stream(self):
        return super().stream()[0], self.threads


@pytest.fixture(autouse=True)
def _torch_on_one_thread():
    """The reference is many small ops, which crawl on a busy machine if they wait for threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def cpu():
    return OwnThreads(_cpu, torch.device("cpu"))


@pytest.fixture(params=_cpu.instruction_sets)
def each_cpu(request, cpu):
    with sc.options(instruction_set=request.param):
        assert _cpu.instruction_sets[cpu.stream()[0]] == request.param
        yield cpu


def random_links(offsets, inputs, outputs, density=0.4, mirrored=False):
    rows = torch.stack([torch.randperm(max(inputs, outputs))[:outputs] for _ in range(offsets)])
    present = (torch.rand(offsets, outputs) < density) & (rows < inputs)
    return Links(torch.where(present, rows, -1).int(), mirrored=mirrored)


def random_epilogue(rows, channels, dtype, vector_dtype=None):
    bias, mean, var, weight, shift = torch.randn(channels, 5).to(vector_dtype or dtype).T
    residual = torch.randn(rows, channels).to(dtype)
    return Epilogue(bias, Norm(mean, var.abs() + 0.5, weight, shift, 1e-3), residual, True)


def random_pattern(lengths, cols):
    lengths = torch.tensor(lengths, dtype=torch.int64)
    rows = torch.repeat_interleave(lengths).int()
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
    return Pattern(rows, torch.randint(cols, rows.shape, dtype=torch.int32), offsets)


def random_sites(rows, dims, extent, shift=0):
    coords = torch.randint(-extent, extent, (rows, 1 + dims)) + shift
    coords[:, 0] = torch.randint(3, (rows,))
    coords = coords.clamp(INT32.min, INT32.max).unique(dim=0).int()
    return Sites(coords[torch.randperm(len(coords))])


def assert_rounded_once(got, expected, dtype):
    """Allow the error of a sum in the accumulator's type, and one rounding to ``dtype``."""
    assert got.dtype is dtype
    scale = float(expected.abs().max()) if expected.numel() else 0
    sum_error = 16 * torch.finfo(accumulator(dtype)).eps * max(scale, 1)
    assert_close(got.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=sum_error)


def check_convolution(cpu, feats, weight, links, epilogue):
    expected = PORTABLE.convolve(feats.double(), weight, links, epilogue)
    assert_rounded_once(cpu.convolve(feats, weight, links, epilogue), expected, feats.dtype)


def check_both_kernels(cpu, links, inputs, channels, dtype):
    offsets, outputs = links.table.shape
    feats = torch.randn(inputs, channels[0]).to(dtype)
    weight = torch.randn(offsets, *channels).to(dtype)
    check_convolution(cpu, feats, weight, links, Epilogue())
    check_convolution(cpu, feats, weight, links, random_epilogue(outputs, channels[1], dtype))

    grad = torch.randn(outputs, channels[1]).to(dtype)
    expected = PORTABLE.weight_gradient(feats.double(), grad, links, 1, torch.float64)
    assert_rounded_once(cpu.weight_gradient(feats, grad, links, 1, dtype), expected, dtype)


def test_description_names_the_instruction_set_and_torchs_threads():
    cpu = load(torch.device("cpu"))
    with sc.options(instruction_set="plain"):
        assert str(cpu).startswith(f"plain (of {', '.join(_cpu.instruction_sets)}), 1 thread")
    torch.set_num_threads(5)
    assert str(cpu).endswith("5 threads" if _cpu.has_openmp else "(torch has no OpenMP)")


def test_an_instruction_set_that_is_missing_is_refused_and_the_next_call_works(monkeypatch):
    monkeypatch.setattr(_cpu, "instruction_sets", _cpu.instruction_sets[-1:])
    cpu = load(torch.device("cpu"))
    with sc.options(instruction_set="amx"), pytest.raises(ValueError, match=r"'amx' .* only plain"):
        cpu.stream()
    assert cpu.stream()[0] == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_optimised_model_follows_a_change_of_instruction_set(dtype):
    conv, x = sc.nn.Conv3d(8, 70, 3).to(dtype), cloud(100, 8, dtype=dtype)
    fast = sc.optimize_for_inference(conv)
    for name in _cpu.instruction_sets:
        with sc.options(instruction_set=name):
            assert torch.equal(fast(x).features, conv(x).features)


def test_no_instruction_set_that_torch_uses_is_missed():
    capability = torch.backends.cpu.get_cpu_capability().lower()
    least = "neon" if platform.machine().lower() in ("aarch64", "arm64") else "plain"
    assert (capability if capability.startswith("avx") else least) in _cpu.instruction_sets


THREADS_STARTED = """
import os, torch
from sparseconv.backends import _cpu
from sparseconv.backends.contract import Links

def started_by(work):
    before = len(os.listdir("/proc/self/task"))
    work()
    return len(os.listdir("/proc/self/task")) - before

torch.set_num_threads(1)
table = torch.arange(1 << 20, dtype=torch.int32)[None]
print(started_by(lambda: _cpu.transpose(Links(table), torch.empty_like(table), (0, 2))))
torch.set_num_threads(2)
print(started_by(table.neg))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts the threads in /proc")
def test_torch_works_on_the_thread_that_a_kernel_started():
    counts = subprocess.check_output([sys.executable, "-c", THREADS_STARTED], text=True)
    assert counts.split() == ["1", "0"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", CHANNELS, ids=str)
def test_convolution_for_any_channels(each_cpu, channels, dtype):
    check_both_kernels(each_cpu, random_links(3, 150, 170), 150, channels, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [*range(14), 17, 32, 33, 127, 129, 192, 193, 2047, 2049, 7000])
def test_convolution_for_any_rows(each_cpu, rows, dtype):
    for density in (0.3, 1):
        links = random_links(2, rows, rows, density)
        for channels in RAGGED_AND_WHOLE:
            check_both_kernels(each_cpu, links, rows, (9, channels), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_convolution_with_offsets_of_unlike_density(each_cpu, dtype):
    """With one thread, a task of the weight gradient has the most offsets, and the last fewer."""
    each_cpu.threads = 1
    density = torch.tensor([0, 1, 0.002, 0.5, 0, 0.1, 0.9]).repeat(3)[:, None]
    for channels in RAGGED_AND_WHOLE:
        links = random_links(21, 4500, 4500, density)
        check_both_kernels(each_cpu, links, 4500, (9, channels), dtype)


def test_convolution_with_no_inputs_gives_the_epilogue(each_cpu):
    check_both_kernels(each_cpu, random_links(2, 0, 9), 0, (4, 6), torch.float32)


def test_convolution_with_the_most_offsets(cpu):
    table = torch.where(torch.rand(2**15, 1) < 0.5, torch.randperm(3), -1).int()
    feats, grad = torch.randn(2, 3, 2, dtype=torch.float64)
    weight = torch.randn(2**15, 2, 2, dtype=torch.float64)
    gathered = feats[table] * (table >= 0)[..., None]
    assert_close(cpu.convolve(feats, weight, Links(table), Epilogue()), (gathered @ weight).sum(0))
    assert_close(cpu.weight_gradient(feats, grad, Links(table), 1, grad.dtype), gathered.mT @ grad)


@pytest.mark.parametrize("mirrored", [False, True])
def test_convolution_reads_any_strides(each_cpu, mirrored):
    links, feats = random_links(4, 50, 60, mirrored=mirrored), torch.randn(70, 50).T
    epilogue = Epilogue(residual=torch.randn(60, 1).expand(60, 70))
    weights = torch.randn(4, 70, 70).mT, torch.randn(8, 75, 140)[1::2, 5:, ::2]
    for weight in (*weights, torch.randn(70).expand(4, 70, 70)):
        check_convolution(each_cpu, feats, weight, links, epilogue)
    grad = torch.randn(3, 60).T
    expected = PORTABLE.weight_gradient(feats.double(), grad, links, 1, torch.float64)
    assert_rounded_once(
        each_cpu.weight_gradient(feats, grad, links, 1, grad.dtype), expected, grad.dtype
    )


@pytest.mark.parametrize(("dtype", "other"), list(product(DTYPES, DTYPES)), ids=str)
def test_weights_and_vectors_may_have_another_type(cpu, dtype, other):
    # A processor with dot-product instructions rounds the weights to bfloat16.
    feats, weight = torch.randn(40, 8).to(dtype), torch.randn(3, 8, 10).bfloat16().to(other)
    epilogue = random_epilogue(30, 10, dtype, other)
    check_convolution(cpu, feats, weight, random_links(3, 40, 30), epilogue)


def test_each_part_of_the_epilogue_is_optional(each_cpu):
    links, feats, weight = random_links(3, 40, 30), torch.randn(40, 8), torch.randn(3, 8, 37)
    bias, norm, residual, *_ = random_epilogue(30, 37, torch.float32)
    norms = None, norm, norm._replace(weight=None), norm._replace(bias=None)
    for parts in product((None, bias), norms, (None, residual), (False, True)):
        check_convolution(each_cpu, feats, weight, links, Epilogue(*parts))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_passes_the_relu_and_reaches_only_its_neighbours(each_cpu, dtype):
    links, feats, weight = random_links(3, 40, 30, 0.8), torch.randn(40, 8), torch.randn(3, 8, 37)
    feats[0] = torch.nan
    reached = (links.table == 0).any(0)
    assert 0 < reached.sum() < 30
    out = each_cpu.convolve(feats.to(dtype), weight, links, Epilogue(relu=True))
    assert torch.equal(out.isnan(), reached[:, None].expand_as(out))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [1, 33, 193, 225])
def test_nan_reaches_only_its_own_part_of_the_weight_gradient(each_cpu, rows, dtype):
    """The first offset leaves NaN in the scratch that the second, with fewer pairs, takes over."""
    each_cpu.threads = 1
    feats, grad = torch.randn(2, 400, 37).to(dtype)
    feats[rows:, 3], grad[rows:, 5] = torch.nan, torch.nan
    table = torch.arange(400, dtype=torch.int32).repeat(2, 1)
    table[1, rows:] = -1
    expected = torch.zeros(2, 37, 37, dtype=torch.bool)
    expected[0, 3], expected[0, :, 5] = True, True
    assert torch.equal(
        each_cpu.weight_gradient(feats, grad, Links(table), 1, dtype).isnan(), expected
    )


def test_weights_written_in_place_are_seen(cpu):
    links, feats, weight = random_links(3, 40, 30), torch.randn(40, 8), torch.randn(3, 8, 8)
    before = cpu.convolve(feats, weight, links, Epilogue())
    weight.data.mul_(2)
    assert torch.equal(cpu.convolve(feats, weight, links, Epilogue()), 2 * before)


def test_rows_past_two_to_the_31_elements_are_read(each_cpu, tmp_path):
    rows, channels = 2**24 + 1, 128
    # A sparse file: only the last row ever takes memory.
    feats = torch.from_file(str(tmp_path / "feats"), shared=True, size=rows * channels)
    feats, weight = feats.view(rows, channels), torch.randn(1, channels, 5)
    last = feats[-1:].normal_()
    links, grad = Links(torch.tensor([[rows - 1]], dtype=torch.int32)), torch.randn(1, 5)
    assert_close(each_cpu.convolve(feats, weight, links, Epilogue()), last @ weight[0])
    assert_close(each_cpu.weight_gradient(feats, grad, links, 1, grad.dtype)[0], last.T @ grad)

    pattern = random_pattern([2], 1)
    pattern.cols[1] = rows - 1
    assert_close(each_cpu.spmm(pattern, torch.ones(2), feats), last)
    assert torch.equal(each_cpu.row_argmax(pattern, feats) == rows - 1, last > 0)


@pytest.mark.parametrize("out", RAGGED_AND_WHOLE)
def test_bits_do_not_depend_on_the_threads(each_cpu, out):
    links, pattern = random_links(5, 5000, 5000), random_pattern([3, 6000, 0, 2500], 5000)
    feats, grad, weight = torch.randn(5000, 19), torch.randn(5000, out), torch.randn(5, 19, out)
    epilogue, values = random_epilogue(5000, out, torch.float32), torch.randn(len(pattern.rows))

    def results(count):
        each_cpu.threads = count
        return (
            each_cpu.convolve(feats, weight, links, epilogue),
            each_cpu.convolve(feats.bfloat16(), weight, links, epilogue),
            each_cpu.weight_gradient(feats, grad, links, 1, torch.float32),
            each_cpu.weight_gradient(feats.bfloat16(), grad.bfloat16(), links, 1, torch.float32),
            each_cpu.spmm(pattern, values, grad),
        )

    for count in (2, 3, 16):
        assert_close(results(count), results(1), rtol=0, atol=0)


# Long rows are shared among tasks of 1024 entries.
ROW_LENGTHS = {
    "no rows": [],
    "no entries": [0, 0],
    "short": [0, 1, 5, 0, 0, 8, 2] * 150,
    "long": [0, 5000, 1, 0, 2300, 0],
    "ending with a task": [1024, 0, 0, 1023, 1, 2048, 0],
}


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("lengths", ROW_LENGTHS.values(), ids=ROW_LENGTHS)
def test_spmm(each_cpu, lengths, dtype):
    pattern = random_pattern(lengths, 90)
    values = each_cpu.average_weights(pattern, accumulator(dtype))
    assert torch.equal(values, PORTABLE.average_weights(pattern, accumulator(dtype)))
    values *= torch.randn_like(values)
    for channels in (0, 3, 16, 53, 150):
        dense = torch.randn(channels, 90).to(dtype).T
        expected = PORTABLE.spmm(pattern, values.double(), dense.double())
        assert_rounded_once(each_cpu.spmm(pattern, values, dense), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("lengths", ROW_LENGTHS.values(), ids=ROW_LENGTHS)
def test_row_argmax_with_ties_and_nan(cpu, lengths, dtype):
    pattern = random_pattern(lengths, 3000)
    dense = (4 * torch.randn(3000, 261)).round().to(dtype)
    dense[:, 0], dense[::40, 1], dense[::1500, 2:9] = -torch.inf, torch.nan, torch.nan
    assert torch.equal(cpu.row_argmax(pattern, dense), PORTABLE.row_argmax(pattern, dense))


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("lengths", ROW_LENGTHS.values(), ids=ROW_LENGTHS)
def test_route(cpu, lengths, dtype):
    transposed, grad = random_pattern(lengths, 3000), torch.randn(3000, 21).to(dtype)
    winners = torch.randint(-1, 7, grad.shape, dtype=torch.int32)
    expected = PORTABLE.route(transposed, winners, grad.double())
    assert_rounded_once(cpu.route(transposed, winners, grad), expected, dtype)


@pytest.mark.parametrize("shift", [0, 2**16, INT32.max - 3, INT32.min + 3])
@pytest.mark.parametrize(("dims", "extent"), [(1, 3000), (2, 40), (3, 9), (7, 2)])
def test_neighbours_and_transpose(cpu, dims, extent, shift):
    sites, others = (random_sites(5000, dims, extent, shift) for _ in range(2))
    half = [tuple(step) for step in torch.randint(-1, 2, (3, dims)).tolist()] + [(2**32,) * dims]
    mirror = [tuple(-step for step in offset) for offset in half[::-1]]
    few = Sites(others.coords[:5])
    for queries, offsets in product(
        (sites, others, few), (half, half + mirror, [*half, (0,) * dims, *mirror])
    ):
        table = cpu.neighbours(sites, queries, tuple(offsets))
        assert torch.equal(table, PORTABLE.neighbours(sites, queries, tuple(offsets)))
        links = Links(table)
        assert torch.equal(cpu.transpose(links, sites), PORTABLE.transpose(links, sites))


@pytest.mark.parametrize("shift", [0, 2**16, INT32.max - 3])
@pytest.mark.parametrize("stride", [(1,), (2, 3), (4, 4, 1), (2,) * 7], ids=str)
@pytest.mark.parametrize("rows", [0, 1, 9000])
def test_cells_come_in_order_of_first_appearance(cpu, rows, stride, shift):
    sites = Sites(random_sites(rows, len(stride), 30, shift).coords.repeat(2, 1))
    (cells, inverse), (expected, places) = cpu.cells(sites, stride), PORTABLE.cells(sites, stride)
    assert torch.equal(cells.coords, expected.coords)
    assert torch.equal(inverse, places)


def test_a_cell_below_int32_is_refused(cpu):
    with pytest.raises(ValueError, match="below the int32 range"):
        cpu.cells(Sites(torch.tensor([[0, INT32.min]], dtype=torch.int32)), (3,))


def test_survey_finds_the_first_repeat_and_the_batch_range(cpu):
    coords = random_sites(9000, 3, 50).coords
    negative = coords - torch.tensor([1, 0, 0, 0], dtype=torch.int32)
    for case in (coords[:0], coords, torch.cat([coords, coords.flip(0)]), negative):
        got, expected = cpu.survey(Sites(case)), PORTABLE.survey(Sites(case))
        assert got == expected
