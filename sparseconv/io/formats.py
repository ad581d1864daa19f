"""The table of formats, and finding their files in folders."""

from __future__ import annotations

import errno
import logging
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from . import npy, off, pcd
from .bin import reader as bin_reader
from .cloud import PointCloud
from .columns import Hints
from .errors import InputError, naming
from .files import PathLike, atomic_write
from .libraries import require
from .pieces import ALL, Pieces, joined, one_piece
from .ply import reader as ply_reader
from .ply import writer as ply_writer
from .text import reader as text_reader
from .text import writer as text_writer

logger = logging.getLogger(__name__)

Reader = Callable[[Path, Hints, int], Pieces[PointCloud]]
Writer = Callable[[BinaryIO, Pieces[PointCloud]], None]


class Format(NamedTuple):
    read: Reader
    """Gives pieces of at most so many points or, where it cannot, the whole file as one."""
    write: Writer | None = None
    """None where the format has no place for labels."""


def _reads_whole(read: Callable[[Path, Hints], PointCloud]) -> Reader:
    return lambda path, hints, _: one_piece(cloud := read(path, hints), len(cloud))


def _writes_whole(write: Callable[[BinaryIO, PointCloud], None]) -> Writer:
    return lambda stream, pieces: write(stream, joined(list(pieces)))


def _read_las(path: Path, hints: Hints) -> PointCloud:
    from .las import reader

    return reader.read(path, hints)


def _las_format(*, compress: bool) -> Format:
    def write(stream: BinaryIO, cloud: PointCloud) -> None:
        from .las import writer

        writer.write(stream, cloud, compress=compress)

    return Format(_reads_whole(_read_las), _writes_whole(write))


def read_extent(path: Path) -> PointCloud:
    """The two corners that a LAS or LAZ file's header gives, without reading the points."""
    from .las import reader

    return reader.read_extent(path)


def _read_e57(path: Path, hints: Hints, step: int) -> Pieces[PointCloud]:
    require("pye57")
    from .e57 import reader

    return reader.read(path, hints, step)


LAS_SUFFIXES = (".las", ".laz")
FORMATS = {
    ".las": _las_format(compress=False),
    ".laz": _las_format(compress=True),
    ".ply": Format(ply_reader.read, ply_writer.write),
    ".pcd": Format(pcd.read, pcd.write),
    ".e57": Format(_read_e57),
    ".xyz": Format(text_reader.read, partial(text_writer.write, separator=" ")),
    ".txt": Format(text_reader.read, partial(text_writer.write, separator=" ")),
    ".csv": Format(text_reader.read, partial(text_writer.write, separator=",")),
    ".pts": Format(text_reader.read),
    ".bin": Format(bin_reader.read),
    ".npy": Format(npy.read_npy, npy.write_npy),
    ".npz": Format(_reads_whole(npy.read_npz), _writes_whole(npy.write_npz)),
    ".off": Format(_reads_whole(off.read)),
}


def read(
    path: PathLike, *, columns: Sequence[str] | None = None, decimal: str | None = None
) -> PointCloud:
    """Read a whole file, in the format that its suffix names.

    One that is damaged, cut off or ambiguous raises a ``ValueError`` that names the cause.

    ``columns`` names the columns of text, ``.bin`` files and plain arrays, x, y and z among them.
    ``decimal`` is the decimal mark of text, "." or ",". Other formats need neither and ignore both.
    """
    return read_with(Path(path), Hints(columns, decimal))


def read_with(path: Path, hints: Hints) -> PointCloud:
    return read_pieces(path, hints, ALL).first()


def read_pieces(path: Path, hints: Hints, step: int) -> Pieces[PointCloud]:
    with naming(path):
        require_content(path)
        if path.suffix.lower() not in FORMATS:
            raise InputError(f"expected a name that ends in {', '.join(FORMATS)}")
        return FORMATS[path.suffix.lower()].read(path, hints, step)


def require_content(path: Path) -> None:
    if path.stat().st_size == 0:
        raise InputError("the file is empty")


def write(path: PathLike, cloud: PointCloud) -> None:
    """Write ``cloud``, leaving either the whole new file or what was there before.

    An attribute that the format cannot hold is refused by name.
    """
    if not isinstance(cloud, PointCloud):
        raise TypeError(f"write: expected a PointCloud, got {type(cloud).__name__}")
    with writing(Path(path)) as put:
        checked = replace(cloud)  # its fields may have been assigned since it was made
        put(one_piece(checked, len(checked)))


@contextmanager
def writing(path: Path) -> Iterator[Callable[[Pieces[PointCloud]], None]]:
    """A function that writes a cloud, which becomes ``path`` if the block ends without an error."""
    writers = {suffix: entry.write for suffix, entry in FORMATS.items() if entry.write}
    with naming(path):
        if path.suffix.lower() not in writers:
            raise InputError(f"expected a name that ends in {', '.join(writers)}")
        try:
            with atomic_write(path) as stream:
                yield partial(writers[path.suffix.lower()], stream)
        except UnicodeEncodeError as error:
            text = error.object[error.start : error.end]
            raise InputError(f"the file's encoding cannot hold {text!r}") from error


def writable_name(name: Path) -> Path:
    """``name``, or its PLY counterpart where its format is only read."""
    entry = FORMATS.get(name.suffix.lower())
    return name.with_suffix(".ply") if entry and not entry.write else name


def find(paths: Iterable[PathLike]) -> dict[Path, Path]:
    """Map each cloud in ``paths`` to its name below the folder in which it was found.

    Folders are searched recursively and through links, in sorted order and without their hidden
    entries and the notes that lie beside scans. A file that is reached twice is listed once.
    """
    found: dict[Path, tuple[Path, Path]] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        files = [(path, Path(path.name))]
        if path.is_dir():
            files = [
                (file, file.relative_to(path))
                for file in _walk(path)
                if file.suffix.lower() in FORMATS and not _is_companion(file)
            ]
            if not files:
                raise InputError(f"{path}: the folder has no point clouds ({', '.join(FORMATS)})")
        for file, name in files:
            found.setdefault(file.parent.resolve() / file.name, (file, name))
    return dict(found.values())


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Unlike ``rglob``, this follows links, though not back up, and names what it cannot list."""
    above = (*above, folder.resolve())
    try:
        with os.scandir(folder) as listing:
            names = sorted(entry.name for entry in listing if not _is_hidden(entry))
    except OSError as error:
        logger.warning("%s: skipped (%s)", folder, error.strerror)
        return
    for entry in (folder / name for name in names):
        if not entry.is_dir():
            yield entry
        elif not any(parent.is_relative_to(entry.resolve()) for parent in above):
            yield from _walk(entry, above)


def _is_hidden(entry: os.DirEntry[str]) -> bool:
    """Windows hides by an attribute, as it does its bin of deleted files."""
    if sys.platform == "win32" and entry.stat().st_file_attributes & stat.FILE_ATTRIBUTE_HIDDEN:
        return True
    return entry.name.startswith(".")


def _is_companion(file: Path) -> bool:
    """Whether ``file`` is a read-me, an index or the like, and not a table of points."""
    if file.suffix.lower() not in (".txt", ".csv") or not file.is_file():
        return False
    if bin_reader.describes_sequence(file) or not text_reader.has_points(file):
        logger.warning("%s: skipped, since it does not hold points", file)
        return True
    return False
