"""Train a model on labelled scans."""

from __future__ import annotations

import argparse
import logging
from dataclasses import fields
from typing import Any

import torch

from sparseconv.datasets._collection import Collection
from sparseconv.datasets._files import DEFAULT_LABEL_FIELD, find_labels
from sparseconv.io.errors import InputError
from sparseconv.models import VARIANTS
from sparseconv.segmentation.distributed import World, process_group
from sparseconv.segmentation.model.features import BUILT_IN
from sparseconv.segmentation.model.file import model_path
from sparseconv.segmentation.report.tables import summary
from sparseconv.segmentation.training.run_folder import RunFolder
from sparseconv.segmentation.training.train import Options, train

from . import _arguments as arguments
from ._console import say
from ._outputs import HTML, check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_data(parser, "train")
    parser.add_argument(
        "--out", type=arguments.path, required=True, metavar="RUN", help="a new folder for the run"
    )
    parser.add_argument(
        "--classes",
        type=arguments.classes,
        help="names and their codes, as in ground=2,vegetation=3+4+5,building=6,other=1 "
        "(default: a published dataset's own, or a class for each code in the data)",
    )
    parser.add_argument(
        "--val",
        type=arguments.path,
        action="append",
        metavar="DATA",
        help="score these scans ten times along the way, and keep the model that does best "
        "(default: score blocks that are held out of DATA, and keep the last model)",
    )
    start = parser.add_mutually_exclusive_group()
    start.add_argument(
        "--model",
        choices=list(VARIANTS),
        metavar="NAME",
        help=f"one of {', '.join(VARIANTS)} (default: one that suits the device)",
    )
    start.add_argument("--init", type=arguments.path, metavar="RUN", help="fine-tune this model")
    parser.add_argument(
        "--voxel-size",
        type=arguments.positive,
        metavar="METRES",
        help="(default: chosen from the points' spacing)",
    )
    parser.add_argument(
        "--features",
        type=arguments.names,
        metavar="LIST",
        help=f"any of {', '.join(BUILT_IN)} and the files' fields, or none "
        "(default: height, and returns, brightness and color where the data has them)",
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=arguments.count, metavar="N", help="passes over the data")
    length.add_argument("--minutes", type=arguments.positive, metavar="M", help="time to train for")
    parser.add_argument(
        "--batch-size",
        type=arguments.count,
        metavar="N",
        help="crops to a step, over all processes (default: one that suits the device)",
    )
    parser.add_argument(
        "--seed", type=arguments.whole_number, default=0, metavar="N", help="(default: 0)"
    )
    parser.add_argument(
        "--resume", action="store_true", help="go on from RUN's checkpoint, with the same options"
    )
    arguments.add_html(parser)
    arguments.add_overwrite(parser, "let --html replace a file that is not an earlier page")
    arguments.add_shared(
        parser,
        label_field=DEFAULT_LABEL_FIELD,
        about="the field that holds the labels (default: %(default)s, or else label)",
    )


def run(args: argparse.Namespace) -> int:
    with process_group(args.device) as (world, device):
        if not world.is_main:
            logging.getLogger("sparseconv").setLevel(logging.ERROR)
        _train(args, world, device)
    return 0


def _train(args: argparse.Namespace, world: World, device: torch.device) -> None:
    folder = world.run_on_main(lambda: RunFolder(args.out, resume=args.resume))
    if find_labels(args.features or (), args.label_field):
        raise InputError(f"the label field {args.label_field!r} cannot also be a feature")
    reading = arguments.reading(args, args.label_field)
    scenes = Collection(args.data, args.split, "train", **reading)
    validation = Collection(args.val or [], None, "val", **reading)
    if args.html:
        if folder.owns(args.html):
            raise InputError(f"{args.html} is the run's own; choose another name for --html")
        inputs = [*scenes.paths, *validation.paths, *([model_path(args.init)] if args.init else [])]
        world.run_on_main(lambda: check_output(args.html, HTML, inputs, args.overwrite))
    classes = args.classes or scenes.standard_classes()
    las_codes = not classes and scenes.has_las_codes()
    chosen: dict[str, Any] = {**vars(args), "classes": classes, "las_codes": las_codes}
    chosen["conventions"] = arguments.conventions(args)
    options = Options(**{field.name: chosen[field.name] for field in fields(Options)})
    scores = train(
        scenes, folder, options, device, validation=validation, world=world, page=args.html
    )
    if world.is_main:
        if scores:
            print(f"\n{summary(scores)}\n")
        say(f"the model is {folder.model}")
        if args.html:
            say(f"the page is {args.html}")
