"""Layers that move features between a cell and its children, and have no parameters."""

from __future__ import annotations

import operator

import torch
from torch import nn

from sparseconv.backends import checks
from sparseconv.backends.checks import PerAxis
from sparseconv.functional import recording
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.layer import Geometry
from sparseconv.geometry.window import Window
from sparseconv.tensor import operations, sampling
from sparseconv.tensor.sparse_tensor import SparseTensor, grid_of, on_grid, require_sparse


class _Resample(nn.Module):
    """A cell has ``factor`` children along each axis, in any number of axes."""

    def __init__(self, factor: PerAxis = 2) -> None:
        super().__init__()
        for size in checks.each_axis(factor):
            checks.positive("factor", size)
        self.factor = factor

    def _factor(self, x: SparseTensor) -> tuple[int, ...]:
        require_sparse(type(self).__name__, x)
        return checks.per_axis(f"{type(self).__name__}: factor", self.factor, len(x.stride))

    def _children(self, x: SparseTensor) -> tuple[Geometry, Grid]:
        """Site by site, with the first axis fastest.

        Where the factor divides the stride, this is the very grid that a transposed convolution of
        that size and stride expands to.
        """
        name, factor, ones = type(self).__name__, self._factor(x), (1,) * len(x.stride)
        scale = tuple([f if step == 1 else 1 for f, step in zip(factor, x.stride, strict=True)])
        stride = tuple(map(operator.floordiv, factor, scale))
        window = Window(factor, ones, (0,) * len(factor), scale=() if scale == ones else scale)
        geometry = Geometry(window.checked(), stride, True, "reached", transient=True)
        grid = geometry.output_grid(name, x._grid)
        if window.scale:  # its coordinates are in other units than those of any earlier grid
            grid._parent = None
        return geometry, grid

    def _picked(self, y: SparseTensor, onto: SparseTensor | Grid | None) -> SparseTensor:
        """The rows of ``y`` at the sites of ``onto``, and zeros where it has none."""
        if onto is None:
            return y
        name = type(self).__name__
        if (grid := grid_of(name, onto)).stride != y.stride:
            raise ValueError(
                f"{name}: the children have tensor stride {y.stride}, but onto {grid.stride}"
            )
        groups = sampling.membership(y.grid.lookup(grid._sites.coords), y.coords.shape[0])
        return on_grid(sampling.copy_rows(y.features, groups), grid)

    def extra_repr(self) -> str:
        return f"factor={self.factor}"


class Subdivide(_Resample):
    """Makes every child of each site, with a copy of its features.

    It divides the tensor stride by ``factor``, or along an axis of stride 1 multiplies the
    coordinates. Called as ``layer(x, onto)``, it gives the sites of that tensor or grid instead.
    """

    def forward(self, x: SparseTensor, onto: SparseTensor | Grid | None = None) -> SparseTensor:
        geometry, grid = self._children(x)
        if recording.current() is not None and x.dtype in checks.FLOATS:  # which knows unpooling
            return self._picked(operations.pool("Subdivide", x, "sum", geometry, grid), onto)
        copies = x.features[:, None].repeat(1, geometry.window.volume, 1)
        return self._picked(on_grid(copies.flatten(0, 1), grid._evaluated()), onto)


class ChannelToSpace(_Resample):
    """Makes the sites that `Subdivide` does, and deals each site's channels among its children.

    It is `torch.nn.PixelShuffle` in any number of axes: with K children, channel ``c * K + k``
    becomes channel c of child k, where the last axis counts fastest.
    """

    def forward(self, x: SparseTensor, onto: SparseTensor | Grid | None = None) -> SparseTensor:
        factor, (geometry, grid), feats = self._factor(x), self._children(x), x.features
        channels, rest = divmod(feats.shape[1], geometry.window.volume)
        if rest:
            raise ValueError(
                f"ChannelToSpace: a factor of {factor} needs a multiple of "
                f"{geometry.window.volume} channels, got {feats.shape[1]}"
            )
        dealt = feats.unflatten(1, (channels, *factor)).permute(0, *range(len(factor) + 1, 0, -1))
        dealt = dealt.clone(memory_format=torch.contiguous_format)  # never a view of the input
        return self._picked(on_grid(dealt.flatten(0, -2), grid._evaluated()), onto)


class SpaceToChannel(_Resample):
    """Gives each cell at ``factor`` times the stride the channels of all its children.

    An absent child gives zeros. It is `torch.nn.PixelUnshuffle`, and `ChannelToSpace` undoes it.
    """

    def forward(self, x: SparseTensor) -> SparseTensor:
        factor, feats = self._factor(x), x.features
        children = Window.box(factor, factor).checked().volume
        coarse, coords = x.grid.strided(factor), x.grid._sites.coords
        slots, cells = x.grid.cells(coarse), coarse._sites.coords.shape[0]
        for column, size, step in zip(coords[:, 1:].unbind(1), factor, x.stride, strict=True):
            slots = slots * size + column // step % size
        spread = feats.new_zeros(cells * children, feats.shape[1]).index_put((slots,), feats)
        return on_grid(spread.unflatten(0, (cells, children)).mT.flatten(1), coarse)
