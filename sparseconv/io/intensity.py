"""The scales on which scanners give the strength of an echo."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .errors import InputError


class IntensityScale(NamedTuple):
    """The default is the usual one: 0 for no echo, and twice the value for twice the strength."""

    zero: int = 0
    """The value for no echo."""
    decibels: bool = False

    def linear(self, values: NDArray[Any]) -> NDArray[Any]:
        """``values`` on the usual scale."""
        if self.decibels:
            with np.errstate(over="ignore"):
                return 10 ** (values.astype(np.float64) / 10)
        return values.astype(np.float64) - self.zero if self.zero else values


LINEAR = IntensityScale()
DECIBELS = IntensityScale(decibels=True)
SIGNED_12_BITS = IntensityScale(zero=-2048)
"""That of Leica's PTS."""
SCALES = {
    "linear": LINEAR,
    "db": DECIBELS,
    "signed8": IntensityScale(zero=-128),
    "signed12": SIGNED_12_BITS,
    "signed16": IntensityScale(zero=-32768),
}


def scale_named(name: str) -> IntensityScale:
    if name not in SCALES:
        raise InputError(f"intensity must be one of {', '.join(SCALES)}, got {name!r}")
    return SCALES[name]


def says_decibels(text: str) -> bool:
    """Whether a field's name, unit or description has the word."""
    return bool(re.search(r"(?<![a-z])(db|decibels?)(?![a-z])", text, re.I))
