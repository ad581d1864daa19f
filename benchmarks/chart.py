"""Draw the network rows of a race as an SVG bar chart.

python benchmarks/chart.py ROWS.jsonl docs/images/race.svg
"""

from __future__ import annotations

import sys
from html import escape
from pathlib import Path

from ratios import MODEL as OURS
from ratios import RECORDED, read

PEER = "spconv"
LEFT, BAR, HEIGHT, PITCH = 230, 420, 11, 32
COLOURS = {PEER: "#a8adb5", OURS: "#1f6feb"}


def text(x: float, y: float, words: str, extra: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {extra}>{escape(words)}</text>'


def main(source: str, target: str) -> None:
    rows = read(RECORDED) | read(Path(source))
    for library, row in list(rows):  # the peer has one way to train
        if library == PEER and row.startswith("train"):
            rows[PEER, f"{row} fused"] = rows[PEER, row]
    names = [row for library, row in rows if library == OURS and (PEER, row) in rows]
    names = [name for name in names if name.startswith(("infer", "train"))]
    parts = [text(10, 20, "MinkUNet34C, median time; each pair has its own scale")]
    for index, (library, colour) in enumerate(COLOURS.items()):
        parts.append(
            text(LEFT + 250 + 70 * index, 20, library, f'fill="{colour}" font-weight="bold"')
        )
    for index, name in enumerate(names):
        top, times = 36 + index * PITCH, {library: rows[library, name]["ms"] for library in COLOURS}
        label = name.replace("folded", "optimised").replace("fused", "optimised")
        parts.append(text(LEFT - 10, top + HEIGHT + 4, label, 'text-anchor="end"'))
        for place, (library, ms) in enumerate(times.items()):
            y, width = top + place * (HEIGHT + 1), BAR * ms / max(times.values())
            size = f'width="{width:.0f}" height="{HEIGHT}"'
            parts.append(f'<rect x="{LEFT}" y="{y}" {size} fill="{COLOURS[library]}"/>')
            gain = f", {times[PEER] / ms:.1f}x" if library == OURS else ""
            parts.append(
                text(LEFT + width + 6, y + HEIGHT - 1, f"{ms:.1f} ms{gain}", 'font-size="11"')
            )
    size = f'width="{LEFT + BAR + 70}" height="{40 + len(names) * PITCH}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    Path(target).write_text("\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
