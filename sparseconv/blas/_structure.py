"""Where a matrix's entries are, and the sorted forms that products read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sparseconv.backends.cache import Cache  # pickles look for it here
from sparseconv.backends.contract import Pattern, check_entries
from sparseconv.backends.torch_internals import assume

_T = TypeVar("_T")


class Merged(NamedTuple):
    """The distinct entries of a structure, by row and then column."""

    structure: Structure
    groups: Structure  # [distinct, entries]: which entries make up each distinct one


class Structure:
    """The rows and columns of some entries, in any order and maybe repeated. They are trusted.

    Products read a form that is sorted by row, so that each sums in a fixed order. A structure and
    its transpose are two handles on one cache.
    """

    __slots__ = ("_cache", "_is_sorted", "cols", "is_transposed", "rows", "shape")

    def __init__(
        self, rows: Tensor, cols: Tensor, shape: tuple[int, int], is_sorted: bool = False
    ) -> None:
        if not torch.compiler.is_compiling():
            check_entries(len(rows))
        self.rows, self.cols, self.shape = rows.int().contiguous(), cols.int().contiguous(), shape
        self.is_transposed, self._is_sorted, self._cache = False, is_sorted, Cache()

    @property
    def T(self) -> Structure:  # noqa: N802
        other = Structure(self.cols, self.rows, (self.shape[1], self.shape[0]), self._is_sorted)
        other.is_transposed, other._cache = not self.is_transposed, self._cache
        return other

    def _cached(self, name: str, make: Callable[[], _T]) -> _T:
        return self._cache.get((name, self.is_transposed), make)

    @property
    def pattern(self) -> Pattern:
        return self._cached("sorted", self._sort)[0]

    @property
    def order(self) -> Tensor | None:
        """The entry at each place of the pattern, or None if that is the entries' own order."""
        return self._cached("sorted", self._sort)[1]

    @property
    def merged(self) -> Merged:
        """Finding it waits for the device."""
        return self._cached("merged", self._merge)

    @property
    def plans(self) -> dict[Any, Any]:
        """Where a vendor's library keeps what it derives from the merged entries."""
        return self._cached("plans", dict)

    def mention_shape(self) -> None:
        """A compiled backward pass can use only those sizes that its forward pass has used."""
        if is_dynamo_compiling():
            assume(self.shape[0] + self.shape[1] >= 0)

    def keys(self) -> Tensor:
        """Each entry's place in the flattened matrix."""
        return self.rows.long() * self.shape[1] + self.cols

    def _sort(self) -> tuple[Pattern, Tensor | None]:
        rows, cols, order = self.rows, self.cols, None
        if self.is_transposed or not self._is_sorted:
            rows, order = rows.sort(stable=True)
            cols = cols[order]
        starts = torch.arange(self.shape[0] + 1, dtype=torch.int32, device=rows.device)
        return Pattern(rows, cols, torch.searchsorted(rows, starts, out_int32=True)), order

    def _merge(self) -> Merged:
        keys, order = self.keys().sort(stable=True)
        keys, places = keys.unique_consecutive(return_inverse=True)
        width = max(self.shape[1], 1)
        return Merged(
            Structure(keys // width, keys % width, self.shape, is_sorted=True),
            Structure(places, order, (len(keys), len(order)), is_sorted=True),
        )
