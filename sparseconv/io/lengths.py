"""Units of length, as headers spell them."""

from __future__ import annotations

import math
import re
import unicodedata

FOOT, US_FOOT = 0.3048, 1200 / 3937
DEGREE = math.inf
"""Stands for an angle where a length is expected."""

_METRE = r"met(?:re|er)s?|m[eè]tres?|metros?"
_FEET = r"(?:ft|feet|foot)"
_GAP = r"[ ._-]*"
# The usual symbol, the size in metres, and every spelling. Longer spellings come first.
_UNITS = (
    (
        "us-ft",
        US_FOOT,
        rf"u\.?s{_GAP}(?:survey{_GAP})?{_FEET}|survey{_GAP}{_FEET}|sft|usf"
        rf"|{_FEET}{_GAP}(?:us(?:{_GAP}survey)?|\(us(?: survey)?\))",
    ),
    ("ft", FOOT, rf"(?:(?:international|intl?|i){_GAP})?{_FEET}|fu(?:ss|ß)|pieds?"),
    ("mm", 0.001, rf"milli(?:{_METRE})|mm"),
    ("cm", 0.01, rf"[cz]enti(?:{_METRE})|cm"),
    ("dm", 0.1, rf"de[cz]i(?:{_METRE})|dm"),
    ("km", 1000.0, rf"kilo(?:{_METRE})|km"),
    ("um", 1e-6, rf"micro(?:{_METRE})|microns?|[uµμ]m"),
    ("m", 1.0, rf"{_METRE}|m"),
    ("in", 0.0254, r"inch(?:es)?|in"),
    ("yd", 0.9144, r"yards?|yd"),
    ("degrees", DEGREE, r"(?:decimal )?deg(?:rees?)?|°"),
)
UNIT = "|".join(spellings for _, _, spellings in _UNITS)
"""A pattern for any of them, in lower case."""
# A name that ends in "_in" is rarely in inches.
UNIT_SUFFIX = rf"(?:\s+in\s+|[\s_/]+(?!in$))(?:{UNIT})$"


def metres_in(unit: str) -> float | None:
    """The size of ``ft``, ``[mm]`` or ``US survey feet``; None for any other word."""
    word = unit.strip().lower()
    if word[:1] + word[-1:] in ("()", "[]"):
        word = word[1:-1].strip()
    return next((size for _, size, names in _UNITS if re.fullmatch(names, word)), None)


def unit_of_column(name: str) -> float | None:
    """The size of the unit in a name such as ``X (ft)``, ``Height [m NAP]`` or ``z_mm``."""
    name = unicodedata.normalize("NFKC", name[:80]).lower()
    if brackets := re.search(r"[(\[](.*)[)\]]$", name):
        found = re.search(rf"(?<!\w)(?!in\s)({UNIT})(?!\w)", brackets[1])
    else:
        suffix = re.search(UNIT_SUFFIX, name)
        found = suffix and re.search(rf"(?<![^\W_])({UNIT})$", suffix[0])
    return metres_in(found[1]) if found else None


def symbol_of(metres: float) -> str | None:
    return next((name for name, size, _ in _UNITS if math.isclose(size, metres)), None)
