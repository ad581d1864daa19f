"""Colouring a scan for the eye: by label, by error, by confidence, or as it is."""

from __future__ import annotations

import colorsys
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sparseconv.io import PointCloud, to_open3d
from sparseconv.io.cloud import Array
from sparseconv.io.columns import COLOR
from sparseconv.io.errors import InputError
from sparseconv.io.fields import unit_colors, vectors
from sparseconv.io.open3d import import_open3d

from .rendering import Camera

Color = tuple[int, int, int]
Legend = Mapping[str, tuple[Color, str]]
"""Names, each with its colour and a remark."""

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
_GREY, _RED, _PALE = (150, 150, 150), (222, 45, 38), (205, 220, 200)
_HEIGHT_RAMP = np.array([(70, 90, 170), (80, 175, 170), (170, 210, 110), (250, 225, 100)])
_CONFIDENCE_RAMP = {
    0.0: (120, 20, 60),
    0.5: _RED,
    0.7: (250, 150, 50),
    0.9: (245, 220, 110),
    1.0: (170, 205, 225),
}
_LEGEND_ENTRIES = 40


@dataclass(frozen=True)
class Colouring:
    colors: Array
    """From 0 to 255, [N, 3]."""
    legend: Legend


def class_color(name: str, index: int) -> Color:
    """A fitting colour for a familiar name; otherwise hues a golden angle apart."""
    red, green, blue = (round(255 * c) for c in colorsys.hsv_to_rgb(0.382 * index % 1, 0.55, 0.9))
    return _COLORS.get(name, (red, green, blue))


def by_label(codes: Array, names: Mapping[int, str]) -> Colouring:
    """Codes of one name share a colour. The legend has the commonest names, and their shares."""
    found, inverse, counts = np.unique(codes, return_inverse=True, return_counts=True)
    colors: dict[str, Color] = {"no label": _GREY}
    totals: dict[str, int] = {}
    palette, order = [], list(dict.fromkeys(names.values()))
    for code, count in zip(found.tolist(), counts.tolist(), strict=True):
        name = "no label" if code < 0 else names.get(code, f"class {code}")
        hue = order.index(name) if code in names else code + len(order)
        palette.append(colors.setdefault(name, class_color(name, hue)))
        totals[name] = totals.get(name, 0) + count
    shown = set(sorted(totals, key=totals.__getitem__)[-_LEGEND_ENTRIES:])
    legend = {
        n: (colors[n], _share(total, len(codes))) for n, total in totals.items() if n in shown
    }
    return Colouring(np.array(palette, np.uint8)[inverse], legend)


def by_error(labels: Array, truth: Array) -> Colouring:
    """A point whose ``truth`` is -1 is not scored."""
    state = np.where(truth < 0, 2, labels != truth)
    right, wrong, unscored = np.bincount(state, minlength=3).tolist()
    if not right + wrong:
        raise InputError("no point has a true label to compare with")
    legend = {
        "right": (_PALE, _share(right, right + wrong)),
        "wrong": (_RED, _share(wrong, right + wrong)),
    }
    if unscored:
        legend["not scored"] = (_GREY, f"{unscored:,} points")
    return Colouring(np.array([_PALE, _RED, _GREY], np.uint8)[state], legend)


def by_confidence(confidence: Array) -> Colouring:
    """The legend has the share of points in each range. One with 0 was not labelled by a model."""
    levels, ramp = list(_CONFIDENCE_RAMP), np.array(list(_CONFIDENCE_RAMP.values()))

    def colors_of(values: Array) -> Array:
        channels = [np.interp(values, levels, channel) for channel in ramp.T]
        return np.stack(channels, axis=-1).astype(np.uint8)

    known, legend = confidence > 0, {}
    counts, _ = np.histogram(confidence[known], levels)
    for low, high, count in zip(levels, levels[1:], counts.tolist(), strict=False):
        color = tuple(colors_of(np.array(high if high == 1 else (low + high) / 2)).tolist())
        legend[f"{low:g} to {high:g}"] = color, _share(count, len(confidence))
    if not known.all():
        legend["none"] = _GREY, _share(int((~known).sum()), len(confidence))
    colors = np.where(known[:, None], colors_of(np.where(known, confidence, 0)), _GREY)
    return Colouring(colors.astype(np.uint8), legend)


def by_own_colour(heights: Array, axis: str, attributes: Mapping[str, Array]) -> Colouring:
    """The scan's own colours or, where it has none, its ``heights`` along the upward ``axis``."""
    rgb = vectors(attributes, COLOR)
    if rgb is not None and (rgb := np.nan_to_num(rgb, posinf=0).clip(0)).any():
        return Colouring(np.rint(255 * unit_colors(rgb).clip(0, 1)).astype(np.uint8), {})
    low, high = np.percentile(heights, [1, 99])
    levels = np.linspace(low, high, len(_HEIGHT_RAMP))
    colors = np.stack([np.interp(heights, levels, channel) for channel in _HEIGHT_RAMP.T], axis=1)
    legend = {f"{axis} = {levels[i]:.2f}": (tuple(_HEIGHT_RAMP[i].tolist()), "") for i in (0, -1)}
    return Colouring(colors.astype(np.uint8), legend)


def _share(count: int, total: int) -> str:
    return f"{100 * count / total:.1f}%"


def show_window(title: str, xyz: Array, colors: Array, camera: Camera) -> None:
    """Returns when the user closes the window."""
    o3d = import_open3d()
    # The graphics card works in float32, which would round map coordinates to half a metre.
    centred = xyz - np.median(xyz, axis=0)
    cloud = PointCloud(centred, dict(zip(COLOR, colors.T, strict=True)))
    window = o3d.visualization.Visualizer()
    with o3d.utility.VerbosityContextManager(o3d.utility.VerbosityLevel.Error):
        if not window.create_window(title, 1280, 800):
            raise InputError(
                "no window can be opened, as there is no screen with OpenGL; use --png"
            )
    try:
        window.add_geometry(to_open3d(cloud))
        window.get_render_option().point_size = 2
        _, down, ahead = camera.axes.T
        window.get_view_control().set_up(-down)
        window.get_view_control().set_front(-ahead)
        window.run()
    finally:
        window.destroy_window()
