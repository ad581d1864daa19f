"""Files that are read in pieces, and then copied with a few fields changed."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from .class_names import ClassNames
from .cloud import PointCloud, finite_rows
from .columns import Hints
from .errors import naming
from .fields import with_class_names
from .files import UnchangedFile
from .formats import LAS_SUFFIXES, read_pieces, require_content, write, writing
from .pieces import Change, Piece, Pieces, joined, rows_of, spans
from .units import declares_units, within_degrees

__all__ = ["Change", "Piece", "Scan", "open_scan"]


class Scan(Protocol):
    count: int
    head: PointCloud
    """The first points at least, with every field and the file's header."""

    def pieces(self, needed: Collection[str] | None = None) -> Iterator[Piece]:
        """One at least, though it may be empty. Attributes not ``needed`` may be left out."""

    def copy(self, target: Path, change: Change, names: ClassNames | None = None) -> None:
        """Write the whole of ``target``, or nothing. It gets ``names`` if its format holds them."""


def open_scan(path: Path, hints: Hints, piece_points: int) -> Scan:
    """The file stays on disk, unless it is one piece or its format must be read whole."""
    if path.suffix.lower() in LAS_SUFFIXES:
        from .las.scan import LasScan

        with naming(path):
            require_content(path)
            return LasScan(path, piece_points)
    with (unchanged := UnchangedFile(path)):
        pieces = read_pieces(path, hints, piece_points)
        if pieces.is_single:
            return _WholeScan(pieces.first(), piece_points)
        with naming(path):
            return _StreamedScan(pieces, unchanged)


class _WholeScan:
    def __init__(self, cloud: PointCloud, piece_points: int) -> None:
        self.head, self.count, self._step = cloud, len(cloud), piece_points

    def pieces(self, needed: Collection[str] | None = None) -> Iterator[Piece]:
        for first, rows in spans(self.count, self._step):
            cloud = rows_of(self.head, slice(first, first + rows))
            yield Piece(cloud.xyz, cloud.attributes)

    def copy(self, target: Path, change: Change, names: ClassNames | None = None) -> None:
        parts = [change(index, piece.attributes) for index, piece in enumerate(self.pieces())]
        changed = {name: np.concatenate([part.pop(name) for part in parts]) for name in [*parts[0]]}
        head = with_class_names(self.head, names)
        write(target, replace(head, attributes=head.attributes | changed))


class _StreamedScan:
    def __init__(self, pieces: Pieces[PointCloud], unchanged: UnchangedFile) -> None:
        self._pieces, self._unchanged = pieces, unchanged
        self.head, self.count = _head(pieces), pieces.count

    def pieces(self, needed: Collection[str] | None = None) -> Iterator[Piece]:
        return (Piece(cloud.xyz, cloud.attributes) for cloud in self._clouds())

    def copy(self, target: Path, change: Change, names: ClassNames | None = None) -> None:
        def changed() -> Iterator[PointCloud]:
            for index, cloud in enumerate(self._clouds()):
                attributes = cloud.attributes | change(index, cloud.attributes)
                yield replace(with_class_names(cloud, names), attributes=attributes)

        with writing(target) as put, self._unchanged:
            put(Pieces(self.count, self._pieces.step, changed))

    def _clouds(self) -> Iterator[PointCloud]:
        with self._unchanged:
            for cloud in self._pieces:
                self._unchanged.check()
                yield cloud


def _head(clouds: Pieces[PointCloud]) -> PointCloud:
    """The first point, and as many of the outermost as it takes to tell degrees from metres."""
    parts: list[PointCloud] = []
    for cloud in clouds:
        rows = np.flatnonzero(finite_rows(cloud.xyz))
        if len(xyz := cloud.xyz[rows]):
            rows = rows[np.r_[xyz.argmin(axis=0), xyz.argmax(axis=0)]]
        source = cloud._source.without_points()
        parts.append(replace(rows_of(cloud, np.r_[0, rows]), _source=source))
        if declares_units(cloud) or not within_degrees(parts[-1].xyz):
            break
    return joined(parts)
