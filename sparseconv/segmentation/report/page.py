"""One HTML page with a model's scores, its curves and pictures of its errors.

It is built as a tree of elements, so that names of classes and files can only ever be text.
"""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from sparseconv.io.files import atomic_write
from sparseconv.segmentation.model.orientation import NO_UP, towards_camera, upright

from .charts import Curve, css_color, line_chart
from .colouring import Legend, by_error, by_label, class_color
from .evaluation import Comparison, Evaluation
from .metrics import Scores
from .rendering import PLAN, Rendering, clearest_camera, frame
from .tables import Table, class_table, confusion_table, file_table, printable

BEGINNING = b'<!doctype html>\n<html lang="en"><head><meta name="generator" content="sparseconv">'
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_PICTURE_SIZE, _INK = 720, (40, 44, 52)
_STYLE = """
body { margin: 0 auto; padding: 1.5rem; max-width: 75rem; background: #faf9f6; color: #282c34;
  font: 15px/1.45 system-ui, sans-serif }
h1 { margin: 0 } h2 { margin: 2.2rem 0 .2rem } h3 { margin: 1.4rem 0 .3rem; font-size: 1rem }
h3, dd { overflow-wrap: anywhere }
p, dt, figcaption, thead { color: #626874 } p { margin: .2rem 0 .7rem }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1rem 1rem } dd { margin: 0 }
.table { overflow: auto; max-height: 42rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #e4e1d9; text-align: right }
th { font-weight: 500 } thead th { position: sticky; top: 0; background: #faf9f6 }
tr > :first-child, .worded tr > :last-child { text-align: left }
.figures { display: grid; grid-template-columns: repeat(auto-fit, minmax(17rem, 1fr)); gap: 1rem }
figure { margin: 0; max-width: 40rem } img { max-width: 100%; max-height: 34rem }
svg text { font-size: 12px; fill: #626874 }
ul { display: flex; flex-wrap: wrap; gap: .1rem 1rem; margin: .3rem 0; padding: 0;
  list-style: none }
li i { display: inline-block; width: .8em; height: .8em; margin-right: .35em; border-radius: 50% }
"""

Log = Sequence[Mapping[str, Any]]


def write_page(
    path: Path, facts: Mapping[str, str], evaluation: Evaluation | None, log: Log, up: str
) -> None:
    """``facts`` say what was scored, and ``log`` has the entries of a run's log."""
    page = Element("html", lang="en")
    head, body = SubElement(page, "head"), SubElement(page, "body")
    SubElement(head, "meta", name="generator", content="sparseconv")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY})
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    SubElement(head, "style").text = _STYLE
    title = "Nothing was held out to score"
    if evaluation:
        title = f"{evaluation.scores.miou:.1f} mIoU, {evaluation.scores.accuracy:.1f}% accuracy"
    _text(head, "title", title)
    _text(body, "h1", title)
    listing = SubElement(body, "dl")
    for name, value in facts.items():
        _text(listing, "dt", name)
        entries = SubElement(listing, "dd")
        # Apart, so that a name that runs from right to left does not take its neighbours along.
        for entry in value.split(","):
            _text(entries, "bdi", entry).tail = ","
        entries[-1].tail = None
    if evaluation:
        _add_scores(body, evaluation)
    if log:
        _add_curves(body, log, evaluation.classes if evaluation else ())
    if evaluation:
        _section(body, "Errors", "The scans with the lowest scores.")
        for comparison, scores in evaluation.examples:
            _add_pictures(body, comparison, scores, up)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as stream:
        stream.write(b"<!doctype html>\n" + tostring(page, "unicode", method="html").encode())


def _text(parent: Element, tag: str, text: str) -> Element:
    element = SubElement(parent, tag)
    element.text = printable(text)
    return element


def _section(body: Element, title: str, explanation: str) -> None:
    _text(body, "h2", title)
    _text(body, "p", explanation)


def _table(body: Element, table: Table, kind: str = "") -> list[list[Element]]:
    """Returns the cells below the headings, without each row's name."""
    element = SubElement(SubElement(body, "div", {"class": f"table {kind}".strip()}), "table")
    headings = SubElement(SubElement(element, "thead"), "tr")
    for heading in table[0]:
        _text(headings, "th", heading)
    rows, cells = SubElement(element, "tbody"), []
    for name, *values in table[1:]:
        _text(row := SubElement(rows, "tr"), "th", name)
        cells.append([_text(row, "td", value) for value in values])
    return cells


def _add_scores(body: Element, evaluation: Evaluation) -> None:
    scores = evaluation.scores
    _section(
        body,
        "Classes",
        "Precision is the share of a class's predictions that are right, and recall the share of "
        "its true points that were found. IoU falls with both.",
    )
    rows = _table(body, class_table(scores), "worded")
    for (cell, *_), iou in zip(rows, scores.iou.values(), strict=True):
        bar = f"linear-gradient(90deg, #c4dcc0 {iou:.0f}%, transparent 0)"
        cell.set("style", f"min-width: 7rem; background: {bar}")

    _section(body, "Confusion", "Points, shaded by their share of the true class.")
    table = confusion_table(scores)
    for (name, *counts), cells in zip(table[1:], _table(body, table), strict=True):
        for predicted, count, cell in zip(table[0][1:], counts, cells, strict=True):
            share = int(count.replace(",", "")) / scores.points[name]
            color = "90, 160, 90" if predicted == name else "222, 45, 38"
            cell.set("style", f"background: rgba({color}, {0.6 * share**0.5:.2f})")
            cell.set("title", f"{share:.1%}")

    _section(body, "Scans", "Worst first. Each is scored on the classes that its truth has.")
    _table(body, file_table(evaluation.files), "worded")
    if evaluation.unscored:
        _text(body, "p", f"No point of any class: {', '.join(evaluation.unscored)}")


def _add_curves(body: Element, log: Log, names: Iterable[str]) -> None:
    _section(body, "Training", "If the scores still rise at the end, more epochs will help.")
    figures = SubElement(body, "div", {"class": "figures"})
    charts = {"Loss": {"loss": Curve(_INK, [(entry["step"], entry["loss"]) for entry in log])}}
    if scored := [(entry["step"], entry["validation"]) for entry in log if "validation" in entry]:
        curves = charts["IoU in validation, %"] = {}
        for index, name in enumerate(names):
            if points := [(step, s["iou"][name]) for step, s in scored if name in s["iou"]]:
                curves[name] = Curve(class_color(name, index), points, 2)
        curves["mean IoU"] = Curve(_INK, [(step, scores["miou"]) for step, scores in scored], 3)
    for title, curves in charts.items():
        _text(figure := SubElement(figures, "figure"), "figcaption", title)
        figure.append(line_chart(curves, "step"))
        if len(curves) > 1:
            _legend(figure, {name: (curve.color, "") for name, curve in curves.items()})


def _add_pictures(body: Element, comparison: Comparison, scores: Scores, up: str) -> None:
    name, xyz, truth, predicted = comparison
    _text(body, "h3", f"{name}: {scores.miou:.1f} mIoU")
    figures, names = SubElement(body, "div", {"class": "figures"}), dict(enumerate(scores.names))
    panels = {"Truth": by_label(truth, names), "Prediction": by_label(predicted, names)}
    if (truth >= 0).any():
        panels["Errors"] = by_error(predicted, truth)
    rows, radius = frame(xyz)
    shown = xyz[rows].astype(np.float64)
    if up == NO_UP:
        shown, camera = upright(shown, towards_camera(shown)), PLAN
    else:
        camera = clearest_camera(shown)
    rendering = Rendering(shown, camera, _PICTURE_SIZE, radius)
    for title, colouring in panels.items():
        rendering.image(colouring.colors[rows]).save(data := io.BytesIO(), "WEBP", quality=85)
        source = f"data:image/webp;base64,{base64.b64encode(data.getvalue()).decode()}"
        _text(figure := SubElement(figures, "figure"), "figcaption", title)
        SubElement(figure, "img", src=source, alt=title)
        _legend(figure, colouring.legend)


def _legend(figure: Element, legend: Legend) -> None:
    entries = SubElement(figure, "ul")
    for name, (color, remark) in legend.items():
        SubElement(entry := SubElement(entries, "li"), "i", style=f"background: {css_color(color)}")
        _text(entry, "bdi", name).tail = f" {remark}"
