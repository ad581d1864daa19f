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

    __slots__ = ("_direction", "_links", "_sites", "_views")

    def __init__(
        self,
        links: list[Links | None],
        sites: tuple[Sites, Sites],
        views: tuple[dict[Any, Any], dict[Any, Any]],
        direction: int,
    ) -> None:
        self._links, self._sites, self._views, self._direction = links, sites, views, direction

    @classmethod
    def of(cls, links: Links, inputs: Sites, outputs: Sites, symmetric: bool) -> KernelMap:
        mirrors = symmetric and inputs is outputs
        mirrored = Links(links.table, True, links.views) if mirrors else None
        return cls([links, mirrored], (inputs, outputs), ({}, {}), 0)

    @property
    def inputs(self) -> Sites:
        return self._sites[self._direction]

    @property
    def views(self) -> dict[Any, Any]:
        """What functional ops derive from this direction, such as a pooling matrix."""
        return self._views[self._direction]

    @property
    def links(self) -> Links:
        links = self._links[self._direction]
        if links is None:
            forward = self._links[0]
            assert forward is not None
            links = Links(backends.select(forward.table).transpose(forward, self._sites[0]))
            if not torch.compiler.is_dynamo_compiling():  # which lets no backward pass write
                self._links[1] = links
        return links

    @property
    def T(self) -> KernelMap:  # noqa: N802
        return KernelMap(self._links, self._sites, self._views, 1 - self._direction)
