"""What the handles on one grid share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sparseconv.backends.cache import Cache
from sparseconv.backends.contract import Sites
from sparseconv.backends.torch_internals import is_exporting, version_of
from sparseconv.geometry.kernel_map import KernelMap
from sparseconv.geometry.rules import Rule
from sparseconv.geometry.window import Window

_Maps = dict[Window, KernelMap]
_T = TypeVar("_T")


class Store:
    """A grid's tensors and caches. It refers to no grid, so no reference cycle can form.

    A store is also its grid's token: a map is kept by its input's store for as long as its
    output's store lives.
    """

    __slots__ = ("__weakref__", "cache", "derived", "foreign_maps", "maps", "sites", "version")

    def __init__(self, sites: Sites | None) -> None:
        self.sites = sites  # None until a derived grid's are needed
        self.derived: dict[Rule, Store] = {}
        # To itself, under None, and to the stores derived from it, under their rules.
        self.maps: dict[Rule | None, _Maps] = {}
        self.foreign_maps: WeakKeyDictionary[Store, _Maps] | None = None
        self.cache: Cache | None = None
        self.version: int | None = None  # of the coordinates, once a user has them

    def maps_to(self, other: Store, rule: Rule | None) -> _Maps:
        """The maps to ``other``, which some store gave by ``rule``."""
        if other is self:
            return self.maps.setdefault(None, {})
        if rule is not None and self.derived.get(rule) is other:
            return self.maps.setdefault(rule, {})
        if torch.compiler.is_compiling():  # a graph would be tied to the keys' identity
            return {}
        if self.foreign_maps is None:
            self.foreign_maps = WeakKeyDictionary()
        return self.foreign_maps.setdefault(other, {})

    def cached(self, key: Any, make: Callable[[], _T]) -> _T:
        """What follows from the sites alone, such as their order. A graph makes its own."""
        if torch.compiler.is_compiling():
            self.refuse_constants()
            return make()
        if self.cache is None:
            self.cache = Cache()
        return self.cache.get(key, make)

    def lent(self, key: Any, make: Callable[[], Tensor]) -> Tensor:
        """A `cached` tensor for users. It is made again if one has written to it."""
        if torch.compiler.is_compiling():
            return self.cached(key, make)
        tensor, version = self.cached(key, lambda: (made := make(), version_of(made)))
        if version == version_of(tensor):
            return tensor
        assert self.cache is not None
        self.cache.forget(key)
        return self.lent(key, make)

    def lend(self, sites: Sites) -> Tensor:
        """The coordinates, for code that could write to them."""
        if not torch.compiler.is_compiling() and self.version is None:
            if sites.coords.is_inference():  # which counts no writes
                with torch.inference_mode(False):
                    sites.coords = sites.coords.clone()
            self.version = version_of(sites.coords)
        return sites.coords

    def check_unwritten(self, sites: Sites) -> None:
        if self.version is not None and self.version != version_of(sites.coords):
            raise RuntimeError(
                "a grid's coords were changed in place, and what was built on them no longer fits. "
                "Change a copy, and make a new tensor: SparseTensor(x.features, new_coords)"
            )

    def refuse_constants(self) -> None:
        """An export must neither take a real grid's caches, nor leave its stand-ins in them."""
        if (
            is_exporting()
            and not torch.compiler.is_dynamo_compiling()
            and (self.sites is None or type(self.sites.coords) is Tensor)
        ):
            raise RuntimeError(
                "torch.export would freeze this cloud's sites and kernel maps into the graph; pass "
                "the cloud as an input, or make it inside the model from a buffer of coordinates"
            )
