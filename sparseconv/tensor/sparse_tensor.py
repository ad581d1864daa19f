"""Features on a grid, and the ways to combine them."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends import checks
from sparseconv.backends.checks import PerAxis
from sparseconv.backends.torch_internals import pytree
from sparseconv.backends.torch_older import refusing_older_tools
from sparseconv.functional import pointwise, recording
from sparseconv.functional.pooling import group_matrix
from sparseconv.functional.recording import Deferred, Operand
from sparseconv.geometry.grid import Grid, distinct, united
from sparseconv.tensor import checkpointing, sampling, scatter, selection


@dataclass(init=False, repr=False, eq=False)
class HasFeatures:
    """The base of every front end's tensors.

    They are dataclasses since that is how DDP, FSDP and others find the tensors in an object.
    """

    features: Tensor

    # What it takes to replay a part of a model on such a tensor.

    def _outline(self, numbers: Mapping[Any, int]) -> Any:
        """All besides its features that decides what layers do, or None if that is not known.

        ``numbers`` has those of the grids in the record, by their stores.
        """
        return None

    def _input_grid(self) -> Grid | None:
        """The grid that a first convolution would most likely read."""
        return None

    def _place(self) -> Hashable:
        """Tensors at the same place differ only in their features."""
        raise NotImplementedError

    def _operand(self) -> Operand:
        raise NotImplementedError


@dataclass(init=False, repr=False, eq=False)
class _Fields(HasFeatures):
    grid: Grid


class SparseTensor(_Fields):
    """``features`` [N, C] at the sites ``coords``: integers [N, 1 + D], or a `Grid`.

    The first column of ``coords`` is the batch index. Rows keep their order. They may repeat only
    with ``reduce``, "mean", "sum", "max" or "first", which merges them into the first of each.
    ``x.grid.lookup(coords)`` then has each given row's place.

    ``stride``, ``batch_size`` and ``shape`` are those of the `Grid`. On a GPU, checking the
    coordinates waits for the device once.
    """

    __slots__ = ("_features", "_grid")
    _features: Operand
    __iter__ = None  # rows and samples both have a claim to it
    __array_ufunc__ = None  # NumPy's numbers then leave arithmetic to this class
    _is_checkpointed = False  # whether it was made inside a re-entrant checkpoint

    def __init__(
        self,
        features: Tensor,
        coords: Tensor | Grid | None = None,
        *,
        stride: PerAxis = 1,
        batch_size: int | None = None,
        shape: PerAxis | None = None,
        grid: Grid | None = None,
        reduce: str | None = None,
    ) -> None:
        if coords is not None and grid is not None:
            raise TypeError("SparseTensor: expected coords or a grid, got both")
        sites: Any = coords if grid is None else grid
        if reduce is not None:
            sampling.check_reduction("SparseTensor", reduce)
        if not isinstance(sites, Grid):
            if reduce is not None:
                features, sites = _merged(features, sites, reduce)
            sites = Grid(sites, stride=stride, batch_size=batch_size, shape=shape)
        elif stride != 1 or batch_size is not None or shape is not None:
            raise ValueError("SparseTensor: a Grid has its own stride and batch_size, and shape")
        self._features, self._grid = _fitting(features, sites), sites
        if checkpointing.is_reentrant():
            self._is_checkpointed = True

    def _outline(self, numbers: Mapping[Any, int]) -> Any:
        return self._grid._stride, self._grid._shape is None

    def _input_grid(self) -> Grid:
        return self._grid

    def _place(self) -> Hashable:
        return self._grid

    def _holding(self, feats: Operand) -> SparseTensor:
        return on_grid(feats, self._grid)

    def _operand(self) -> Operand:
        """The features as our own operations take them, which may be deferred."""
        feats = self._features
        if isinstance(feats, Deferred):
            if not feats.is_computed:  # then no checkpoint is running
                return feats if feats.is_operand else feats.as_operand()
            feats = self._features = feats.as_operand()
        if self._is_checkpointed:
            if torch.is_grad_enabled() and not feats.requires_grad:
                raise checkpointing.lost_gradient()
        elif feats.requires_grad and checkpointing.is_reentrant():
            raise checkpointing.lost_gradient()
        return feats

    @property
    def features(self) -> Tensor:
        """[N, C]. It can be assigned."""
        feats = self._features
        if isinstance(feats, Deferred) and not feats.is_computed:
            return feats.as_tensor()
        return self._operand()

    @features.setter
    def features(self, features: Tensor) -> None:
        self._features = _fitting(features, self._grid)

    @property
    def grid(self) -> Grid:
        """The sites, with the maps that were built on them."""
        return self._grid

    @grid.setter
    def grid(self, grid: Grid) -> None:
        _fitting(self.features, grid)
        self._grid = grid

    @property
    def coords(self) -> Tensor:
        """int32 [N, 1 + D]. After a write to it, any use of the grid raises."""
        return self._grid.coords

    @property
    def stride(self) -> tuple[int, ...]:
        """The tensor stride along each axis."""
        return self._grid.stride

    @property
    def batch_size(self) -> int:
        """The number of samples, of which some may be empty."""
        return self._grid.batch_size

    @property
    def batch_offsets(self) -> Tensor:
        """Where each sample's rows start, as in `Grid`."""
        return self._grid.batch_offsets

    @property
    def device(self) -> torch.device:
        """That of the features and the coordinates."""
        return self._features.device

    @property
    def dtype(self) -> torch.dtype:
        """That of the features."""
        return self._features.dtype

    def __len__(self) -> int:
        return len(self._grid)

    def __repr__(self) -> str:
        return (
            f"SparseTensor(features={list(self.features.shape)}, stride={self.stride}, "
            f"batch_size={self._grid._batch_size}, dtype={self.dtype}, device={self.device})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        added = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return _restore, (recording.computed(self._operand()), self._grid, *[added] * bool(added))

    def with_features(self, features: Tensor) -> SparseTensor:
        """Other features [N, C'] on the same grid."""
        return on_grid(_fitting(features, self._grid), self._grid)

    def to(self, *args: Any, **kwargs: Any) -> SparseTensor:
        """Like `torch.Tensor.to`. A dtype applies to the features alone."""
        features = self.features.to(*args, **kwargs)
        return on_grid(features, self._grid.to(features.device, kwargs.get("non_blocking", False)))

    def cpu(self) -> SparseTensor:
        """``to("cpu")``."""
        return self.to("cpu")

    def cuda(self, device: torch.device | int | None = None) -> SparseTensor:
        """``to(device)``, by default the current GPU."""
        return self.to("cuda" if device is None else device)

    def clone(self) -> SparseTensor:
        """A copy of the features, on the same grid."""
        return on_grid(self.features.clone(), self._grid)

    def detach(self) -> SparseTensor:
        """The features without their gradient, on the same grid."""
        return on_grid(self.features.detach(), self._grid)

    def pin_memory(self) -> SparseTensor:
        """A `DataLoader` with ``pin_memory=True`` calls this."""
        return on_grid(self.features.pin_memory(), self._grid.pin_memory())

    def dense(self, shape: PerAxis | None = None, origin: Sequence[int] | None = None) -> Tensor:
        """The contiguous ``[batch_size, C, *shape]``, with site p at ``(p - origin) // stride``.

        ``origin`` defaults to zero, and ``shape`` to that of a bounded grid, or else to the least
        that holds every site.
        """
        layout = scatter.layout_of(self._grid, shape, origin)
        return scatter.to_dense(self._operand(), self._grid, layout)

    def __getitem__(self, index: Any) -> SparseTensor:
        """``x[rows]`` or ``x[rows, channels]``, each a slice, a boolean mask or integers.

        One channel keeps its axis. A row may not stand twice.
        """
        parts = index if isinstance(index, tuple) else (index, ...)
        if len(parts) != 2:
            raise IndexError(f"a SparseTensor has rows and channels, got {len(parts)} indices")
        (rows, channels), feats, grid = parts, self.features, self._grid
        if not selection.is_all(rows):
            grid, rows = selection.some_rows(grid, rows)
            feats = feats.index_select(0, rows)
        return on_grid(selection.some_channels(feats, channels), grid)

    def sample(self, index: Any) -> SparseTensor:
        """The sample ``index``, or those of a slice, a mask or a list, numbered from zero.

        They keep their parent grids.
        """
        grid, rows = selection.some_samples(self._grid, index)
        if grid.batch_size == 1:
            return on_grid(self.features.index_select(0, rows), grid)
        # A sample may stand twice, and this sums its gradients in order.
        return on_grid(sampling.copy_rows(self.features, group_matrix(rows, len(self))), grid)

    def unbind(self) -> tuple[SparseTensor, ...]:
        """Each sample by itself. `collate` joins them again."""
        feats, (grids, rows) = self.features, selection.each_sample(self._grid)
        parts = feats.index_select(0, rows).split([*map(len, grids)])
        # Autograd forbids writing to one of several views.
        return tuple(on_grid(part.clone(), grid) for part, grid in zip(parts, grids, strict=True))

    def __add__(self, other: Other) -> SparseTensor:
        """With a sparse tensor, the sum on the union of the sites: these rows, then new ones."""
        if isinstance(other, SparseTensor):
            return self._combine("+", pointwise.add, other)
        return self._broadcast("+", operator.add, other)

    def __sub__(self, other: Other) -> SparseTensor:
        apply = self._combine if isinstance(other, SparseTensor) else self._broadcast
        return apply("-", operator.sub, other)

    def __mul__(self, other: Other) -> SparseTensor:
        apply = self._combine if isinstance(other, SparseTensor) else self._broadcast
        return apply("*", operator.mul, other)

    def __truediv__(self, other: Other) -> SparseTensor:
        """A sparse divisor must have the same sites."""
        if not isinstance(other, SparseTensor):
            return self._broadcast("/", operator.truediv, other)
        _check_channels("/", self._features, other._features)
        return on_grid(
            self.features / recording.computed(aligned("/", other, self._grid)), self._grid
        )

    def __pow__(self, other: Tensor | float) -> SparseTensor:
        return self._broadcast("**", operator.pow, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Tensor | float) -> SparseTensor:
        return self._broadcast("-", lambda own, given: given - own, other)

    def __rtruediv__(self, other: Tensor | float) -> SparseTensor:
        return self._broadcast("/", lambda own, given: given / own, other)

    def __rpow__(self, other: Tensor | float) -> SparseTensor:
        return self._broadcast("**", lambda own, given: given**own, other)

    def __neg__(self) -> SparseTensor:
        return on_grid(-self.features, self._grid)

    def __abs__(self) -> SparseTensor:
        return on_grid(self.features.abs(), self._grid)

    def _broadcast(self, name: str, op: Callable[[Tensor, Any], Tensor], other: Any) -> Any:
        """``op`` with a number, a vector of channels or a row for each sample, on these sites."""
        if not isinstance(other, Tensor | numbers.Number):
            return NotImplemented
        feats, grid = self.features, self._grid
        if isinstance(other, Tensor) and other.ndim:
            checks.same_device(name, "features are", feats, "the other operand is", other)
            _check_channels(name, feats, other)
            if other.ndim > 1 and other.shape[:-1] != (1,):
                if other.ndim > 2 or other.shape[0] != grid.batch_size:
                    raise ValueError(
                        f"{name}: expected a row for each of {grid.batch_size} samples, got "
                        f"{list(other.shape)}. Wrap a row for each site in x.with_features"
                    )
                samples = group_matrix(grid._sites.coords[:, 0], other.shape[0])
                other = sampling.copy_rows(recording.computed(other), samples)
        return on_grid(op(feats, other), grid)

    def _combine(self, name: str, op: Callable[[Tensor, Tensor], Tensor], other: Any) -> Any:
        """``op`` on the union of the sites, where an absent one is zero."""
        left, right = self._operand(), other._operand()
        if left.shape[1] != right.shape[1]:
            _check_channels(name, left, right)
        are_aligned = _same_rows(name, self._grid, other._grid)
        if not (are_aligned and op is pointwise.add):
            left, right = recording.computed(left), recording.computed(right)
        if are_aligned:
            return on_grid(op(left, right), self._grid)
        grid, rows = united([self._grid, other._grid])
        return on_grid(op(placed(left, rows[0], grid), placed(right, rows[1], grid)), grid)

    def _stride_ahead(self, levels: int) -> None:
        """Halve the grid ``levels`` times now, for a network that is about to.

        A GPU then reads all their sizes back at once, and its queue stays full afterwards.
        """
        if recording.current() is None:  # a program makes its own grids, with no read-back
            self._grid._halve_ahead(levels)


Other = SparseTensor | Tensor | float


def is_sparse(value: object) -> bool:
    return isinstance(value, SparseTensor)


def is_whole(value: object) -> bool:
    """For a pytree in which the tensors of every front end are leaves."""
    return isinstance(value, HasFeatures)


def on_grid(features: Operand, grid: Grid) -> SparseTensor:
    """A tensor from features that are known to fit ``grid``."""
    x = object.__new__(SparseTensor)
    x._features, x._grid = features, grid
    if checkpointing.is_reentrant() and not isinstance(features, Deferred):
        x._is_checkpointed = True
    return x


def placed(features: Tensor, rows: Tensor, grid: Grid, fill: float = 0) -> Tensor:
    """``features`` at their distinct ``rows`` of ``grid``, and ``fill`` at the others."""
    shape = grid.coords.shape[0], features.shape[1]
    # index_copy would save `features` for the gradient, and so forbid writing to it.
    return features.new_full(shape, fill).index_put((rows,), features)


@refusing_older_tools
def require_sparse(op: str, x: object) -> None:
    if not isinstance(x, SparseTensor):
        raise TypeError(f"{op}: expected a SparseTensor, got {type(x).__name__}")


def grid_of(op: str, sites: SparseTensor | Grid, name: str = "onto") -> Grid:
    grid = sites._grid if isinstance(sites, SparseTensor) else sites
    if not isinstance(grid, Grid):
        raise TypeError(
            f"{op}: {name} must be a SparseTensor or a Grid, got {type(sites).__name__}"
        )
    return grid


def _check_channels(op: str, left: Operand, right: Operand) -> None:
    widths = left.shape[-1], right.shape[-1]
    if widths[0] != widths[1] and 1 not in widths:
        raise ValueError(f"{op}: the operands have {widths[0]} and {widths[1]} channels")


def _merged(features: Tensor, coords: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    """The features and the coordinates of the distinct rows."""
    checks.integer_coords(coords)
    checks.tensor("features", features)
    _check_rows(features := recording.computed(features), coords)
    if reduce != "first":
        checks.floating("SparseTensor", features)
    sites, rows = distinct(checks.to_int32("coords", coords))
    members = group_matrix(rows, sites.coords.shape[0])
    return sampling.merge_rows(features, members, reduce), sites.coords


def _fitting(features: Tensor, grid: Grid) -> Operand:
    """``features``, once they are seen to have a row for each site."""
    checks.tensor("features", features)
    if isinstance(features, Deferred):
        operand = features.as_operand()
        if isinstance(operand, Deferred) and operand.grid._store is grid._store:  # type: ignore[attr-defined]
            return operand
        features = features.computed()
    _check_rows(features, grid._sites.coords)
    return features


def _check_rows(features: Tensor, coords: Tensor) -> None:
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


def aligned(op: str, x: SparseTensor, grid: Grid) -> Operand:
    """The features of ``x`` in the row order of ``grid``, which must have the same sites."""
    if _same_rows(op, grid, x._grid):
        return x._operand()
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
    grid = tensors[0]._grid
    return on_grid(pointwise.cat([aligned("cat", x, grid) for x in tensors]), grid)


def prune(x: SparseTensor, mask: Tensor) -> SparseTensor:
    """Keep the rows where the boolean ``mask`` [N] is true, in their order."""
    require_sparse("prune", x)
    checks.tensor("mask", mask)
    if mask.dtype is not torch.bool:
        raise TypeError(f"prune: mask must be torch.bool, got {mask.dtype}")
    if mask.shape != x.features.shape[:1]:
        raise ValueError(f"prune: mask must be [{len(x)}], got {list(mask.shape)}")
    checks.same_device("prune", "features are", x.features, "mask is", mask)
    return x[mask]


def _restore(features: Tensor, grid: Grid, added: dict[str, Any] | None = None) -> SparseTensor:
    """Pickles name this function, so it keeps its name and arguments.

    Were `torch.load` to trust the class itself, a file could set its fields unchecked.
    """
    x = SparseTensor(features, grid)
    for name, value in (added or {}).items():  # which may hide a method, as when it was added
        if not name.startswith("_") and not isinstance(getattr(SparseTensor, name, None), property):
            vars(x)[name] = value
    return x


torch.serialization.add_safe_globals([_restore])
pytree.register_pytree_node(
    SparseTensor,
    lambda x: ([x.features, x.grid], None),
    lambda children, _: on_grid(*children),
    serialized_type_name="sparseconv.SparseTensor",
    flatten_with_keys_fn=lambda x: (
        [(pytree.GetAttrKey("features"), x.features), (pytree.GetAttrKey("grid"), x.grid)],
        None,
    ),
)
