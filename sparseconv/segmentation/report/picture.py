"""A picture of a cloud: one or more panels, with titles, a legend and a scale."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

from PIL import Image, ImageDraw

from sparseconv.io.cloud import Array
from sparseconv.io.files import atomic_write

from .colouring import Color, Legend
from .lettering import Lettering
from .rendering import BACKGROUND, OBLIQUE, Camera, Rendering

_INK, _FAINT_INK = (40, 44, 52), (110, 116, 126)
_PANEL_WIDTH, _BORDER, _HEADING, _FOOTER, _LINE = 900, 30, 64, 84, 34
_TITLE_SIZE, _TEXT_SIZE, _SMALLEST_SIZE = 28, 22, 12


def save_picture(
    path: Path,
    xyz: Array,
    panels: Mapping[str, Array],
    legend: Legend,
    point_radius: float,
    camera: Camera = OBLIQUE,
    unit: str = "",
) -> None:
    """Write a PNG with one view of ``xyz`` for each title in ``panels``, side by side.

    A panel is the points' colours, [N, 3] from 0 to 255. Plans and sections get a scale bar, which
    names the ``unit`` of ``xyz``.
    """
    rendering = Rendering(xyz, camera, _PANEL_WIDTH, point_radius)
    views = [rendering.image(colors) for colors in panels.values()]
    width, bottom = len(views) * (_PANEL_WIDTH + _BORDER) + _BORDER, _HEADING + views[0].height
    top = bottom + _LINE * (camera != OBLIQUE)
    lines = _legend_lines(legend, width)
    picture = Image.new("RGB", (width, top + _FOOTER + _LINE * (len(lines) - 1)), BACKGROUND)
    draw = ImageDraw.Draw(picture)
    for index, (title, view) in enumerate(zip(panels, views, strict=True)):
        left = _BORDER + index * (_PANEL_WIDTH + _BORDER)
        picture.paste(view, (left + (_PANEL_WIDTH - view.width) // 2, _HEADING))
        heading = _fitted(title, _TITLE_SIZE, _PANEL_WIDTH)
        heading.draw(draw, left + max(_PANEL_WIDTH - heading.width, 0) / 2, _HEADING / 2 + 6, _INK)
    if camera != OBLIQUE:
        _draw_scale(draw, bottom + _LINE * 2 // 3, rendering.pixels_per_unit, unit)
    for index, line in enumerate(lines):
        x = (width - sum(_room(*entry[1:]) for entry in line) + 48) / 2
        y = top + _FOOTER / 2 + index * _LINE
        for color, name, remark in line:
            draw.ellipse((x, y - 10, x + 20, y + 10), color)
            name.draw(draw, x + 30, y, _INK)
            remark.draw(draw, x + 40 + name.width, y, _FAINT_INK)
            x += _room(name, remark)
    with atomic_write(path) as stream:
        picture.save(stream, "PNG")


def _fitted(text: str, size: int, room: float) -> Lettering:
    lettering = Lettering(text, size)
    if lettering.width <= room:
        return lettering
    return Lettering(text, max(int(size * room / lettering.width), _SMALLEST_SIZE))


def _room(name: Lettering, remark: Lettering) -> float:
    return name.width + remark.width + 86


def _legend_lines(legend: Legend, width: int) -> list[list[tuple[Color, Lettering, Lettering]]]:
    lines: list[list[tuple[Color, Lettering, Lettering]]] = [[]]
    for text, (color, note) in legend.items():
        name, remark = _fitted(text, _TEXT_SIZE, width - 240), Lettering(note, _TEXT_SIZE)
        used = sum(_room(*entry[1:]) for entry in lines[-1])
        if lines[-1] and used + _room(name, remark) > width:
            lines.append([])
        lines[-1].append((color, name, remark))
    return lines


def _draw_scale(draw: ImageDraw.ImageDraw, y: int, pixels_per_unit: float, unit: str) -> None:
    most = _PANEL_WIDTH / 4 / pixels_per_unit
    power = 10.0 ** math.floor(math.log10(most))
    length = max((step * power for step in (2, 5) if step * power <= most), default=power)
    end = _BORDER + length * pixels_per_unit
    draw.line([(_BORDER, y - 7), (_BORDER, y), (end, y), (end, y - 7)], _INK, 2)
    Lettering(f"{length:g} {unit}", _TEXT_SIZE - 4).draw(draw, end + 10, y - 3, _INK)
