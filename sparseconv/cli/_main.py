"""Parsing the command line, and turning failures into one line and an exit status."""

from __future__ import annotations

import argparse
import io
import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import sparseconv
from sparseconv.io.errors import USER_ERRORS
from sparseconv.segmentation.failures import explain, memory_errors
from sparseconv.segmentation.model.orientation import UP_AXES

from . import _demo, _evaluate, _info, _segment, _train, _view
from ._console import ConsoleHandler, print_error

_COMMANDS = {
    "demo": _demo,
    "train": _train,
    "segment": _segment,
    "evaluate": _evaluate,
    "view": _view,
    "info": _info,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_error(f"{message} (see '{self.prog} --help')")
        sys.exit(2)


def _parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would break on the day that a similar flag arrives.
    parser = _Parser(
        prog="sparseconv",
        description="Train sparse U-Nets on labelled lidar, and label new scans with them.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {sparseconv.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(
            commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    return parser


def _joined_values(words: Sequence[str]) -> list[str]:
    """argparse would take the values in ``--up -y`` and ``--section -5,0,5,0`` for flags."""
    joined: list[str] = []
    for word in words:
        flag = joined[-1] if joined else None
        if (flag == "--up" and word in UP_AXES) or (flag == "--section" and "," in word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Job schedulers stop a command with this signal, which must also remove unfinished files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, 1 for a failure, or 2 for wrong usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe has a small code page
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = _parser().parse_args(_joined_values(sys.argv[1:] if argv is None else argv))
    except SystemExit as stop:
        return int(stop.code or 0)
    logger, handler = logging.getLogger("sparseconv"), ConsoleHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with _unwinding_on_sigterm(), memory_errors():
            return int(_COMMANDS[args.command].run(args))
    except USER_ERRORS as error:
        print_error(explain(error))
        return 1
    except KeyboardInterrupt:
        print_error("interrupted")
        return 130
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
