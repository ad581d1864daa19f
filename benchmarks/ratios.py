"""Print each speed bar beside what was measured; exit 1 if one is missed or has no figure.

    python benchmarks/ratios.py ROWS.jsonl [--only GROUP,...]  # rows are written by race.py --json

On a GPU, a peer's row that is not in ROWS comes from peers.jsonl, and its ratio is marked *.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

MODEL, LAYERS = "sparseconv", "sparseconv.nn"
MINKOWSKI, SPCONV = "sparseconv.minkowski", "sparseconv.spconv"
RECORDED = Path(__file__).with_name("peers.jsonl")
Rows = dict[tuple[str, str], dict[str, Any]]


class Bar(NamedTuple):
    group: str
    libraries: tuple[str, ...]
    row: str  # {scene} is each scene in turn; {c} is all of `channels`, as a geometric mean
    reach: float
    aim: float
    figure: str = "ms"
    peer: str = "spconv"
    channels: tuple[int, ...] = (0,)


WIDTHS = (96, 32, 64, 128, 256)
GPU = (
    Bar("program", (MODEL,), "infer {scene} x1 fp16", 4, 7),
    Bar("program", (LAYERS, MINKOWSKI), "infer {scene} x1 fp16", 3, 5),
    Bar("program", (MODEL,), "train {scene} x4 fp16", 3.4, 5),
    Bar("program", (LAYERS, MINKOWSKI), "train {scene} x4 fp16", 3, 4),
    Bar("program", (LAYERS, MINKOWSKI), "infer {scene} x1 fp16 folded", 6.3, 12),
    Bar("program", (LAYERS, MINKOWSKI), "train {scene} x4 fp16 fused", 4, 8),
    Bar("drop-in", (SPCONV,), "infer {scene} x1 fp16", 2.3, 4),
    Bar("drop-in", (SPCONV,), "infer {scene} x1 fp16 folded", 6, 12),
    Bar("drop-in", (SPCONV,), "train {scene} x4 fp16", 2.5, 4),
    Bar("drop-in", (SPCONV,), "train {scene} x4 fp16 fused", 4, 8),
    Bar("drop-in", (LAYERS, SPCONV), "detect lidar x1 fp16", 2, 4),
    Bar("drop-in", (LAYERS, SPCONV), "detect lidar x1 fp16", 0.8, 1.5, "peak_mb"),
    Bar("drop-in", (LAYERS, SPCONV), "detect lidar x1 fp16 folded", 4, 8),
    Bar("drop-in", (LAYERS, SPCONV), "detect lidar x4 fp16 step", 2.7, 5),
    Bar("kernels", (MODEL,), "infer {scene} x1 fp16 folded", 8, 12),
    Bar("kernels", (MODEL,), "infer {scene} x4 fp16 folded", 4.5, 7),
    Bar("kernels", (MODEL,), "infer {scene} x4 fp16 folded", 1.25, 2, "peak_mb"),
    Bar("kernels", (MODEL,), "infer {scene} x1 tf32", 3.5, 6),
    Bar("kernels", (MODEL,), "infer lidar x1 fp32", 2.5, 4),
    Bar("kernels", (MODEL,), "train {scene} x4 fp16 fused", 5, 8),
    Bar("kernels", (MODEL,), "train {scene} x4 fp16 fused", 1.4, 2, "peak_mb"),
    Bar("kernels", (MODEL,), "layer {scene} x4 fp16 c{c}", 2.3, 3, "busy_ms", "spconv", WIDTHS),
    Bar("kernels", (MODEL,), "wide room x4 fp16 c{c}", 1.7, 2.2, "ms", "flexgemm", (128, 256, 512)),
)  # fmt: skip
CPU = (
    Bar("program", (MODEL,), "infer {scene} x1 fp32", 1.5, 4),
    Bar("program", (MINKOWSKI,), "infer {scene} x1 fp32", 1.25, 3),
    Bar("program", (MODEL,), "layer {scene} x1 fp32 c{c}", 1.5, 3, channels=WIDTHS),
    Bar("drop-in", (SPCONV,), "infer {scene} x1 fp32", 1.25, 3),
    Bar("drop-in", (LAYERS, SPCONV), "detect lidar x1 fp32", 1.5, 3),
)


def read(path: Path) -> Rows:
    lines = map(json.loads, path.read_text().splitlines())
    return {(line["library"], line["row"]): line for line in lines}


def judge(bar: Bar, library: str, scene: str, rows: Rows, recorded: Rows) -> bool:
    ratios, mark = [], " "
    for channels in bar.channels:
        name = bar.row.format(scene=scene, c=channels)
        theirs = bar.peer, name.removesuffix(" fused")  # the peers have one way to train
        ours, peer = rows.get((library, name)), rows.get(theirs) or recorded.get(theirs)
        ratios.append(peer[bar.figure] / ours[bar.figure] if ours and peer else math.nan)
        mark = mark if theirs in rows or not recorded else "*"
    value = statistics.geometric_mean(ratios)
    reached = value >= bar.reach and min(ratios) >= min(1, bar.reach)  # no layer may be slower
    title = f"{bar.group:8}{library:21}{bar.row.format(scene=scene, c='*'):29}{bar.figure:8}"
    goals = f"reach {bar.reach:<5}aim {bar.aim:<4}"
    print(f"{title}{value:6.2f}x{mark}{bar.peer:9}{goals}{'ok' if reached else 'MISSED'}")
    return reached


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", type=Path)
    parser.add_argument("--only", default="", help="of program, drop-in and kernels")
    args = parser.parse_args()
    rows = read(args.rows)
    cards = {row["card"] for row in rows.values()}
    if len(cards) != 1:
        parser.error(f"expected rows from one device, got {sorted(cards)}")
    on_cpu = cards == {"cpu"}
    recorded = {} if on_cpu else read(RECORDED)
    verdicts = [
        judge(bar, library, scene, rows, recorded)
        for bar in (CPU if on_cpu else GPU)
        if any(part in bar.group for part in args.only.split(","))
        for library in bar.libraries
        for scene in (("lidar", "room") if "{scene}" in bar.row else ("",))
    ]
    print(f"{verdicts.count(False)} of {len(verdicts)} bars missed")
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
