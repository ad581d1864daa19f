"""The record, in an output folder, of what each output was made from."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_NAME = ".sparseconv-journal"

Version = tuple[str, int, int]
"""A file's name, size and time of last change."""


def versions(paths: Iterable[Path]) -> list[Version]:
    """Of those that exist. Take them before reading, so that a change on the way is noticed."""
    found = []
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            found.append((path.name, status.st_size, status.st_mtime_ns))
    return found


class Journal:
    """One line of JSON for each finished output. A line that is lost costs only a repeat."""

    def __init__(self, folder: Path, settings: object) -> None:
        self._folder, self._settings = folder, settings
        self._path = folder / _NAME
        self._stamps: dict[str, str] = {}
        for line in self._path.read_bytes().splitlines() if self._path.is_file() else ():
            with suppress(ValueError, TypeError):
                name, stamp = json.loads(line)
                self._stamps[str(name)] = stamp

    def outputs(self) -> set[Path]:
        return {self._folder / name for name in self._stamps}

    def has(self, target: Path, inputs: list[Version]) -> bool:
        """Whether ``target`` is still what these settings made of these inputs."""
        return self._stamps.get(self._name(target)) == self._stamp(target, inputs)

    def add(self, target: Path, inputs: list[Version]) -> None:
        line = json.dumps([self._name(target), self._stamp(target, inputs)])
        # The line break comes first, to end whatever a killed run left unfinished.
        try:
            with open(self._path, "a", encoding="ascii") as stream:
                stream.write(f"\n{line}")
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error

    def _name(self, target: Path) -> str:
        return target.relative_to(self._folder).as_posix()

    def _stamp(self, target: Path, inputs: list[Version]) -> str:
        files = versions([target]) + inputs
        return hashlib.sha256(json.dumps([self._settings, files]).encode()).hexdigest()
