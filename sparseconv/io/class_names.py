"""The names of label codes, as remarks in a file: ``class 3+4+5 of classification: vegetation``."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

REMARK = re.compile(r"class (\d{1,10}(?:\+\d{1,10})*) of (.+?): (.+)")


class ClassNames(NamedTuple):
    """The codes that each name stands for in one ``field``."""

    field: str
    codes: Mapping[str, Sequence[int]]

    def remarks(self) -> list[str]:
        groups = {name: "+".join(map(str, codes)) for name, codes in self.codes.items()}
        return [f"class {group} of {self.field}: {name}" for name, group in groups.items()]

    def outdates(self, remark: str) -> bool:
        """Whether ``remark`` names a code of the same field."""
        found = REMARK.fullmatch(remark.strip())
        return found is not None and _same_field(found[2], self.field)


def names_in(remarks: Iterable[str], field: str) -> dict[str, tuple[int, ...]]:
    matches = filter(None, map(REMARK.fullmatch, remarks))
    return {m[3]: tuple(map(int, m[1].split("+"))) for m in matches if _same_field(m[2], field)}


def _same_field(a: str, b: str) -> bool:
    """PLY and PCD spell a space as an underscore."""
    return a.replace(" ", "_") == b.replace(" ", "_")
