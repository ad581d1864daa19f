"""Scores by class, from a confusion matrix."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sparseconv.datasets import Classes
from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError


class Scores:
    """In per cent, for the classes that occur in the truth. ``matrix`` is from ``count_pairs``."""

    def __init__(self, matrix: Array, names: Iterable[str]) -> None:
        self.matrix, self.names = matrix, list(names)
        if not matrix.any():
            listed = ", ".join(self.names)
            raise InputError(f"no point has a code of the classes {listed}: nothing to score")
        hits, truth, predicted = np.diag(matrix), matrix.sum(axis=1), matrix.sum(axis=0)[:-1]
        present = {name: i for i, name in enumerate(self.names) if truth[i]}

        def shares(totals: Array) -> dict[str, float]:
            return {name: float(100 * hits[i] / max(totals[i], 1)) for name, i in present.items()}

        self.iou = shares(truth + predicted - hits)
        self.precision, self.recall = shares(predicted), shares(truth)
        self.points = {name: int(truth[i]) for name, i in present.items()}
        self.miou = sum(self.iou.values()) / len(self.iou)
        self.accuracy = float(100 * hits.sum() / truth.sum())

    def to_json(self) -> dict[str, Any]:
        keys = ("miou", "accuracy", "iou", "precision", "recall", "points")
        confusion = {"classes": self.names, "counts": self.matrix.tolist()}
        return {key: getattr(self, key) for key in keys} | {"confusion": confusion}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Scores:
        return cls(np.array(value["confusion"]["counts"]), value["confusion"]["classes"])


def confusion(truth: Array, predicted: Array, classes: Classes) -> Array:
    """``count_pairs`` from codes."""
    return count_pairs(classes.indices(truth), classes.indices(predicted), len(classes))


def count_pairs(truth: Array, predicted: Array, size: int) -> Array:
    """Counts [true class, predicted class] from indices, leaving out truth that is -1.

    A last column counts the points that were given none of the classes.
    """
    pairs = (truth.astype(np.int64) * (size + 1) + predicted % (size + 1))[truth >= 0]
    return np.bincount(pairs, minlength=size * (size + 1)).reshape(size, size + 1)
