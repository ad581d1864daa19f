"""Random clouds, and references that share no code with the library."""

import contextlib
import itertools
import multiprocessing
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import sparseconv as sc
from sparseconv import backends

needs_fork = pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(), reason="needs fork"
)


class Precision(NamedTuple):
    dtype: torch.dtype
    tolerance: float  # of the error's norm, relative to the result's

    def require(self, device):
        if self is PRECISIONS["tf32"] and device != "cuda":
            pytest.skip("TF32 is a GPU format")
        backend = backends.select(torch.empty(0, device=device))
        if self.dtype is torch.bfloat16 and getattr(backend, "target", 80) < 80:
            pytest.skip("bfloat16 needs Ampere")


PRECISIONS = {
    "float64": Precision(torch.float64, 1e-13),
    "float32": Precision(torch.float32, 3e-6),
    "tf32": Precision(torch.float32, 8e-4),
    "float16": Precision(torch.float16, 6e-4),
    "bfloat16": Precision(torch.bfloat16, 5e-3),
}


@contextlib.contextmanager
def tf32(allowed=True):
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


@contextlib.contextmanager
def cuda_target(target):
    if target is None:
        yield
        return
    backend = backends.select(torch.empty(0, device="cuda"))
    own = backend.target
    if own < target:
        pytest.skip(f"needs sm_{target}")
    backend.target = target
    try:
        yield
    finally:
        backend.target = own


def assert_near(got, want, tolerance):
    assert got.shape == want.shape
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    assert (got - want).norm() <= tolerance * want.norm()
    if want.numel():  # one wrong element can hide in a norm
        assert (got - want).abs().max() <= 4 * tolerance * want.abs().max()


def random_coords(rows, extent=8, dims=3, batch_size=2, low=0):
    """Distinct sites in a cube, in order of sample but otherwise shuffled."""
    shape = (batch_size, *[extent] * dims)
    chosen = torch.randperm(batch_size * extent**dims)[:rows]
    coords = torch.stack(torch.unravel_index(chosen, shape), 1)
    coords[:, 1:] += low
    return coords[coords[:, 0].sort(stable=True).indices].int()


def cloud(rows, channels, device="cpu", dtype=torch.float32, stride=1, **sites):
    coords = random_coords(rows, **sites)
    coords[:, 1:] *= stride
    features = torch.randn(len(coords), channels).to(device, dtype)
    batch_size = sites.get("batch_size", 2)
    return sc.SparseTensor(features, coords.to(device), stride=stride, batch_size=batch_size)


def leaf(x):
    return x.with_features(x.features.detach().requires_grad_())


def double(tensor):
    return None if tensor is None else tensor.detach().cpu().double().requires_grad_()


def sites_of(coords):
    return [tuple(row) for row in coords.tolist()]


def cells_of(coords, stride):
    """Distinct cells, in order of first appearance."""
    cells = (
        (b, *(p // s * s for p, s in zip(at, stride, strict=True))) for b, *at in coords.tolist()
    )
    return list(dict.fromkeys(cells))


def offsets_of(size, step):
    axes = [
        [(i - (k // 2 if k % 2 else 0)) * s for i in range(k)]
        for k, s in zip(size, step, strict=True)
    ]
    return [offset[::-1] for offset in itertools.product(*axes[::-1])]


def lookup_convolution(features, coords, weight, outputs, offsets):
    """The definition with a dict, for any number of axes and any coordinates."""
    rows = {site: row for row, site in enumerate(sites_of(coords))}
    padded, total = F.pad(features, (0, 0, 0, 1)), 0
    for matrix, offset in zip(weight, offsets, strict=True):
        moved = (
            (b, *(p + o for p, o in zip(at, offset, strict=True))) for b, *at in outputs.tolist()
        )
        total = total + padded[[rows.get(site, -1) for site in moved]] @ matrix
    return total


class Canvas:
    """A dense box around some sites, with a margin, whose corner lies on every stride's grid."""

    def __init__(self, x, half=12):
        self.half, self.dims, self.batch_size = half, len(x.stride), x.batch_size

    def _index(self, coords, stride, unit):
        coords, unit = coords.cpu().long(), torch.tensor(unit)
        return coords[:, 0], *((coords[:, 1:] + self.half * unit) // torch.tensor(stride)).T

    def paint(self, features, coords, stride, unit, fill=0.0):
        shape = [2 * self.half * u // s for u, s in zip(unit, stride, strict=True)]
        dense = features.new_full((self.batch_size, *shape, features.shape[1]), fill)
        return dense.index_put(self._index(coords, stride, unit), features).movedim(-1, 1)

    def read(self, dense, coords, stride, unit):
        return dense.movedim(1, -1)[self._index(coords, stride, unit)]


def padding_of(size, stride, covers_cell=True):
    """Centred if odd, but no further back than leaves the cell covered."""
    centred = [k // 2 * (k % 2) for k in size]
    axes = zip(centred, size, stride, strict=True)
    return [min(p, k - s) if covers_cell and k >= s else p for p, k, s in axes]


def dense_convolution(layer, features, weight, bias, x, y, covers_cell=True):
    """``layer`` from the sites of ``x`` to those of ``y``, by torch's dense convolution."""
    transposed, dims, canvas = isinstance(layer, sc.nn.ConvTranspose), layer.dims, Canvas(x)
    unit = y.stride if transposed else x.stride
    steps = padding_of(layer.kernel_size, layer.stride, covers_cell)
    padding = [p * d for p, d in zip(steps, layer.dilation, strict=True)]
    geometry = {"stride": layer.stride, "dilation": layer.dilation, "groups": layer.groups}
    kernel = weight.unflatten(0, layer.kernel_size[::-1]).permute(*range(dims + 1, -1, -1))
    dense = canvas.paint(features, x.coords, x.stride, unit)
    if transposed:
        kernel = kernel.unflatten(0, (layer.groups, -1)).transpose(1, 2).flatten(0, 1)
        op = getattr(F, f"conv_transpose{dims}d")
    else:
        op = getattr(F, f"conv{dims}d")
    return canvas.read(
        op(dense, kernel, bias, padding=padding, **geometry), y.coords, y.stride, unit
    )


def dense_pooling(layer, features, x, y, covers_cell=True):
    """Three-dimensional pooling, by torch's dense pooling."""
    canvas, size, stride = Canvas(x), layer.kernel_size, layer.stride
    padding = padding_of(size, stride, covers_cell or size == stride)

    def pooled(op, values, fill=0.0, **options):
        dense = canvas.paint(values, x.coords, x.stride, x.stride, fill)
        return canvas.read(
            op(dense, size, stride, padding, **options), y.coords, y.stride, x.stride
        )

    counts = pooled(F.avg_pool3d, torch.ones_like(features), divisor_override=1)
    if isinstance(layer, sc.nn.MaxPool):
        return torch.where(counts > 0, pooled(F.max_pool3d, features, -torch.inf), 0)
    sums = pooled(F.avg_pool3d, features, divisor_override=1)
    return sums / counts.clamp(min=1) if isinstance(layer, sc.nn.AvgPool) else sums


def with_gradients(out, inputs):
    """``out``, then the gradients of ``inputs`` under an upstream that every float type holds."""
    upstream = torch.randint(-8, 9, out.shape, generator=torch.Generator().manual_seed(1)) / 8
    return [out, *torch.autograd.grad(out, inputs, upstream.to(out))]


def steps_of(fast):
    """The operations on features in each program that an optimised model has made."""
    programs = (getattr(each, "piece", each).program for each in fast._runner.pieces)
    return [
        [step.operation.name for step in steps if types[step.outputs[0]].kind.name == "FEATURES"]
        for types, _, steps, _ in programs
    ]


def times_planned(fast):
    return sum(getattr(each, "times_planned", 0) for each in fast._runner.pieces)


class EveryLayer(torch.nn.Module):
    """Returns features from each kind of layer: one row a site, and one row a sample."""

    def __init__(self, channels=5):
        super().__init__()
        nn = sc.nn
        self.stem = nn.ConvNormAct(channels, 7, 3)
        self.block = nn.ConvNormAct(7, 7, 3)
        self.down = torch.nn.Sequential(nn.Conv3d(7, 16, 2, 2), nn.BatchNorm(16), nn.ReLU())
        self.pools = torch.nn.ModuleList([nn.AvgPool3d(2), nn.SumPool3d(3, 2), nn.MaxPool3d(3, 2)])
        self.up = nn.ConvTranspose3d(37, 9, 3, 2)
        self.head = nn.Linear(9, 3)
        self.summaries = torch.nn.ModuleList(
            [nn.GlobalAvgPool(), nn.GlobalSumPool(), nn.GlobalMaxPool()]
        )

    def forward(self, x):
        x = self.stem(x)
        x = self.block(x, residual=x) + x
        y = self.head(self.up(sc.cat([self.down(x), *(pool(x) for pool in self.pools)])))
        return y.features, torch.cat([pool(y).features for pool in self.summaries], 1)
