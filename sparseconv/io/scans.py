"""Files that are read in pieces, and then copied with a few fields changed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from .ahead import ahead
from .cloud import Array, PointCloud, finite_rows
from .columns import Hints
from .errors import InputError, naming
from .files import atomic_write
from .formats import LAS_SUFFIXES, read_pieces, require_content, write, writing
from .las import reader as las_reader
from .las import writer as las_writer
from .pieces import Pieces, joined, rows_of, spans
from .units import declares_units, within_degrees

Change = Callable[[int, Mapping[str, Array]], dict[str, Array]]
"""From a piece's number and attributes, the fields to replace in it or add to it.

Each piece gets the same fields, of the same types, and may be asked for more than once.
"""


class Piece(NamedTuple):
    xyz: Array
    attributes: Mapping[str, Array]


class Scan(Protocol):
    count: int
    head: PointCloud
    """The first points at least, with every field and the file's header."""

    def pieces(self, needed: Collection[str] | None = None) -> Iterator[Piece]:
        """One at least, though it may be empty. Attributes not ``needed`` may be left out."""

    def copy(self, target: Path, change: Change) -> None:
        """Write the whole of ``target``, or nothing."""


def open_scan(path: Path, hints: Hints, piece_points: int) -> Scan:
    """The file stays on disk, unless it is one piece or its format must be read whole."""
    if path.suffix.lower() in LAS_SUFFIXES:
        with naming(path):
            require_content(path)
            return _LasScan(path, piece_points)
    with (watch := _Watch(path)):
        pieces = read_pieces(path, hints, piece_points)
        if pieces.sole:
            return _WholeScan(pieces.first(), piece_points)
        with naming(path):
            return _StreamedScan(pieces, watch)


class _WholeScan:
    def __init__(self, cloud: PointCloud, piece_points: int) -> None:
        self.head, self.count, self._step = cloud, len(cloud), piece_points

    def pieces(self, needed: Collection[str] | None = None) -> Iterator[Piece]:
        for first, rows in spans(self.count, self._step):
            cloud = rows_of(self.head, slice(first, first + rows))
            yield Piece(cloud.xyz, cloud.attributes)

    def copy(self, target: Path, change: Change) -> None:
        parts = [change(index, piece.attributes) for index, piece in enumerate(self.pieces())]
        changed = {name: np.concatenate([part.pop(name) for part in parts]) for name in [*parts[0]]}
        write(target, replace(self.head, attributes=self.head.attributes | changed))


class _StreamedScan:
    def __init__(self, pieces: Pieces[PointCloud], watch: _Watch) -> None:
        self._pieces, self._watch = pieces, watch
        self.head, self.count = _head(pieces), pieces.count

    def pieces(self, needed: Collection[str] | None = None) -> Iterator[Piece]:
        return (Piece(cloud.xyz, cloud.attributes) for cloud in self._clouds())

    def copy(self, target: Path, change: Change) -> None:
        def changed() -> Iterator[PointCloud]:
            for index, cloud in enumerate(self._clouds()):
                yield replace(cloud, attributes=cloud.attributes | change(index, cloud.attributes))

        with writing(target) as put, self._watch:
            put(Pieces(self.count, self._pieces.step, changed))

    def _clouds(self) -> Iterator[PointCloud]:
        with self._watch:
            for cloud in self._pieces:
                self._watch.check()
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


class _LasScan:
    def __init__(self, path: Path, piece_points: int) -> None:
        self._path, self._step, self._watch = path, piece_points, _Watch(path)
        self.head, self.count = las_reader.read_head(path)

    def pieces(self, needed: Collection[str] | None = None) -> Iterator[Piece]:
        basic = needed is not None and all(name in las_reader.BASIC_FIELDS for name in needed)
        for records in ahead(las_reader.read_records(self._path, self._step, basic)):
            yield Piece(records.xyz(), records)

    def copy(self, target: Path, change: Change) -> None:
        def changed() -> Iterator[tuple[las_reader.Records, dict[str, Array]]]:
            for index, records in enumerate(ahead(las_reader.read_records(self._path, self._step))):
                self._watch.check()
                yield records, change(index, records)

        with naming(target), atomic_write(target) as stream:
            compress = target.suffix.lower() == ".laz"
            las_writer.write_changed(stream, self.head, ahead(changed()), compress=compress)


class _Watch:
    """Refuses a file that has changed. At the end of a block, that explains any other error."""

    def __init__(self, path: Path) -> None:
        self._path, self._stamp = path, _stamp(path)

    def check(self) -> None:
        if _stamp(self._path) != self._stamp:
            raise InputError(f"{self._path} changed while it was being read")

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):
            self.check()


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
