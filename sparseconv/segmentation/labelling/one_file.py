"""Writing a model's labels into a copy of one scan."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from tqdm import tqdm

from sparseconv.datasets._files import DEFAULT_LABEL_FIELD, as_codes, withheld
from sparseconv.datasets._scene import UNLABELLED
from sparseconv.io.cloud import Array
from sparseconv.io.columns import Hints
from sparseconv.io.errors import InputError, naming
from sparseconv.io.fields import find_field
from sparseconv.io.prefetch import prefetch
from sparseconv.io.scans import Piece, Scan, open_scan
from sparseconv.io.units import metres_per_unit, scaled
from sparseconv.segmentation.model.features import Feature, blank_features, finite_points
from sparseconv.segmentation.storage import ArrayStore

from .segmenter import DEFAULT_MEMORY, Segmenter, as_labels
from .tiled_scan import BinnedPiece, TiledScan

logger = logging.getLogger(__name__)

NOISE_CODES = (7, 18)
CONFIDENCE = "confidence"
# Training thins its crops to as little as a quarter.
_DENSITY_FACTOR = 4
_FEWEST_POINTS_TO_JUDGE = 1000
# Shares of the memory: for points that wait for their tile, and for the tile itself.
_WAITING, _WORKING = 0.15, 0.7
# A piece is handled in several forms at once. Sixteen LAZ chunks keep as many cores busy.
_PIECE_BYTES, _MOST_PIECE_POINTS = 800, 800_000
_BAR = {"unit": "", "unit_scale": True, "delay": 1, "leave": False, "disable": None}


@dataclass(frozen=True)
class Settings:
    label_field: str = DEFAULT_LABEL_FIELD
    keep: Collection[int] = NOISE_CODES
    units: str | None = None
    hints: Hints = field(default_factory=Hints)
    memory: float = DEFAULT_MEMORY

    def __post_init__(self) -> None:
        if not self.label_field.strip():
            raise InputError(f"the label field needs a name, got {self.label_field!r}")
        if find_field([self.label_field], CONFIDENCE):
            raise InputError(
                f"the label field cannot be {CONFIDENCE!r}, which is written beside it"
            )
        if not 0 < self.memory < math.inf:
            raise InputError(f"the memory must be a positive number of GB, got {self.memory}")

    def open(self, path: Path) -> Scan:
        points = min(max(int(self.memory * 1e9 / _PIECE_BYTES), 1000), _MOST_PIECE_POINTS)
        return open_scan(path, self.hints, points)


def read_points(
    segmenter: Segmenter, scan: Scan, units: str | None, name: str | None
) -> Iterator[tuple[Piece, Tensor, Array | None]]:
    """Each piece, with what ``finite_points`` makes of it. A ``name`` asks for notices."""
    factors = metres_per_unit(scan.head, units, name)
    features, device = segmenter._spec.features, segmenter.device
    needed = [name for feature in features for name in feature.kind.attributes]
    for piece in prefetch(scan.pieces([*needed, DEFAULT_LABEL_FIELD, "withheld"])):
        yield piece, *finite_points(features, scaled(piece.xyz, factors), piece.attributes, device)


def label_file(
    segmenter: Segmenter,
    source: Path,
    target: Path,
    settings: Settings,
    context: Iterable[Tensor] = (),
) -> int:
    """Copy ``source`` to ``target`` with labels and confidence; returns the number of points.

    Withheld points, and those whose classification is to be kept, get that classification as their
    label, and points that are not finite get -1. Their confidence is 0.
    """
    scan, name, memory = settings.open(source), settings.label_field, settings.memory * 1e9
    if name == DEFAULT_LABEL_FIELD:  # a name that the user chose never replaces a similar one
        name = find_field(scan.head.attributes, name) or name
    codes = {group[0] for group in segmenter.classes.values()}
    masks: list[Array | None] = []
    read = partial(read_points, segmenter, scan, settings.units)

    def prepared() -> Iterator[tuple[BinnedPiece | None, Array | None, Array]]:
        for piece, points, finite in prefetch(read(str(source))):
            _, kept = _kept(piece.attributes, len(piece.xyz), finite, settings.keep)
            yield tiled.prepare(points), finite, np.unique(kept)

    def relabel(index: int, attributes: Mapping[str, Array]) -> dict[str, Array]:
        indices, confidence = tiled.results(index)
        labels, confidence = as_labels(segmenter.classes, indices, confidence, masks[index])
        rows, kept = _kept(attributes, len(labels), masks[index], settings.keep)
        labels[rows], confidence[rows] = kept, 0
        return {name: labels.astype(dtype), CONFIDENCE: confidence}

    with closing(ArrayStore(target.parent, _WAITING * memory)) as store:
        tiled = TiledScan(segmenter._classifier, store)
        with naming(source):
            _label_type(scan, name, codes)
            for piece, finite, kept in prefetch(prepared()):
                tiled.add(piece)
                masks.append(finite)
                codes.update(kept.tolist(), () if finite is None else [UNLABELLED])
            del piece
            dtype = _label_type(scan, name, codes)
            _check_features(tiled, segmenter._spec.features, source)
            for points in context:
                tiled.add_context(tiled.prepare(points))
            with tqdm(desc=source.name, total=tiled.count, **_BAR) as bar:
                for count in tiled.label(segmenter._classifier.capacity(_WORKING * memory)):
                    bar.update(count)
        _check_density(tiled, segmenter._spec.density, source)
        target.parent.mkdir(parents=True, exist_ok=True)
        scan.copy(target, relabel)
    return scan.count


def _label_type(scan: Scan, name: str, codes: set[int]) -> np.dtype[Any]:
    source, current = scan.head._source, scan.head.attributes.get(name)
    source.label_type(name, [0], current)  # refusals that have nothing to do with the codes
    try:
        return source.label_type(name, sorted(codes), current)
    except InputError as error:
        raise InputError(f"{error}; name a new field with --label-field") from error


def _kept(
    attributes: Mapping[str, Array], count: int, finite: Array | None, keep: Collection[int]
) -> tuple[Array, Array]:
    """The rows that keep the classification they came with, and that; -1 where there is none."""
    codes = np.broadcast_to(np.int64(UNLABELLED), count)
    if name := find_field(attributes, DEFAULT_LABEL_FIELD):
        with suppress(InputError):
            codes = as_codes(attributes[name], name)
    kept = withheld(attributes, count)
    for code in keep:
        kept |= codes == code
    rows = np.flatnonzero(kept if finite is None else kept & finite)
    return rows, codes[rows]


def _check_features(scan: TiledScan, features: Sequence[Feature], source: Path) -> None:
    if scan.count >= _FEWEST_POINTS_TO_JUDGE:
        for feature in blank_features(features, scan.sample):
            logger.warning(
                "%s: the model takes the feature %r, but the scan has only 0 for %s; "
                "expect worse labels",
                source,
                feature.name,
                ", ".join(feature.kind.attributes),
            )


def _check_density(scan: TiledScan, trained: float, source: Path) -> None:
    if scan.count >= _FEWEST_POINTS_TO_JUDGE:
        density = scan.count / scan.area
        if not trained / _DENSITY_FACTOR <= density <= trained * _DENSITY_FACTOR:
            logger.warning(
                "%s: its density is %.1f points a square metre, and the training data's was %.1f; "
                "expect worse labels, and check the units",
                source,
                density,
                trained,
            )
