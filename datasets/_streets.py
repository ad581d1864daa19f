"""Generated street scenes: labelled data that needs no download."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError

from ._classes import Classes
from ._scene import Scene, Scenes
from ._surfaces import Surfaces

# The standard LAS codes where there is one, and codes from the user's range for the rest.
GROUND, VEGETATION, BUILDING, ROAD, CAR, POLE = 2, 5, 6, 11, 64, 65

# Mean intensities overlap, so that no class can be told by its brightness alone.
_INTENSITY = {GROUND: 1100, VEGETATION: 900, BUILDING: 1000, ROAD: 600, CAR: 800, POLE: 900}
_KERB = 0.15


class StreetScenes(Scenes):
    """``count`` streets along the x axis, with houses, trees, cars and lamp posts.

    Each is ``length`` metres long, with about ``density`` points to a square metre of surface, and
    has the attribute ``intensity``. A scene depends on ``seed`` and its index, not on ``count``.
    ``StreetScenes.classes`` names their codes.
    """

    classes = Classes(
        {
            "ground": [GROUND],
            "road": [ROAD],
            "building": [BUILDING],
            "vegetation": [VEGETATION],
            "car": [CAR],
            "pole": [POLE],
        }
    )

    def __init__(
        self, count: int, *, seed: int = 0, length: float = 56.0, density: float = 30.0
    ) -> None:
        if count < 0 or seed < 0 or not (0 < length < np.inf and 0 < density < np.inf):
            raise InputError(
                "StreetScenes: count and seed must be at least 0, and length and density "
                f"positive, got {count}, {seed}, {length} and {density}"
            )
        self._count, self._seed, self._length, self._density = count, seed, length, density

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Scene:
        index = range(len(self))[index]
        rng = np.random.default_rng([self._seed, index])
        parts = list(_Street(rng, self._length, self._density).parts())
        xyz = np.concatenate([points for _, points in parts])
        sizes = [len(points) for _, points in parts]
        codes = np.repeat([code for code, _ in parts], sizes).astype(np.int64)
        albedo = np.repeat([_INTENSITY[code] * rng.lognormal(0, 0.15) for code, _ in parts], sizes)
        intensity = (albedo * rng.lognormal(0, 0.2, len(xyz))).astype(np.uint16)

        grade, wave, phase = rng.uniform(-0.03, 0.03), rng.uniform(0, 0.3), rng.uniform(0, 7)
        xyz[:, 2] += grade * xyz[:, 0] + wave * np.sin(xyz[:, 0] / 9 + phase)
        xyz += rng.normal(0, 0.012, xyz.shape)
        order = rng.permutation(len(xyz))
        name = f"street_{self._seed}_{index}"
        return Scene(name, xyz[order], {"intensity": intensity[order]}, codes[order])


Part = tuple[int, Array]


class _Street:
    """Lays out one street on level ground. Each side is built at y > 0, and one is mirrored."""

    def __init__(self, rng: Generator, length: float, density: float) -> None:
        self.uniform = rng.uniform
        self.length = length
        self.surfaces = Surfaces(rng, density)
        # Small things stand close to a scanner on the road, which samples them more densely.
        self.near = replace(self.surfaces, density=2 * density)
        self.kerb = rng.uniform(4.5, 6)
        self.frontage = self.kerb + rng.uniform(4.5, 6)
        self.edge = self.frontage + 11

    def parts(self) -> Iterator[Part]:
        along = (self.length, 0, 0)
        yield ROAD, self.surfaces.patch((0, -self.kerb, 0), along, (0, 2 * self.kerb, 0))
        for side in (1, -1):
            for code, points in self.side():
                yield code, points * (1, side, 1)

    def places(self, least: float, most: float, margin: float) -> Iterator[float]:
        """Positions along the street, from ``least`` to ``most`` metres apart."""
        x = margin + self.uniform(0, least / 2)
        while x < self.length - margin:
            yield x
            x += self.uniform(least, most)

    def side(self) -> Iterator[Part]:
        along, across = (self.length, 0, 0), (0, self.edge - self.kerb, 0)
        ground = self.surfaces.patch((0, self.kerb, _KERB), along, across)
        start = self.uniform(0.5, 3)
        while start + 7 < self.length:
            width = min(self.uniform(7, 13), self.length - start - 0.5)
            depth = self.uniform(6.5, 9)
            x, y = start + width / 2, self.frontage + self.uniform(0, 1.5) + depth / 2
            if self.uniform() < 0.75:
                yield BUILDING, self.house(x, y, width, depth)
                ground = ground[(np.abs(ground[:, :2] - (x, y)) > (width / 2, depth / 2)).any(1)]
            else:
                yield VEGETATION, self.tree(x, y, self.uniform(2.4, 3.4))
                yield VEGETATION, self.hedge(start, start + width)
            start += width + self.uniform(1, 4)
        yield GROUND, ground
        yield GROUND, self.surfaces.patch((0, self.kerb, 0), along, (0, 0, _KERB))

        for index, x in enumerate(self.places(6, 9, margin=2.5)):
            if index % 2:
                yield POLE, self.lamp(x, self.kerb + 0.5)
            else:
                yield VEGETATION, self.tree(x, self.kerb + 1.8, self.uniform(1.4, 2.3))
        for x in self.places(5.8, 14, margin=3):
            yield CAR, self.car(x, self.kerb - self.uniform(1.1, 1.4))
        for x in self.places(20, 40, margin=3):
            yield CAR, self.car(x, self.uniform(1.1, 1.4))

    def house(self, x: float, y: float, width: float, depth: float) -> Array:
        storeys = int(self.uniform(1, 4))
        eaves = 3.0 * storeys + 0.6
        flat = self.uniform() < 0.3
        walls = self.surfaces.box((x, y, _KERB), (width, depth, eaves - _KERB), top=flat)
        # Glass returns little, so windows show as recesses in the long walls.
        bays = round(width / 2.6)
        bay = (walls[:, 0] - x + width / 2) / width * bays % 1
        window = (np.abs(bay - 0.5) < 0.22) & (np.abs(walls[:, 2] % 3 - 1.9) < 0.7)
        walls[window, 1] -= 0.3 * np.sign(walls[window, 1] - y)
        if flat:
            plant = self.surfaces.box((x + self.uniform(-1.5, 1.5), y, eaves), (2.4, 2, 1.2))
            return np.concatenate([walls, plant])

        rise, half = self.uniform(1.8, 3.2), depth / 2 + 0.3
        ridge = (x - width / 2 - 0.2, y, eaves + rise)
        roof = [
            self.surfaces.patch(ridge, (width + 0.4, 0, 0), (0, s * half, -rise)) for s in (1, -1)
        ]
        gables = self.surfaces.box((x, y, eaves), (width, depth, rise), top=False)
        gables = gables[gables[:, 2] < eaves + rise * (1 - np.abs(gables[:, 1] - y) / half)]
        stack = (x + self.uniform(-0.3, 0.3) * width, y, eaves + rise - 0.3)
        return np.concatenate([walls, *roof, gables, self.surfaces.box(stack, (0.8, 0.6, 1.2))])

    def tree(self, x: float, y: float, radius: float) -> Array:
        centre = np.array([x, y, self.uniform(2.2, 3.2) + radius])
        parts = [self.near.column((x, y, _KERB), 0.09 * radius, centre[2] - radius / 2)]
        for _ in range(6):
            lobe = centre + self.uniform(-0.5, 0.5, 3) * radius
            parts.append(self.surfaces.blob(lobe, self.uniform(0.5, 0.7, 3) * radius, depth=0.4))
        return np.concatenate(parts)

    def hedge(self, start: float, end: float) -> Array:
        bushes = [
            self.surfaces.blob((x, self.frontage, 0.8), self.uniform(0.55, 0.8, 3), depth=0.4)
            for x in np.arange(start + 0.5, end, 0.9)
        ]
        return np.concatenate(bushes)

    def lamp(self, x: float, y: float) -> Array:
        height, arm = self.uniform(5.5, 7.5), self.uniform(1.2, 2)
        thin = replace(self.near, density=2 * self.near.density)
        post = thin.column((x, y, _KERB), 0.08, height - _KERB)
        bracket = thin.box((x, y - arm / 2, height), (0.08, arm, 0.08))
        return np.concatenate([post, bracket, thin.blob((x, y - arm, height), (0.2, 0.4, 0.12))])

    def car(self, x: float, y: float) -> Array:
        length, width, waist = self.uniform(3.8, 4.9), self.uniform(1.7, 1.9), self.uniform(0.85, 1)
        body = self.near.box((x, y, 0.3), (length, width, waist - 0.3))
        cabin = self.near.box((0, 0, 0), (0.6 * length, 0.95 * width, self.uniform(0.5, 0.7)))
        cabin[:, :2] *= 1 - cabin[:, 2:] * (0.55, 0.25)
        wheels = [
            self.near.blob((x + a * 0.3 * length, y + b * width / 2, 0.33), (0.33, 0.1, 0.33))
            for a in (1, -1)
            for b in (1, -1)
        ]
        return np.concatenate([body, cabin + np.array([x - 0.05 * length, y, waist]), *wheels])
