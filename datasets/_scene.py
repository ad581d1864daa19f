"""One labelled scan."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sparseconv.io.cloud import Array

UNLABELLED = -1


@dataclass(frozen=True, eq=False)
class Scene:
    """Points ``xyz`` (float64 [N, 3], metres, z up) with their ``attributes`` and label ``codes``.

    ``codes`` is int64 [N], as the data numbers its classes, and -1 where a point has no label.
    The labels are not among the attributes, so they cannot become a feature by accident.
    """

    name: str
    xyz: Array
    attributes: dict[str, Array]
    codes: Array
    label_field: str = ""
    """The field of a file that held the codes, if one did."""
    assumed_metres: bool = False
    """Whether neither the file nor the user gave the units."""


class Scenes(ABC):
    """A sequence of scenes that are made when they are asked for, so it may exceed memory."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Scene: ...

    def __iter__(self) -> Iterator[Scene]:
        return (self[index] for index in range(len(self)))


class StoredScenes(Scenes):
    """One scene for each of ``paths``."""

    paths: list[Path]

    def __len__(self) -> int:
        return len(self.paths)
