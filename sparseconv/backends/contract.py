"""What a back end must do, and the plain records that it works on.

Callers validate; back ends trust their arguments. Results are the same bits on every run.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

Offsets = tuple[tuple[int, ...], ...]
INT32 = torch.iinfo(torch.int32)
MAX_ROWS = 2**30 - 1
ALGORITHMS = ("coo_alg1", "coo_alg2", "coo_alg3", "coo_alg4", "csr_alg1", "csr_alg2", "csr_alg3")
"""The vendors' algorithms that `spmm` takes by name."""


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums of ``dtype`` values are kept."""
    return dtype if dtype is torch.float64 or dtype.is_complex else torch.float32


def batch_of(first: torch.Size, second: torch.Size) -> torch.Size:
    """The batch of a product, from its operands': each is (), (1,) or (B,)."""
    return second if not first or (second and first[0] == 1) else first


def output_channels(weight: Tensor, groups: int, transposed: bool) -> int:
    return weight.shape[1] * groups if transposed else weight.shape[2]


def flattened(offsets: Offsets) -> list[int]:
    return [step for offset in offsets for step in offset]


def most_on_lattice(offsets: Offsets, lattice: tuple[int, ...]) -> int:
    """How many of ``offsets`` can take one site to multiples of ``lattice``."""
    return max(Counter(tuple(map(operator.mod, each, lattice)) for each in offsets).values())


def check_entries(count: int) -> None:
    if count > INT32.max:
        raise ValueError(f"a sparse matrix may have {INT32.max} entries, got {count}")


def linear(feats: Tensor, weight: Tensor, bias: Tensor | None, out_first: bool) -> Tensor:
    """``weight`` is [C_out, C_in] as in torch, or else [C_in, C_out]."""
    if out_first:
        return torch.nn.functional.linear(feats, weight, bias)
    return feats.mm(weight) if bias is None else torch.addmm(bias, feats, weight)


def resolved(tensor: Tensor) -> Tensor:
    """``tensor``, with no conjugation or negation that its memory does not show."""
    return tensor.resolve_conj().resolve_neg()


@dataclass(eq=False, slots=True)
class Sites:
    """Rows of int32 coordinates [N, 1 + D], batch index first.

    With ``count``, an int32 scalar on the device, only that many rows are in use and N is a
    capacity. That lets a GPU make one grid from another with no read-back between them.
    """

    coords: Tensor
    count: Tensor | None = None
    hash_table: Tensor | None = None
    traced_table: Tensor | None = None  # the hash table as a compiled graph knows it
    box: list[list[int]] | None = None  # the least and the largest value of each column


@dataclass(eq=False, slots=True)
class Links:
    """One direction of a kernel map: ``table[k, m]`` is the row that output m reads, or -1.

    If ``mirrored``, row k of the table goes with the weights of offset K - 1 - k. Back ends
    keep what they derive from the table in ``views``.
    """

    table: Tensor
    mirrored: bool = False
    views: dict[Any, Any] = field(default_factory=dict)


class Expansion(NamedTuple):
    """Each ``site * scale + offset`` that is a multiple of ``lattice``.

    If it ``divides``, the quotient takes its place. With ``bounds``, only the results from zero to
    below them count.
    """

    offsets: Offsets
    lattice: tuple[int, ...]
    bounds: tuple[int, ...] = ()
    scale: tuple[int, ...] = ()
    divides: bool = False


class Curve(NamedTuple):
    """A Z or a Hilbert curve through the cells ``site // stride``, over all of int32.

    Both visit each aligned block of 2^n cells a side in one stretch. The Z curve interleaves the
    bits of ``cell + 2^31``, with the first of ``axes`` the most significant.
    """

    is_hilbert: bool
    axes: tuple[int, ...]
    stride: tuple[int, ...]


class DenseLayout(NamedTuple):
    """Site p is at ``(p - origin) // stride`` in [samples, C, *shape], or [samples, *shape, C]."""

    samples: int
    shape: tuple[int, ...]
    origin: tuple[int, ...]
    stride: tuple[int, ...]
    channels_last: bool = False

    def sizes(self, channels: int) -> tuple[int, ...]:
        if self.channels_last:
            return self.samples, *self.shape, channels
        return self.samples, channels, *self.shape

    def places(self, coords: Tensor) -> Any:
        """What picks the sites' rows [N, C] from the dense tensor."""
        coords = coords.long()
        cells = (coords[:, 1:] - coords.new_tensor(self.origin)) // coords.new_tensor(self.stride)
        channels = () if self.channels_last else (slice(None),)
        return coords[:, 0], *channels, *cells.unbind(1)


class Pattern(NamedTuple):
    """The entries of a sparse matrix, in int32 and sorted by row: COO and CSR at once."""

    rows: Tensor
    cols: Tensor
    row_offsets: Tensor


class Norm(NamedTuple):
    """A batch norm with known statistics. Each tensor is [C]."""

    mean: Tensor
    var: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float


class Epilogue(NamedTuple):
    """What follows a convolution's sum, in this order. The result is rounded once, after it."""

    bias: Tensor | None = None
    norm: Norm | None = None
    residual: Tensor | None = None
    relu: bool = False

    def apply(self, sums: Tensor) -> Tensor:
        """The definition, in the type of ``sums`` [M, C]."""
        if self.bias is not None:
            sums = sums + self.bias.to(sums.dtype)
        if self.norm is not None:
            mean, var, weight, bias, eps = self.norm
            sums = (sums - mean.to(sums.dtype)) * torch.rsqrt(var.to(sums.dtype) + eps)
            sums = sums if weight is None else sums * weight.to(sums.dtype)
            sums = sums if bias is None else sums + bias.to(sums.dtype)
        if self.residual is not None:
            sums = sums + self.residual
        return sums.relu() if self.relu else sums


class Tracking(NamedTuple):
    """A batch norm uses the batch's statistics, and adds them to the running ones that it has.

    With no ``momentum``, those are the average of all ``batches`` so far.
    """

    batches: Tensor | None
    momentum: float | None


class Survey(NamedTuple):
    """What a first look at some coordinates found."""

    repeated_row: int  # a row whose coordinates stand twice, or -1
    least_batch: int  # no more than 0
    batch_size: int  # the largest batch index plus one


def cell_overflow(stride: tuple[int, ...]) -> ValueError:
    return ValueError(f"at tensor stride {stride}, a cell starts below the int32 range")


def reach_overflow() -> ValueError:
    return ValueError("expanded coordinates must fit in int32")


class FusedNorm(ABC):
    """Kernels for ``relu(batch_norm(feats) + residual)``, which round once."""

    @abstractmethod
    def normalise(self, feats: Tensor, norm: Norm, residual: Tensor | None, relu: bool) -> Tensor:
        """On the statistics in ``norm``."""

    @abstractmethod
    def batch_norm(
        self, feats: Tensor, norm: Norm, tracking: Tracking, residual: Tensor | None, relu: bool
    ) -> tuple[Tensor, Tensor]:
        """On the statistics of two rows or more. Also gives them, for the next two methods."""

    @abstractmethod
    def batch_norm_again(self, feats: Tensor, statistics: Tensor, relu: bool) -> Tensor:
        """The result of a `batch_norm` that had no residual, bit for bit."""

    @abstractmethod
    def batch_norm_backward(
        self, feats: Tensor, out: Tensor | None, statistics: Tensor, grad: Tensor, relu: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of the features, weight, bias and residual.

        ``out`` is given only where there was both a residual and a ReLU.
        """


class VendorLibrary(ABC):
    """A GPU vendor's sparse products. Patterns have distinct entries, by row and then column.

    ``plans`` lives as long as the pattern, and is where descriptors and preprocessing are kept.
    """

    @abstractmethod
    def spmm(
        self,
        pattern: Pattern,
        values: Tensor,
        dense: Tensor,
        algorithm: str | None,
        plans: dict[Any, Any],
    ) -> Tensor:
        """`Backend.spmm`. The bits may change from run to run if an ``algorithm`` is named."""

    @abstractmethod
    def sddmm(self, pattern: Pattern, left: Tensor, right: Tensor, plans: dict[Any, Any]) -> Tensor:
        """`Backend.sddmm`."""

    def spgemm(
        self, a: Pattern, a_values: Tensor, b: Pattern, b_values: Tensor, cols: int
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """The sorted rows, columns and values of ``a @ b``, unless this library cannot do it."""
        return None


class Backend(ABC):
    name: str
    is_traced = False  # its methods only add operators to a graph
    is_transformed = False  # it serves a transform of `torch.func`

    def fused_norm(self, feats: Tensor) -> FusedNorm | None:
        """Kernels that beat torch's own batch norm on ``feats``, if this back end has any."""
        return None

    def library(self, algorithm: str | None) -> VendorLibrary | None:
        """The library that is to run sparse products in place of `spmm` and `sddmm`, if any."""
        return None

    @abstractmethod
    def survey(self, sites: Sites) -> Survey:
        """Look for repeated rows, and for the range of the batch column."""

    def check(self, sites: Sites) -> int | None:
        """Raise unless ``sites`` can be a grid's. Returns the batch size that they imply."""
        repeated_row, least_batch, batch_size = self.survey(sites)
        if least_batch < 0:
            raise ValueError(
                f"coords: the first column is the batch index, so it cannot be {least_batch}"
            )
        if repeated_row >= 0:
            raise ValueError(
                f"coords: {sites.coords[repeated_row].tolist()} is repeated, and each site may "
                "stand once; sparseconv.voxelize merges points that share a voxel"
            )
        return batch_size

    @abstractmethod
    def cells(self, sites: Sites, stride: tuple[int, ...]) -> tuple[Sites, Tensor]:
        """The distinct ``floor(p / stride) * stride``, in order of first appearance.

        ``sites`` may repeat. Also returns each row's cell, int32 [N].
        """

    def pyramid(self, sites: Sites, strides: list[tuple[int, ...]]) -> list[Sites]:
        """The `cells` at each stride, each made from those before."""
        levels = [sites]
        for stride in strides:
            levels.append(self.cells(levels[-1], stride)[0])
        return levels[1:]

    @abstractmethod
    def reach(self, sites: Sites, expansion: Expansion) -> Sites:
        """The distinct results, site by site and then by offset. ``sites`` may repeat."""

    @abstractmethod
    def order(self, sites: Sites, curve: Curve) -> Tensor:
        """The rows by batch index and then along ``curve``: int64 [N]. Ties keep their order."""

    @abstractmethod
    def neighbours(
        self, sites: Sites, queries: Sites, offsets: Offsets, scale: tuple[int, ...] = ()
    ) -> Tensor:
        """The row of ``sites`` at each ``query * scale + offset``, or -1: int32 [K, M].

        ``sites`` are distinct.
        """

    @abstractmethod
    def transpose(self, links: Links, inputs: Sites) -> Tensor:
        """The table [K, N] of the output row that each input row feeds."""

    def entries(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """The output row and the input row of each link, by output and then offset: int32."""
        outputs, offsets = torch.nonzero(table.T >= 0).unbind(1)
        return outputs.int(), table[offsets, outputs]

    def permute(self, feats: Tensor, order: Tensor, undoes: bool) -> Tensor:
        """``feats[order]`` for a permutation, int64 [N], or what ``undoes`` that."""
        if undoes:
            return torch.empty_like(feats).index_copy(0, order, feats)
        return feats.index_select(0, order)

    def to_dense(self, feats: Tensor, sites: Sites, layout: DenseLayout) -> Tensor:
        """``feats`` [N, C] at the places of their sites, among zeros: a contiguous tensor."""
        dense = feats.new_zeros(layout.sizes(feats.shape[1]))
        dense[layout.places(sites.coords)] = feats
        return dense

    def from_dense(self, dense: Tensor, sites: Sites, layout: DenseLayout) -> Tensor:
        """The transpose of `to_dense`."""
        return dense[layout.places(sites.coords)]

    @abstractmethod
    def convolve(
        self,
        feats: Tensor,
        weight: Tensor,
        links: Links,
        epilogue: Epilogue,
        groups: int = 1,
        transposed: bool = False,
    ) -> Tensor:
        """``epilogue(sum over k of feats[table[k]] @ weight[k])``, in the type of ``feats``.

        ``feats`` is [N, C_in] and ``weight`` [K, C_in / groups, C_out], of any float type and
        strides. If ``transposed``, each group's matrices are transposed first.
        """

    def cat(self, parts: Sequence[Tensor]) -> Tensor:
        """Matrices side by side. Autograd follows this."""
        return torch.cat(tuple(parts), 1)

    def linear(self, feats: Tensor, weight: Tensor, bias: Tensor | None, out_first: bool) -> Tensor:
        """`linear`, where no gradient is needed."""
        return linear(feats, weight, bias, out_first)

    @abstractmethod
    def weight_gradient(
        self,
        feats: Tensor,
        grad: Tensor,
        links: Links,
        groups: int,
        dtype: torch.dtype,
        out_first: bool = False,
    ) -> Tensor:
        """The gradient of the weight in `convolve`: [K, C_in / groups, C_out].

        ``out_first`` asks for the memory order [C_out, K, C_in / groups], which saves a copy.
        """

    @abstractmethod
    def spmm(self, pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
        """The matrix times ``dense`` [N, C]; ``values`` [nnz] has the accumulator's type.

        Here and in `sddmm`, operands may be complex, and may have a first axis for the batch.
        """

    @abstractmethod
    def sddmm(self, pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
        """``(left[rows] * right[cols]).sum(1)``: [nnz], in the accumulator's type."""

    def spgemm(
        self, a: Pattern, a_values: Tensor, b: Pattern, b_values: Tensor, cols: int
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """`VendorLibrary.spgemm`, on patterns whose columns may repeat and come in any order."""
        return None

    @abstractmethod
    def average_weights(self, pattern: Pattern, dtype: torch.dtype) -> Tensor:
        """For each entry, one over the number of entries in its row."""

    @abstractmethod
    def row_argmax(self, pattern: Pattern, dense: Tensor) -> Tensor:
        """Per matrix row and channel, the column whose ``dense`` value is largest: int32 [M, C].

        The earliest entry wins a tie, NaN beats any number, and an empty row gives -1.
        """

    @abstractmethod
    def route(self, transposed: Pattern, winners: Tensor, grad: Tensor) -> Tensor:
        """Add each element of ``grad`` [M, C] to the row that `row_argmax` named: [N, C]."""
