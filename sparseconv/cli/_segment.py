"""Write copies of scans with a label and a confidence on every point."""

from __future__ import annotations

import argparse

from tqdm import tqdm

from sparseconv.segmentation.distributed import process_group
from sparseconv.segmentation.labelling.many_files import label_files, partition, plan_outputs
from sparseconv.segmentation.labelling.segmenter import DEFAULT_MEMORY
from sparseconv.segmentation.labelling.settings import Settings

from . import _arguments as arguments
from ._console import print_error, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser)
    parser.add_argument(
        "inputs",
        type=arguments.path,
        nargs="+",
        metavar="INPUT",
        help="scans, or folders of them",
    )
    parser.add_argument(
        "--out", type=arguments.path, required=True, metavar="DIR", help="the folder for the copies"
    )
    parser.add_argument(
        "--keep",
        type=arguments.codes,
        metavar="CODES",
        help="classification codes to leave as they are, or none "
        "(default: 7,18, which are noise, unless they are the model's classes)",
    )
    parser.add_argument(
        "--min-confidence",
        type=arguments.share,
        default=0.0,
        metavar="P",
        help="leave points unclassified whose confidence is below this, from 0 to 1",
    )
    parser.add_argument(
        "--probabilities", action="store_true", help="also write each class's probability"
    )
    arguments.add_overwrite(
        parser, "replace files in DIR that are not unedited results of the same inputs"
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="skip the files that the same model has finished with the same options",
    )
    parser.add_argument(
        "--no-context",
        action="store_true",
        help="label each file alone, without the points of adjacent inputs",
    )
    parser.add_argument(
        "--memory",
        type=arguments.positive,
        default=DEFAULT_MEMORY,
        metavar="GB",
        help="host memory to work in, beyond what torch itself takes (default: %(default)g)",
    )
    arguments.add_shared(
        parser,
        label_field=None,
        about="the field to write the labels to (default: the one the model was trained on)",
    )


def run(args: argparse.Namespace) -> int:
    settings = Settings(
        args.label_field,
        args.keep,
        arguments.conventions(args),
        arguments.hints(args),
        args.memory,
        args.min_confidence,
        args.probabilities,
    )
    with process_group(args.device) as (world, device):
        segmenter = arguments.segmenter(args, device)
        shares = world.run_on_main(
            lambda: partition(plan_outputs(args.inputs, args.out), world.size)
        )
        plan = shares[world.rank]
        options = {
            "context": not args.no_context,
            "resume": args.resume,
            "overwrite": args.overwrite,
        }
        outcomes = label_files(segmenter, plan, args.out, settings, world=world, **options)
        bar = tqdm(outcomes, "labelling", len(plan), unit="file", disable=None, leave=False)
        failed = False
        for outcome in bar:
            if outcome.failure:
                print_error(outcome.failure)
                failed = True
            elif outcome.points is None:
                say(f"{outcome.target}: already labelled")
            else:
                say(f"{outcome.target}: {outcome.points:,} points, labelled on {segmenter.device}")
        # torchrun would stop the others as soon as one process ended with a failure.
        return int(any(world.all_gather(failed)))
