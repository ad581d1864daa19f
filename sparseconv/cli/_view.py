"""Show a scan, coloured by label or by error, in a window or as a picture."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from sparseconv.datasets import Classes, SemanticKITTI
from sparseconv.datasets._files import (
    DEFAULT_LABEL_FIELD,
    find_labels,
    pop_codes,
    read_labelled,
    withheld,
)
from sparseconv.datasets._scene import UNLABELLED
from sparseconv.io import PointCloud
from sparseconv.io.cloud import Array, finite_rows
from sparseconv.io.errors import InputError, MissingExtraError, naming
from sparseconv.io.fields import find_field
from sparseconv.io.open3d import import_open3d
from sparseconv.io.pieces import rows_of
from sparseconv.segmentation.report.colouring import (
    Colouring,
    by_error,
    by_label,
    by_own_colour,
    show_window,
)
from sparseconv.segmentation.report.picture import frame, save_picture
from sparseconv.segmentation.training.recipe import LAS_NAMES

from . import _arguments as arguments
from ._console import say
from ._outputs import PNG, check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=arguments.path, metavar="FILE", help="a scan")
    parser.add_argument(
        "--png",
        type=arguments.path,
        metavar="FILE",
        help="write a picture instead of opening a window, which needs Open3D and a screen",
    )
    parser.add_argument(
        "--label-field",
        metavar="NAME",
        help="the field to colour by (default: classification or label, if the scan has one)",
    )
    parser.add_argument(
        "--classes",
        type=arguments.classes,
        help="names and their codes, as for train; codes of one class count as the same",
    )
    parser.add_argument(
        "--truth",
        type=arguments.path,
        metavar="FILE",
        help="colour by error, against the labels that this file gives the same points",
    )
    parser.add_argument(
        "--truth-field",
        metavar="NAME",
        help="colour by error, against this field of --truth or else of the scan itself",
    )
    arguments.add_overwrite(parser, "let --png replace a file that is not a picture")
    arguments.add_hints(parser)


def run(args: argparse.Namespace) -> int:
    if args.png:
        check_output(args.png, PNG, filter(None, [args.file, args.truth]), args.overwrite)
    else:
        try:
            import_open3d()
        except MissingExtraError as error:
            raise MissingExtraError(f"{error} (--png works without it)") from error
    cloud = read_labelled(args.file, arguments.hints(args))
    rows = finite_rows(cloud.xyz)
    if not rows.any():
        raise InputError(f"{args.file}: there are no finite points to show")
    colouring, xyz = _colouring(args, cloud, rows), cloud.xyz[rows]
    for name, (_, remark) in colouring.legend.items():
        say(f"{name}  {remark}".rstrip())
    if not args.png:
        show_window(args.file.name, xyz, colouring.colors)
        return 0
    with naming(args.file):
        shown, radius = frame(xyz)
    args.png.parent.mkdir(parents=True, exist_ok=True)
    panels = {args.file.name: colouring.colors[shown]}
    save_picture(args.png, xyz[shown], panels, colouring.legend, radius)
    say(f"the picture is {args.png}")
    return 0


def _colouring(args: argparse.Namespace, cloud: PointCloud, rows: Array) -> Colouring:
    classes: Classes | None = args.classes
    field = args.label_field or DEFAULT_LABEL_FIELD
    name = find_labels(cloud.attributes, field)
    asked = args.label_field or args.truth or args.truth_field or classes
    # A LAS file always has a classification, which is all 0 until someone classifies it.
    if not asked and (name is None or not np.count_nonzero(cloud.attributes[name])):
        shown = rows_of(cloud, rows)
        return by_own_colour(shown.xyz, shown.attributes)
    if classes is None and args.file.suffix.lower() == ".bin" and name == "label":
        classes = SemanticKITTI.classes
    labels = _codes(args.file, cloud, field)[rows]
    if not (args.truth or args.truth_field):
        names = LAS_NAMES if find_field([name or ""], DEFAULT_LABEL_FIELD) else {}
        if classes:
            names = {code: name for name, codes in classes.items() for code in codes}
        return by_label(labels, names)

    other = read_labelled(args.truth, arguments.hints(args)) if args.truth else cloud
    if len(other) != len(cloud) or not np.allclose(other.xyz[rows], cloud.xyz[rows], 0, 0.02):
        raise InputError(f"{args.truth} does not have the points of {args.file} in the same order")
    truth = _codes(args.truth or args.file, other, args.truth_field or DEFAULT_LABEL_FIELD)
    truth = np.where(withheld(other.attributes, len(other)), UNLABELLED, truth)[rows]
    if classes:
        labels, truth = classes.indices(labels), classes.indices(truth)
    return by_error(labels, truth)


def _codes(path: Path, cloud: PointCloud, field: str) -> Array:
    with naming(path):
        return pop_codes(dict(cloud.attributes), field)
