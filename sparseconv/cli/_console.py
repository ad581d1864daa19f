"""What the commands print: results on stdout; notices, errors and progress bars on stderr."""

from __future__ import annotations

import logging
import sys
from typing import TextIO

from tqdm import tqdm

from sparseconv.io.units import ASSUMING_METRES
from sparseconv.segmentation.report.tables import printable


class ConsoleHandler(logging.Handler):
    """Prints the library's log without tearing a progress bar, and each notice once."""

    def __init__(self) -> None:
        super().__init__()
        self._noticed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        key = ASSUMING_METRES if record.msg == ASSUMING_METRES else message
        if record.levelno < logging.WARNING:
            say(message)
        elif key not in self._noticed:
            self._noticed.add(key)
            _write(f"sparseconv: note: {message}", sys.stderr)


def say(message: str) -> None:
    _write(message, sys.stdout)


def print_error(message: str) -> None:
    _write(f"sparseconv: error: {message}", sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    # In one piece, or the lines of processes that share a stream would run into each other.
    tqdm.write(f"{printable(text)}\n", stream, end="")
    stream.flush()
