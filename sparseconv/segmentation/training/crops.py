"""Crops that hold about as many voxels wherever they are cut, be the scan sparse, dense or tall."""

from __future__ import annotations

import math

import numpy as np
from numpy.random import Generator

from sparseconv.datasets import Sample

from .data import TrainingData

_BY_CLASS = 0.5  # so many crops are centred on any class alike, and the rest on any point
MOST_GROWTH = 3.0
_MOST_LAYERS = 3
_MOST_POINTS_TO_A_VOXEL = 4


def cut_crop(data: TrainingData, voxels_across: int, rng: Generator) -> Sample:
    """A square around a labelled point, with one to three times the voxels of a level surface.

    A square with fewer is widened. One with more keeps those nearest in height to its middle.
    """
    scene, centre = data.pick(rng, evenly=rng.random() < _BY_CLASS)
    width, fewest = voxels_across * data.spacing, voxels_across**2
    rows = data.rows(scene, centre, width)
    shares = 1 / data.crowding(scene, rows)
    if (voxels := float(shares.sum())) < fewest:
        rows = data.rows(scene, centre, width * min(math.sqrt(fewest / voxels), MOST_GROWTH))
        shares = 1 / data.crowding(scene, rows)
    # The hundredth point of a voxel costs as much as the first, and shows nothing new.
    kept = rng.random(len(rows), np.float32) < _MOST_POINTS_TO_A_VOXEL * shares
    if not kept.any():
        kept[:] = True
    crop = data.take(scene, rows[kept], centre)
    if shares.sum() > _MOST_LAYERS * fewest:
        heights = np.abs(crop.xyz[:, 2])
        limit = np.quantile(heights, _MOST_LAYERS * fewest / shares.sum())
        crop = crop.take(np.flatnonzero(heights <= limit))
    return crop
