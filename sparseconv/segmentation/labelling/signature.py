"""Telling the labels that were predicted here from the truth, and our confidence from others'.

Few formats have a header to say so in, and a header does not survive cropping or conversion. So
the last seven bits of each float32 confidence, which are worth less than 0.00001, say which field
it belongs to and which label it was given for. A label that is corrected later no longer matches.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from sparseconv.datasets._files import DEFAULT_LABEL_FIELD
from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError
from sparseconv.io.fields import find_field

CONFIDENCE = "confidence"
_FIELD_BITS, _LABEL_BITS = 0x70, 0x0F
_LABEL_MODULUS = 13  # codes 16 or 64 apart are common, and must not share their bits
_FEWEST_DISTINCT = 8  # or another program's few round values could match by chance


def signed(confidence: Array, labels: Array, field: str) -> Array:
    """``confidence`` with the signature of ``labels`` in ``field``. A 0 stays 0."""
    below_one = np.minimum(confidence, np.nextafter(np.float32(1), np.float32(0)), dtype=np.float32)
    bits = below_one.view(np.int32) & ~(_FIELD_BITS | _LABEL_BITS)
    bits |= _field_bits(field) | (labels % _LABEL_MODULUS).astype(np.int32)
    return np.where(confidence > 0, bits.view(np.float32), np.float32(0))


def signed_rows(confidence: Array, field: str) -> Array | None:
    """A mask of the points that a model labelled in ``field``; None for another confidence."""
    if confidence.ndim != 1 or confidence.dtype.kind != "f" or (np.abs(confidence) > 1).any():
        return None
    rows = confidence > 0
    bits = confidence[rows].astype(np.float32).view(np.int32)
    return rows if ((bits & _FIELD_BITS) == _field_bits(field)).all() else None


def is_conclusive(confidence: Array) -> bool:
    """Whether so many values cannot all have the same signature by chance."""
    return len(np.unique(confidence[confidence > 0][:10_000])) >= _FEWEST_DISTINCT


def confidence_fields(fields: Collection[str]) -> tuple[list[str], str]:
    """Those of ``fields`` that could hold a confidence of ours, and the first free name."""
    taken = []
    for name in _confidence_names():
        if (found := find_field(fields, name)) is None:
            break
        taken.append(found)
    return taken, name


def find_confidence(attributes: Mapping[str, Array], field: str) -> Array:
    """The confidence that was written with the labels in ``field``, or else the first there is."""
    candidates = [attributes[name] for name in confidence_fields(attributes)[0]]
    if not candidates:
        raise InputError(f"there is no field {CONFIDENCE!r}; `sparseconv segment` writes one")
    own = (values for values in reversed(candidates) if signed_rows(values, field) is not None)
    values = next(own, candidates[0])
    if values.ndim != 1 or values.dtype.kind not in "iuf" or (values > 1).any():
        raise InputError(f"the field {CONFIDENCE!r} does not hold a number from 0 to 1 a point")
    return values


def count_corrections(attributes: Mapping[str, Array], field: str, labels: Array) -> int | None:
    """How many of ``labels`` differ from what was predicted for ``field``; None if nothing was."""
    for name in confidence_fields(attributes)[0]:
        confidence = attributes[name]
        if (rows := signed_rows(confidence, field)) is not None and is_conclusive(confidence):
            rows &= labels >= 0
            bits = confidence[rows].astype(np.float32).view(np.int32)
            return int(np.count_nonzero(bits & _LABEL_BITS != labels[rows] % _LABEL_MODULUS))
    return None


def _confidence_names() -> Iterator[str]:
    yield CONFIDENCE
    yield from (f"{CONFIDENCE}_{number}" for number in itertools.count(2))


def _field_bits(field: str) -> int:
    """The fields that usually hold the truth share theirs with no other."""
    for number, usual in enumerate([DEFAULT_LABEL_FIELD, "label"], 1):
        if find_field([field], usual):
            return number << 4
    plain = field.lower().removeprefix("scalar_")
    return 3 + zlib.crc32(plain.encode(errors="replace")) % 5 << 4
