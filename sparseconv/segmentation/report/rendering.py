"""Drawing points from one direction, without a screen or a graphics driver."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError

BACKGROUND = (250, 249, 246)
_OVERSAMPLING = 2
_MOST_POINTS = 3_000_000


@dataclass(frozen=True)
class Camera:
    """Parallel projection. Angles are in radians."""

    azimuth: float
    """From x to the direction that points to the right in the picture."""
    elevation: float
    """0 looks along the ground, and a right angle straight down."""

    @property
    def axes(self) -> Array:
        """[3, 3]: its columns point right, down and ahead."""
        right = np.array([np.cos(self.azimuth), np.sin(self.azimuth), 0])
        level = np.array([-right[1], right[0], 0])
        ahead = level * np.cos(self.elevation) - (0, 0, np.sin(self.elevation))
        return np.stack([right, np.cross(ahead, right), ahead], axis=1)


OBLIQUE, PLAN = Camera(math.radians(62), math.radians(38)), Camera(0, math.pi / 2)


def clearest_camera(xyz: Array) -> Camera:
    """The usual oblique one, unless it sees much less than from another side, as of a slope."""
    sample = xyz[:: 1 + len(xyz) // 20_000] - xyz[0]
    size = np.ptp(sample, axis=0).max() / 50 or 1.0
    cameras = [Camera(OBLIQUE.azimuth + turn * math.pi / 2, OBLIQUE.elevation) for turn in range(4)]
    areas = [len(np.unique(sample @ camera.axes[:, :2] // size, axis=0)) for camera in cameras]
    return cameras[np.argmax(areas)] if max(areas) > 1.5 * areas[0] else OBLIQUE


def frame(xyz: Array) -> tuple[Array, float]:
    """The rows to draw, without stray points that would shrink the rest, and a radius for them."""
    if np.abs(xyz).max() > 1e30:
        raise InputError(f"coordinates reach {np.abs(xyz).max():g}, too far to draw")
    low, high = np.quantile(xyz, [0.005, 0.995], axis=0, method="nearest")
    size = (high - low).max() or np.ptp(xyz, axis=0).max() or 1.0
    rows = np.flatnonzero(((xyz >= low - size / 4) & (xyz <= high + size / 4)).all(axis=1))
    if len(rows) > _MOST_POINTS:
        rows = np.random.default_rng(0).choice(rows, _MOST_POINTS, replace=False)
    return rows, float(size * min(0.8 / math.sqrt(len(rows)), 0.004))


class Rendering:
    """Which of ``xyz`` is seen at each pixel, in a picture up to ``size`` pixels wide and high."""

    def __init__(self, xyz: Array, camera: Camera, size: int, point_radius: float) -> None:
        view = (xyz - xyz.min(axis=0)) @ camera.axes
        view -= view.min(axis=0)
        size *= _OVERSAMPLING
        scale = (size - 1) / (max(view[:, :2].max(), 150 * point_radius) + 4 * point_radius)
        radius = max(1, round(point_radius * scale))
        column, row = np.rint((view[:, :2] + 2 * point_radius) * scale).astype(np.int64).T
        height, width = row.max() + 2 * radius, min(size, column.max() + 2 * radius + 1)

        # Numbering the points from near to far turns the depth test into a minimum.
        order = np.argsort(view[:, 2])
        column, row, ranks = column[order], row[order], np.arange(len(xyz))
        front = np.full(height * width, len(xyz))
        for dx, dy in itertools.product(range(-radius, radius + 1), repeat=2):
            if dx * dx + dy * dy <= radius * (radius + 1):
                pixels = (row + dy).clip(0, height - 1) * width + (column + dx).clip(0, width - 1)
                np.minimum.at(front, pixels, ranks)
        self._nearest = np.append(order, -1)[front].reshape(height, width)
        depth = np.where(self._nearest < 0, view[:, 2].max() + 1, view[self._nearest, 2]) * scale
        # A section is a thin slice, whose depths show nothing.
        lit = _lighting(depth.astype(np.float32), radius) if camera.elevation else np.ones(1)
        self._light = lit[..., None]
        self.pixels_per_unit = float(scale / _OVERSAMPLING)

    def image(self, colors: Array) -> Image.Image:
        """With the points' ``colors``: [N, 3], from 0 to 255."""
        nearest = self._nearest
        pixels = np.where(nearest[..., None] < 0, BACKGROUND, colors[nearest] * self._light)
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).reduce(_OVERSAMPLING)


def _lighting(depth: Array, radius: int) -> Array:
    """Brightness from the depth image alone: sunlight on its slopes, and shade in its hollows."""
    reaches = [radius * factor for factor in (1, 2, 4, 7, 11)]
    pad = max(reaches)
    padded = np.pad(depth, pad, mode="edge")

    def rise(dx: int, dy: int) -> Array:
        """The slope towards the viewer from each pixel to the one (dx, dy) away."""
        neighbour = padded[pad + dy :, pad + dx :][: depth.shape[0], : depth.shape[1]]
        slope: Array = (depth - neighbour) / math.hypot(dx, dy)
        return slope

    # Opposite neighbours cancel on a plane at any angle, which leaves hollows and edges.
    shade = np.zeros_like(depth)
    for turn, reach in enumerate(reaches):
        for angle in (np.arange(4) + turn / len(reaches)) * np.pi / 4:
            dx, dy = round(reach * np.cos(angle)), round(reach * np.sin(angle))
            shade += (rise(dx, dy).clip(-3) + rise(-dx, -dy).clip(-3)).clip(0, 3) / 3
    shade /= 4 * len(reaches)

    # A median over several distances passes over silhouettes and the steps between points.
    steps = [sign * factor * radius for factor in (2, 3, 4) for sign in (1, -1)]
    across = np.median([rise(step, 0) * (step / abs(step)) for step in steps], axis=0)
    down = np.median([rise(0, step) * (step / abs(step)) for step in steps], axis=0)
    sun = (0.45 * across + 0.7 * down + 0.55) / np.sqrt(across**2 + down**2 + 1)
    light: Array = (0.8 + 0.27 * sun.clip(0)) * (1 - 0.5 * shade)
    return light
