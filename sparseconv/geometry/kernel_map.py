"""Which input row feeds which output row, at each offset of a kernel."""

from __future__ import annotations

from typing import Any

import torch

from sparseconv import backends
from sparseconv.backends.contract import Links, Sites


class KernelMap:
    """A map and its transpose are two handles on the same pair of tables.

    The second table is made when it is first read. A symmetric kernel on one grid needs none:
    its transpose is the same table with the offsets mirrored.
    """

    __slots__ = ("_direction", "_inputs", "_links", "views")

    def __init__(
        self, links: list[Links | None], inputs: Sites, views: dict[Any, Any], direction: int
    ) -> None:
        self._links, self._inputs, self._direction = links, inputs, direction
        self.views = views  # what functional ops derive from the map, such as a pooling matrix

    @classmethod
    def of(cls, links: Links, inputs: Sites, symmetric: bool) -> KernelMap:
        mirrored = Links(links.table, links.count, True, links.views) if symmetric else None
        return cls([links, mirrored], inputs, {}, 0)

    @property
    def links(self) -> Links:
        links = self._links[self._direction]
        if links is None:
            forward = self._links[0]
            assert forward is not None
            table = backends.select(forward.table).transpose(forward, self._inputs)
            links = Links(table, self._inputs.count)
            if not torch.compiler.is_dynamo_compiling():  # which lets no backward pass write
                self._links[1] = links
        return links

    @property
    def T(self) -> KernelMap:  # noqa: N802
        return KernelMap(self._links, self._inputs, self.views, 1 - self._direction)
