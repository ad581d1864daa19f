"""What a cloud remembers of an E57 file. Unlike the reader, this needs no library."""

from __future__ import annotations

from dataclasses import dataclass, replace

from sparseconv.io.cloud import InMetres
from sparseconv.io.intensity import IntensityScale
from sparseconv.io.metadata import Metadata


@dataclass(frozen=True)
class E57Source(InMetres):
    system: str
    intensity: IntensityScale | None = None

    def metadata(self) -> Metadata:
        return replace(super().metadata(), system=self.system, intensity=self.intensity)
