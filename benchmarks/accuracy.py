"""Train on each task with the defaults, score it, and print one table.

    python benchmarks/accuracy.py TASK... [--seeds 3] [--scribbles 0.01] [--together] [--keep DIR]

A TASK is a folder with `train/`, one or more other folders of scans to score, and perhaps a file
`args` with flags for `sparseconv train`. Any other flag here goes there too, before those. A
`baselines.json` beside the tasks may give a score to compare with, by the task's name. Times are
those of the whole command, start-up included.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import sparseconv as sc
from sparseconv.segmentation.report.evaluation import evaluate

STROKE_POINTS, STROKE_AMONG = 30, 400


class Run(NamedTuple):
    folder: Path
    seconds: float
    cpu_seconds: float


def train(data: Path, flags: list[str], folder: Path) -> Run:
    command = [sys.executable, "-m", "sparseconv", "train", data, "--out", folder, *flags]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Run(folder, time.perf_counter() - start, usage.ru_utime + usage.ru_stime)


def scribbled(data: Path, share: float, folder: Path) -> Path:
    """Copies of the scans with labels only under short straight strokes, each within one class.

    Every other stroke goes to a class at random, as someone would look out for the rare ones.
    """
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for path in sorted(data.iterdir()):
        cloud = sc.io.read(path)
        codes = cloud.attributes["classification"]
        found, counts = np.unique(codes, return_counts=True)
        kept, strokes = np.zeros(len(codes), bool), 0
        while kept.mean() < share:
            code = rng.choice(codes if strokes % 2 else found[counts > STROKE_AMONG / 2])
            offsets = cloud.xyz - cloud.xyz[rng.choice(np.flatnonzero(codes == code))]
            near = np.argsort(np.square(offsets).sum(axis=1))[:STROKE_AMONG]
            rows = near[np.argsort(np.abs(offsets[near, :2] @ rng.normal(size=2)))[:STROKE_POINTS]]
            kept[rows[codes[rows] == code]] = True
            strokes += 1
        cloud.attributes["classification"] = codes * kept
        sc.io.write(folder / path.name, cloud)
    return folder


def print_rows(task: Path, runs: list[Run]) -> None:
    baselines = task.parent / "baselines.json"
    baseline = json.loads(baselines.read_text()).get(task.name, "") if baselines.exists() else ""
    seconds = statistics.median(run.seconds for run in runs)
    times = f"{seconds:.0f} ({statistics.median(run.cpu_seconds for run in runs):.0f})"
    for data in sorted(path for path in task.iterdir() if path.is_dir() and path.name != "train"):
        scenes = list(sc.datasets.LabelledFiles(data))
        scores = [evaluate(sc.segmentation.load(run.folder), scenes).scores for run in runs]
        middle = sorted(scores, key=lambda each: each.miou)[(len(scores) - 1) // 2]
        seeds = ", ".join(f"{each.miou:.1f}" for each in scores)
        classes = ", ".join(f"{name} {iou:.1f}" for name, iou in middle.iou.items())
        cells = f"{task.name}/{data.name}", baseline, f"{middle.miou:.1f}", seeds, times, classes
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("tasks", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scribbles", type=float, help="keep only this share of the labels")
    parser.add_argument("--together", action="store_true", help="train all at the same time")
    parser.add_argument("--keep", type=Path, help="a folder for the runs, which are TASK_SEED")
    args, flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as scratch:
        jobs = []
        for task in args.tasks:
            data, own = task / "train", task / "args"
            if args.scribbles:
                data = scribbled(data, args.scribbles, Path(scratch, task.name))
            given = [*flags, *shlex.split(own.read_text() if own.exists() else "")]
            for seed in range(args.seeds):
                folder = (args.keep or Path(scratch)) / f"{task.name}_{seed}"
                jobs.append((data, [*given, f"--seed={seed}"], folder))
        # Scoring comes afterwards, so that it takes no cores from a run that is being timed.
        with ThreadPoolExecutor(len(jobs) if args.together else 1) as pool:
            runs = list(pool.map(lambda job: train(*job), jobs))
        print("| Scored on | Baseline | mIoU | By seed | Seconds (of CPU) | IoU by class |")
        print("|---" * 6 + "|")
        for index, task in enumerate(args.tasks):
            print_rows(task, runs[index * args.seeds : (index + 1) * args.seeds])


if __name__ == "__main__":
    main()
