"""Score a model on labelled scans, or labelled scans against their truth."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from sparseconv.datasets._collection import Collection
from sparseconv.datasets._files import DEFAULT_LABEL_FIELD
from sparseconv.io.errors import InputError
from sparseconv.io.formats import FORMATS
from sparseconv.segmentation.model.file import model_path
from sparseconv.segmentation.report.evaluation import Evaluation, evaluate
from sparseconv.segmentation.report.labelled import LabelledPairs, is_classification, pair_files
from sparseconv.segmentation.report.page import Log, write_page
from sparseconv.segmentation.report.tables import aligned, confusion_table, file_table, summary
from sparseconv.segmentation.training.recipe import choose_classes
from sparseconv.segmentation.training.run_folder import read_log, write_json

from . import _arguments as arguments
from ._console import say
from ._outputs import HTML, JSON, check_output

T = TypeVar("T")

_LISTED_FILES = 20
_USAGE = """%(prog)s RUN DATA... [options]
       %(prog)s LABELLED... (--truth DATA | --truth-field NAME) [options]"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = _USAGE
    arguments.add_run(parser)
    arguments.add_data(parser, "val", nargs="*")
    parser.add_argument(
        "--truth",
        type=arguments.path,
        metavar="DATA",
        help="score files that are already labelled, against those of the same names in DATA",
    )
    parser.add_argument(
        "--truth-field",
        metavar="NAME",
        help="score them against this field, of --truth or else of the files themselves",
    )
    parser.add_argument(
        "--classes",
        type=arguments.classes,
        help="for files that are already labelled: names and their codes, as for train "
        "(default: those that the files name, or a class for each code in the truth)",
    )
    parser.add_argument(
        "--json", type=arguments.path, metavar="FILE", help="also write all the figures as JSON"
    )
    arguments.add_html(parser)
    arguments.add_overwrite(parser, "replace a FILE that is not an earlier report")
    arguments.add_shared(
        parser,
        label_field=None,
        about="the field that holds the labels (default: the one the model was trained on; "
        "without a model, classification or else label)",
    )


def run(args: argparse.Namespace) -> int:
    log: Log = ()
    if args.truth or args.truth_field:
        evaluation, up = _of_labelled_files(args), args.up or "z"
        facts = {"Labels": _listed([args.run, *args.data])}
        facts["Truth"] = _listed(filter(None, [args.truth, args.truth_field]))
    else:
        evaluation, up = _of_a_model(args)
        facts = {"Model": str(model_path(args.run)), "Scored on": _listed(args.data)}
        log = read_log(model_path(args.run).parent) if args.html else ()
    _print(evaluation)
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        write_json(args.json, evaluation.to_json())
    if args.html:
        write_page(args.html, facts | {"Classes": str(evaluation.classes)}, evaluation, log, up)
        say(f"the page is {args.html}")
    return 0


def _of_a_model(args: argparse.Namespace) -> tuple[Evaluation, str]:
    """Also gives the model's axis up."""
    if not args.data or (args.run.is_file() and args.run.suffix.lower() in FORMATS):
        raise InputError(
            "expected a model and labelled scans; to score files that are already labelled, "
            "give their truth with --truth or --truth-field"
        )
    if args.classes:
        raise InputError("a model has its own classes; --classes goes with --truth")
    segmenter = arguments.segmenter(args, args.device)
    label_field = segmenter._spec.label_field if args.label_field is None else args.label_field
    files = Collection(args.data, args.split, "val", **arguments.reading(args, label_field))
    _check_outputs(args, [model_path(args.run), *files.paths])
    stated, scenes = arguments.conventions(args), _progress(files, len(files))
    evaluation = evaluate(segmenter, scenes, stated, accept_predictions=args.accept_predictions)
    return evaluation, segmenter._spec.up


def _of_labelled_files(args: argparse.Namespace) -> Evaluation:
    if model_path(args.run).suffix == ".safetensors" and model_path(args.run).is_file():
        raise InputError(f"{args.run} is a model; give it the true scans as DATA, without --truth")
    for flag in ("split", "without", "units", "intensity"):
        if getattr(args, flag):
            raise InputError(f"--{flag} is for scoring a model, and does not go with --truth")
    pairs, field = pair_files([args.run, *args.data], args.truth), args.label_field
    _check_outputs(args, [*pairs, *pairs.values()])
    field = field or DEFAULT_LABEL_FIELD
    files = LabelledPairs(pairs, field, args.truth_field or field, arguments.hints(args))
    if (classes := args.classes or files.named_classes()) is None:
        codes, fields = set(), set()
        for scene in _progress(files.truths(), len(pairs)):
            codes.update(np.unique(scene.codes).tolist())
            fields.add(scene.label_field)
        classes = choose_classes(codes, las_codes=all(map(is_classification, fields)))
    say(f"classes: {classes}")
    truths, accept = _progress(files.truths(), len(pairs)), args.accept_predictions
    return Evaluation(
        classes, files.comparisons(truths, classes, args.up or "z", accept_predictions=accept)
    )


def _check_outputs(args: argparse.Namespace, inputs: list[Path]) -> None:
    if args.json and args.html and args.json.resolve() == args.html.resolve():
        raise InputError(f"--json and --html would both write {args.json}")
    for path, kind in ((args.json, JSON), (args.html, HTML)):
        if path:
            check_output(path, kind, inputs, args.overwrite)


def _progress(scenes: Iterable[T], total: int) -> Iterable[T]:
    return tqdm(scenes, "scoring", total, unit="scene", disable=None, leave=False)


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def _print(evaluation: Evaluation) -> None:
    """The totals come last, where a long report leaves them in sight."""
    files, unscored = evaluation.files, evaluation.unscored
    if len(files) > 1:
        print(aligned(file_table(files[:_LISTED_FILES]), words=(0, 4)))
        if len(files) > _LISTED_FILES:
            print(f"and {len(files) - _LISTED_FILES} better ones, which --json and --html list")
        print()
    if unscored:
        more = f" and {len(unscored) - 1} more" * (len(unscored) > 1)
        say(f"{unscored[0]}{more}: no point of any class to score")
    print(f"{aligned(confusion_table(evaluation.scores))}\n\n{summary(evaluation.scores)}")
