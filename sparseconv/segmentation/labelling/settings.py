"""The options of `segment`."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from sparseconv.io.columns import Hints
from sparseconv.io.errors import InputError
from sparseconv.io.fields import find_field
from sparseconv.io.scans import Scan, open_scan
from sparseconv.segmentation.model.checks import Conventions

from .segmenter import DEFAULT_MEMORY
from .signature import CONFIDENCE

# A piece is handled in several forms at once. Sixteen LAZ chunks keep as many cores busy.
_PIECE_BYTES, _MOST_PIECE_POINTS = 800, 800_000


@dataclass(frozen=True)
class Settings:
    """None leaves ``label_field`` and ``keep`` to the model."""

    label_field: str | None = None
    keep: Collection[int] | None = None
    conventions: Conventions = field(default_factory=Conventions)
    hints: Hints = field(default_factory=Hints)
    memory: float = DEFAULT_MEMORY
    min_confidence: float = 0.0
    probabilities: bool = False

    def __post_init__(self) -> None:
        if self.label_field is not None and not self.label_field.strip():
            raise InputError(f"the label field needs a name, got {self.label_field!r}")
        if find_field([re.sub(r"_\d+$", "", self.label_field or "")], CONFIDENCE):
            raise InputError(
                f"the label field cannot be {CONFIDENCE!r}, which is written beside it"
            )
        if not 0 < self.memory < math.inf:
            raise InputError(f"the memory must be a positive number of GB, got {self.memory}")
        if not 0 <= self.min_confidence <= 1:
            raise InputError(f"a confidence is from 0 to 1, got {self.min_confidence}")

    @property
    def piece_points(self) -> int:
        return min(max(int(self.memory * 1e9 / _PIECE_BYTES), 1000), _MOST_PIECE_POINTS)

    def open(self, path: Path) -> Scan:
        return open_scan(path, self.hints, self.piece_points)
