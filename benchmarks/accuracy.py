"""Train with several seeds, score each model on other scans, and print the medians.

    python benchmarks/accuracy.py TRAIN --test DATA [DATA ...] [--seeds 3] [--together] [--keep DIR]

Any other flag, such as --classes or --minutes, goes to `sparseconv train`. A time is that of the
whole command, start-up included.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from sparseconv.datasets import LabelledFiles
from sparseconv.segmentation import load
from sparseconv.segmentation.report.evaluation import evaluate


def train(data: Path, flags: list[str], run: Path, seed: int) -> float:
    command = [sys.executable, "-m", "sparseconv", "train", data, "--out", run, f"--seed={seed}"]
    start = time.perf_counter()
    subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("train", type=Path)
    parser.add_argument("--test", type=Path, nargs="+", required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--together", action="store_true", help="train them all at the same time")
    parser.add_argument("--keep", type=Path, help="a folder for the runs, which are seed_N")
    args, flags = parser.parse_known_args()

    scenes = {data: list(LabelledFiles(data)) for data in args.test}
    results: dict[Path, list[float]] = {data: [] for data in args.test}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.seeds) as pool:
        runs = [(args.keep or Path(scratch)) / f"seed_{seed}" for seed in range(args.seeds)]
        # Scoring must not take cores from a run that is being timed.
        job, seeds = partial(train, args.train, flags), range(args.seeds)
        times = list(pool.map(job, runs, seeds)) if args.together else map(job, runs, seeds)
        for run, seconds in zip(runs, times, strict=True):
            last = json.loads((run / "log.json").read_text())[-1]
            print(f"{run.name}: {seconds:.0f} s, {last['step']} steps in {last['seconds']:.0f} s")
            for data in args.test:
                scores = evaluate(load(run), scenes[data]).scores
                latest = evaluate(load(run / "last.safetensors"), scenes[data]).scores.miou
                results[data].append(scores.miou)
                ious = ", ".join(f"{name} {iou:.1f}" for name, iou in scores.iou.items())
                print(f"  {data}: {scores.miou:.1f} ({ious}); last model {latest:.1f}", flush=True)
    for data, mious in results.items():
        print(f"median mIoU on {data}: {statistics.median(mious):.1f}")


if __name__ == "__main__":
    main()
