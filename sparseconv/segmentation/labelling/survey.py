"""Which files of a survey lie next to each other, so that each can be the others' context."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from sparseconv.io.cloud import Array, finite_rows
from sparseconv.io.errors import USER_ERRORS
from sparseconv.io.formats import LAS_SUFFIXES, read_extent
from sparseconv.io.units import in_metres, metres_per_unit, scaled
from sparseconv.segmentation.distributed import World
from sparseconv.segmentation.model.orientation import upright
from sparseconv.segmentation.model.profile import is_on_a_map

from .overlaps import Overlap, footprints, interlock
from .seams import Seam, continuous, occupied_cells
from .settings import Settings

T = TypeVar("T")

# Tiles of one survey share at most a narrow strip. Files that share more are other flights over the
# same place, or rooms and sweeps that each have their own origin.
_MAX_SHARED_AREA = 0.25
_MOST_INTERLOCKING = 32  # a file whose box overlaps more is one of many scans of the same place


class Survey:
    """Files by their ``bounds``: the least and greatest x and y, [2, 2], in metres.

    Files in local coordinates belong together only as far as a chain of ``joined`` pairs says so.
    ``interlocking`` has for each file those whose boxes overlap its own, but whose points do not.
    """

    def __init__(
        self,
        bounds: Mapping[Path, Array],
        reach: float,
        joined: Iterable[tuple[Path, Path]] = (),
        interlocking: Mapping[Path, Collection[Path]] | None = None,
    ) -> None:
        self._bounds, self._reach, self._interlocking = bounds, reach, interlocking or {}
        mapped = {path for path, box in bounds.items() if is_on_a_map(box)}
        self._groups = {path: mapped if path in mapped else {path} for path in bounds}
        for pair in joined:
            smaller, larger = sorted((self._groups[path] for path in pair), key=len)
            if smaller is not larger:
                larger |= smaller
                self._groups.update(dict.fromkeys(smaller, larger))
        self._paths = list(bounds)
        self._boxes = np.array(list(bounds.values())).reshape(-1, 2, 2)

    def neighbours(self, path: Path) -> list[Path]:
        """The files that come within reach of ``path``, and cover neither it nor each other."""
        if path not in self._bounds:
            return []
        chosen: list[int] = []
        for index in self._near(path):
            related = self._paths[index] in self._groups[path]
            if related and not self._covering(self._paths[index], chosen):
                chosen.append(index)
        return [self._paths[index] for index in chosen]

    def in_doubt(self, path: Path) -> list[Path]:
        """The files within reach of ``path`` that are not known to belong with it."""
        near = [self._paths[index] for index in self._near(path)] if path in self._bounds else []
        return [other for other in near if other not in self._groups[path]]

    def _near(self, path: Path) -> list[int]:
        sides = _shared_sides(self._boxes, self._bounds[path])
        near = np.flatnonzero((sides >= -self._reach).all(axis=1)).tolist()
        covering = self._covering(path, near)
        return [index for index in near if index not in covering and self._paths[index] != path]

    def _covering(self, path: Path, indices: list[int]) -> set[int]:
        found = itertools.compress(indices, _covers(self._boxes[indices], self._bounds[path]))
        return {i for i in found if self._paths[i] not in self._interlocking.get(path, ())}

    def may_interlock(self, path: Path) -> list[Path]:
        """The files that belong with ``path``, and whose boxes share some area with its own."""
        if path not in self._bounds:
            return []
        sharing = np.flatnonzero((_shared_sides(self._boxes, self._bounds[path]) > 0).all(axis=1))
        others = [self._paths[index] for index in sharing if self._paths[index] != path]
        related = [other for other in others if other in self._groups[path]]
        return related if len(related) <= _MOST_INTERLOCKING else []

    def overlaps(self, path: Path) -> bool:
        """Whether ``path`` and some other file cover the same ground."""
        return path in self._bounds and _covers(self._boxes, self._bounds[path]).sum() > 1

    def surround(self, path: Path, neighbour: Path, points: Tensor) -> Tensor:
        """A mask of a neighbour's ``points`` that are within reach of ``path``, and not on it."""
        low, high = points.new_tensor(self._bounds[path])
        distance = torch.maximum(low - points[:, :2], points[:, :2] - high).amax(dim=1)
        beside = neighbour in self._interlocking.get(path, ())
        return ((distance > 0) | beside) & (distance <= self._reach)


def find_survey(
    sources: list[Path], settings: Settings, up: str, reach: float, world: World
) -> Survey:
    """Where every process's files lie, and which belong together. ``sources`` are this one's."""
    units = settings.conventions.units

    def pieces(path: Path) -> Iterator[Array]:
        scan = settings.open(path)
        factors = metres_per_unit(scan.head, units, None)
        return (upright(scaled(piece.xyz, factors), up) for piece in scan.pieces(needed=()))

    def declared(path: Path) -> Array:
        if path.suffix.lower() not in LAS_SUFFIXES:
            return measured(path)
        return np.sort(upright(in_metres(read_extent(path), units, None), up)[:, :2], axis=0)

    def measured(path: Path) -> Array:
        return _bounds_without_strays(pieces(path))

    def spacing(path: Path) -> float:
        return math.sqrt(np.ptp(bounds[path], axis=0).prod() / max(settings.open(path).count, 1))

    def seam_cells(path: Path) -> dict[Path, Array]:
        seams = {}
        for other in filter(spacings.__contains__, survey.in_doubt(path)):
            wider = max(spacings[path], spacings[other])
            if seam := Seam.between(bounds[path], bounds[other], wider):
                seams[other] = seam
        return occupied_cells(seams, pieces(path)) if seams else {}

    def overlap_cells(path: Path) -> dict[Path, Array]:
        overlaps = {
            other: Overlap.of(bounds[path], bounds[other], max(spacings[path], spacings[other]))
            for other in filter(spacings.__contains__, survey.may_interlock(path))
        }
        return footprints(overlaps, pieces(path))

    def gathered(find: Callable[[Path], T], paths: list[Path]) -> dict[Path, T]:
        own = {}
        for path in paths:
            with suppress(*USER_ERRORS):  # a bad file is reported when its own turn comes
                own[path] = find(path)
        return {path: value for part in world.all_gather(own) for path, value in part.items()}

    def usable(boxes: dict[Path, Array]) -> dict[Path, Array]:
        return {path: box for path, box in boxes.items() if len(box) and np.isfinite(box).all()}

    bounds = usable(gathered(declared, sources))
    # One stray point is enough to make a header claim the ground of other files.
    survey = Survey(bounds, 0)
    claiming = [p for p in sources if p.suffix.lower() in LAS_SUFFIXES and survey.overlaps(p)]
    bounds |= usable(gathered(measured, claiming))
    survey = Survey(bounds, reach)
    local = list(filter(survey.in_doubt, sources))
    spacings = gathered(spacing, local)
    cells = gathered(seam_cells, [path for path in local if path in spacings])
    pairs = [(a, b) for a in cells for b in cells[a] if a < b and a in cells.get(b, ())]
    joined = [(a, b) for a, b in pairs if continuous(cells[a][b], cells[b][a])]
    survey = Survey(bounds, reach, joined)
    overlapping = list(filter(survey.may_interlock, sources))
    spacings = gathered(spacing, overlapping)
    masks = gathered(overlap_cells, [path for path in overlapping if path in spacings])
    interlocking = {
        a: {b for b in masks[a] if a in masks.get(b, ()) and interlock(masks[a][b], masks[b][a])}
        for a in masks
    }
    return Survey(bounds, reach, joined, interlocking)


def _bounds_without_strays(pieces: Iterable[Array]) -> Array:
    """The least and greatest x and y, [2, 2], of all but stray points; [0, 2] if there are none."""
    corners = []
    for xyz in pieces:
        if len(xy := xyz[finite_rows(xyz), :2]):
            low, high = np.quantile(xy[:: 1 + len(xy) // 10_000], [0.01, 0.99], 0, method="nearest")
            width = (high - low).max()
            near = xy[((xy >= low - width) & (xy <= high + width)).all(axis=1)]
            corners += [near.min(axis=0), near.max(axis=0)]
    return np.stack([np.min(corners, 0), np.max(corners, 0)]) if corners else np.zeros((0, 2))


def _shared_sides(boxes: Array, box: Array) -> Array:
    """The sides [K, 2] of each overlap, negative where there is a gap instead."""
    return np.minimum(boxes[:, 1], box[1]) - np.maximum(boxes[:, 0], box[0])


def _covers(boxes: Array, box: Array) -> Array:
    smaller = np.minimum((boxes[:, 1] - boxes[:, 0]).prod(axis=1), (box[1] - box[0]).prod())
    return _shared_sides(boxes, box).clip(0).prod(axis=1) > _MAX_SHARED_AREA * smaller
