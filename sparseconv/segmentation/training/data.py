"""Labelled scenes with their features, from which squares are cut quickly."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator

from sparseconv import voxelize
from sparseconv.datasets import Sample, Scene
from sparseconv.datasets._scene import UNLABELLED
from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError, naming
from sparseconv.segmentation.model.cells import cells_of, least_corner
from sparseconv.segmentation.model.features import compute_features, finite_points
from sparseconv.segmentation.model.file import ModelSpec
from sparseconv.segmentation.model.orientation import NO_UP
from sparseconv.segmentation.storage import ArrayStore

# Held-out blocks: their width and the context around them, in units of `spacing`.
_BLOCK, _BLOCK_MARGIN = 24, 24
_MOST_BLOCKS = 128
_HELD_OUT_SHARE, _LEAST_OF_A_CLASS, _MOST_OF_A_CLASS = 0.05, 0.02, 0.12
_HALVINGS, _TRIES = 6, 8
# With no axis up, no heights tell of a point's surroundings, so a crop must show whole things.
_WIDER_WITHOUT_HEIGHTS = 1.4
_BLANK_CODES = (UNLABELLED, 0, 1)  # unless they are a class's; LAS has both for "unclassified"


class _Stored(NamedTuple):
    """The numbers of a scene's arrays in the store."""

    xyz: int
    features: int
    labels: int
    by_class: int
    crowding: int
    blank: int


class TrainingData:
    """Each scene is sorted by x and stored by column, so that a square searches only a strip."""

    def __init__(
        self, scenes: Iterable[Scene], spec: ModelSpec, store: ArrayStore, spacing: float = 0.0
    ) -> None:
        # Voxels much finer than the points' `spacing` would leave a square nearly empty.
        self.spacing = max(spec.voxel_size, 0.7 * spacing)
        if spec.up == NO_UP:
            self.spacing *= _WIDER_WITHOUT_HEIGHTS
        if self.spacing > 2**14 * spec.voxel_size:
            raise InputError(f"voxels of {spec.voxel_size:g} m are too small for this data")
        self._store, checksum = store, hashlib.sha256()
        self._stored: list[_Stored] = []
        self._classes, counts = len(spec.classes), []
        for scene in (scene for scene in scenes if len(scene.xyz)):
            with naming(scene.name):
                points, _ = finite_points(spec.features, scene.xyz, scene.attributes)
                features = compute_features(spec.features, points).numpy()
            labels = spec.classes.indices(scene.codes).astype(np.int32)
            blank = (labels < 0) & np.isin(scene.codes, _BLANK_CODES)
            for array in (points.numpy(), labels, blank):
                checksum.update(array.data)
            order = np.argsort(scene.xyz[:, 0], kind="stable")
            xyz, features, labels = Sample(scene.xyz, features, labels).take(order)
            counts.append(self._count(labels))
            arrays = np.ascontiguousarray(xyz.T), features, labels, _by_class(labels)
            more = _crowding(xyz, spec.voxel_size), blank[order]
            self._stored.append(_Stored(*map(store.add, (*arrays, *more))))
        self._arrays = store.mapped()
        self.samples = [
            Sample(self._arrays[n.xyz].T, self._arrays[n.features], self._arrays[n.labels])
            for n in self._stored
        ]
        self._counts = np.array(counts)
        self.class_counts = self._counts.sum(axis=0)[1:]
        self.points = int(self._counts.sum())
        self.digest = checksum.hexdigest()
        if not self.class_counts.any():
            raise InputError(f"no point has a code of the classes {spec.classes}")

    def pick(self, rng: Generator, evenly: bool) -> tuple[int, Array]:
        """A scene and a labelled point in it; ``evenly`` gives every class the same chance."""
        chances = np.sign(self.class_counts) if evenly else self.class_counts
        return self.pick_of(int(rng.choice(len(chances), p=chances / chances.sum())), rng)

    def pick_of(self, label: int, rng: Generator) -> tuple[int, Array]:
        ends = self._counts[:, 1 + label].cumsum()
        scene = int(np.searchsorted(ends, rng.integers(ends[-1]), side="right"))
        place = rng.integers(*self._counts[scene].cumsum()[label : label + 2])
        return scene, self.samples[scene].xyz[self._arrays[self._stored[scene].by_class][place]]

    def blank(self, scene: int) -> Array:
        """A mask of the points to which the data gives no label at all."""
        return self._arrays[self._stored[scene].blank]

    def relabel(self, scene: int, labels: Array) -> None:
        self._store.write(self._stored[scene].labels, 0, labels)
        self._store.write(self._stored[scene].by_class, 0, _by_class(labels))
        self._counts[scene] = self._count(labels)
        self.class_counts = self._counts.sum(axis=0)[1:]

    def _count(self, labels: Array) -> Array:
        """The points with no label, and then those of each class."""
        return np.bincount(labels + 1, minlength=self._classes + 1)

    def square(self, scene: int, centre: Array, width: float) -> Sample:
        """The points within a square ``width`` metres wide, in float32 from its ``centre``."""
        return self.take(scene, self.rows(scene, centre, width), centre)

    def crowding(self, scene: int, rows: Array) -> Array:
        """How many points share the voxel of each of ``rows``."""
        return self._arrays[self._stored[scene].crowding].take(rows).astype(np.float32)

    def take(self, scene: int, rows: Array, centre: Array) -> Sample:
        xyz, features, labels = self.samples[scene]
        local = np.stack([xyz[:, a].take(rows) - centre[a] for a in range(3)], 1, dtype=np.float32)
        return Sample(local, features.take(rows, axis=0), labels.take(rows))

    def hold_out(self) -> list[Sample]:
        """Take the labels of some blocks out of training, and return the blocks to validate on.

        Each comes with unlabelled points around it. A class that is gathered in one place gets
        smaller blocks, and only one of a few points gets none.
        """
        rng, width = np.random.default_rng(0), _BLOCK * self.spacing
        total, blocks = self.class_counts, list[Sample]()
        held = np.zeros_like(total)

        def try_block(scene: int, point: Array, width: float) -> None:
            centre = np.append((np.floor(point[:2] / width) + 0.5) * width, point[2])
            rows, labels = self.rows(scene, centre, width), self.samples[scene].labels
            counts = self._count(labels[rows])[1:]
            if not counts.any() or (held + counts > _MOST_OF_A_CLASS * total).any():
                return
            outer = width + 2 * _BLOCK_MARGIN * self.spacing
            blocks.append(self.square(scene, centre, outer))
            blocks[-1].labels[~np.isin(self.rows(scene, centre, outer), rows)] = UNLABELLED
            strip = labels[rows[0] : rows[-1] + 1].copy()
            strip[rows - rows[0]] = UNLABELLED
            self._store.write(self._stored[scene].labels, int(rows[0]), strip)
            held[:] += counts

        for label in (label for label in total.argsort().tolist() if total[label]):
            enough = len(blocks) + max(1, _MOST_BLOCKS // len(total))
            for halvings in np.repeat(range(_HALVINGS), _TRIES):
                if held[label] >= _LEAST_OF_A_CLASS * total[label] or len(blocks) >= enough:
                    break
                try_block(*self.pick_of(label, rng), width / 2**halvings)
        for _ in range(4 * _MOST_BLOCKS):
            if len(blocks) >= _MOST_BLOCKS or held.sum() >= _HELD_OUT_SHARE * total.sum():
                break
            try_block(*self.pick(rng, evenly=True), width)
        self.class_counts = total - held
        return blocks

    def rows(self, scene: int, centre: Array, width: float) -> Array:
        xyz = self.samples[scene].xyz
        start, end = np.searchsorted(xyz[:, 0], centre[0] + width / 2 * np.array([-1, 1]))
        return start + np.flatnonzero(np.abs(xyz[start:end, 1] - centre[1]) <= width / 2)


def _by_class(labels: Array) -> Array:
    return np.argsort(labels, kind="stable").astype(np.min_scalar_type(len(labels)))


def _crowding(xyz: Array, voxel_size: float) -> Array:
    cells = cells_of(torch.from_numpy(xyz), voxel_size)
    cells -= least_corner(cells, voxel_size)[0]
    _, inverse = voxelize(cells.double(), torch.zeros(len(cells), 1), 1.0, reduce="first")
    return inverse.bincount()[inverse].clamp_max(2**16 - 1).numpy().astype(np.uint16)
