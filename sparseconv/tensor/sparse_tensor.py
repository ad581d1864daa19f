"""Features on a grid, and the ways to combine them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from sparseconv import backends
from sparseconv.backends import checks
from sparseconv.backends.checks import PerAxis
from sparseconv.backends.contract import Sites
from sparseconv.geometry.grid import Grid, united


class SparseTensor:
    """``features`` [N, C] at the sites ``coords``: integers [N, 1 + D], or a `Grid`.

    The first column of ``coords`` is the batch index. Rows keep their order and may not repeat.
    """

    __slots__ = ("_features", "_grid")

    def __init__(
        self,
        features: Tensor,
        coords: Tensor | Grid,
        *,
        stride: PerAxis = 1,
        batch_size: int | None = None,
    ) -> None:
        if not isinstance(coords, Grid):
            coords = Grid(coords, stride=stride, batch_size=batch_size)
        elif stride != 1 or batch_size is not None:
            raise ValueError("SparseTensor: a Grid has its own stride and batch_size")
        _check_features(features, coords)
        self._features, self._grid = features, coords

    @property
    def features(self) -> Tensor:
        return self._features

    @property
    def grid(self) -> Grid:
        return self._grid

    @property
    def coords(self) -> Tensor:
        return self._grid.coords

    @property
    def stride(self) -> tuple[int, ...]:
        return self._grid.stride

    @property
    def batch_size(self) -> int:
        return self._grid.batch_size

    @property
    def batch_offsets(self) -> Tensor:
        return self._grid.batch_offsets

    @property
    def device(self) -> torch.device:
        return self.features.device

    @property
    def dtype(self) -> torch.dtype:
        return self.features.dtype

    def __len__(self) -> int:
        return len(self._grid)

    def __repr__(self) -> str:
        return (
            f"SparseTensor(features={list(self.features.shape)}, stride={self.stride}, "
            f"batch_size={self._grid._batch_size}, dtype={self.dtype}, device={self.device})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.features, self._grid)

    def with_features(self, features: Tensor) -> SparseTensor:
        """Other features [N, C'] on the same grid."""
        _check_features(features, self._grid)
        return on_grid(features, self._grid)

    def to(self, *args: Any, **kwargs: Any) -> SparseTensor:
        """Like `torch.Tensor.to`. A dtype applies to the features alone."""
        features = self.features.to(*args, **kwargs)
        return on_grid(features, self._grid.to(features.device, kwargs.get("non_blocking", False)))

    def cpu(self) -> SparseTensor:
        return self.to("cpu")

    def cuda(self, device: torch.device | int | None = None) -> SparseTensor:
        return self.to("cuda" if device is None else device)

    def detach(self) -> SparseTensor:
        return on_grid(self.features.detach(), self._grid)

    def pin_memory(self) -> SparseTensor:
        """A `DataLoader` with ``pin_memory=True`` calls this."""
        return on_grid(self.features.pin_memory(), self._grid.pin_memory())

    def dense(self, shape: PerAxis | None = None, origin: Sequence[int] | None = None) -> Tensor:
        """The tensor [batch_size, C, *shape] with site p at ``(p - origin) // stride``.

        ``origin`` defaults to zero, and ``shape`` to the least that holds every site.
        """
        dims, coords = len(self.stride), self.coords.long()
        start = [0] * dims if origin is None else list(origin)
        if len(start) != dims:
            raise ValueError(f"dense: origin must have {dims} values, got {origin!r}")
        index = (coords[:, 1:] - coords.new_tensor(start)) // coords.new_tensor(self.stride)
        if (index < 0).any():
            least = coords[:, 1:].amin(0).tolist()
            raise ValueError(f"dense: sites reach down to {least}, below the origin {start}")
        needed = (index.amax(0) + 1).tolist() if len(index) else [0] * dims
        size = needed if shape is None else list(checks.per_axis("shape", shape, dims))
        if any(need > have for need, have in zip(needed, size, strict=True)):
            raise ValueError(f"dense: the sites need shape {needed}, got {size}")
        out = self.features.new_zeros(self.batch_size, *size, self.features.shape[1])
        out[(coords[:, 0], *index.T)] = self.features
        return out.movedim(-1, 1)

    def __add__(self, other: SparseTensor) -> SparseTensor:
        """The sum on the union of the sites: the left operand's rows, then the new ones."""
        return self._combine("+", operator.add, other)

    def __sub__(self, other: SparseTensor) -> SparseTensor:
        return self._combine("-", operator.sub, other)

    def __mul__(self, other: SparseTensor | float) -> SparseTensor:
        if isinstance(other, int | float):
            return on_grid(self.features * other, self._grid)
        return self._combine("*", operator.mul, other)

    __rmul__ = __mul__

    def __truediv__(self, other: float) -> SparseTensor:
        if not isinstance(other, int | float):
            return NotImplemented
        return on_grid(self.features / other, self._grid)

    def __neg__(self) -> SparseTensor:
        return on_grid(-self.features, self._grid)

    def _combine(self, name: str, op: Callable[[Tensor, Tensor], Tensor], other: Any) -> Any:
        """``op`` on the union of the sites, where an absent one is zero."""
        if not isinstance(other, SparseTensor):
            return NotImplemented
        left, right = self.features, other.features
        if left.shape[1] != right.shape[1]:
            raise ValueError(
                f"{name}: the operands have {left.shape[1]} and {right.shape[1]} channels"
            )
        if _same_rows(name, self._grid, other._grid):
            return on_grid(op(left, right), self._grid)
        grid, rows = united([self._grid, other._grid])
        return on_grid(op(placed(left, rows[0], grid), placed(right, rows[1], grid)), grid)

    def _add_rows(self, other: SparseTensor, in_place: bool = False) -> SparseTensor:
        """torch's own sum of the features, for rows that are known to line up."""
        if in_place:
            self._features.add_(other._features)
            return self
        return on_grid(self._features + other._features, self._grid)

    def _cat(self, tensors: Sequence[SparseTensor]) -> SparseTensor:
        parts = [aligned("cat", x, self._grid) for x in tensors]
        return on_grid(backends.select(parts[0]).cat(parts), self._grid)

    def _stride_ahead(self, levels: int) -> None:
        """Halve the grid ``levels`` times now, for a network that is about to.

        A GPU then reads all their sizes back at once, and its queue stays full afterwards.
        """
        self._grid._halve_ahead(levels)


def is_sparse(value: object) -> bool:
    return isinstance(value, SparseTensor)


def on_grid(features: Tensor, grid: Grid) -> SparseTensor:
    """A tensor from features that are known to fit ``grid``."""
    x = object.__new__(SparseTensor)
    x._features, x._grid = features, grid
    return x


def placed(features: Tensor, rows: Tensor, grid: Grid, fill: float = 0) -> Tensor:
    """``features`` at their distinct ``rows`` of ``grid``, and ``fill`` at the others."""
    shape = grid.coords.shape[0], features.shape[1]
    # index_copy would save `features` for the gradient, and so forbid writing to it.
    return features.new_full(shape, fill).index_put((rows,), features)


def require_sparse(op: str, x: object) -> None:
    if not isinstance(x, SparseTensor):
        raise TypeError(f"{op}: expected a SparseTensor, got {type(x).__name__}")


def _check_features(features: Tensor, grid: Grid) -> None:
    checks.tensor("features", features)
    coords = grid._store.sites.coords
    if features.ndim != 2 or features.shape[0] != coords.shape[0]:
        raise ValueError(
            f"features must be [{coords.shape[0]}, C] to match coords {list(coords.shape)}, "
            f"got {list(features.shape)}"
        )
    checks.same_device("SparseTensor", "features are", features, "coords are", coords)


def _same_rows(op: str, a: Grid, b: Grid) -> bool:
    """Whether two grids are known to line up. Raises if they never could."""
    if a._store is b._store:
        return True
    checks.same_device(op, "one operand is", a.coords, "the other", b.coords)
    if a.stride != b.stride:
        raise ValueError(f"{op}: the operands have tensor strides {a.stride} and {b.stride}")
    return False


def aligned(op: str, x: SparseTensor, grid: Grid) -> Tensor:
    """The features of ``x`` in the row order of ``grid``, which must have the same sites."""
    if _same_rows(op, grid, x.grid):
        return x.features
    rows = x.grid.lookup(grid.coords)
    if len(x) != len(grid) or (rows < 0).any():
        raise ValueError(
            f"{op}: the operands must have the same sites, but have {len(grid)} and {len(x)}, "
            f"of which {int((rows >= 0).sum())} are shared"
        )
    return x.features.index_select(0, rows)


def cat(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """Join the channels of tensors on the same sites, in the first one's row order."""
    if isinstance(tensors, SparseTensor) or not len(tensors):
        raise ValueError("cat: expected a list of one or more SparseTensors")
    for x in tensors:
        require_sparse("cat", x)
    return tensors[0]._cat(tensors)


def prune(x: SparseTensor, mask: Tensor) -> SparseTensor:
    """Keep the rows where the boolean ``mask`` [N] is true, in their order."""
    require_sparse("prune", x)
    checks.tensor("mask", mask)
    if mask.dtype is not torch.bool:
        raise TypeError(f"prune: mask must be torch.bool, got {mask.dtype}")
    if mask.shape != x.features.shape[:1]:
        raise ValueError(f"prune: mask must be [{len(x)}], got {list(mask.shape)}")
    checks.same_device("prune", "features are", x.features, "mask is", mask)
    rows = torch.nonzero(mask)[:, 0]
    grid = x.grid._with_sites(Sites(x.coords[rows]), x.batch_size)
    return on_grid(x.features.index_select(0, rows), grid)


def _restore(features: Tensor, grid: Grid) -> SparseTensor:
    """Pickles name this function, so it keeps its name and arguments.

    Were `torch.load` to trust the class itself, a file could set its fields unchecked.
    """
    return SparseTensor(features, grid)


torch.serialization.add_safe_globals([_restore])
_pytree.register_pytree_node(
    SparseTensor,
    lambda x: ([x.features, x.grid], None),
    lambda children, _: on_grid(*children),
    serialized_type_name="sparseconv.SparseTensor",
    flatten_with_keys_fn=lambda x: (
        [(_pytree.GetAttrKey("features"), x.features), (_pytree.GetAttrKey("grid"), x.grid)],
        None,
    ),
)
