"""Comparing files that are already labelled with their truth, without a model."""

from __future__ import annotations

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sparseconv.datasets import Classes, Scene
from sparseconv.datasets._files import (
    DEFAULT_LABEL_FIELD,
    find_labels,
    pop_codes,
    read_labelled,
    withheld,
)
from sparseconv.datasets._scene import UNLABELLED
from sparseconv.io import PointCloud
from sparseconv.io.cloud import Array, finite_rows
from sparseconv.io.columns import Hints
from sparseconv.io.errors import InputError, naming
from sparseconv.io.fields import class_names, find_field
from sparseconv.io.formats import find
from sparseconv.segmentation.model.orientation import upright

from .evaluation import Comparison
from .truth import true_scenes

logger = logging.getLogger(__name__)

_SAME_PLACE = 0.02  # a copy in another format may be rounded to centimetres


def named_classes(cloud: PointCloud, field: str) -> Classes | None:
    """The classes that the cloud's file names for its labels, if it names a usable set."""
    try:
        return Classes(class_names(cloud, find_labels(cloud.attributes, field) or field))
    except InputError:
        return None


def labels_of(path: Path, cloud: PointCloud, field: str) -> Array:
    with naming(path):
        return pop_codes(dict(cloud.attributes), field)


def true_scene(path: Path, cloud: PointCloud, field: str) -> Scene:
    """All the cloud's points, as the file has them. Withheld ones have no label."""
    attributes = dict(cloud.attributes)
    with naming(path):
        codes = pop_codes(attributes, field)
    codes[withheld(attributes, len(cloud))] = UNLABELLED
    (name,) = cloud.attributes.keys() - attributes.keys()
    return Scene(str(path), cloud.xyz, attributes, codes, name)


def true_codes(path: Path, xyz: Array, truth: Scene) -> Array:
    """The codes that ``truth`` gives the finite points of ``xyz``, in any order."""
    own, rows = xyz[finite_rows(xyz)], np.flatnonzero(finite_rows(truth.xyz))
    if len(own) != len(rows):
        raise InputError(f"{truth.name} has {len(rows):,} points, and {path} has {len(own):,}")
    if not np.allclose(truth.xyz[rows], own, 0, _SAME_PLACE):
        rows[np.lexsort(own.T)] = rows[np.lexsort(truth.xyz[rows].T)]
        if not np.allclose(truth.xyz[rows], own, 0, _SAME_PLACE):
            raise InputError(f"{truth.name} does not have the points of {path}")
    return truth.codes[rows]


def pair_files(labelled: Sequence[Path], truth: Path | None) -> dict[Path, Path]:
    """Each file's truth: the file of its name below ``truth``, in any format, or else itself."""
    files = find(labelled)
    if truth is None:
        return {path: path for path in files}
    truths = find([truth])
    if len(files) == 1 and not truth.is_dir():
        return dict(zip(files, truths, strict=True))
    by_name: dict[Path | str, list[Path]] = defaultdict(list)
    for path, name in truths.items():
        for key in (name, name.with_suffix(""), name.stem):
            by_name[key].append(path)
    pairs, lacking = {}, []
    for path, name in files.items():
        matches = by_name[name] or by_name[name.with_suffix("")] or by_name[name.stem]
        if len(matches := list(dict.fromkeys(matches))) > 1:
            raise InputError(f"{matches[0]} and {matches[1]} could both be the truth for {path}")
        if matches:
            pairs[path] = matches[0]
        else:
            lacking.append(path)
    if not pairs:
        raise InputError(f"{truth} has no file with the name of {lacking[0]}")
    unused = sorted(truths.keys() - pairs.values())
    for paths, cause in ((lacking, "no truth"), (unused, "no labelled file")):
        if paths:
            more = f" and {len(paths) - 1} more" * (len(paths) > 1)
            logger.warning("%s%s: not scored, as %s has that name", paths[0], more, cause)
    return pairs


@dataclass(frozen=True)
class LabelledPairs:
    """Labelled files, each with the file that has its truth."""

    pairs: dict[Path, Path]
    field: str
    truth_field: str
    hints: Hints

    def named_classes(self) -> Classes | None:
        return named_classes(read_labelled(next(iter(self.pairs)), self.hints), self.field)

    def truths(self) -> Iterator[Scene]:
        for path in self.pairs.values():
            yield true_scene(path, read_labelled(path, self.hints), self.truth_field)

    def comparisons(
        self, truths: Iterable[Scene], classes: Classes, up: str, *, accept_predictions: bool
    ) -> Iterator[Comparison]:
        paths = list(self.pairs)
        for index, truth in true_scenes(truths, accept_predictions=accept_predictions):
            cloud = read_labelled(path := paths[index], self.hints)
            own = true_scene(path, cloud, self.field)
            if os.path.samefile(path, truth.name) and own.label_field == truth.label_field:
                raise InputError(f"{path}: its {own.label_field!r} would be compared with itself")
            rows, codes = finite_rows(cloud.xyz), true_codes(path, cloud.xyz, truth)
            labels = labels_of(path, cloud, self.field)[rows]
            xyz = upright(cloud.xyz[rows], up)
            yield Comparison(str(path), xyz, classes.indices(codes), classes.indices(labels))


def is_classification(field: str) -> bool:
    return find_field([field], DEFAULT_LABEL_FIELD) is not None
