"""A layer's geometry, and the record that it leaves under its key."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparseconv.geometry.layer import Geometry
from sparseconv.geometry.window import Window
from sparseconv.spconv._left_out import Member
from sparseconv.spconv.core import ConvAlgo
from sparseconv.spconv.pytorch._level import Level
from sparseconv.tensor.repeats import row_pairs


class Settings(NamedTuple):
    kernel_size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    output_padding: list[int]
    indice_key: Any


class Form(NamedTuple):
    """What a layer's ``settings`` come to."""

    settings: Settings
    geometry: Geometry
    inverse: Geometry  # the same pairs, with their ends swapped
    is_subm: bool
    is_pointwise: bool

    @classmethod
    def of(cls, op: str, settings: Settings, subm: bool, transposed: bool) -> Form:
        size, stride, padding, dilation, more = map(tuple, settings[:5])
        ones, is_single = (1,) * len(size), math.prod(size) == 1
        if subm:
            if not all(k % 2 for k in size):
                raise ValueError(f"{op}: a submanifold kernel must have odd sizes, got {[*size]}")
            geometry = Geometry(Window.box(size, dilation)._replace(row_major=True).checked(), ones)
        else:
            window = Window.padded(size, dilation, padding).checked()
            window = window._replace(row_major=True, scale=() if stride == ones else stride)
            # spconv leaves the dilation out of a transposed layer's shape.
            more = tuple(
                m - (k - 1) * (d - 1) for m, k, d in zip(more, size, dilation, strict=True)
            )
            geometry = Geometry(window, ones, transposed, "reached", more, settings[5] is None)
        inverse = geometry._replace(transposed=not geometry.transposed)
        return cls(settings, geometry, inverse, subm, is_single and (subm or stride == ones))


class IndiceData:
    """It pairs row numbers, whatever becomes of the indices."""

    pair_fwd, pair_bwd, masks = Member(), Member(), Member()
    pair_mask_fwd_splits, pair_mask_bwd_splits = Member(), Member()
    mask_argsort_fwd_splits, mask_argsort_bwd_splits = Member(), Member()
    _pairs: Tensor | None = None

    def __init__(
        self,
        form: Form,
        source: Level,
        target: Level,
        spatial_shape: list[int],
        out_spatial_shape: list[int],
        algo: ConvAlgo,
    ) -> None:
        self._form, self._source, self._target, self.algo = form, source, target, algo
        self.spatial_shape, self.out_spatial_shape = spatial_shape, out_spatial_shape

    indices = property(lambda self: self._source.lend())
    out_indices = property(lambda self: self._target.lend())
    is_subm = property(lambda self: self._form.is_subm)
    ksize = property(lambda self: [*self._form.settings.kernel_size])
    stride = property(lambda self: [*self._form.settings.stride])
    padding = property(lambda self: [*self._form.settings.padding])
    dilation = property(lambda self: [*self._form.settings.dilation])

    @property
    def indice_pairs(self) -> Tensor:
        """int32 [2, K, input rows]: for each tap, input rows and output rows, filled up with -1."""
        if self._pairs is None:
            pairs = self._row_pairs()
            order = (pairs[0] < 0).to(torch.uint8).argsort(dim=1, stable=True)
            self._pairs = pairs.gather(2, order.expand_as(pairs))
        return self._pairs

    @property
    def indice_pair_num(self) -> Tensor:
        """int32 [K]: the pairs of each tap."""
        return (self.indice_pairs[0] >= 0).sum(1, dtype=torch.int32)

    def _outline(self, numbers: Mapping[Any, int], shape: list[int]) -> Any:
        """What a layer that reuses it on a tensor of that ``shape`` goes by."""
        ends = [(numbers.get(end.grid._store), end.repeats) for end in (self._source, self._target)]
        return self._form, ends, self.out_spatial_shape == shape

    def _row_pairs(self) -> Tensor:
        kmap = self._form.geometry.kernel_map(self._source.sites, self._target.sites)
        return row_pairs(kmap, self._source.repeats, self._form.is_subm)
