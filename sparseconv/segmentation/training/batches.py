"""Training batches: augmented crops, each a function of the seed and the step alone."""

from __future__ import annotations

import gc
import itertools
import logging
import os
import shutil
import sys
from collections import abc
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from sparseconv.datasets import Sample
from sparseconv.datasets._augment import Augmentation
from sparseconv.io.cloud import Array
from sparseconv.segmentation.distributed import World
from sparseconv.segmentation.model.file import ModelSpec

from .crops import cut_crop
from .data import TrainingData
from .recipe import Recipe

logger = logging.getLogger(__name__)


class Batch(NamedTuple):
    """The points of several crops, one after another; ``batch`` [N] numbers the crops."""

    xyz: Tensor
    features: Tensor
    labels: Tensor
    batch: Tensor


class Batches(Dataset[Batch]):
    """This process's crops of each step. Together they are those of a single process."""

    def __init__(
        self,
        data: TrainingData,
        spec: ModelSpec,
        recipe: Recipe,
        augment: Augmentation,
        seed: int,
        world: World,
    ) -> None:
        self._data, self._recipe, self._seed, self._world = data, recipe, seed, world
        self._voxel_size = spec.voxel_size
        self._augment = augment

    def steps_per_epoch(self) -> float:
        """How many steps it takes for the crops to hold as many points as the data does."""
        crop_points = np.mean([len(xyz) for xyz in self._some_crops()])
        return float(self._data.points / (crop_points * self._recipe.crops))

    def layers(self) -> float:
        """How many times the voxels of a level surface the mean crop holds."""
        cells = (np.unique(xyz // self._data.spacing, axis=0) for xyz in self._some_crops())
        return float(np.mean(list(map(len, cells))) / self._recipe.crop_width**2)

    def _some_crops(self) -> list[Array]:
        rng = np.random.default_rng(0)
        return [self._crop(rng).xyz for _ in range(32)]

    def __getitem__(self, step: int) -> Batch:
        crops = range(self._world.rank, self._recipe.crops, self._world.size)
        samples = [self._sample(np.random.default_rng([self._seed, step, crop])) for crop in crops]
        batch = np.repeat(np.arange(len(crops), dtype=np.int32), [len(s.xyz) for s in samples])
        arrays = (*map(np.concatenate, zip(*samples, strict=True)), batch)
        return Batch(*map(torch.from_numpy, arrays))

    def stream(self, start: int, device: torch.device) -> abc.Generator[Batch, None, None]:
        """The batches from step ``start`` on, made ahead of time by the recipe's workers."""
        workers = self._workers()
        if workers:
            gc.collect()  # a forked process cannot free what is on a GPU
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=itertools.count(start),
            num_workers=workers,
            # Forked workers share the data, be it in memory or mapped.
            multiprocessing_context="fork" if workers else None,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),
        )
        for batch in loader:
            yield Batch(*(tensor.to(device, non_blocking=True) for tensor in batch))

    def _workers(self) -> int:
        if not self._recipe.workers or sys.platform != "linux":
            return 0
        cores = len(os.sched_getaffinity(0)) // self._world.local_size
        wanted = min(self._recipe.workers, cores - 1)
        # Each has two batches waiting and one in hand, and batches differ in size.
        each = 6 * sum(tensor.nbytes for tensor in self[0]) * self._world.local_size
        room = shutil.disk_usage("/dev/shm").free // each if os.path.isdir("/dev/shm") else 0
        if room < wanted:
            logger.warning("/dev/shm has room for %d of %d loading processes", room, wanted)
        return max(0, min(wanted, room))

    def _crop(self, rng: Generator) -> Sample:
        return cut_crop(self._data, self._recipe.crop_width, rng)

    def _sample(self, rng: Generator) -> Sample:
        sample = self._augment(self._crop(rng), rng)
        # Without a shift, the ground would nearly always lie on the same plane of every grid.
        return sample._replace(xyz=sample.xyz + 32 * self._voxel_size * rng.random(3, np.float32))
