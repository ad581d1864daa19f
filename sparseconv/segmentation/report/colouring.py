"""Colouring a scan for the eye: by label, by error, or as it is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sparseconv.io import PointCloud, to_open3d
from sparseconv.io.cloud import Array
from sparseconv.io.columns import COLOR
from sparseconv.io.errors import InputError
from sparseconv.io.fields import unit_colors, vectors
from sparseconv.io.open3d import import_open3d

from .picture import Color, Legend, class_color

_GREY, _RED, _PALE = (150, 150, 150), (222, 45, 38), (205, 220, 200)
_HEIGHT_RAMP = np.array([(70, 90, 170), (80, 175, 170), (170, 210, 110), (250, 225, 100)])
_LEGEND_ENTRIES = 40


@dataclass(frozen=True)
class Colouring:
    colors: Array
    """From 0 to 255, [N, 3]."""
    legend: Legend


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


def by_own_colour(xyz: Array, attributes: Mapping[str, Array]) -> Colouring:
    """The scan's own colours or, where it has none, its heights."""
    rgb = vectors(attributes, COLOR)
    if rgb is not None and (rgb := np.nan_to_num(rgb, posinf=0).clip(0)).any():
        return Colouring(np.rint(255 * unit_colors(rgb).clip(0, 1)).astype(np.uint8), {})
    low, high = np.percentile(xyz[:, 2], [1, 99])
    levels = np.linspace(low, high, len(_HEIGHT_RAMP))
    colors = np.stack([np.interp(xyz[:, 2], levels, channel) for channel in _HEIGHT_RAMP.T], axis=1)
    legend = {f"z = {levels[i]:.2f}": (tuple(_HEIGHT_RAMP[i].tolist()), "") for i in (0, -1)}
    return Colouring(colors.astype(np.uint8), legend)


def _share(count: int, total: int) -> str:
    return f"{100 * count / total:.1f}%"


def show_window(title: str, xyz: Array, colors: Array) -> None:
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
        window.get_view_control().set_up([0, 0, 1])
        window.get_view_control().set_front([0.6, -0.5, 0.6])
        window.run()
    finally:
        window.destroy_window()
