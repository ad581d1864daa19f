"""Points that a scan marks as noise or withholds, which the network must not see."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np

from sparseconv.datasets import Classes
from sparseconv.datasets._files import DEFAULT_LABEL_FIELD, as_codes, withheld
from sparseconv.datasets._scene import UNLABELLED
from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError
from sparseconv.io.fields import find_field

NOISE_CODES = (7, 18)
FIELDS = (DEFAULT_LABEL_FIELD, "withheld")


def noise_codes(classes: Classes, label_field: str, fields: Collection[str]) -> set[int]:
    """The codes that mean noise in the classification of a scan with these ``fields``.

    Some datasets give 7 or 18 to a class. That is taken to be so where the model has such a class,
    unless the scan keeps the model's labels in a field of their own.
    """
    labels = find_field(fields, label_field)
    if labels is not None and labels != find_field(fields, DEFAULT_LABEL_FIELD):
        return set(NOISE_CODES)
    return set(NOISE_CODES).difference(*classes.values())


def codes_in(attributes: Mapping[str, Array], count: int, *fields: str | None) -> Array:
    """The codes [N] in the first of ``fields`` that has any, and otherwise -1."""
    for field in fields:
        if field is not None and field in attributes:
            with suppress(InputError):
                return as_codes(attributes[field], field)
    return np.broadcast_to(np.int64(UNLABELLED), count)


def marked(attributes: Mapping[str, Array], count: int, codes: Collection[int]) -> Array:
    """A mask [N] of the points that are withheld, or whose classification is one of ``codes``."""
    classification = codes_in(attributes, count, find_field(attributes, DEFAULT_LABEL_FIELD))
    mask = withheld(attributes, count)
    for code in codes:
        mask |= classification == code
    return mask
