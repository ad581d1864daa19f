"""From labelled scenes to a model file."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from tqdm import tqdm

from sparseconv.datasets import Classes, Scene
from sparseconv.datasets._files import DEFAULT_LABEL_FIELD
from sparseconv.datasets._scene import Scenes
from sparseconv.io.errors import InputError
from sparseconv.models import VARIANTS
from sparseconv.segmentation.distributed import SINGLE_PROCESS, World
from sparseconv.segmentation.model.features import choose_features
from sparseconv.segmentation.model.file import ModelSpec, digest, load_model
from sparseconv.segmentation.model.network import Network
from sparseconv.segmentation.report.metrics import Scores
from sparseconv.segmentation.storage import ArrayStore, CachedScenes

from .batches import Batches
from .data import TrainingData
from .loop import Budget, TrainingLoop
from .recipe import (
    MIN_EPOCHS,
    Recipe,
    choose_classes,
    choose_point_width,
    choose_recipe,
    choose_views,
    choose_voxel_size,
    measure_density,
)
from .run_folder import RunFolder
from .trainer import Trainer
from .validation import Validation

logger = logging.getLogger(__name__)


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
) -> Scores | None:
    """Train into ``run``, and return its model's scores on ``validation`` or on held-out blocks."""
    scenes = CachedScenes(scenes)
    if not any(len(scene.xyz) for scene in scenes):
        raise InputError("the training data has no points")
    recipe = recipe or choose_recipe(scenes, device)
    recipe = replace(recipe, crops=options.batch_size or max(recipe.crops, world.size))
    if recipe.crops < world.size:
        raise InputError(f"{world.size} processes need a --batch-size of at least {world.size}")
    initial = load_model(options.init) if options.init else None
    spec = _specify(scenes, options, recipe, initial[0] if initial else None)
    with closing(ArrayStore(run.folder)) as store:
        hidden = None if world.is_main else True
        reading = tqdm(scenes, desc="reading", unit="scene", disable=hidden, leave=False)
        data = TrainingData(reading, spec, store)
        del scenes, reading
        held_out = Validation(spec, validation, [] if validation else data.hold_out())
    batches = Batches(data, spec, recipe, options.seed, world)
    budget = budget or _budget(options, recipe, batches.steps_per_epoch())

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
    everyone = world.all_gather(settings)
    if differing := [name for name in settings if len({s[name] for s in everyone}) > 1]:
        raise InputError(f"the processes were given different {', '.join(differing)}")
    state, progress = world.run_on_main(lambda: run.restore(settings))

    if budget.spent(progress) >= 1:
        run.close()
        logger.info("%s has already finished", run.folder)
    else:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(options.seed)
            network = spec.build()
        if initial:
            _transfer(*initial, spec, network)
        with closing(Trainer(network, spec, recipe, data.class_counts, device, world)) as trainer:
            loop = TrainingLoop(trainer, spec, held_out, budget, run, settings, progress, world)
            _describe(loop, data, device)
            if state:
                trainer.restore(state)
                logger.info("resuming after step %d", progress.step)
            with closing(batches.stream(progress.step, device)) as stream, closing(run):
                loop.finish(stream)
    scores = [Scores(**entry["validation"]) for entry in progress.log if "validation" in entry]
    return max(reversed(scores), key=lambda score: score.miou, default=None)


def _specify(
    scenes: Scenes, options: Options, recipe: Recipe, initial: ModelSpec | None
) -> ModelSpec:
    if initial:
        names = [feature.name for feature in initial.features]
        if options.features is not None and list(options.features) != names:
            raise InputError(f"the --init model takes the features {','.join(names) or 'none'}")
        variant, features = initial.variant, initial.features
        voxel_size = options.voxel_size or initial.voxel_size
        classes = options.classes or initial.classes
    else:
        variant = VARIANTS[options.model] if options.model else recipe.variant
        features = choose_features(options.features, scenes)
        voxel_size = options.voxel_size or choose_voxel_size(scenes, recipe.points_per_voxel)
        classes = options.classes or choose_classes(scenes, las_codes=options.las_codes)
    width = initial.point_width if initial else choose_point_width(variant, classes)
    density, views = measure_density(scenes), choose_views(recipe.views, voxel_size)
    label_field = options.label_field
    return ModelSpec(variant, voxel_size, features, classes, label_field, density, width, views)


def _budget(options: Options, recipe: Recipe, steps_per_epoch: float) -> Budget:
    if options.minutes:
        return Budget(seconds=60 * options.minutes)
    if options.epochs:
        return Budget(steps=options.epochs * math.ceil(steps_per_epoch))
    return Budget(steps=max(recipe.steps, MIN_EPOCHS * math.ceil(steps_per_epoch)))


def _transfer(old_spec: ModelSpec, old: Network, spec: ModelSpec, network: Network) -> None:
    """Copy every weight, but of the head only the rows of the classes whose names recur."""
    head = network.head.state_dict()
    old_names = list(old_spec.classes)
    for key, values in old.head.state_dict().items():
        for row, name in enumerate(spec.classes):
            if name in old_names:
                head[key][row] = values[old_names.index(name)]
    network.load_state_dict(old.state_dict() | {f"head.{k}": v for k, v in head.items()})


def _describe(loop: TrainingLoop, data: TrainingData, device: torch.device) -> None:
    spec, trainer, budget = loop.spec, loop.trainer, loop.budget
    counts = dict(zip(spec.classes, data.class_counts.tolist(), strict=True))
    logger.info("points: %s", ", ".join(f"{name} {count:,}" for name, count in counts.items()))
    if absent := [name for name, count in counts.items() if not count]:
        logger.warning("the data has no points of %s to learn from", ", ".join(absent))
    for feature in data.blank:
        logger.warning("the feature %r is 0 throughout the data, and teaches nothing", feature.name)
    if blocks := loop.validation.blocks:
        held = sum(int((block.labels >= 0).sum()) for block in blocks)
        logger.info("validating on %s more, held out in %d blocks", f"{held:,}", len(blocks))
    elif not loop.validation:
        logger.info("there is too little data to hold any out, so the last model is kept")
    features = ", ".join(feature.name for feature in spec.features) or "none"
    logger.info("voxels of %g m; features: %s", spec.voxel_size, features)
    name = next((name for name, v in VARIANTS.items() if v == spec.variant), "a MinkUNet")
    limits = {"steps": budget.steps, "seconds": budget.seconds}
    logger.info(
        "training %s (%.2f M weights) on %s in %s for %s",
        name,
        sum(parameter.numel() for parameter in trainer.model.parameters()) / 1e6,
        device if loop.world.size == 1 else f"{device.type} in {loop.world.size} processes,",
        {torch.bfloat16: "mixed bf16", torch.float16: "mixed fp16"}.get(trainer.dtype, "fp32"),
        " or ".join(f"{limit:g} {unit}" for unit, limit in limits.items() if limit < math.inf),
    )
