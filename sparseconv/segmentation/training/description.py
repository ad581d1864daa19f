"""What a run says before it starts: its data, and what it has chosen for it."""

from __future__ import annotations

import itertools
import logging
import math
from collections import Counter

import torch

from sparseconv.models import VARIANTS
from sparseconv.segmentation.model.file import ModelSpec
from sparseconv.segmentation.model.rasters import RADII, WIDEST_ROOF

from .crops import MOST_GROWTH
from .data import TrainingData
from .loop import TrainingLoop
from .scale import Scale

logger = logging.getLogger(__name__)


def describe_data(loop: TrainingLoop, data: TrainingData, code_counts: Counter[int]) -> None:
    classes, validation = loop.spec.classes, loop.validation
    totals = data.class_counts + validation.class_counts * bool(validation.blocks)
    counts = dict(zip(classes, totals.tolist(), strict=True))
    logger.info("points: %s", ", ".join(f"{name} {count:,}" for name, count in counts.items()))
    unused = sorted(set(code_counts).difference(*classes.values()))
    if unused:
        listed = (
            f"{f'code {c}' if c >= 0 else 'no label'} {code_counts[c]:,}" for c in unused[:20]
        )
        logger.info("in no class: %s%s", ", ".join(listed), " and more" * (len(unused) > 20))
    if absent := [name for name, count in counts.items() if not count]:
        logger.warning("the data has no points of %s to learn from", ", ".join(absent))
    if loop.rounds:
        logger.info("the labels are scribbles, so the model will fill in the blanks as it learns")
    if validation.blocks:
        held, blocks = f"{validation.class_counts.sum():,}", len(validation.blocks)
        logger.info("validating on %s of them, held out in %d blocks", held, blocks)
    unscored = list(itertools.compress(classes, validation.lacks(data.class_counts)))
    if not validation:
        logger.info("there is too little data to hold any out")
    elif unscored:
        logger.warning(
            "validation has no points of %s: its scores leave them out, and the last model is kept",
            ", ".join(unscored),
        )


def describe_scale(spec: ModelSpec, scale: Scale, crop_width: float) -> None:
    logger.info("points lie %.2g m apart, in scans of up to %.4g m", scale.spacing, scale.extent)
    features = ", ".join(feature.name for feature in spec.features) or "none"
    logger.info("voxels of %g m; features: %s", spec.voxel_size, features)
    widest = MOST_GROWTH * crop_width
    logger.info("crops %.3g m wide, and up to %.3g m where points are sparse", crop_width, widest)
    for cell in (feature.cell for feature in spec.features if feature.cell):
        windows = ", ".join(f"{(2 * radius + 1) * cell:.3g}" for radius in RADII)
        walls = WIDEST_ROOF * cell
        logger.info(
            "heights in windows of %s m, and behind walls up to %.3g m apart", windows, walls
        )


def describe_recipe(loop: TrainingLoop, device: torch.device) -> None:
    spec, trainer, budget = loop.spec, loop.trainer, loop.budget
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
