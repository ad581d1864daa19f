"""The lines of a text file, in whichever encoding it was saved."""

from __future__ import annotations

import io
import itertools
from collections.abc import Callable, Iterator
from typing import BinaryIO

from sparseconv.io.libraries import require

# The likeliest first. Among more code pages, a table's few accented letters pick the wrong one.
# Latin-1 holds any bytes, so text in another code page is at least written back as it came.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
_READ_SIZE = 2**16


class TextFile:
    """Every pass over the lines calls ``reopen``, and reads them again."""

    def __init__(self, reopen: Callable[[], BinaryIO]) -> None:
        self._reopen = reopen
        with reopen() as stream:
            sample = _first_block_beyond_ascii(stream)
        # Rows of numbers look like noise to the library, so no amount of that may rule one out.
        matches = require("charset_normalizer").from_bytes(
            sample, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False
        )
        match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding))
        self.encoding = match.encoding + "_sig" * (match.bom and match.encoding == "utf_8")
        with self._open() as text:
            text.readline()
            self.newline = "\r\n" if "\r\n" in (text.newlines or ()) else "\n"
        # A spreadsheet that took each line for one cell may have quoted it whole.
        lines = filter(None, itertools.chain.from_iterable(self._batches()))
        self._quoted = all(line.count('"') == 2 and line[0] == line[-1] == '"' for line in lines)

    def __iter__(self) -> Iterator[str]:
        lines = itertools.chain.from_iterable(self._batches())
        return (line[1:-1] for line in lines) if self._quoted else lines

    def _open(self) -> io.TextIOWrapper:
        errors = "replace" if self.encoding == "utf_16" else "surrogateescape"
        return io.TextIOWrapper(self._reopen(), self.encoding, errors)

    def _batches(self) -> Iterator[list[str]]:
        last = ""
        with self._open() as stream:
            while text := stream.read(_READ_SIZE) + stream.readline():
                # Files that were joined bring their byte order marks along.
                *lines, last = text.replace("\n\ufeff", "\n").removeprefix("\ufeff").split("\n")
                yield lines
        yield [last.rstrip("\0\x1a")]


def _first_block_beyond_ascii(stream: BinaryIO) -> bytes:
    """It ends between two characters, and is empty if the whole file is ASCII."""
    while (block := stream.read(_READ_SIZE)) and block.isascii():
        pass
    data = bytearray(block)
    while not data[-2:].isascii() and len(data) < 2 * _READ_SIZE and (more := stream.read(2)):
        data += more
    return bytes(data)
