"""The fields that `segment` writes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sparseconv.datasets._files import DEFAULT_LABEL_FIELD
from sparseconv.datasets._scene import UNLABELLED
from sparseconv.io.class_names import ClassNames
from sparseconv.io.cloud import Array, finite_rows
from sparseconv.io.errors import InputError
from sparseconv.io.fields import find_field, label_type
from sparseconv.io.scans import Piece, Scan
from sparseconv.segmentation.model import noise
from sparseconv.segmentation.model.file import ModelSpec

from .segmenter import as_labels, kept_and_noise
from .settings import Settings
from .signature import CONFIDENCE, confidence_fields, is_conclusive, signed, signed_rows

_LAS_UNCLASSIFIED = (1, 0)


class PointStates(NamedTuple):
    """Masks of a piece's points."""

    used: Array | None
    """Those that go through the network; None for all."""
    kept: Array | None
    """Those that keep the label they came with; None for none."""


class OutputFields:
    """Chooses the fields to write and their types, from a first pass, and fills them in."""

    def __init__(self, spec: ModelSpec, scan: Scan, settings: Settings) -> None:
        self._spec, self._head, self._settings = spec, scan.head, settings
        present = scan.head.attributes
        self._label = settings.label_field or spec.label_field
        # Another name that the user chose never replaces a similar one.
        if settings.label_field in (None, DEFAULT_LABEL_FIELD):
            self._label = find_field(present, self._label) or self._label
        # Where points that keep their label take it from. A model's own field has other codes.
        classification = settings.label_field and find_field(present, DEFAULT_LABEL_FIELD)
        self._earlier = classification, self._label
        self._keep, _ = kept_and_noise(spec, present, settings.keep)
        self._codes = {group[0] for group in spec.classes.values()}
        usual = _LAS_UNCLASSIFIED if find_field([self._label], DEFAULT_LABEL_FIELD) else ()
        unused = (code for code in usual if spec.classes.indices(np.array(code)) < 0)
        self._unsure = next(unused, UNLABELLED)
        if settings.min_confidence:
            self._codes.add(self._unsure)
        taken, self._confidence = confidence_fields(present)
        # For each field that may be an earlier confidence of these labels, whether that is proven.
        self._own = dict.fromkeys(taken, False)
        self.read = [*taken, *[self._label] * (self._label in present)]
        self._type = self._label_type()

    @property
    def class_names(self) -> ClassNames:
        return ClassNames(self._label, self._spec.classes)

    def survey(self, piece: Piece, used: Array | None) -> PointStates:
        count = len(piece.xyz)
        for name in list(self._own):
            if signed_rows(values := piece.attributes[name], self._label) is None:
                del self._own[name]
            else:
                self._own[name] = self._own[name] or is_conclusive(values)
        kept = noise.marked(piece.attributes, count, self._keep)
        if used is not None and not (finite := finite_rows(piece.xyz)).all():
            kept &= finite
            self._codes.add(UNLABELLED)
        if not kept.any():
            return PointStates(used, None)
        earlier = noise.codes_in(piece.attributes, count, *self._earlier)
        self._codes.update(np.unique(earlier[kept]).tolist())
        return PointStates(used, kept)

    def settle(self) -> None:
        """Call this once every piece has been surveyed."""
        self._type = self._label_type()
        self._confidence = next((name for name, own in self._own.items() if own), self._confidence)

    def fill(
        self, attributes: Mapping[str, Array], results: Array, states: PointStates
    ) -> dict[str, Array]:
        labels, values = as_labels(self._spec.classes, results, states.used)
        if least := self._settings.min_confidence:
            labels[(values[:, 0] > 0) & (values[:, 0] < least)] = self._unsure
        if (kept := states.kept) is not None:
            labels[kept] = noise.codes_in(attributes, len(labels), *self._earlier)[kept]
            values[kept] = 0
        changed = {self._label: labels.astype(self._type)}
        changed[self._confidence] = signed(values[:, 0], labels, self._label)
        if self._settings.probabilities:
            changed |= zip(self._probability_fields(), values[:, 1:].T, strict=True)
        return changed

    def _probability_fields(self) -> list[str]:
        """Named after codes, which every format can spell, and never after another's field."""
        suffix = self._confidence.lower().partition(CONFIDENCE)[2]
        reused = self._own.get(self._confidence)
        while True:
            names = [f"probability_{codes[0]}{suffix}" for codes in self._spec.classes.values()]
            if reused or not self._head.attributes.keys() & set(names):
                return names
            suffix += "_new"

    def _label_type(self) -> np.dtype[Any]:
        label_type(self._head, self._label, [0])  # refusals that are not about the codes
        try:
            dtype = label_type(self._head, self._label, sorted(self._codes))
        except InputError as error:
            raise InputError(f"{error}; name a new field with --label-field") from error
        return np.dtype(np.int32) if dtype.kind == "u" and min(self._codes) < 0 else dtype
