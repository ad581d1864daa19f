"""From labelled scenes to a model file."""

from __future__ import annotations

import logging
import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from sparseconv.datasets import Classes, Scene
from sparseconv.datasets._files import DEFAULT_LABEL_FIELD
from sparseconv.datasets._scene import Scenes
from sparseconv.io.errors import InputError
from sparseconv.io.fields import find_field
from sparseconv.models import VARIANTS
from sparseconv.segmentation.distributed import SINGLE_PROCESS, World
from sparseconv.segmentation.model.checks import Conventions
from sparseconv.segmentation.model.classifier import Classifier
from sparseconv.segmentation.model.file import ModelSpec, digest, load_model
from sparseconv.segmentation.model.network import Network
from sparseconv.segmentation.model.orientation import NO_UP
from sparseconv.segmentation.report.evaluation import Evaluation
from sparseconv.segmentation.report.metrics import Scores
from sparseconv.segmentation.report.page import Log, write_page
from sparseconv.segmentation.report.truth import as_seen, check_scene
from sparseconv.segmentation.storage import ArrayStore, CachedScenes

from .augmentation import augmentations
from .batches import Batch, Batches
from .data import TrainingData
from .description import describe_data, describe_recipe, describe_scale
from .feature_choice import choose_features
from .loop import Budget, TrainingLoop
from .recipe import (
    MIN_EPOCHS,
    USUAL_LAYERS,
    VIEWS_WITHOUT_UP,
    Recipe,
    choose_classes,
    choose_point_width,
    choose_recipe,
    choose_views,
)
from .run_folder import RunFolder
from .scale import Scale, some_clouds
from .scribbles import ROUNDS, fill_blanks, is_scribbled
from .selection import profile_scenes, split
from .trainer import Trainer
from .transfer import transfer
from .validation import Validation
from .viewpoint import is_depth_frame, viewing_axis

logger = logging.getLogger(__name__)

_CHECKED_SCENES = 8


@dataclass(frozen=True)
class Options:
    """The user's choices. None leaves one to the data, the recipe or the ``init`` model."""

    classes: Classes | None = None
    model: str | None = None
    init: Path | None = None
    voxel_size: float | None = None
    features: Sequence[str] | None = None
    label_field: str = DEFAULT_LABEL_FIELD
    epochs: int | None = None
    minutes: float | None = None
    batch_size: int | None = None
    seed: int = 0
    las_codes: bool = True
    """Whether the labels have the meanings that LAS gives them."""
    conventions: Conventions = field(default_factory=Conventions)
    accept_predictions: bool = False


def train(
    scenes: Scenes | Sequence[Scene],
    run: RunFolder,
    options: Options,
    device: torch.device,
    *,
    validation: Scenes | Sequence[Scene] = (),
    recipe: Recipe | None = None,
    budget: Budget | None = None,
    world: World = SINGLE_PROCESS,
    page: Path | None = None,
) -> Scores | None:
    """Train into ``run``, and return its model's scores on ``validation`` or on held-out blocks.

    ``page`` is an HTML file for a report on them.
    """
    initial = load_model(options.init) if options.init else None
    stated, earlier = options.conventions, initial[0] if initial else None
    cached = CachedScenes(scenes), CachedScenes(validation)
    chosen = split(*cached, accept_predictions=options.accept_predictions)
    classes = options.classes or (earlier.classes if earlier else None)
    classes = classes or choose_classes(chosen.code_counts, las_codes=options.las_codes)
    label_field = _label_field(options.label_field, chosen.label_fields)
    up = stated.up or (earlier.up if earlier else _usual_up(chosen.training))
    options = replace(options, classes=classes, label_field=label_field)
    seen = partial(as_seen, classes=classes, label_field=label_field, up=up)
    scenes, validation = (replace(s, prepare=seen) for s in (chosen.training, chosen.validation))
    if not any(len(scene.xyz) for scene in scenes):
        raise InputError("every point of the training data is noise or withheld")
    code_counts = chosen.code_counts
    del cached, chosen
    recipe = recipe or choose_recipe(scenes, device)
    recipe = replace(recipe, crops=options.batch_size or max(recipe.crops, world.size))
    if recipe.crops < world.size:
        raise InputError(f"{world.size} processes need a --batch-size of at least {world.size}")
    scale = Scale.of(scenes)
    axis = viewing_axis(some_clouds(scenes)) if up == NO_UP else None
    spec = _specify(scenes, scale, classes, up, options, recipe, earlier)
    count = max(recipe.views, VIEWS_WITHOUT_UP) if up == NO_UP else recipe.views
    views = choose_views(count, spec.voxel_size, turned=axis in (None, 2))
    spec = replace(spec, views=views, profile=profile_scenes(scenes, spec, stated))
    if earlier:
        for index in range(0, len(scenes), 1 + len(scenes) // _CHECKED_SCENES):
            check_scene(scenes[index], replace(earlier, features=(), up=up), stated)
    with closing(ArrayStore(run.folder)) as store, closing(run):
        hidden = None if world.is_main else True
        reading = tqdm(scenes, desc="reading", unit="scene", disable=hidden, leave=False)
        data = TrainingData(reading, spec, store, scale.spacing)
        del scenes, reading
        rounds = ROUNDS if is_scribbled(data) else ()
        held_out = Validation(spec, validation, [] if validation else data.hold_out(), stated)
        batches = Batches(data, spec, recipe, augmentations(spec, data, axis), options.seed, world)
        budget = budget or _budget(options, recipe, batches)
        settings = {
            **{name.replace("_", " "): value for name, value in spec.to_metadata().items()},
            "data": data.digest,
            "validation data": held_out.digest,
            "initial weights": digest(initial[1].state_dict() if initial else {}),
            "seed": str(options.seed),
            "batch size": str(recipe.crops),
            "length": repr(budget),
            "device": device.type,
        }
        _require_agreement(settings, world)
        keeps_best = held_out.can_choose(data.class_counts)
        state, progress = world.run_on_main(lambda: run.claim(settings))
        if budget.spent(progress) >= 1:
            logger.info("%s has already finished", run.folder)
        else:
            network = _start(spec, options.seed, initial)
            trainer = Trainer(network, spec, recipe, data.class_counts, device, world)
            loop = TrainingLoop(
                trainer, spec, held_out, keeps_best, budget, run, settings, progress, world, rounds
            )
            with closing(trainer):
                describe_data(loop, data, code_counts)
                describe_scale(spec, scale, recipe.crop_width * data.spacing)
                describe_recipe(loop, device)
                if state:
                    trainer.restore(state)
                    logger.info("resuming after step %d", progress.step)
                while budget.spent(progress) < 1:
                    with closing(_round(loop, data, batches, device)) as stream:
                        loop.advance(stream)
    if page and world.is_main:
        _write_page(page, run.model, held_out, progress.log, device)
    scores = [
        Scores.from_json(entry["validation"]) for entry in progress.log if "validation" in entry
    ]
    candidates = reversed(scores if keeps_best else scores[-1:])
    return max(candidates, key=lambda score: score.miou, default=None)


def _require_agreement(settings: dict[str, str], world: World) -> None:
    everyone = world.all_gather(settings)
    if differing := [name for name in settings if len({s[name] for s in everyone}) > 1]:
        raise InputError(f"the processes were given different {', '.join(differing)}")


def _round(
    loop: TrainingLoop, data: TrainingData, batches: Batches, device: torch.device
) -> Generator[Batch, None, None]:
    """The batches from here on, with the labels that the teacher adds, if there is one."""
    if loop.trainer.teacher is not None:
        fill_blanks(data, Classifier(loop.spec, loop.trainer.teacher))
        loop.trainer.weigh(data.class_counts)
    yield from batches.stream(loop.progress.step, device)


def _label_field(asked: str, found: set[str]) -> str:
    """By default, files without a classification are read by their ``label``."""
    only_labels = all(find_field([name], "label") for name in found)
    return "label" if asked == DEFAULT_LABEL_FIELD and only_labels else asked


def _usual_up(scenes: Scenes) -> str:
    if not all(map(is_depth_frame, some_clouds(scenes))):
        return "z"
    logger.info("the scans are a depth camera's frames, so no axis is up (--up names one)")
    return NO_UP


def _specify(
    scenes: Scenes,
    scale: Scale,
    classes: Classes,
    up: str,
    options: Options,
    recipe: Recipe,
    initial: ModelSpec | None,
) -> ModelSpec:
    if initial:
        known = {feature.name: feature for feature in initial.features}
        names = known if options.features is None else options.features
        features = tuple(
            known.get(name) or choose_features([name], scenes, scale)[0] for name in names
        )
        variant, voxel_size = initial.variant, options.voxel_size or initial.voxel_size
    else:
        variant = VARIANTS[options.model] if options.model else recipe.variant
        features = choose_features(options.features, scenes, scale, up)
        voxel_size = options.voxel_size or scale.voxel_size
    width = initial.point_width if initial else choose_point_width(variant, classes)
    return ModelSpec(
        variant,
        voxel_size,
        features,
        classes,
        options.label_field,
        scale.density,
        width,
        up=up,
        shape_scales=(initial or recipe).shape_scales,
    )


def _start(spec: ModelSpec, seed: int, initial: tuple[ModelSpec, Network] | None) -> Network:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = spec.build()
    if initial:
        transfer(*initial, spec, network)
    return network


def _budget(options: Options, recipe: Recipe, batches: Batches) -> Budget:
    if options.minutes:
        return Budget(seconds=60 * options.minutes)
    epoch = math.ceil(batches.steps_per_epoch())
    if options.epochs:
        return Budget(steps=options.epochs * epoch)
    steps = round(recipe.steps * min(1, USUAL_LAYERS / batches.layers()))
    return Budget(steps=max(steps, MIN_EPOCHS * epoch))


def _write_page(
    page: Path, model: Path, validation: Validation, log: Log, device: torch.device
) -> None:
    spec, network = load_model(model)
    facts = {
        "Model": str(model),
        "Classes": str(spec.classes),
        "Features": ", ".join(feature.name for feature in spec.features) or "none",
        "Voxels": f"{spec.voxel_size:g} m",
        "Training": f"{log[-1]['step']:,} steps in {log[-1]['seconds']:.0f} s",
    }
    if validation.blocks:
        facts["Scored on"] = "blocks among the training data, which score higher than new scans"
    comparisons = validation.comparisons(Classifier(spec, network.to(device)))
    evaluation = Evaluation(spec.classes, comparisons) if validation else None
    write_page(page, facts, evaluation, log, spec.up)
