"""A LAS or LAZ file that is read in pieces, and copied with its records as they are stored."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path

from sparseconv.io.class_names import ClassNames
from sparseconv.io.cloud import Array
from sparseconv.io.errors import naming
from sparseconv.io.fields import with_class_names
from sparseconv.io.files import UnchangedFile, atomic_write
from sparseconv.io.pieces import Change, Piece
from sparseconv.io.prefetch import prefetch

from .reader import BASIC_FIELDS, Records, read_head, read_records
from .writer import write_changed


class LasScan:
    def __init__(self, path: Path, piece_points: int) -> None:
        self._path, self._step, self._unchanged = path, piece_points, UnchangedFile(path)
        self.head, self.count = read_head(path)

    def pieces(self, needed: Collection[str] | None = None) -> Iterator[Piece]:
        basic = needed is not None and all(name in BASIC_FIELDS for name in needed)
        for records in prefetch(read_records(self._path, self._step, basic)):
            yield Piece(records.xyz(), records)

    def copy(self, target: Path, change: Change, names: ClassNames | None = None) -> None:
        def changed() -> Iterator[tuple[Records, dict[str, Array]]]:
            for index, records in enumerate(prefetch(read_records(self._path, self._step))):
                self._unchanged.check()
                yield records, change(index, records)

        with naming(target), atomic_write(target) as stream:
            compress = target.suffix.lower() == ".laz"
            head = with_class_names(self.head, names)
            write_changed(stream, head, prefetch(changed()), compress=compress)
