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
    places: Tensor  # where each row stands in `rows`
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

        def numbers() -> Tensor:
            return store.cached(
                "numbers", lambda: torch.arange(coords.shape[0], device=coords.device)
            )

        def by_label(labels: Tensor) -> Partition:
            labels, rows = labels.sort(stable=True)
            return _partition(rows, numbers(), _every(MAX_ROWS, labels, numbers()))

        if self.window is not None:
            window = checks.per_axis(f"{op}: window", self.window, len(stride))
            shift = checks.per_axis(f"{op}: shift", self.shift, len(stride), INT32.min)
            key = "window", window, shift, stride
            return store.cached(key, lambda: by_label(_windows(coords, stride, window, shift)))
        if patch is None:
            return store.cached("sample", lambda: by_label(coords[:, 0]))

        def patches() -> Partition:
            # Not the order that the grid lends, to which a user may write.
            rows = backends.select(coords).order(sites, curve)
            runs = store.cached(("runs", patch), lambda: _every(patch, coords[rows, 0], numbers()))
            return _partition(rows, numbers(), runs)

        return store.cached(("patch", patch, curve), patches)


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


def _every(size: int, labels: Tensor, numbers: Tensor) -> Runs:
    """Those of equal sorted ``labels``, cut after every ``size`` of the rows' ``numbers``."""
    return Runs((numbers - torch.searchsorted(labels, labels)) % size == 0)


def _partition(rows: Tensor, numbers: Tensor, runs: Runs) -> Partition:
    return Partition(rows, torch.empty_like(rows).scatter_(0, rows, numbers), runs)
