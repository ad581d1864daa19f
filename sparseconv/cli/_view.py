"""Show a scan, coloured by label, error or confidence, in a window or as a picture."""

from __future__ import annotations

import argparse

import numpy as np

from sparseconv.datasets import Classes, SemanticKITTI
from sparseconv.datasets._files import (
    DEFAULT_LABEL_FIELD,
    find_labels,
    read_labelled,
)
from sparseconv.datasets._scene import UNLABELLED
from sparseconv.io import PointCloud
from sparseconv.io.cloud import Array, finite_rows
from sparseconv.io.errors import InputError, MissingExtraError, naming
from sparseconv.io.fields import class_names
from sparseconv.io.lengths import symbol_of
from sparseconv.io.open3d import import_open3d
from sparseconv.io.pieces import rows_of
from sparseconv.io.units import declares_units, metres_per_unit
from sparseconv.segmentation.labelling.signature import find_confidence
from sparseconv.segmentation.model.orientation import NO_UP, towards_camera, upright
from sparseconv.segmentation.report.colouring import (
    Colouring,
    by_confidence,
    by_error,
    by_label,
    by_own_colour,
    show_window,
)
from sparseconv.segmentation.report.labelled import (
    is_classification,
    labels_of,
    named_classes,
    true_codes,
    true_scene,
)
from sparseconv.segmentation.report.picture import save_picture
from sparseconv.segmentation.report.rendering import OBLIQUE, PLAN, frame
from sparseconv.segmentation.report.section import Section
from sparseconv.segmentation.training.recipe import LAS_NAMES
from sparseconv.segmentation.training.viewpoint import is_depth_frame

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
        help="names and their codes, as for train; codes of one class count as the same "
        "(default: those that the file names)",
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
    parser.add_argument(
        "--confidence", action="store_true", help="colour by the confidence that segment wrote"
    )
    direction = parser.add_mutually_exclusive_group()
    direction.add_argument("--plan", action="store_true", help="look straight down")
    direction.add_argument(
        "--section",
        type=arguments.line,
        nargs="?",
        const=[],
        metavar="X1,Y1,X2,Y2",
        help="show an upright slice between two points (default: through the middle)",
    )
    parser.add_argument(
        "--thickness",
        type=arguments.positive,
        metavar="LENGTH",
        help="of the section, in the file's units (default: a fiftieth of its length)",
    )
    arguments.add_up(parser, "z, or none in depth frames")
    arguments.add_overwrite(parser, "let --png replace a file that is not a picture")
    arguments.add_hints(parser)


def run(args: argparse.Namespace) -> int:
    if args.confidence and (args.truth or args.truth_field):
        raise InputError("points have one colour: give --confidence or their truth, not both")
    if args.thickness and args.section is None:
        raise InputError("--thickness goes with --section")
    if args.png:
        check_output(args.png, PNG, filter(None, [args.file, args.truth]), args.overwrite)
    else:
        try:
            import_open3d()
        except MissingExtraError as error:
            raise MissingExtraError(f"{error} (--png works without it)") from error
    cloud = read_labelled(args.file, arguments.hints(args))
    rows = np.flatnonzero(finite_rows(cloud.xyz))
    if not len(rows):
        raise InputError(f"{args.file}: there are no finite points to show")
    up, plan = args.up or "z", args.plan
    if up == NO_UP or (args.up is None and is_depth_frame(cloud.xyz[rows])):
        up, plan = towards_camera(cloud.xyz[rows]), True
    unit, xyz = _in_one_unit(cloud, upright(cloud.xyz[rows], up))
    camera, title = PLAN if plan else OBLIQUE, args.file.name
    if args.section is not None:
        with naming(args.file):
            section, place = _section(args, xyz, up)
        camera, inside = section.camera, section.holds(xyz)
        say(f"section {place}")
        title, rows, xyz = f"{title}, {place}", rows[inside], xyz[inside]
    colouring = _colouring(args, cloud, rows, up[-1])
    for name, (_, remark) in colouring.legend.items():
        say(f"{name}  {remark}".rstrip())
    if not args.png:
        show_window(title, xyz, colouring.colors, camera)
        return 0
    with naming(args.file):
        shown, radius = frame(xyz)
    args.png.parent.mkdir(parents=True, exist_ok=True)
    panels = {title: colouring.colors[shown]}
    save_picture(args.png, xyz[shown], panels, colouring.legend, radius, camera, unit)
    say(f"the picture is {args.png}")
    return 0


def _in_one_unit(cloud: PointCloud, xyz: Array) -> tuple[str, Array]:
    """The horizontal unit's symbol, if the file gives one, and ``xyz`` with its heights in it."""
    if not declares_units(cloud):
        return "", xyz
    factors = metres_per_unit(cloud, None, None)
    return symbol_of(factors[0]) or "", xyz * (factors / factors[0])


def _section(args: argparse.Namespace, xyz: Array, up: str) -> tuple[Section, str]:
    """With words for where it lies. The user's numbers are on the two axes that are not up."""
    level = [axis for axis in range(3) if "xyz"[axis] != up[-1]]
    turn = upright(np.eye(3), up)[level, :2]
    ends = np.reshape(args.section, (2, 2)) @ turn if args.section else None
    section = Section.through(xyz, ends, args.thickness)
    start, end = (",".join(f"{round(v, 3) + 0:.12g}" for v in at) for at in section.ends @ turn.T)
    place = f"from {start} to {end}, {section.thickness:g} thick"
    if not section.holds(xyz).any():
        extent = np.quantile(xyz[:, :2] @ turn.T, [0, 1], axis=0).T
        spans = (
            f"{'xyz'[a]} {low:.10g} to {high:.10g}"
            for a, (low, high) in zip(level, extent, strict=True)
        )
        raise InputError(f"no point lies in the section {place}; the scan has {', '.join(spans)}")
    return section, place


def _colouring(args: argparse.Namespace, cloud: PointCloud, rows: Array, axis: str) -> Colouring:
    field = args.label_field or DEFAULT_LABEL_FIELD
    name = find_labels(cloud.attributes, field)
    if args.confidence:
        with naming(args.file):
            return by_confidence(find_confidence(cloud.attributes, name or field)[rows])
    asked = args.label_field or args.truth or args.truth_field or args.classes
    # A LAS file always has a classification, which is all 0 until someone classifies it.
    if not asked and (name is None or not np.count_nonzero(cloud.attributes[name])):
        shown = rows_of(cloud, rows)
        return by_own_colour(shown.xyz[:, "xyz".index(axis)], axis, shown.attributes)
    classes: Classes | None = args.classes
    if classes is None and args.file.suffix.lower() == ".bin" and name == "label":
        classes = SemanticKITTI.classes
    labels = labels_of(args.file, cloud, field)[rows]
    if not (args.truth or args.truth_field):
        groups = classes or class_names(cloud, name or field)
        names = {code: name for name, codes in groups.items() for code in codes}
        if not classes and is_classification(name or ""):
            names |= {code: name for code, name in LAS_NAMES.items() if code not in names}
        return by_label(labels, names)

    other = read_labelled(args.truth, arguments.hints(args)) if args.truth else cloud
    scene = true_scene(args.truth or args.file, other, args.truth_field or DEFAULT_LABEL_FIELD)
    truth = np.full(len(cloud), UNLABELLED)
    truth[finite_rows(cloud.xyz)] = true_codes(args.file, cloud.xyz, scene)
    if classes := classes or named_classes(cloud, field):
        return by_error(classes.indices(labels), classes.indices(truth[rows]))
    return by_error(labels, truth[rows])
