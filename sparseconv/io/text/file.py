"""The lines of a text file, in whichever encoding it was saved."""

from __future__ import annotations

import codecs
import io
import itertools
from collections.abc import Callable, Iterator
from typing import BinaryIO

_BOMS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_CHARACTERS_PER_READ = 2**16


class TextFile:
    """Every pass over the lines calls ``reopen``, and reads them again."""

    def __init__(self, reopen: Callable[[], BinaryIO]) -> None:
        self._reopen = reopen
        with reopen() as stream:
            start = stream.read(3)
        self.encoding = next((e for bom, e in _BOMS.items() if start.startswith(bom)), "utf-8")
        try:
            self.newline = self._find_newline()
        except UnicodeDecodeError:
            self.encoding = "cp1252"  # what Windows saves by default
            self.newline = self._find_newline()
        # A spreadsheet that took each line for one cell may have quoted it whole.
        lines = filter(None, itertools.chain.from_iterable(self._batches()))
        self._quoted = all(line.count('"') == 2 and line[0] == line[-1] == '"' for line in lines)

    def __iter__(self) -> Iterator[str]:
        lines = itertools.chain.from_iterable(self._batches())
        return (line[1:-1] for line in lines) if self._quoted else lines

    def _open(self) -> io.TextIOWrapper:
        # Text in another code page than 1252 is written back as it came.
        errors = {"utf-8": "strict", "cp1252": "surrogateescape"}.get(self.encoding, "replace")
        return io.TextIOWrapper(self._reopen(), self.encoding, errors)

    def _find_newline(self) -> str:
        with self._open() as stream:
            while stream.read(_CHARACTERS_PER_READ):
                pass
            return "\r\n" if "\r\n" in (stream.newlines or ()) else "\n"

    def _batches(self) -> Iterator[list[str]]:
        last = ""
        with self._open() as stream:
            while text := stream.read(_CHARACTERS_PER_READ) + stream.readline():
                *lines, last = text.split("\n")
                yield lines
        yield [last.rstrip("\0\x1a")]
