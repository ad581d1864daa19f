"""Points that are read, and written, a piece at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import BinaryIO, Generic, NamedTuple, TypeVar

import numpy as np

from .cloud import Array, PointCloud

T = TypeVar("T", covariant=True)
U = TypeVar("U")
V = TypeVar("V")

ALL = sys.maxsize
"""The step at which any file is one piece."""


Change = Callable[[int, Mapping[str, Array]], dict[str, Array]]
"""From a piece's number and attributes, the fields to replace in it or add to it.

Each piece gets the same fields, of the same types, and may be asked for more than once.
"""


class Piece(NamedTuple):
    xyz: Array
    attributes: Mapping[str, Array]


class Pieces(Generic[T]):
    """``count`` rows, ``step`` at a time: one piece at least, though it may be empty.

    A single piece is made at once, and kept. Several are made again for every pass over them.
    """

    def __init__(self, count: int, step: int, make: Callable[[], Iterable[T]]) -> None:
        self.count, self.step, self.is_single = count, step, count <= step
        self._make = partial(iter, list(make())) if self.is_single else make

    def __iter__(self) -> Iterator[T]:
        return iter(self._make())

    def first(self) -> T:
        return next(iter(self))

    def map(self, function: Callable[[T], U]) -> Pieces[U]:
        return Pieces(self.count, self.step, lambda: map(function, self))


def one_piece(piece: U, count: int) -> Pieces[U]:
    return Pieces(count, ALL, lambda: [piece])


def spans(count: int, step: int) -> Iterator[tuple[int, int]]:
    """The first row of each piece, and its number of rows."""
    return ((start, min(step, count - start)) for start in range(0, max(count, 1), step))


def rows_of(cloud: PointCloud, rows: slice | Array) -> PointCloud:
    attributes = {name: values[rows] for name, values in cloud.attributes.items()}
    return PointCloud(cloud.xyz[rows], attributes, _source=cloud._source)


def joined(clouds: Sequence[PointCloud]) -> PointCloud:
    first = clouds[0]
    if len(clouds) == 1:
        return first
    attributes = {n: np.concatenate([c.attributes[n] for c in clouds]) for n in first.attributes}
    return replace(first, xyz=np.concatenate([c.xyz for c in clouds]), attributes=attributes)


def rechunk(clouds: Iterable[PointCloud], step: int) -> Iterator[PointCloud]:
    """One or more ``clouds`` of any sizes, as pieces of ``step`` points."""
    waiting, count = [], 0
    for cloud in clouds:
        waiting.append(cloud)
        count += len(cloud)
        while count > step:
            both = joined(waiting)
            waiting, count = [rows_of(both, slice(step, None))], count - step
            yield rows_of(both, slice(step))
    yield joined(waiting)


def with_common_options(
    stream: BinaryIO, pieces: Pieces[U], options: Callable[[U], set[V]]
) -> Iterator[tuple[U, set[V]]]:
    """Each piece to write to ``stream``, with the ``options`` that all pieces have in common.

    The first piece nearly always speaks for the rest, which saves a pass. Where a later one lacks
    an option, the stream is emptied and the pieces begin again.
    """
    common = None
    while True:
        for piece in pieces:
            own = options(piece)
            common = own if common is None else common
            if not common <= own:
                break
            yield piece, common
        else:
            return
        common &= own
        stream.seek(0)
        stream.truncate()
