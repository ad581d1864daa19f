"""Line charts as SVG elements."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from .colouring import Color

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _TOP, _RIGHT = 540, 280, 44, 40, 12, 20


class Curve(NamedTuple):
    color: Color
    points: Sequence[tuple[float, float]]
    width: float = 1.5


def css_color(color: Color) -> str:
    return f"#{bytes(color).hex()}"


def line_chart(curves: Mapping[str, Curve], x_title: str) -> Element:
    """Both axes begin at 0. A curve's name shows when the pointer rests on it."""
    points = [point for curve in curves.values() for point in curve.points]
    x_ticks, y_ticks = (_ticks(max(values)) for values in zip(*points, strict=True))

    def place(x: float, y: float) -> tuple[float, float]:
        across = _LEFT + x / x_ticks[-1] * (_WIDTH - _LEFT - _RIGHT)
        return across, _HEIGHT - _BOTTOM - y / y_ticks[-1] * (_HEIGHT - _BOTTOM - _TOP)

    def label(text: str, x: float, y: float, anchor: str) -> None:
        position = {"x": f"{x:.1f}", "y": f"{y:.1f}", "text-anchor": anchor}
        SubElement(chart, "text", position).text = text

    def line(path: Sequence[tuple[float, float]], color: str, width: float) -> Element:
        corners = " ".join("{:.1f},{:.1f}".format(*place(*point)) for point in path)
        style = {"fill": "none", "stroke": color, "stroke-width": str(width)}
        return SubElement(chart, "polyline", style, points=corners)

    chart = Element("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
    for tick in y_ticks:
        line([(0, tick), (x_ticks[-1], tick)], "#dddad2", 1)
        label(f"{tick:g}", _LEFT - 8, place(0, tick)[1] + 4, "end")
    for tick in x_ticks:
        label(f"{tick:g}", place(tick, 0)[0], _HEIGHT - _BOTTOM + 17, "middle")
    label(x_title, (_WIDTH + _LEFT - _RIGHT) / 2, _HEIGHT - 4, "middle")
    for name, curve in curves.items():
        # Round ends make a dot of a curve with one point.
        drawn = line([*curve.points, curve.points[-1]], css_color(curve.color), curve.width)
        drawn.set("stroke-linecap", "round")
        SubElement(drawn, "title").text = name
    return chart


def _ticks(greatest: float) -> list[float]:
    """Up to six round steps from 0, which reach ``greatest``."""
    greatest = greatest if greatest > 0 else 1
    power = 10.0 ** math.floor(math.log10(greatest / 6))
    step = next(factor * power for factor in (1, 2, 5, 10) if 6 * factor * power >= greatest)
    return [index * step for index in range(math.ceil(greatest / step) + 1)]
