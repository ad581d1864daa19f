"""Pictures of labelled clouds, drawn without a screen or a graphics driver."""

from __future__ import annotations

import colorsys
import itertools
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError
from sparseconv.io.files import atomic_write

Color = tuple[int, int, int]
Legend = Mapping[str, tuple[Color, str]]
"""Names, each with its colour and a remark."""

_BACKGROUND, _INK, _FAINT_INK = (250, 249, 246), (40, 44, 52), (110, 116, 126)
_COLORS = {
    "ground": (226, 212, 182),
    "road": (138, 145, 160),
    "building": (238, 148, 116),
    "vegetation": (112, 190, 104),
    "low_vegetation": (186, 216, 128),
    "medium_vegetation": (140, 202, 112),
    "high_vegetation": (92, 172, 96),
    "water": (110, 180, 226),
    "unclassified": (176, 160, 200),
    "car": (72, 146, 240),
    "pole": (255, 208, 40),
}
_AZIMUTH, _ELEVATION = np.radians(62), np.radians(38)
_PANEL_WIDTH, _BORDER, _HEADING, _FOOTER, _LINE = 900, 30, 64, 84, 34
_OVERSAMPLING = 2
_MOST_POINTS = 3_000_000


def class_color(name: str, index: int) -> Color:
    """A fitting colour for a familiar name; otherwise hues a golden angle apart."""
    red, green, blue = (round(255 * c) for c in colorsys.hsv_to_rgb(0.382 * index % 1, 0.55, 0.9))
    return _COLORS.get(name, (red, green, blue))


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


def save_picture(
    path: Path, xyz: Array, panels: Mapping[str, Array], legend: Legend, point_radius: float
) -> None:
    """Write a PNG with one oblique view of ``xyz`` for each title in ``panels``, side by side.

    A panel is the points' colours, [N, 3] from 0 to 255.
    """
    nearest, light = _rasterise(xyz, _PANEL_WIDTH * _OVERSAMPLING, point_radius)
    views = []
    for colors in panels.values():
        pixels = np.where(nearest[..., None] < 0, _BACKGROUND, colors[nearest] * light)
        views.append(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).reduce(_OVERSAMPLING))

    width, top = len(views) * (_PANEL_WIDTH + _BORDER) + _BORDER, _HEADING + views[0].height
    font = ImageFont.load_default(22)
    lines = _legend_lines(legend, font, width)
    picture = Image.new("RGB", (width, top + _FOOTER + _LINE * (len(lines) - 1)), _BACKGROUND)
    draw = ImageDraw.Draw(picture)
    for index, (title, view) in enumerate(zip(panels, views, strict=True)):
        left = _BORDER + index * (_PANEL_WIDTH + _BORDER)
        picture.paste(view, (left + (_PANEL_WIDTH - view.width) // 2, _HEADING))
        position = (left + _PANEL_WIDTH / 2, _HEADING / 2 + 6)
        printable = "".join(c if c.isprintable() else "?" for c in title)
        draw.text(position, printable, _INK, ImageFont.load_default(28), anchor="mm")
    for index, line in enumerate(lines):
        x, y = (width - sum(line.values()) + 48) / 2, top + _FOOTER / 2 + index * _LINE
        for name, room in line.items():
            color, remark = legend[name]
            draw.ellipse((x, y - 10, x + 20, y + 10), color)
            draw.text((x + 30, y), name, _INK, font, anchor="lm")
            draw.text((x + 34 + font.getlength(f"{name} "), y), remark, _FAINT_INK, font, "lm")
            x += room
    with atomic_write(path) as stream:
        picture.save(stream, "PNG")


def _legend_lines(
    legend: Legend, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int
) -> list[dict[str, float]]:
    """The names on each line, and the room that each takes."""
    lines: list[dict[str, float]] = [{}]
    for name, (_, remark) in legend.items():
        room = font.getlength(f"{name} {remark}") + 80
        if lines[-1] and sum(lines[-1].values()) + room > width:
            lines.append({})
        lines[-1][name] = room
    return lines


def _rasterise(xyz: Array, width: int, point_radius: float) -> tuple[Array, Array]:
    """The row of the point seen at each pixel or -1, [H, W], and its brightness, [H, W, 1]."""
    right = np.array([np.cos(_AZIMUTH), np.sin(_AZIMUTH), 0])
    ahead = np.array([-right[1], right[0], 0]) * np.cos(_ELEVATION) - (0, 0, np.sin(_ELEVATION))
    view = (xyz - xyz.min(axis=0)) @ np.stack([right, np.cross(ahead, right), ahead], axis=1)
    view -= view.min(axis=0)
    scale = (width - 1) / (max(view[:, :2].max(), 150 * point_radius) + 4 * point_radius)
    radius = max(1, round(point_radius * scale))
    column, row = np.rint((view[:, :2] + 2 * point_radius) * scale).astype(np.int64).T
    height, width = row.max() + 2 * radius, min(width, column.max() + 2 * radius + 1)

    # Numbering the points from near to far turns the depth test into a minimum.
    order = np.argsort(view[:, 2])
    column, row, ranks = column[order], row[order], np.arange(len(xyz))
    front = np.full(height * width, len(xyz))
    for dx, dy in itertools.product(range(-radius, radius + 1), repeat=2):
        if dx * dx + dy * dy <= radius * (radius + 1):
            pixels = (row + dy).clip(0, height - 1) * width + (column + dx).clip(0, width - 1)
            np.minimum.at(front, pixels, ranks)
    nearest = np.append(order, -1)[front].reshape(height, width)
    depth = np.where(nearest < 0, view[:, 2].max() + 1, view[nearest, 2]) * scale
    return nearest, _lighting(depth.astype(np.float32), radius)[..., None]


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
