"""Print each speed bar beside what was measured; exit 1 if one is missed or has no figure.

python benchmarks/ratios.py ROWS.jsonl  # written by race.py --json, in one sitting
"""

from __future__ import annotations

import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

OURS, DROP_IN, PEER = "sparseconv", "sparseconv.minkowski", "spconv"
CHANNELS = 96, 32, 64, 128, 256

# Our library, what it races, the row, the figure, the ratio to reach, the ratio to aim for.
GPU = (
    (OURS, PEER, "infer {} x1 fp16", "ms", 4, 6),
    (OURS, PEER, "infer {} x1 fp16 folded", "ms", 5, 10),
    (OURS, PEER, "infer {} x4 fp16 folded", "ms", 2.5, 4),
    (OURS, PEER, "infer {} x1 tf32", "ms", 2.5, 4),
    (OURS, PEER, "train {} x4 fp16", "ms", 2.5, 4),
    (OURS, PEER, "layer {} x4 fp16 c{}", "busy_ms", 1.5, 2.2),
    (OURS, PEER, "infer {} x4 fp16 folded", "peak_mb", 1, 1.5),
    (OURS, PEER, "train {} x4 fp16", "peak_mb", 1, 1.5),
    (DROP_IN, PEER, "infer {} x1 fp16", "ms", 2, 4),
    (DROP_IN, PEER, "train {} x4 fp16", "ms", 2, 3),
    (DROP_IN, OURS, "infer {} x1 fp16 folded", "ms", 1 / 1.1, 1),
)
CPU = (
    (OURS, PEER, "infer {} x1 fp32", "ms", 1.5, 2),
    (OURS, PEER, "layer {} x1 fp32 c{}", "ms", 1.5, 2),
    (DROP_IN, PEER, "infer {} x1 fp32", "ms", 1.25, 1.7),
)


def read(path: str) -> dict[tuple[str, str], dict[str, Any]]:
    lines = map(json.loads, Path(path).read_text().splitlines())
    return {(line["library"], line["row"]): line for line in lines}


def main(path: str) -> int:
    rows = read(path)
    scenes = dict.fromkeys(row.split()[1] for _, row in rows)

    def ratio(ours: str, other: str, row: str, figure: str) -> float:
        if (ours, row) not in rows or (other, row) not in rows:
            return math.nan
        return float(rows[other, row][figure] / rows[ours, row][figure])

    cards = {row["card"] for row in rows.values()}
    if len(cards) != 1:
        sys.exit(f"expected rows from one device, got {sorted(cards)}")
    bars, missed = CPU if cards == {"cpu"} else GPU, 0
    for ours, other, row, figure, reach, aim in bars:
        for scene in scenes:
            names = {row.format(scene, channels) for channels in CHANNELS}
            ratios = [ratio(ours, other, name, figure) for name in names]
            value = statistics.geometric_mean(ratios)
            reached = value >= reach and min(ratios) >= min(reach, 1)  # no layer may be slower
            missed += not reached
            verdict = "ok" if reached else f"MISSED (least {min(ratios):.2f}x)"
            title = f"{ours:21}{row.format(scene, '*'):30}{figure:8}"
            print(f"{title}{value:6.2f}x {other:11}reach {reach:<6.3g}aim {aim:<4}{verdict}")
    print(f"{missed} of {len(bars) * len(scenes)} bars missed")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
