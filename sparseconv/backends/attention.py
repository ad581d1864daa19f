"""Attention within runs of rows, on torch's kernels. Every back end uses this one.

On an NVIDIA GPU the runs go to a kernel for variable lengths as they lie. Elsewhere those of like
length are padded to a batch for `scaled_dot_product_attention`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparseconv.backends import torch_internals as internals
from sparseconv.backends.cache import Cache
from sparseconv.backends.torch_internals import to_list

_ALIGNMENT = 8  # of a head's width, for the GPU's kernels
_FLASH_WIDTH = 128  # on some cards, FlashAttention has no backward pass for wider heads
# Their backward passes keep fp32 sums for whole tiles of each run. These limit that memory.
_TILE_ROWS, _TILE_WIDTH, _MOST_SUMS = 128, 32, 2**27


class _Call(NamedTuple):
    """Some neighbouring runs."""

    rows: slice
    offsets: Tensor  # int32: where each starts among those rows, and then their number
    longest: int


class _Batch(NamedTuple):
    runs: int
    length: int
    mask: Tensor | None  # [runs, 1, 1, length]: the places that are not padding


class Runs:
    """The runs of equal ``labels`` [N], cut after every ``longest`` rows.

    Finding them waits for the device, unless the labels ``are_all_equal``.
    """

    def __init__(self, labels: Tensor, longest: int, are_all_equal: bool = False) -> None:
        self.labels, self.longest, self._are_all_equal = labels, longest, are_all_equal
        self._cache = Cache()

    def _offsets(self) -> Any:
        """Their starts and then N, in NumPy."""
        return self._cache.get("offsets", self._find_offsets)

    def _find_offsets(self) -> Any:
        rows, longest = len(self.labels), self.longest
        if self._are_all_equal:
            return np.append(np.arange(0, rows, longest), rows)
        sizes = np.array(to_list(self.labels.unique_consecutive(return_counts=True)[1]), np.int64)
        cuts = -(-sizes // longest)
        # Each label's first row, less the rows that the runs before it would have if all were full.
        shifts = (sizes.cumsum() - sizes) - (cuts.cumsum() - cuts) * longest
        return np.append(shifts.repeat(cuts) + np.arange(cuts.sum()) * longest, rows)

    def calls(self, most_rows: int) -> list[_Call]:
        """As few as keep each within ``most_rows``, were its runs all as long as the longest."""
        return self._cache.get(most_rows, lambda: self._calls(most_rows))

    def _calls(self, most_rows: int) -> list[_Call]:
        known = self._offsets()
        sizes, calls, first = np.diff(known), [], 0
        while first < len(sizes):
            longest = np.maximum.accumulate(sizes[first : first + 1 + most_rows // _TILE_ROWS])
            padded = (longest + _TILE_ROWS) * np.arange(1, len(longest) + 1)
            count = max(1, int((padded <= most_rows).sum()))
            start, stop = int(known[first]), int(known[first + count])
            offsets = torch.from_numpy((known[first : first + count + 1] - start).astype(np.int32))
            offsets = offsets.to(self.labels.device, non_blocking=True)
            calls.append(_Call(slice(start, stop), offsets, int(longest[count - 1])))
            first += count
        return calls

    def padding(self) -> tuple[list[_Batch], Tensor, Tensor]:
        """Batches, the row at each of their places, and each row's place."""
        return self._cache.get("padding", self._padding)

    def _padding(self) -> tuple[list[_Batch], Tensor, Tensor]:
        known, device = self._offsets(), self.labels.device
        starts, sizes = known[:-1], np.diff(known)
        classes = np.ceil(2 * np.log2(sizes))  # two to each doubling
        batches, sources, filled = [], [], 0
        places = np.empty(known[-1], np.int64)
        for each in np.unique(classes):
            own_starts, own_sizes = starts[classes == each, None], sizes[classes == each, None]
            steps = np.arange(own_sizes.max())
            is_real = steps < own_sizes
            # A run is padded with a row of its own: no mask would hide another's NaN.
            rows = own_starts + steps * is_real
            places[rows[is_real]] = filled + np.flatnonzero(is_real)
            mask = None if is_real.all() else torch.from_numpy(is_real[:, None, None]).to(device)
            batches.append(_Batch(len(rows), len(steps), mask))
            sources.append(rows.ravel())
            filled += rows.size
        padded = torch.from_numpy(np.concatenate(sources))
        return batches, padded.to(device), torch.from_numpy(places).to(device)


def attend(q: Tensor, k: Tensor, v: Tensor, runs: Runs, scale: float) -> Tensor:
    """``softmax(scale * q @ k.T) @ v`` in each run and head, on [N, heads, width] of one type.

    Autograd follows this.
    """
    if not len(q):
        return v + (q * k).sum(2, keepdim=True)
    kernel, wanted = _kernel_for(q, max(q.shape[2], v.shape[2])), v.shape[2]
    width = max(q.shape[2], wanted)  # fused kernels take one width for all three
    width += -width % _ALIGNMENT if kernel else 0
    q, k, v = (x if x.shape[2] == width else F.pad(x, (0, width - x.shape[2])) for x in (q, k, v))
    if kernel is None:
        out = _in_batches(q, k, v, runs, scale)
    else:
        calls = runs.calls(_MOST_SUMS // (q.shape[1] * max(width, _TILE_WIDTH)))
        out = _VariableLength.apply(*map(_aligned, (q, k, v)), kernel, calls, scale)
    return out if width == wanted else out[..., :wanted].contiguous()


def _kernel_for(q: Tensor, width: int) -> Any:
    """The kernel for variable lengths that serves ``q``, of those that `sdpa_kernel` allows."""
    if not q.is_cuda or q.dtype is torch.float64 or torch.version.hip:
        return None
    if internals.is_transforming():
        return None
    is_ampere = torch.cuda.get_device_capability(q.device)[0] >= 8
    if q.itemsize == 2 and is_ampere and width <= _FLASH_WIDTH and internals.allows_flash():
        return internals.FlashAttention
    if (
        is_ampere or q.dtype is not torch.bfloat16
    ) and torch.backends.cuda.mem_efficient_sdp_enabled():
        return internals.EfficientAttention
    return None


def _aligned(x: Tensor) -> Tensor:
    """The kernels read rows and heads at any strides that keep them on 16-byte boundaries."""
    rows, heads, channels = x.stride()
    is_spread = channels == 1 and heads == x.shape[2] and rows >= x.shape[1] * heads
    if is_spread and not (rows % _ALIGNMENT or x.data_ptr() % 16 or x.is_neg()):
        return x
    return x.flatten().clone().view(x.shape)


def _in_batches(q: Tensor, k: Tensor, v: Tensor, runs: Runs, scale: float) -> Tensor:
    batches, sources, places = runs.padding()
    sizes = [batch.runs * batch.length for batch in batches]
    parts, results = (x.index_select(0, sources).split(sizes) for x in (q, k, v)), []
    for (count, length, mask), *operands in zip(batches, *parts, strict=True):
        by_head = [x.unflatten(0, (count, length)).transpose(1, 2) for x in operands]
        out = F.scaled_dot_product_attention(by_head[0], by_head[1], by_head[2], mask, scale=scale)
        results.append(out.transpose(1, 2).flatten(0, 1))
    return _joined(results).index_select(0, places)


def _joined(parts: Any) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _VariableLength(torch.autograd.Function):
    """torch's own derivative of these kernels adds in any order, so its bits vary."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, kernel: Any, calls: list[_Call], scale: float
    ) -> Tensor:
        results = [
            kernel.forward(q[rows], k[rows], v[rows], offsets, longest, scale)
            for rows, offsets, longest in calls
        ]
        out = _joined([result[0] for result in results])
        ctx.save_for_backward(q, k, v, out, *(result[1] for result in results))
        ctx.kernel, ctx.calls, ctx.scale = kernel, calls, scale
        ctx.seeds = [result[2:] for result in results]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, *log_sums = ctx.saved_tensors
        operands, results = (_aligned(grad.contiguous()), q, k, v, out), []
        for (rows, *runs), log_sum, seeds in zip(ctx.calls, log_sums, ctx.seeds, strict=True):
            own = [x[rows] for x in operands]
            results.append(ctx.kernel.backward(own, log_sum, seeds, *runs, ctx.scale))
        return *map(_joined, zip(*results, strict=True)), None, None, None
