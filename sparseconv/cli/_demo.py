"""Train a small network on generated streets, and label one that it has not seen."""

from __future__ import annotations

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from sparseconv.datasets import StreetScenes
from sparseconv.io import PointCloud, read, write
from sparseconv.io.files import atomic_write
from sparseconv.models import Variant
from sparseconv.segmentation import load
from sparseconv.segmentation.device import resolve_device
from sparseconv.segmentation.labelling.journal import Journal, Origin, not_replaced
from sparseconv.segmentation.labelling.one_file import label_file
from sparseconv.segmentation.labelling.settings import Settings
from sparseconv.segmentation.model.checks import Conventions
from sparseconv.segmentation.model.file import MODEL_NAME
from sparseconv.segmentation.report.colouring import class_color
from sparseconv.segmentation.report.metrics import Scores, confusion
from sparseconv.segmentation.report.picture import save_picture
from sparseconv.segmentation.report.tables import summary
from sparseconv.segmentation.training.loop import Budget
from sparseconv.segmentation.training.recipe import Recipe
from sparseconv.segmentation.training.run_folder import RunFolder
from sparseconv.segmentation.training.train import Options, train

from . import _arguments as arguments
from ._console import say

_NETWORK = Variant(planes=(16, 32, 48, 32, 16, 16), depths=(1,) * 6, stem=16, stem_size=3)
_RECIPE = Recipe(_NETWORK, steps=300, crops=2, crop_width=56, learning_rate=1e-2)
# The time limit keeps the demo short on a slow or busy machine, at some cost in accuracy.
_BUDGET = Budget(steps=_RECIPE.steps, seconds=70)
_TRAINING_STREETS = StreetScenes(8, seed=0)
_NEW_STREET = StreetScenes(1, seed=1, density=60)
_OPTIONS = Options(StreetScenes.classes, voxel_size=0.3, features=["height", "intensity"])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=arguments.path,
        default=Path("sparseconv-demo"),
        metavar="DIR",
        help="the folder for the clouds, the picture and the model (default: %(default)s)",
    )
    arguments.add_overwrite(parser, "replace files in DIR that are not the demo's own")


def run(args: argparse.Namespace) -> int:
    device, classes = resolve_device(None), StreetScenes.classes
    truth, labelled = args.out / "street_truth.laz", args.out / "street_labelled.laz"
    picture, model = args.out / "street.png", args.out / "street_model" / MODEL_NAME
    model.parent.mkdir(parents=True, exist_ok=True)
    journal = Journal(args.out)
    for path in (truth, labelled, picture, model):
        if not args.overwrite and os.path.lexists(path) and journal.origin(path) != Origin():
            raise not_replaced(path, "it is not the demo's")
    writing = partial(journal.writing, origin=Origin(), inputs=[])

    say(f"generating {len(_TRAINING_STREETS)} labelled streets")
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch), resume=False)
        train(_TRAINING_STREETS, folder, _OPTIONS, device, recipe=_RECIPE, budget=_BUDGET)
        with writing(model), atomic_write(model) as stream:
            stream.write(folder.model.read_bytes())

    street = _NEW_STREET[0]
    say(f"labelling a new street of {len(street.xyz):,} points")
    with writing(truth):
        write(truth, PointCloud(street.xyz, {**street.attributes, "classification": street.codes}))
    settings = Settings(conventions=Conventions(units="m", up="z"))
    label_file(load(model, device), truth, labelled, settings, writing=writing(labelled))
    labels = read(labelled).attributes["classification"]
    scores = Scores(confusion(street.codes, labels, classes), classes)
    print(f"\n{summary(scores)}\n")

    palette = [class_color(name, index) for index, name in enumerate(classes)]
    panels = {
        "Truth": np.array(palette)[classes.indices(street.codes)],
        f"Prediction: {scores.miou:.1f} mIoU": np.array(palette)[classes.indices(labels)],
    }
    legend = {
        name: (color, f"{scores.iou[name]:.1f}" if name in scores.iou else "")
        for name, color in zip(classes, palette, strict=True)
    }
    with writing(picture):
        save_picture(picture, street.xyz, panels, legend, point_radius=0.17)
    say(f"labelled cloud  {labelled}")
    say(f"picture         {picture}")
    say(f"model           {model}")
    return 0
