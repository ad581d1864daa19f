"""Flags that several commands share, and the types of their values."""

from __future__ import annotations

import argparse
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sparseconv.datasets import Classes
from sparseconv.datasets._splits import Published
from sparseconv.io.columns import Hints
from sparseconv.io.errors import naming
from sparseconv.io.units import UNITS


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", type=path, metavar="RUN", help="a run's folder, or the model.safetensors in it"
    )


def add_data(parser: argparse.ArgumentParser, usual_split: str) -> None:
    parser.add_argument(
        "data",
        type=path,
        nargs="+",
        metavar="DATA",
        help="labelled scans, folders of them, or the root of SemanticKITTI, ScanNet or S3DIS",
    )
    parser.add_argument(
        "--split",
        choices=Published.splits,
        help=f"the part of a published dataset to take (default: {usual_split})",
    )


def add_hints(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        type=names,
        metavar="LIST",
        help="the columns of text, .bin files and plain arrays, as in x,y,z,intensity,label",
    )
    parser.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark in text: . or ,"
    )


def hints(args: argparse.Namespace) -> Hints:
    with naming("--columns"):
        return Hints(args.columns, args.decimal)


def reading(args: argparse.Namespace, label_field: str) -> dict[str, Any]:
    """The options of ``LabelledFiles``."""
    return {"label_field": label_field, "units": args.units, **asdict(hints(args))}


def add_shared(parser: argparse.ArgumentParser, *, label_field: str | None, about: str) -> None:
    """``--device``, ``--units``, the hints, and ``--label-field`` with its default and its help."""
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    parser.add_argument("--label-field", default=label_field, metavar="NAME", help=about)
    parser.add_argument(
        "--units",
        choices=list(UNITS),
        help="the files' units (default: from their coordinate system, or else metres)",
    )
    add_hints(parser)


def path(text: str) -> Path:
    # Path("") is the current folder, which an unset shell variable should not select.
    if not text:
        raise argparse.ArgumentTypeError("expected a path, got an empty string")
    return Path(text)


def classes(text: str) -> Classes:
    try:
        return Classes.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def names(text: str) -> list[str]:
    """A list with commas between its entries; ``none`` is the empty one."""
    entries = [] if text.strip() in ("", "none") else [name.strip() for name in text.split(",")]
    if "" in entries or len(set(entries)) < len(entries):
        raise argparse.ArgumentTypeError(f"{text!r} has an empty or repeated entry")
    return entries


def codes(text: str) -> list[int]:
    return [whole_number(entry) for entry in names(text.replace("+", ","))]


def whole_number(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def count(text: str) -> int:
    if whole_number(text) == 0:
        raise argparse.ArgumentTypeError("expected at least 1, got 0")
    return int(text)


def positive(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return value
