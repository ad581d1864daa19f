"""Flags that several commands share, and the types of their values."""

from __future__ import annotations

import argparse
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from sparseconv.datasets import Classes
from sparseconv.datasets._splits import Published
from sparseconv.io.columns import Hints
from sparseconv.io.errors import naming
from sparseconv.io.intensity import SCALES
from sparseconv.io.units import UNITS
from sparseconv.segmentation import Segmenter, load
from sparseconv.segmentation.model.checks import Conventions
from sparseconv.segmentation.model.orientation import UP_AXES


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", type=path, metavar="RUN", help="a run's folder, or the model.safetensors in it"
    )
    parser.add_argument(
        "--without",
        type=names,
        default=[],
        metavar="LIST",
        help="features that the model takes and the scans lack, as in returns,brightness",
    )


def segmenter(args: argparse.Namespace, device: str | torch.device | None) -> Segmenter:
    return load(args.run, device).without(*args.without)


def add_overwrite(parser: argparse.ArgumentParser, about: str) -> None:
    parser.add_argument("--overwrite", action="store_true", help=about)


def add_html(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--html",
        type=path,
        metavar="FILE",
        help="also write one page with the scores, curves and pictures of the errors",
    )


def add_data(parser: argparse.ArgumentParser, usual_split: str, nargs: str = "+") -> None:
    parser.add_argument(
        "data",
        type=path,
        nargs=nargs,
        metavar="DATA",
        help="labelled scans, folders of them, or the root of SemanticKITTI, ScanNet or S3DIS",
    )
    parser.add_argument(
        "--split",
        choices=Published.splits,
        help=f"the part of a published dataset to take (default: {usual_split})",
    )
    parser.add_argument(
        "--accept-predictions",
        action="store_true",
        help="take labels that `segment` wrote, and that nobody has corrected, for the truth",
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
    stated = {"units": args.units, "intensity": args.intensity}
    return {"label_field": label_field, **stated, **asdict(hints(args))}


def conventions(args: argparse.Namespace) -> Conventions:
    return Conventions(args.units, args.up, args.intensity)


def add_up(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--up",
        choices=UP_AXES,
        metavar="AXIS",
        help=f"the axis that points up: x, y, z, -x, -y, -z or none (default: {default})",
    )


def add_shared(parser: argparse.ArgumentParser, *, label_field: str | None, about: str) -> None:
    """``--device``, conventions, hints, and ``--label-field`` with its default and its help."""
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    parser.add_argument("--label-field", default=label_field, metavar="NAME", help=about)
    parser.add_argument(
        "--units",
        choices=list(UNITS),
        help="the files' units (default: from their coordinate system, or else metres)",
    )
    add_up(parser, "as the model was trained; for a new one, z, or none in depth frames")
    parser.add_argument(
        "--intensity",
        choices=list(SCALES),
        help="the scale of the files' intensities (default: as they declare, or else linear)",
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


def line(text: str) -> list[float]:
    try:
        values = [float(entry) for entry in text.split(",")]
    except ValueError:
        values = []
    if len(values) != 4 or not all(abs(value) < 1e30 for value in values):
        raise argparse.ArgumentTypeError(f"expected four numbers, X1,Y1,X2,Y2, got {text!r}")
    return values


def share(text: str) -> float:
    if text != "0" and positive(text) > 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, got {text!r}")
    return float(text)


def positive(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return value
