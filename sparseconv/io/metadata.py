"""What a file says about its points, in a form that any other format can carry.

Formats without fields for a coordinate system or units state them in comments. This module reads
such comments, ours and those of other programs, and words ours.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .class_names import REMARK, ClassNames
from .crs import map_system, units_of
from .errors import DegreesError, UnclearUnitsError
from .intensity import DECIBELS, IntensityScale
from .lengths import DEGREE, UNIT, metres_in, symbol_of, unit_of_column

# Other readers of PLY and PCD refuse a comment of 1,024 bytes.
_LONGEST_COMMENT = 1000

_SYSTEM = re.compile(
    r"(?:crs|srs|wkt|proj4?|projection|coordinate (?:reference )?system)\b[\s:=,;]*(.+)", re.I
)
_DEFINITION = re.compile(r"[A-Z_]+ ?\[.*\]|\+proj=.*|\w+:\w+(\+\w+(:\w+)?)?|urn:\S+", re.I)
_EPSG = re.compile(r"\bEPSG(?: code)?[\s:=]*(\d{4,5}(?:\+\d{4,5})?)\b", re.I)
_HORIZONTAL, _VERTICAL = "horizontal|xy|x/y|plan", "vertical|z|heights?|elevations?"
_LENGTHS = "linear|lengths?|distances?|coordinates?|coords?|xyz|positions?|points|values|map"
_FILLERS = "all|the|project|file|data|model|survey|are|is|given|of|measure(?:ment)?s?|and"
_WORD = rf"(?:units?|einheit(?:en)?|unités?|{_HORIZONTAL}|{_VERTICAL}|{_LENGTHS}|{_FILLERS})"
# A clause of those words alone, and then a unit: "Units: ft", but not "Angle units: degrees".
_STATEMENT = re.compile(
    rf"(?:^|[,;.(|\t]|\s-)\s*(?P<words>(?:{_WORD}[\s_]+){{0,6}}{_WORD})[\s:=,;\"(\[]+(?:in\s+)?"
    rf"(?P<unit>{UNIT})(?=\s*(?:$|[,;.()\]|\t\"-])|\s+(?:above|and)\b)"
)
_TRAILING = re.compile(rf"(?:[(\[]\s*(?:in )?|\bin )({UNIT})[\s)\].,;\"]*$")
_ESCAPE = re.compile(r"\\(x[89a-f][0-9a-f]|u(?!00|d[89a-f])[0-9a-f]{4}|U000[0-9a-f]{5})")
_INTENSITY = re.compile(r"intensity (?:in dB|from (-\d{1,9}))")


@dataclass(frozen=True)
class Metadata:
    system: str = ""
    """The coordinate system, as WKT or an authority's code."""
    horizontal: tuple[float, ...] = ()
    """The size in metres of each unit that the file states for x or y, beside its ``system``."""
    vertical: tuple[float, ...] = ()
    intensity: IntensityScale | None = None
    remarks: tuple[str, ...] = ()

    def metres_per_unit(self) -> tuple[float, float] | None:
        """Horizontal and vertical. Heights with no unit of their own share the horizontal one."""
        horizontal, vertical = _agreed_unit(self.horizontal), _agreed_unit(self.vertical)
        if horizontal == DEGREE:
            raise DegreesError("as the header says")
        if self.system:
            implied = units_of(map_system(self.system))
            horizontal = _refined(horizontal, implied[0])
            vertical = _refined(vertical, implied[1] or (horizontal if vertical else None))
        if horizontal:
            return horizontal, vertical or horizontal
        if vertical not in (None, 1):
            raise UnclearUnitsError("gives a unit for the heights, but none for x and y", vertical)
        return None

    def declarations(self) -> list[str]:
        """Comments that ``from_comments`` reads back as all but the remarks."""
        parts = _in_parts(_escaped(self.system))
        lines = [f"{'crs' if len(parts) == 1 else 'crs_part'} {part}" for part in parts]
        horizontal, vertical = (
            list(dict.fromkeys(filter(None, map(symbol_of, sizes))))
            for sizes in (self.horizontal, self.vertical)
        )
        if horizontal == vertical:
            lines += [f"units {symbol}" for symbol in horizontal]
        else:
            lines += [f"horizontal units {symbol}" for symbol in horizontal]
            lines += [f"vertical units {symbol}" for symbol in vertical]
        if self.intensity and self.intensity.decibels:
            lines.append("intensity in dB")
        elif self.intensity and self.intensity.zero:
            lines.append(f"intensity from {self.intensity.zero}")
        return lines

    def comments(self) -> list[str]:
        return [*self.declarations(), *(" ".join(text.splitlines()) for text in self.remarks)]

    def header_comments(self) -> list[str]:
        """The same for the header of a binary file, in which other readers take only ASCII."""
        parts = (part for text in self.remarks for part in _in_parts(_escaped(text)))
        return [*self.declarations(), *parts]


def from_comments(comments: Iterable[str], axes: Sequence[Iterable[str]] = ()) -> Metadata:
    """``comments`` come without their signs. ``axes`` has the names and units of x, y and z."""
    parts: list[str] = []
    remarks: list[str] = []
    system, intensity = "", None
    stated: dict[str, list[float]] = {"both": [], "horizontal": [], "vertical": []}
    for comment in comments:
        text = comment.strip()
        if text.startswith("crs_part "):
            parts.append(comment.lstrip().removeprefix("crs_part "))
        elif text.startswith("crs "):
            parts = [text.removeprefix("crs ")]
        elif found := _INTENSITY.fullmatch(text):
            intensity = IntensityScale(int(found[1])) if found[1] else DECIBELS
        elif text.startswith("column ") or REMARK.fullmatch(text):  # not about the coordinates
            remarks.append(_unescaped(text))
        elif text:
            system = system or _system_in(text)
            for direction, size in _units_in(text):
                stated[direction].append(size)
            if not re.fullmatch(rf"(horizontal |vertical )?units ({UNIT})", text):
                remarks.append(_unescaped(text))
    own = [[unit for word in words if (unit := _unit_in(word))] for words in axes] or [[]] * 3
    horizontal = [*own[0], *own[1], *(stated["horizontal"] or stated["both"])]
    vertical = [*own[2], *stated["vertical"]] or stated["both"]
    vertical = [size for size in vertical if size != DEGREE]
    system = _unescaped("".join(parts)) or system
    return Metadata(system, tuple(horizontal), tuple(vertical), intensity, tuple(remarks))


def with_names(comments: Iterable[str], names: ClassNames, prefix: str = "") -> list[str]:
    """A header's ``comments``, each behind ``prefix``, with ``names`` for any earlier ones."""
    kept = [c for c in comments if not names.outdates(_unescaped(c.removeprefix(prefix)))]
    return kept + [prefix + c for c in Metadata(remarks=tuple(names.remarks())).header_comments()]


def _in_parts(text: str) -> list[str]:
    return [text[i : i + _LONGEST_COMMENT] for i in range(0, len(text), _LONGEST_COMMENT)]


def _escaped(text: str) -> str:
    return " ".join(text.split()).encode("ascii", "backslashreplace").decode()


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), text)


def _unit_in(word: str) -> float | None:
    return metres_in(word[:80]) or unit_of_column(word)


def _system_in(text: str) -> str:
    if (found := _SYSTEM.match(text)) and _DEFINITION.fullmatch(definition := found[1].strip('"')):
        return definition
    # "Reprojected from EPSG:4326" does not say what the points are in now.
    codes = set(_EPSG.findall(text))
    return f"EPSG:{codes.pop()}" if len(codes) == 1 and not _is_history(text) else ""


def _is_history(text: str) -> bool:
    return bool(re.search(r"\b(from|was|were|original|source)\b", text, re.I))


def _units_in(text: str) -> list[tuple[str, float]]:
    """Each unit that a comment states for the coordinates, with the direction that it holds for."""
    text, units = text[:_LONGEST_COMMENT].lower(), []
    for found in _STATEMENT.finditer(text):
        words = found["words"].replace("_", " ")
        level, upright = (re.search(rf"\b({w})\b", words) for w in (_HORIZONTAL, _VERTICAL))
        direction = "both" if bool(level) == bool(upright) else "vertical"
        if size := metres_in(found["unit"]):
            units.append(("horizontal" if level and not upright else direction, size))
    # A title such as "Site 4 coordinates (ft)".
    if not units and (last := _TRAILING.search(text)) and not _is_history(text):
        subject = re.search(
            r"\b(coordinates|points|survey|xyz|scan|cloud)\W*$", text[: last.start()]
        )
        if subject and (size := metres_in(last[1])):
            units.append(("both", size))
    return units


def _alike(a: float, b: float) -> bool:
    """The two kinds of feet are alike: people write "ft" for both."""
    return math.isclose(a, b, rel_tol=1e-4)


def _agreed_unit(sizes: Sequence[float]) -> float | None:
    if not all(_alike(size, sizes[0]) for size in sizes):
        names = " and ".join(sorted({symbol_of(size) or f"{size:g} m" for size in sizes}))
        raise UnclearUnitsError(f"gives both {names} as the unit")
    return max(sizes, default=None)


def _refined(stated: float | None, implied: float | None) -> float | None:
    """A stated unit overrides a coordinate system's, which knows better which foot is meant."""
    return implied if stated is None or (implied and _alike(stated, implied)) else stated
