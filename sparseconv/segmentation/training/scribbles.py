"""Learning from a few strokes of labels, by letting the model label what lies between them."""

from __future__ import annotations

import logging

import numpy as np
import torch

from sparseconv.datasets._scene import UNLABELLED
from sparseconv.segmentation.model.cells import Lattice
from sparseconv.segmentation.model.classifier import Classifier

from .data import TrainingData

logger = logging.getLogger(__name__)

ROUNDS = (0.35, 0.7)
"""The shares of a run after which its model labels the blank points, each time afresh."""
_MOST_LABELLED, _LEAST_BLANK_NEARBY = 0.2, 0.5
_SURE = 0.9
_NEARBY, _TILE, _MARGIN = 8, 128, 24  # in units of the data's spacing
_PROBES = 200


def is_scribbled(data: TrainingData) -> bool:
    """Whether few points have labels, and most of the points around those are blank.

    Where a few whole things are labelled, the blank points are likely of other kinds altogether.
    """
    if data.class_counts.sum() > _MOST_LABELLED * data.points:
        return False
    rng, width, shares = np.random.default_rng(0), _NEARBY * data.spacing, []
    for _ in range(_PROBES):
        scene, centre = data.pick(rng, evenly=False)
        rows = data.rows(scene, centre, width)
        near = np.abs(data.take(scene, rows, centre).xyz[:, 2]) <= width / 2
        shares.append(data.blank(scene)[rows[near]].mean())
    return bool(np.median(shares) > _LEAST_BLANK_NEARBY)


def fill_blanks(data: TrainingData, teacher: Classifier) -> None:
    """Give each blank point the class that ``teacher`` is sure of, or none."""
    width, filled = _TILE * data.spacing, 0
    for scene, (xyz, _, given) in enumerate(data.samples):
        labels, blank = given.copy(), data.blank(scene)
        tiles = Lattice(torch.tensor(xyz[:, :2]), width)
        keys = tiles.keys.numpy()
        for key in np.unique(keys[blank]).tolist():
            middle = (tiles.cells(torch.tensor([key]))[0].numpy() + 0.5) * width
            rows = data.rows(scene, middle, width + 2 * _MARGIN * data.spacing)
            seen = data.take(scene, rows, np.append(middle, xyz[rows[0], 2]))
            places, features = (torch.from_numpy(a).to(teacher.device) for a in seen[:2])
            confidence, likeliest = teacher.probabilities(places.double(), features).max(dim=1)
            guesses = torch.where(confidence > _SURE, likeliest, UNLABELLED).cpu().numpy()
            own = blank[rows] & (keys[rows] == key)
            labels[rows[own]] = guesses[own]
        filled += int((labels[blank] >= 0).sum())
        data.relabel(scene, labels)
    logger.info("the model is sure of %s blank points, and learns from them too", f"{filled:,}")
