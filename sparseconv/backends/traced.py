"""The contract as `torch.library` operators, for `torch.compile` and `torch.export`.

Each operator takes plain tensors and hands them to a real back end when the graph runs.
Eager calls skip the dispatcher.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends.attention import Runs, attend
from sparseconv.backends.contract import (
    Backend,
    Curve,
    Epilogue,
    Expansion,
    Links,
    Norm,
    Offsets,
    Pattern,
    Sites,
    Survey,
    accumulator,
    batch_of,
    flattened,
    output_channels,
)
from sparseconv.backends.torch_internals import pytree, unknown_size, with_autograd
from sparseconv.backends.torch_older import with_older_annotations

_ops = torch.ops.sparseconv
Select = Callable[[Tensor], Backend]
FLOPS: dict[Any, Callable[..., int]] = {}  # by operator. They count the pairs that are present.


def _operator(name: str) -> Callable[[Callable[..., Any]], Any]:
    define = torch.library.custom_op(f"sparseconv::{name}", mutates_args=())
    return lambda function: define(with_older_annotations(function))


def _links(table: Tensor, mirrored: bool) -> Links:
    """Layers that share a table share its views, which live as long as the tensor does."""
    return Links(table, mirrored, table.__dict__.setdefault("_sparseconv_views", {}))


def _offsets(flat: list[int], coords: Tensor) -> Offsets:
    dims = coords.shape[1] - 1
    return tuple(tuple(flat[i : i + dims]) for i in range(0, len(flat), dims))


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    leaves, ctx.form = pytree.tree_flatten(tuple(inputs))
    ctx.others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))


def _kept_inputs(ctx: Any) -> Any:
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    return pytree.tree_unflatten([a if a is not None else b for a, b in pairs], ctx.form)


def _convolve_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    feats, weight, table, mirrored, groups, transposed, bias, *after = _kept_inputs(ctx)
    mean, *_, residual, relu = after
    if mean is not None or residual is not None or relu or transposed:
        raise RuntimeError("this graph was exported without gradients, and so has none")
    back, plain = _ops.transpose(table, feats), (*[None] * 5, 0.0, None, False)
    for_feats = _ops.convolve(grad, weight, back, mirrored, groups, True, *plain)
    for_weight = _ops.weight_gradient(feats, grad, table, mirrored, groups, weight.dtype)
    for_bias = None if bias is None else grad.sum(0, dtype=accumulator(grad.dtype))
    return for_feats, for_weight, *[None] * 4, for_bias, *[None] * len(after)


def _spmm_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    pattern, values, dense = _kept_inputs(ctx)
    cols, order = pattern[1].sort(stable=True)
    ends = torch.arange(dense.shape[-2] + 1, dtype=torch.int32, device=cols.device)
    transposed = [cols, pattern[0][order], torch.searchsorted(cols, ends, out_int32=True)]
    for_dense = _ops.spmm(transposed, values[..., order].conj(), grad).sum_to_size(dense.shape)
    for_values = None
    if ctx.needs_input_grad[1]:
        for_values = _ops.sddmm(pattern, grad, dense.conj()).sum_to_size(values.shape)
    return [None] * 3, for_values, for_dense


def _register_grids(select: Select) -> None:
    @_operator("cells")
    def cells(coords: Tensor, stride: list[int]) -> tuple[Tensor, Tensor]:
        found, inverse = select(coords).cells(Sites(coords.contiguous()), tuple(stride))
        return found.coords, inverse

    @cells.register_fake
    def _(coords: Tensor, stride: list[int]) -> tuple[Tensor, Tensor]:
        rows, width = coords.shape
        return coords.new_empty((unknown_size(), width)), coords.new_empty(rows)

    @_operator("reach")
    def reach(
        coords: Tensor,
        offsets: list[int],
        lattice: list[int],
        bounds: list[int],
        scale: list[int],
        divides: bool,
    ) -> Tensor:
        rule = _offsets(offsets, coords), tuple(lattice), tuple(bounds), tuple(scale), divides
        return select(coords).reach(Sites(coords.contiguous()), Expansion(*rule)).coords

    reach.register_fake(lambda coords, *_: coords.new_empty((unknown_size(), coords.shape[1])))

    @_operator("order")
    def order(coords: Tensor, is_hilbert: bool, axes: list[int], stride: list[int]) -> Tensor:
        curve = Curve(is_hilbert, tuple(axes), tuple(stride))
        return select(coords).order(Sites(coords.contiguous()), curve)

    order.register_fake(lambda coords, *_: coords.new_empty(coords.shape[0], dtype=torch.int64))

    @_operator("hash_table")
    def hash_table(coords: Tensor) -> Tensor:
        """It checks the sites too. A back end that keeps no table gives an empty one."""
        select(coords).check(sites := Sites(coords.contiguous()))
        table = sites.hash_table
        return coords.new_empty(0, dtype=torch.uint8) if table is None else table

    hash_table.register_fake(lambda coords: coords.new_empty(unknown_size(), dtype=torch.uint8))


def _register_maps(select: Select) -> None:
    @_operator("neighbours")
    def neighbours(
        coords: Tensor, hashed: Tensor, queries: Tensor, offsets: list[int], scale: list[int]
    ) -> Tensor:
        sites = Sites(coords.contiguous(), None, hashed if len(hashed) else None)
        at = sites if queries is coords else Sites(queries.contiguous())
        return select(coords).neighbours(sites, at, _offsets(offsets, coords), tuple(scale))

    @neighbours.register_fake
    def _(coords: Tensor, hashed: Tensor, queries: Tensor, offsets: list[int], _: Any) -> Tensor:
        return coords.new_empty((len(offsets) // (coords.shape[1] - 1), queries.shape[0]))

    @_operator("transpose")
    def transpose(table: Tensor, coords: Tensor) -> Tensor:
        return select(table).transpose(Links(table), Sites(coords))

    @transpose.register_fake
    def _(table: Tensor, coords: Tensor) -> Tensor:
        return table.new_empty((table.shape[0], coords.shape[0]))

    @_operator("entries")
    def entries(table: Tensor) -> tuple[Tensor, Tensor]:
        return select(table).entries(table)

    @entries.register_fake
    def _(table: Tensor) -> tuple[Tensor, Tensor]:
        size = unknown_size()
        return table.new_empty(size), table.new_empty(size)


def _register_convolution(select: Select) -> None:
    @_operator("convolve")
    def convolve(
        feats: Tensor,
        weight: Tensor,
        table: Tensor,
        mirrored: bool,
        groups: int,
        transposed: bool,
        bias: Tensor | None,
        mean: Tensor | None,
        var: Tensor | None,
        scale: Tensor | None,
        shift: Tensor | None,
        eps: float,
        residual: Tensor | None,
        relu: bool,
    ) -> Tensor:
        norm = None if mean is None or var is None else Norm(mean, var, scale, shift, eps)
        links, epilogue = _links(table, mirrored), Epilogue(bias, norm, residual, relu)
        return select(feats).convolve(feats, weight, links, epilogue, groups, transposed)

    @convolve.register_fake
    def _(feats: Tensor, weight: Tensor, table: Tensor, _: bool, *rest: Any) -> Tensor:
        return feats.new_empty((table.shape[1], output_channels(weight, *rest[:2])))

    @_operator("weight_gradient")
    def weight_gradient(
        feats: Tensor, grad: Tensor, table: Tensor, mirrored: bool, groups: int, dtype: torch.dtype
    ) -> Tensor:
        return select(feats).weight_gradient(feats, grad, _links(table, mirrored), groups, dtype)

    @weight_gradient.register_fake
    def _(feats: Tensor, grad: Tensor, table: Tensor, _: bool, groups: int, dtype: Any) -> Tensor:
        shape = table.shape[0], feats.shape[1] // groups, grad.shape[1]
        return feats.new_empty(shape, dtype=dtype)

    convolve.register_autograd(_convolve_backward, setup_context=_keep_inputs)

    def flops(table: Tensor, weight: Tensor) -> int:
        return 2 * int((table >= 0).sum()) * weight.shape[1] * weight.shape[2]

    FLOPS[_ops.convolve] = lambda feats, weight, table, *_, out_val: flops(table, weight)
    FLOPS[_ops.weight_gradient] = lambda feats, grad, table, *_, out_val: flops(table, out_val)


def _register_pooling(select: Select) -> None:
    def per_row(pattern: list[Tensor], dense: Tensor, dtype: torch.dtype, *batch: int) -> Tensor:
        rows = Pattern(*pattern).row_offsets.shape[0] - 1
        return dense.new_empty((*batch, rows, dense.shape[-1]), dtype=dtype)

    @_operator("spmm")
    def spmm(pattern: list[Tensor], values: Tensor, dense: Tensor) -> Tensor:
        return select(dense).spmm(Pattern(*pattern), values, dense)

    @spmm.register_fake
    def _(pattern: list[Tensor], values: Tensor, dense: Tensor) -> Tensor:
        return per_row(pattern, dense, dense.dtype, *batch_of(values.shape[:-1], dense.shape[:-2]))

    @_operator("sddmm")
    def sddmm(pattern: list[Tensor], left: Tensor, right: Tensor) -> Tensor:
        return select(left).sddmm(Pattern(*pattern), left, right)

    @sddmm.register_fake
    def _(pattern: list[Tensor], left: Tensor, right: Tensor) -> Tensor:
        shape = *batch_of(left.shape[:-2], right.shape[:-2]), pattern[0].shape[0]
        return left.new_empty(shape, dtype=accumulator(left.dtype))

    @_operator("average_weights")
    def average_weights(pattern: list[Tensor], dtype: torch.dtype) -> Tensor:
        return select(pattern[0]).average_weights(Pattern(*pattern), dtype)

    @_operator("row_argmax")
    def row_argmax(pattern: list[Tensor], dense: Tensor) -> Tensor:
        return select(dense).row_argmax(Pattern(*pattern), dense)

    @_operator("route")
    def route(pattern: list[Tensor], winners: Tensor, grad: Tensor) -> Tensor:
        return select(grad).route(Pattern(*pattern), winners, grad)

    spmm.register_autograd(_spmm_backward, setup_context=_keep_inputs)
    average_weights.register_fake(lambda pattern, dtype: torch.empty_like(pattern[0], dtype=dtype))
    row_argmax.register_fake(lambda pattern, dense: per_row(pattern, dense, torch.int32))
    route.register_fake(lambda pattern, winners, grad: per_row(pattern, grad, grad.dtype))


def _register_attention() -> None:
    """The lengths of the runs decide which kernels are called, so a graph cannot look inside."""

    @_operator("attend")
    def forward(
        q: Tensor, k: Tensor, v: Tensor, labels: Tensor, longest: int, scale: float
    ) -> Tensor:
        return attend(q, k, v, Runs(labels, longest), scale).contiguous()

    @_operator("attend_backward")
    def backward(
        grad: Tensor, q: Tensor, k: Tensor, v: Tensor, labels: Tensor, longest: int, scale: float
    ) -> list[Tensor]:
        with with_autograd():
            inputs = [x.detach().requires_grad_() for x in (q, k, v)]
            out = attend(inputs[0], inputs[1], inputs[2], Runs(labels, longest), scale)
            return [each.contiguous() for each in torch.autograd.grad(out, inputs, grad)]

    forward.register_fake(lambda q, k, v, *_: v.new_empty(v.shape))
    backward.register_fake(lambda grad, *inputs: [x.new_empty(x.shape) for x in inputs[:3]])
    forward.register_autograd(
        lambda ctx, grad: (*backward(grad, *_kept_inputs(ctx)), None, None, None),
        setup_context=_keep_inputs,
    )


class Traced(Backend):
    name = "traced"
    is_traced = True

    def __init__(self, select: Select) -> None:
        _register_grids(select)
        _register_maps(select)
        _register_convolution(select)
        _register_pooling(select)
        _register_attention()

    def survey(self, sites: Sites) -> Survey:
        raise NotImplementedError("coordinates have no values while a graph is traced")

    def check(self, sites: Sites) -> None:
        """The graph checks its coordinates when it runs, as it builds their hash table."""

    def cells(self, sites: Sites, stride: tuple[int, ...]) -> tuple[Sites, Tensor]:
        coords, inverse = _ops.cells(sites.coords, stride)
        return Sites(coords), inverse

    def reach(self, sites: Sites, expansion: Expansion) -> Sites:
        offsets, *others = expansion
        return Sites(_ops.reach(sites.coords, flattened(offsets), *others))

    def order(self, sites: Sites, curve: Curve) -> Tensor:
        return _ops.order(sites.coords, *curve)

    def neighbours(
        self, sites: Sites, queries: Sites, offsets: Offsets, scale: tuple[int, ...] = ()
    ) -> Tensor:
        if sites.traced_table is None:
            sites.traced_table = _ops.hash_table(sites.coords)
        operands = sites.coords, sites.traced_table, queries.coords
        return _ops.neighbours(*operands, flattened(offsets), scale)

    def transpose(self, links: Links, inputs: Sites) -> Tensor:
        return _ops.transpose(links.table, inputs.coords)

    def entries(self, table: Tensor) -> tuple[Tensor, Tensor]:
        return _ops.entries(table)

    def convolve(
        self,
        feats: Tensor,
        weight: Tensor,
        links: Links,
        epilogue: Epilogue,
        groups: int = 1,
        transposed: bool = False,
    ) -> Tensor:
        bias, norm, residual, relu = epilogue
        after = bias, *((None, None, None, None, 0.0) if norm is None else norm), residual, relu
        return _ops.convolve(feats, weight, links.table, links.mirrored, groups, transposed, *after)

    def weight_gradient(
        self,
        feats: Tensor,
        grad: Tensor,
        links: Links,
        groups: int,
        dtype: torch.dtype,
        out_first: bool = False,
    ) -> Tensor:
        return _ops.weight_gradient(feats, grad, links.table, links.mirrored, groups, dtype)

    def spmm(self, pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
        return _ops.spmm(list(pattern), values, dense)

    def sddmm(self, pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
        return _ops.sddmm(list(pattern), left, right)

    def average_weights(self, pattern: Pattern, dtype: torch.dtype) -> Tensor:
        return _ops.average_weights(list(pattern), dtype)

    def row_argmax(self, pattern: Pattern, dense: Tensor) -> Tensor:
        return _ops.row_argmax(list(pattern), dense.detach())

    def route(self, transposed: Pattern, winners: Tensor, grad: Tensor) -> Tensor:
        return _ops.route(list(transposed), winners, grad)
