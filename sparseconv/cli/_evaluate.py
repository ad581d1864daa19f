"""Score a model on labelled scans."""

from __future__ import annotations

import argparse

from tqdm import tqdm

from sparseconv.datasets._collection import Collection
from sparseconv.segmentation.model.file import model_path
from sparseconv.segmentation.report.metrics import evaluate
from sparseconv.segmentation.training.run_folder import write_json

from . import _arguments as arguments
from ._outputs import JSON, check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser)
    arguments.add_data(parser, "val")
    parser.add_argument(
        "--json",
        type=arguments.path,
        metavar="FILE",
        help='also write {"miou", "accuracy", "iou": {class: value}}, in per cent',
    )
    arguments.add_overwrite(parser, "replace a FILE that is not an earlier report")
    arguments.add_shared(
        parser,
        label_field=None,
        about="the field that holds the true labels (default: the one the model was trained on)",
    )


def run(args: argparse.Namespace) -> int:
    segmenter = arguments.segmenter(args, args.device)
    label_field = segmenter._spec.label_field if args.label_field is None else args.label_field
    files = Collection(args.data, args.split, "val", **arguments.reading(args, label_field))
    if args.json:
        check_output(args.json, JSON, [model_path(args.run), *files.paths], args.overwrite)
    bar = tqdm(files, "scoring", unit="scene", disable=None, leave=False)
    stated = arguments.conventions(args)
    scores = evaluate(segmenter, bar, stated, accept_predictions=args.accept_predictions)
    print(scores)
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        write_json(args.json, scores.to_json())
    return 0
