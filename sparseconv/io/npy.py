"""NumPy's ``.npy`` and ``.npz``. Arrays of Python objects are refused, so nothing is unpickled."""

from __future__ import annotations

import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from .class_names import ClassNames
from .cloud import Array, PointCloud, Source, is_text
from .columns import (
    AXES,
    Hints,
    axis_names,
    cloud_of,
    column_names,
    columns_of,
    find_axes,
    records_of,
    require_distinct,
    types_of,
)
from .errors import InputError, UncountedPointsError, naming
from .metadata import Metadata, from_comments, with_names
from .pieces import ALL, Pieces, one_piece, spans
from .point_numbers import refuse_point_numbers
from .rows import require_rows

_POINT_ARRAYS = ("xyz", "points", "coords", "coord", "pos", "positions", "vertices")
_LONGEST_COMMENTS, _LONGEST_ZIP_COMMENT = 2**24, 2**16 - 1
_SPARE_CHARACTERS = 2**22


@dataclass(frozen=True, eq=False)
class NumpySource(Source):
    types: Mapping[str, np.dtype[Any]] = field(default_factory=dict)
    key: str | None = "xyz"
    """The archive's array of points; None where x, y and z are arrays of their own."""
    table: tuple[str, ...] = AXES
    """The columns of that array."""
    others: Mapping[str, Array] = field(default_factory=dict)
    """The archive's arrays that do not have a row for each point."""
    comments: tuple[str, ...] = ()
    """An archive's comment, or an array of text that follows the points of an ``.npy`` file."""

    def metadata(self) -> Metadata:
        words = {n: v for n, v in self.others.items() if v.dtype.kind == "U" and v.size == 1}
        comments = [f"{name} {values.item()}" for name, values in words.items()]
        return from_comments([*self.comments, *comments], axis_names(self.types))

    def with_class_names(self, names: ClassNames) -> NumpySource:
        return replace(self, comments=tuple(with_names(self.comments, names)))


def read_npy(path: Path, hints: Hints, step: int) -> Pieces[PointCloud]:
    def cloud(columns: dict[str, Array]) -> PointCloud:
        axes = tuple(find_axes(columns) or ())
        return cloud_of(columns, NumpySource(types_of(columns), table=axes, comments=comments))

    with open(path, "rb") as stream, _checked(stream) as (shape, end):
        whole = math.prod(shape[:1]) <= step
        array = npy.read_array(stream, allow_pickle=False) if whole else npy.open_memmap(path, "r")
        comments = _comments_after(stream, end, shape)
    # Each piece has a map of its own, whose pages leave the memory with it.
    return _table(lambda: array if whole else npy.open_memmap(path, "r"), hints, step).map(cloud)


def _comments_after(stream: BinaryIO, end: int, shape: tuple[int, ...]) -> tuple[str, ...]:
    """``np.load`` passes over whatever follows an array, which is a loss if that is more points."""
    rest = stream.seek(0, io.SEEK_END) - end
    stream.seek(end)
    if not (data := stream.read(min(rest, _LONGEST_COMMENTS))).strip(b"\0\x1a\r\n\t "):
        return ()
    if not data.startswith(npy.MAGIC_PREFIX):
        raise UncountedPointsError(math.prod(shape[:1]), rest)
    with suppress(InputError), _checked(more := io.BytesIO(data)):
        text = npy.read_array(more, allow_pickle=False)
        if text.dtype.kind == "S" and text.ndim == 0 and more.tell() == rest:
            return _decoded(text.item())
    raise InputError("the file has several arrays; save them as one, or as an .npz file")


def _decoded(comments: bytes) -> tuple[str, ...]:
    return tuple(comments.decode(errors="surrogateescape").splitlines())


def _encoded_comments(cloud: PointCloud, suffix: str, longest: int) -> bytes:
    source = cloud._source
    if isinstance(source, NumpySource) and (suffix == ".npz" or not source.others):
        lines = list(source.comments)
    else:
        lines = source.metadata().comments()
    if len(data := "\n".join(lines).encode(errors="surrogateescape")) > longest:
        raise InputError(f"an {suffix} file holds {longest} bytes of remarks, got {len(data)}")
    return data


def read_npz(path: Path, hints: Hints) -> PointCloud:
    data, arrays = io.BytesIO(path.read_bytes()), {}
    try:
        with zipfile.ZipFile(data) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
            comments = _decoded(archive.comment)
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        RuntimeError,
        ValueError,
        OverflowError,
    ) as error:
        raise InputError(
            f"not an .npz file, or one that is damaged or cut off ({error})"
        ) from error
    for name in list(members):
        with naming(name), io.BytesIO(members.pop(name)) as stream, _checked(stream) as found:
            arrays[name.removesuffix(".npy")] = npy.read_array(stream, allow_pickle=False)
            _comments_after(stream, found[1], found[0])

    key = next((k for wanted in _POINT_ARRAYS for k in arrays if k.lower() == wanted), None)
    if key is None and len(arrays) == 1:
        (key,) = arrays
    if key is not None:
        points = arrays.pop(key)
        columns = _table(lambda: points, hints, ALL).first()
    elif axes := find_axes(arrays):
        columns = {name: arrays.pop(name) for name in axes}
        if len({values.shape for values in columns.values()}) > 1 or not columns[axes[0]].ndim:
            raise InputError("x, y and z must be arrays of one length")
    else:
        raise InputError(
            f"expected arrays x, y and z, or one called {', '.join(_POINT_ARRAYS)}; "
            f"got {', '.join(arrays) or 'none'}"
        )
    table, rows = tuple(columns), next(iter(columns.values())).shape[:1]
    require_distinct([*table, *arrays])
    columns |= {name: arrays.pop(name) for name in list(arrays) if arrays[name].shape[:1] == rows}
    return cloud_of(columns, NumpySource(types_of(columns), key, table, arrays, comments))


@contextmanager
def _checked(stream: BinaryIO) -> Iterator[tuple[tuple[int, ...], int]]:
    """The shape and the end of an array that the block loads. NumPy would take both on trust."""
    try:
        version = npy.read_magic(stream)
        header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = header(stream)
        if dtype.hasobject:
            raise InputError("the array holds Python objects, which are never unpickled")
        start = stream.tell()
        available = (stream.seek(0, io.SEEK_END) - start) // max(dtype.itemsize, 1)
        require_rows(math.prod(shape), available, "values")
        stream.seek(0)
        yield shape, start + math.prod(shape) * dtype.itemsize
    except InputError:
        raise
    except (ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError) as error:
        raise InputError(
            f"not a NumPy array, or one that is damaged or cut off ({error})"
        ) from error


def _table(load: Callable[[], Array], hints: Hints, step: int) -> Pieces[dict[str, Array]]:
    array = load()

    def slices() -> Iterator[Array]:
        return (load()[first : first + rows] for first, rows in spans(len(array), step))

    if array.ndim == 1 and (fields := array.dtype.names):
        return Pieces(len(array), step, slices).map(lambda rows: {n: rows[n] for n in fields})
    if array.ndim != 2 or array.dtype.kind not in "fiu" or array.shape[1] < 3:
        raise InputError(
            "expected numbers [N, 3 or more], or records with x, y and z; "
            f"got {array.dtype} {list(array.shape)}"
        )
    if array.shape[1] > max(len(array), 64):
        raise InputError(f"expected a row for each point, got {list(array.shape)}; transpose it")
    table = Pieces(len(array), step, slices).map(lambda rows: list(rows.T))
    names = column_names(table, array.shape[1], hints.columns)
    if hints.columns is None:
        refuse_point_numbers(table)
    return table.map(lambda columns: dict(zip(names, columns, strict=True)))


def _columns(cloud: PointCloud) -> tuple[dict[str, Array], NumpySource]:
    source = cloud._source if isinstance(cloud._source, NumpySource) else NumpySource()
    for name, values in cloud.attributes.items():
        if (values.dtype.hasobject and not is_text(values)) or not name:
            raise InputError(
                f"the attribute {name!r} needs a name, and values that need no pickling"
            )
    columns = columns_of(cloud, source.types)
    text = {n: _of_one_width(n, v) for n, v in columns.items() if v.dtype.hasobject}
    return columns | text, source


def _of_one_width(name: str, texts: Array) -> Array:
    """NumPy stores each string in the room of the longest."""
    lengths = [len(text) for text in texts.flat]
    if len(lengths) * max(lengths, default=0) > 16 * sum(lengths) + _SPARE_CHARACTERS:
        raise InputError(
            f"NumPy would fill every text of {name!r} up to its longest, of {max(lengths)} "
            "characters; shorten that one, or write .csv"
        )
    return np.array(texts.tolist(), str)


def _pack(table: Pieces[dict[str, Array]]) -> Pieces[Array]:
    """Plain arrays if they read back with the same names and types; otherwise, records."""
    types = {name: (values.dtype, values.ndim) for name, values in table.first().items()}
    bare = table.map(lambda columns: list(columns.values()))
    if len(set(types.values())) == 1 and [*column_names(bare, len(types))] == [*types]:
        with suppress(InputError):
            refuse_point_numbers(bare)
            return bare.map(lambda values: np.stack(values, axis=1))
    return table.map(records_of)


def write_npy(stream: BinaryIO, pieces: Pieces[PointCloud]) -> None:
    for array in _pack(pieces.map(lambda cloud: _columns(cloud)[0])):
        if not stream.tell():
            stream.write(_header(array, pieces.count))
        stream.write(array.reshape(-1).view(np.uint8).data)
    if comments := _encoded_comments(pieces.first(), ".npy", _LONGEST_COMMENTS - 256):
        npy.write_array(stream, np.array(comments), allow_pickle=False)


def _header(array: Array, rows: int) -> bytes:
    """That of an empty ``array``, in which NumPy leaves spaces for the number of ``rows``."""
    npy.write_array(empty := io.BytesIO(), array[:0], allow_pickle=False)
    before, shape, after = empty.getvalue().rpartition(b"'shape': (")
    return before + shape + (b"%d%s" % (rows, after[1:].rstrip())).ljust(len(after) - 1) + b"\n"


def write_npz(stream: BinaryIO, cloud: PointCloud) -> None:
    columns, source = _columns(cloud)
    if source.key is not None:
        table = {name: columns.pop(name) for name in source.table if name in columns}
        require_distinct([source.key, *columns])
        columns = {source.key: _pack(one_piece(table, len(cloud))).first(), **columns}
    # np.savez takes the names as keywords, so it cannot write a field called "file".
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.comment = _encoded_comments(cloud, ".npz", _LONGEST_ZIP_COMMENT)
        for name, values in {**source.others, **columns}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, values, allow_pickle=False)
