"""The record, in an output folder, of what each output was made from."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from sparseconv.io.errors import InputError
from sparseconv.io.files import remove_partial
from sparseconv.segmentation.locks import exclusively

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


@dataclass(frozen=True)
class Origin:
    """Checksums of an input's place and of its bytes."""

    place: str = ""
    content: str = ""

    @classmethod
    def of(cls, source: Path) -> Origin:
        return cls(_checksum(os.path.realpath(source)), _content(source))


@dataclass(frozen=True)
class _Entry:
    stamp: str
    """Of the settings, and of the versions of the output and its inputs."""
    origin: Origin | None = None
    """Entries of earlier releases have a stamp alone."""
    version: str = ""
    content: str = ""


class Journal:
    """Lines of JSON, of which the last one about an output holds."""

    def __init__(self, folder: Path, settings: object = None) -> None:
        self._folder, self._settings = folder, settings
        self._path = folder / _NAME
        self._entries: dict[str, _Entry] = {}
        for line in self._path.read_bytes().splitlines() if self._path.is_file() else ():
            with suppress(ValueError, TypeError, KeyError):
                name, entry = json.loads(line)
                if isinstance(entry, str):
                    self._entries[str(name)] = _Entry(entry)
                else:
                    self._entries[str(name)] = _Entry(
                        **entry | {"origin": Origin(**entry["origin"])}
                    )

    def outputs(self) -> set[Path]:
        return {self._folder / name for name in self._entries}

    def has(self, target: Path, inputs: list[Version]) -> bool:
        """Whether ``target`` is still what these settings made of these inputs."""
        entry = self._entries.get(self._name(target))
        return entry is not None and entry.stamp == self._stamp(target, inputs)

    def predates_signatures(self, target: Path) -> bool:
        """Whether an earlier release wrote ``target``, and so did not sign its confidence."""
        entry = self._entries.get(self._name(target))
        return entry is not None and entry.origin is None

    def origin(self, target: Path) -> Origin:
        """What ``target`` was made from. Raises unless it is still as it was written."""
        entry = self._entries.get(self._name(target))
        if entry is None or entry.origin is None:
            raise not_replaced(target, "it is not a result that sparseconv has a record of")
        found = _content(target) if entry.content else _checksum(versions([target]))
        if found != (entry.content or entry.version):
            raise not_replaced(target, "it has been changed since it was written")
        return entry.origin

    @contextmanager
    def writing(self, target: Path, origin: Origin, inputs: list[Version]) -> Iterator[None]:
        """A block in which this process alone writes ``target``, which is then recorded."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(target):
            yield
            # At once, and again with the checksum, since the run may be stopped while it is taken.
            entry = _Entry(self._stamp(target, inputs), origin, _checksum(versions([target])))
            self._append(target, entry)
            self._append(target, replace(entry, content=_content(target)))

    def _append(self, target: Path, entry: _Entry) -> None:
        line = json.dumps([self._name(target), asdict(entry)])
        # The line break comes first, to end whatever a killed run left unfinished.
        try:
            with open(self._path, "a", encoding="ascii") as stream:
                stream.write(f"\n{line}")
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error

    def _name(self, target: Path) -> str:
        return target.relative_to(self._folder).as_posix()

    def _stamp(self, target: Path, inputs: list[Version]) -> str:
        return _checksum([self._settings, versions([target]) + inputs])


def not_replaced(target: Path, reason: str) -> InputError:
    return InputError(
        f"{target}: not replaced, as {reason}; choose another --out, or add --overwrite"
    )


def remove_leftovers(targets: Iterable[Path]) -> None:
    """Remove what killed runs have left of ``targets``, but not what a live one is writing."""
    idle = []
    for target in targets:
        with suppress(InputError):
            if _lock_file(target).exists():
                with _locked(target):
                    pass
            idle.append(target)
    remove_partial(idle)


def _locked(target: Path) -> AbstractContextManager[None]:
    return exclusively(_lock_file(target), f"{target}: another run is writing it")


def _lock_file(target: Path) -> Path:
    return target.with_name(f".{_checksum(target.name)[:16]}.lock")


def _checksum(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _content(path: Path) -> str:
    checksum = hashlib.sha256()
    with open(path, "rb") as stream:
        while block := stream.read(2**20):
            checksum.update(block)
    return checksum.hexdigest()
