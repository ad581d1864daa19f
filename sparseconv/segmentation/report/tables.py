"""Scores as tables of text, for a terminal or a page."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence

from .metrics import Scores

Table = list[list[str]]
"""Rows of cells, of which the first are the headings."""

NO_CLASS = "no class"


def class_table(scores: Scores) -> Table:
    rows = [["class", "IoU %", "precision", "recall", "points", "most often taken for"]]
    for name, points in scores.points.items():
        shares = (f"{s[name]:.1f}" for s in (scores.iou, scores.precision, scores.recall))
        rows.append([name, *shares, f"{points:,}", _commonest_error(scores, name)])
    return rows


def confusion_table(scores: Scores) -> Table:
    """A row for each true class, and a column for each class that is true or predicted."""
    names = [*scores.names, NO_CLASS]
    columns = [
        i for i, n in enumerate(scores.names) if n in scores.points or scores.matrix[:, i].any()
    ]
    columns += [-1] * bool(scores.matrix[:, -1].any())
    rows = [["true \\ predicted", *(names[i] for i in columns)]]
    for name, counts in zip(scores.names, scores.matrix, strict=True):
        if counts.any():
            rows.append([name, *(f"{count:,}" for count in counts[columns])])
    return rows


def file_table(files: Sequence[tuple[str, Scores]]) -> Table:
    rows = [["file", "mIoU", "accuracy", "points", "worst class"]]
    for name, scores in files:
        worst = min(scores.iou, key=scores.iou.__getitem__)
        figures = f"{scores.miou:.1f}", f"{scores.accuracy:.1f}", f"{scores.matrix.sum():,}"
        rows.append([name, *figures, f"{worst} ({scores.iou[worst]:.1f})"])
    return rows


def _commonest_error(scores: Scores, name: str) -> str:
    errors = scores.matrix[own := scores.names.index(name)].copy()
    errors[own] = 0
    other = [*scores.names, NO_CLASS][errors.argmax()]
    return f"{other} ({100 * errors.max() / scores.points[name]:.1f}%)" if errors.any() else ""


def printable(text: str) -> str:
    """File and field names may hold line breaks, terminal controls and bytes that are not text."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def summary(scores: Scores) -> str:
    totals = [["mIoU", f"{scores.miou:.1f}"], ["accuracy", f"{scores.accuracy:.1f}"]]
    lines = aligned([*class_table(scores), *totals], words=(0, 5)).splitlines()
    lines.insert(-2, "-" * _width(lines[-1]))
    return "\n".join(lines)


def aligned(table: Table, words: Sequence[int] = (0,)) -> str:
    """The columns in ``words`` are set flush left, and the others flush right."""
    table = [[printable(cell) for cell in row] for row in table]
    widths = [max(_width(r[i]) for r in table if i < len(r)) for i in range(len(table[0]))]

    def padded(index: int, cell: str) -> str:
        gap = " " * (widths[index] - _width(cell))
        return cell + gap if index in words else gap + cell

    return "\n".join("  ".join(padded(*entry) for entry in enumerate(r)).rstrip() for r in table)


def _width(text: str) -> int:
    """In a terminal's cells."""
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in spacing)
