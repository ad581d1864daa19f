"""Whole-or-nothing writes, that never replace an input."""

from __future__ import annotations

import ctypes
import hashlib
import os
import sys
import time
import unicodedata
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import InputError

PathLike = str | os.PathLike[str]
_ACCESS_LIST = "system.posix_acl_access"
_PAUSES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)  # seconds


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A stream whose bytes replace ``path`` once the block has ended without an error.

    A file that is replaced passes on its permissions: before the first byte is written or, on
    Windows, at the end.
    """
    partial = path.with_name(f".{_name_digest(path)}.{uuid.uuid4().hex}.partial")
    try:
        replaces = path.is_file()
        mode = 0o600 if replaces else 0o666
        with open(partial, "xb+", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            if replaces:
                _copy_access(path, partial)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        _replace_patiently(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        if partial.exists():
            partial.unlink()


def _replace(new: Path, old: Path) -> None:
    if sys.platform == "win32" and old.is_file():
        # Unlike a rename, this passes the old file's access list on.
        kernel = ctypes.WinDLL("kernel32")
        if kernel.ReplaceFileW(str(old), str(new), None, 0, None, None):
            return
        # Nothing has changed, or the old file is gone. A rename ends the job, or says why not.
    os.replace(new, old)


def _replace_patiently(new: Path, old: Path) -> None:
    """Windows refuses while either file is open, as it is for a moment in a virus scanner."""
    for pause in _PAUSES if sys.platform == "win32" else ():
        try:
            return _replace(new, old)
        except PermissionError:
            time.sleep(pause)
    return _replace(new, old)


def _copy_access(old: Path, new: Path) -> None:
    """Give ``new`` the owner, group, mode and access list of ``old``, as far as we may."""
    if sys.platform == "win32":
        return
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(new, owner, group)
    mode = status.st_mode & 0o777
    if new.stat().st_gid != status.st_gid:
        mode &= ~0o070 | (mode & 0o007) << 3  # another group gets only what everyone had
    elif sys.platform == "linux":
        with suppress(OSError):  # the folder's default list, which the old file may not have had
            os.removexattr(new, _ACCESS_LIST)
        with suppress(OSError):
            os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    with suppress(OSError):  # some file systems have no modes
        new.chmod(mode)


def remove_partial(paths: Iterable[Path]) -> None:
    """Remove what killed writers of ``paths`` have left."""
    digests = {(path.parent, _name_digest(path)) for path in paths}
    for folder in {folder for folder, _ in digests}:
        for partial in folder.glob(".*.partial"):
            if (folder, partial.name.split(".")[1]) in digests:
                with suppress(PermissionError):  # on Windows, a writer that is still at work
                    partial.unlink(missing_ok=True)


def _name_digest(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]


def folded(path: Path) -> str:
    """What two spellings of one name share. macOS and Windows ignore case, and macOS also form."""
    if sys.platform not in ("darwin", "win32"):
        return str(path)
    return unicodedata.normalize("NFD", str(path)).lower()


def refuse_overwriting(inputs: list[Path], outputs: list[Path]) -> None:
    """Raise if any output is one of the inputs, under whatever name or link."""

    def identity(path: Path) -> tuple[int, int] | Path:
        status = path.stat()
        # Some of Windows' network and cloud drives give every file the number 0.
        return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()

    known = {identity(path): path for path in inputs}
    for output in outputs:
        if output.exists() and identity(output) in known:
            raise InputError(
                f"writing {output} would overwrite the input {known[identity(output)]}"
            )


class UnchangedFile:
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
