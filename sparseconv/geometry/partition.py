"""The groups of sites that attend to each other: samples, windows or patches of a curve."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparseconv import backends
from sparseconv.backends import checks
from sparseconv.backends.attention import Runs
from sparseconv.backends.checks import PerAxis
from sparseconv.backends.contract import INT32, MAX_ROWS
from sparseconv.geometry.curves import check_curve_name, checked_curve
from sparseconv.geometry.grid import Grid, distinct


class Partition(NamedTuple):
    """Each group is one of the ``runs`` of ``rows`` [N]."""

    rows: Tensor
    runs: Runs


class Scope(NamedTuple):
    """The keywords of `sparseconv.attention`, which says what they mean."""

    window: PerAxis | None
    shift: PerAxis
    patch: int | None
    curve: str
    axes: Sequence[int] | None

    def check(self, op: str) -> None:
        """All that does not depend on a grid's number of axes."""
        check_curve_name(op, self.curve)
        if self.window is not None and self.patch is not None:
            raise ValueError(
                f"{op}: expected a window or a patch, got both: {self.window} and {self.patch}"
            )
        if self.patch is not None:
            checks.positive(f"{op}: patch", self.patch)
        if self.window is not None:
            for size in checks.each_axis(self.window):
                checks.positive(f"{op}: window", size)
        elif any(checks.each_axis(self.shift)):
            raise ValueError(f"{op}: a shift of {self.shift} needs a window, got None")

    def partition(self, op: str, grid: Grid) -> Partition:
        self.check(op)
        sites, store, stride = grid._sites, grid._store, grid._stride
        curve, patch = checked_curve(op, self.curve, self.axes, stride), self.patch
        coords = sites.coords
        if self.window is not None:
            window = checks.per_axis(f"{op}: window", self.window, len(stride))
            shift = checks.per_axis(f"{op}: shift", self.shift, len(stride), INT32.min)
            key = "window", window, shift, stride
            return store.cached(key, lambda: _by_label(_windows(coords, stride, window, shift)))
        is_one_sample = not torch.compiler.is_compiling() and grid._batch_size == 1
        if patch is None:
            return store.cached("sample", lambda: _by_label(coords[:, 0], is_one_sample))
        # Not the order that the grid lends, to which a user may write.
        rows = store.cached(("rows", curve), lambda: backends.select(coords).order(sites, curve))
        runs = store.cached(  # the samples come in one order along every curve
            ("runs", patch),
            lambda: Runs(coords[:, 0] if is_one_sample else coords[rows, 0], patch, is_one_sample),
        )
        return Partition(rows, runs)


def _by_label(labels: Tensor, are_all_equal: bool = False) -> Partition:
    labels, rows = labels.sort(stable=True)
    return Partition(rows, Runs(labels, MAX_ROWS, are_all_equal))


def _windows(
    coords: Tensor, stride: tuple[int, ...], window: tuple[int, ...], shift: tuple[int, ...]
) -> Tensor:
    """A number for each site's window. Fuller ones come first, so that neighbours are alike."""
    # Without whole windows in the shift, the results stay in int32.
    rest = [steps % size for steps, size in zip(shift, window, strict=True)]
    terms = coords.new_tensor([(1, *stride), (0, *rest), (1, *window)], dtype=torch.int64)
    numbers = distinct(((coords // terms[0] + terms[1]) // terms[2]).int())[1].long()
    sizes = torch.zeros_like(numbers).index_add(0, numbers, torch.ones_like(numbers))
    return numbers - sizes[numbers] * MAX_ROWS
