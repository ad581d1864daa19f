"""Holding data that may be larger than memory."""

from __future__ import annotations

import math
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sparseconv.datasets._scene import Scene, Scenes
from sparseconv.io.cloud import Array

MEMORY_BYTES = 2**30
"""What training keeps in memory of the scenes, and again of their features."""


def nearest_existing(path: Path) -> Path:
    """``path``, or the folder in which making it would begin."""
    return next(p for p in (path, *path.parents, *path.absolute().parents) if p.exists())


class CachedScenes(Scenes):
    """Keeps the first scenes that are read, as far as they fit, and reads the others each time."""

    def __init__(self, scenes: Scenes | Sequence[Scene]) -> None:
        self._scenes, self._room = scenes, MEMORY_BYTES
        self._kept: dict[int, Scene] = {}

    def __len__(self) -> int:
        return len(self._scenes)

    def __getitem__(self, index: int) -> Scene:
        if index in self._kept:
            return self._kept[index]
        scene = self._scenes[index]
        size = sum(a.nbytes for a in (scene.xyz, scene.codes, *scene.attributes.values()))
        if size <= self._room:
            self._kept[index], self._room = scene, self._room - size
        return scene


class _OnDisk(NamedTuple):
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def position(self, row: int) -> int:
        return self.offset + row * self.dtype.itemsize * math.prod(self.shape[1:])


class ArrayStore:
    """Numbered arrays: in memory up to ``room`` bytes, and then in a nameless file.

    The file is on the disk that will hold ``folder``, since the system's temporary folder is often
    small or is itself memory. It vanishes with the process, however that ends.
    """

    def __init__(self, folder: Path, room: float | None = None) -> None:
        self._folder, self._room = folder, MEMORY_BYTES if room is None else room
        self._file: Any = None
        self._size, self._seeking = 0, threading.Lock()
        self._arrays: list[Array | _OnDisk] = []

    def add(self, array: Array) -> int:
        """Take over ``array``, and return its number."""
        if array.nbytes <= self._room:
            self._room -= array.nbytes
            self._arrays.append(array)
        else:
            self._arrays.append(_OnDisk(self._size, array.dtype, array.shape))
            self._size += array.nbytes + -array.nbytes % 8
            self.write(len(self._arrays) - 1, 0, array)
        return len(self._arrays) - 1

    def write(self, number: int, start: int, rows: Array) -> None:
        """Replace an array's rows from ``start`` on."""
        array = self._arrays[number]
        if isinstance(array, _OnDisk):
            with self._at(array.position(start)) as file:
                file.write(np.ascontiguousarray(rows, array.dtype).data)
                file.flush()
        else:
            array[start : start + len(rows)] = rows

    def read_into(self, rows: Array, number: int, start: int) -> None:
        """Fill ``rows`` with an array's, from ``start`` on."""
        array = self._arrays[number]
        if isinstance(array, _OnDisk):
            with self._at(array.position(start)) as file:
                file.readinto(rows.data)
        else:
            rows[:] = array[start : start + len(rows)]

    def read(self, number: int) -> Array:
        array = self._arrays[number]
        if isinstance(array, _OnDisk):
            array = np.empty(array.shape, array.dtype)
            self.read_into(array, number, 0)
        return array

    def mapped(self) -> list[Array]:
        """All the arrays, which the system reads as they are used. They outlive the store."""
        file = np.memmap(self._file, np.uint8, "r") if self._file else b""
        return [
            np.frombuffer(file, a.dtype, math.prod(a.shape), a.offset).reshape(a.shape)
            if isinstance(a, _OnDisk)
            else a
            for a in self._arrays
        ]

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # a full disk has been reported, and would be again here
                self._file.close()

    @contextmanager
    def _at(self, position: int) -> Iterator[Any]:
        try:
            if self._file is None:
                nearest = nearest_existing(self._folder)
                self._file = tempfile.TemporaryFile(dir=nearest, prefix=".", suffix=".partial")  # noqa: SIM115
            with self._seeking:
                self._file.seek(position)
                yield self._file
        except OSError as error:
            cause = f"{error.strerror}, for a scratch file"
            raise OSError(error.errno, cause, str(self._folder)) from error
