"""Random points on simple surfaces, ``density`` of them to a square metre."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from sparseconv.io.cloud import Array


@dataclass(frozen=True)
class Surfaces:
    """Each method returns float64 [N, 3]."""

    rng: Generator
    density: float

    def _count(self, area: float) -> int:
        return int(self.rng.poisson(area * self.density))

    def patch(self, corner: ArrayLike, u: ArrayLike, v: ArrayLike) -> Array:
        """The parallelogram that the edges ``u`` and ``v`` span from ``corner``."""
        edges = np.array([u, v], np.float64)
        a, b = self.rng.random((2, self._count(float(np.linalg.norm(np.cross(*edges)))), 1))
        points: Array = np.asarray(corner) + a * edges[0] + b * edges[1]
        return points

    def box(self, base: ArrayLike, size: ArrayLike, *, top: bool = True) -> Array:
        """The four walls, and the top, of a box that stands centred on ``base``."""
        x, y, z = np.diag(np.asarray(size, np.float64))
        corner = np.asarray(base) - (x + y) / 2
        faces = [(corner, x, z), (corner + y, x, z), (corner, y, z), (corner + x, y, z)]
        if top:
            faces.append((corner + z, x, y))
        return np.concatenate([self.patch(*face) for face in faces])

    def column(self, base: ArrayLike, radius: float, height: float) -> Array:
        """The side of an upright cylinder."""
        angle, z = self.rng.random((2, self._count(2 * np.pi * radius * height)))
        angle *= 2 * np.pi
        side = np.stack([radius * np.cos(angle), radius * np.sin(angle), height * z], axis=1)
        points: Array = np.asarray(base) + side
        return points

    def blob(self, centre: ArrayLike, radii: ArrayLike, *, depth: float = 0.0) -> Array:
        """An ellipsoid, whose points sink towards the centre by up to the share ``depth``."""
        count = self._count(4 * np.pi * float(np.mean(np.asarray(radii))) ** 2)
        directions = self.rng.normal(size=(count, 3))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        reach = 1 - depth * self.rng.random((count, 1)) ** 2
        points: Array = np.asarray(centre) + directions * reach * np.asarray(radii)
        return points
