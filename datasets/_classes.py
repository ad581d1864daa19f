"""The classes that a model tells apart, and the label codes that belong to each."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError

from ._scene import UNLABELLED

MAX_CODE = 2**31 - 1


class Classes(Mapping[str, tuple[int, ...]]):
    """An ordered mapping from class names to label codes; a class is written as its first code."""

    def __init__(self, codes: Mapping[str, Iterable[int]]) -> None:
        self._codes = {name: tuple(map(operator.index, group)) for name, group in codes.items()}
        owners: dict[int, str] = {}
        for name, group in self._codes.items():
            if not isinstance(name, str) or not name or not name.isprintable():
                raise InputError(f"a class needs a printable name, got {name!r}")
            if not group:
                raise InputError(f"the class {name!r} has no codes")
            for code in group:
                if not 0 <= code <= MAX_CODE:
                    raise InputError(f"codes run from 0 to {MAX_CODE}, but {name!r} has {code}")
                if owners.setdefault(code, name) != name:
                    raise InputError(f"the code {code} is in both {owners[code]!r} and {name!r}")
        if len(self) < 2:
            raise InputError(f"expected at least two classes, got {len(self)}")

    @classmethod
    def parse(cls, text: str) -> Classes:
        """Read the form ``ground=2,vegetation=3+4+5``."""
        classes: dict[str, list[int]] = {}
        for entry in text.split(","):
            name, _, group = (part.strip() for part in entry.partition("="))
            codes = [code.strip() for code in group.split("+")]
            if not all(code.isdecimal() for code in codes):
                raise InputError(f"expected NAME=CODE or NAME=CODE+CODE, got {entry!r}")
            if name in classes:
                raise InputError(f"the class {name!r} is listed twice")
            classes[name] = [int(code) for code in codes]
        return cls(classes)

    def indices(self, codes: Array) -> Array:
        """The position of each code's class, int64 [N], and -1 for a code that is in no class."""
        indices = np.full(np.shape(codes), UNLABELLED, np.int64)
        for index, group in enumerate(self.values()):
            indices[np.isin(codes, group)] = index
        return indices

    def __getitem__(self, name: str) -> tuple[int, ...]:
        return self._codes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._codes)

    def __len__(self) -> int:
        return len(self._codes)

    def __str__(self) -> str:
        return ",".join(f"{name}={'+'.join(map(str, group))}" for name, group in self.items())

    def __repr__(self) -> str:
        return f"Classes({self._codes})"
