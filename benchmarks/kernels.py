"""Which kernels take the GPU's time in the optimised MinkUNet34C, in fp16.

python benchmarks/kernels.py [--scene FILE@METRES] [--top N]

Kernels overlap, so each is charged from the end of those that began before it.
"""

from __future__ import annotations

import argparse
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import race
import scenes
from libraries import LIBRARIES
from scenes import VIEWS


def short(name: str) -> str:
    """A kernel's name without its namespaces, template arguments and parameters."""
    return re.split(r"[<(]", name.replace("(anonymous namespace)", ""))[0].split("::")[-1].strip()


def report(title: str, step: Callable[[], Any], top: int) -> None:
    for _ in range(VIEWS):
        step()
    spent: Counter[str] = Counter()
    end = 0.0
    for kernel in sorted(race.kernels(step), key=lambda kernel: kernel.time_range.start):
        start, end = max(end, kernel.time_range.start), max(end, kernel.time_range.end)
        spent[short(kernel.name)] += end - start
    print(f"{title}: {spent.total() / VIEWS / 1e3:.2f} ms in kernels")
    for name, time in spent.most_common(top):
        print(f"  {time / spent.total():6.1%}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    scenes.add_option(parser)
    parser.add_argument("--top", type=int, default=20, help="how many kernels to list")
    args = parser.parse_args()
    ours = LIBRARIES["sparseconv"]()
    for scene in scenes.load(args.scene):
        one, four = (scenes.views(scene, size, "cuda") for size in (1, 4))
        report(f"{scene.name}, inference", race.inference(ours, one, "fp16", True), args.top)
        report(
            f"{scene.name}, training at batch 4", race.training(ours, four, "fp16", True), args.top
        )


if __name__ == "__main__":
    main()
