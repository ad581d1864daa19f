"""Starts the graph of a model that was last replayed whole, before its recorder is even set up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparseconv.geometry.grid import Grid
from sparseconv.program.compiled import Compiled, Run
from sparseconv.program.program import Kind
from sparseconv.program.record import root_array
from sparseconv.program.runner import Runner
from sparseconv.tensor.sparse_tensor import HasFeatures


class HeadStart:
    """A ``run`` on the guess that the model's first layer gets the model's input."""

    def __init__(self, run: Run, values: dict[int, Any]) -> None:
        self.run, self._values = run, values

    @classmethod
    def on(cls, x: Any, runner: Runner) -> HeadStart | None:
        compiled = runner.first
        if compiled is None or not isinstance(x, HasFeatures):
            return None
        if (grid := x._input_grid()) is None or (
            values := _inputs(compiled, grid, x._operand())
        ) is None:
            return None
        run = runner.start_on(compiled, values)
        return None if run is None else cls(run, values)

    def fits(self, values: Sequence[Any]) -> bool:
        """Whether a replay that has opened with these ``values`` has the same inputs."""
        return all(n < len(values) and _is_same(own, values[n]) for n, own in self._values.items())


def _inputs(compiled: Compiled, grid: Grid, feats: Any) -> dict[int, Any] | None:
    """By their entries. None unless ``compiled`` can run on them."""
    sites, backend = grid._store.sites, compiled.backend
    if (
        type(feats) is not Tensor
        or sites is None
        or feats.ndim != 2
        or not feats.is_floating_point()
    ):
        return None
    rows, width = sites.coords.shape
    if not feats.device == sites.coords.device == backend.device or feats.shape[0] != rows:
        return None
    given, forms = [grid, feats], [(Kind.GRID, width), (Kind.FEATURES, feats.shape[1])]
    if grid._shape is not None and len(compiled.inputs) > 2:
        given.append(root := root_array(grid._shape.root, backend.device, backend.stream()[1]))
        forms.append((Kind.ARRAY, len(root)))
    if forms != compiled.input_forms:
        return None
    return dict(zip(map(compiled.piece.entries.__getitem__, compiled.inputs), given, strict=True))


def _is_same(own: Any, found: Any) -> bool:
    """Under autocast the first layer converts the features, and so does the copy to the arena."""
    if isinstance(own, Grid):
        return isinstance(found, Grid) and found._store is own._store
    is_converted = (
        own.is_floating_point() and isinstance(found, Tensor) and found.dtype is not own.dtype
    )
    return found is own or is_converted
