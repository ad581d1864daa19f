"""How well MinkUNet34C uses a CPU.

    python benchmarks/cpu.py [PART ...] [--scene FILE@METRES] [--rounds N]

Things that are compared take turns, and the median of each is reported, since a shared machine's
speed drifts. `memory` runs each library and size in a process of its own, on Linux.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import floor
import race
import scenes
import torch
from libraries import LIBRARIES
from scenes import Batch, Scene

import sparseconv as sc

Step = Callable[[], Any]
OURS = LIBRARIES["sparseconv"]()
WORK = {"optimised": partial(race.inference, folded=True), "training step": race.training}
SQUARE = 2048
NARROW = 32  # channels, for `order`
SMALL = 100_000  # voxels, for `memory`


def medians(steps: dict[Any, Step], rounds: int) -> dict[Any, float]:
    """Seconds. The first round is not counted."""
    times: dict[Any, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def compare(title: str, steps: dict[str, Step], rounds: int) -> None:
    report = (f"{name} {seconds:.3f} s" for name, seconds in medians(steps, rounds).items())
    print(f"{title}:", ", ".join(report), flush=True)


def whole(scene: Scene) -> list[Batch]:
    return scenes.views(scene, 1, "cpu")[:1]


def efficiency(scene: Scene, rounds: int) -> None:
    flops = sum(layer.flops for layer in floor.layers(whole(scene)[0]))
    rows = flops // (2 * SQUARE**2 * 8)  # eight such products are the network's arithmetic
    a, b, out = torch.randn(rows, SQUARE), torch.randn(SQUARE, SQUARE), torch.empty(rows, SQUARE)
    steps = {
        "matmul": lambda: [torch.matmul(a, b, out=out) for _ in range(8)],
        "optimised": race.inference(OURS, whole(scene), "fp32", True),
        "forward": race.inference(OURS, whole(scene), "fp32", False),
        "train": race.training(OURS, whole(scene), "fp32"),
    }
    matmul, optimised, forward, train = medians(steps, rounds).values()
    print(
        f"{scene.name}: optimised {flops / optimised / 1e9:.0f} useful GFLOP/s, torch.matmul "
        f"{flops / matmul / 1e9:.0f} ({matmul / optimised:.2f}); a training step {train:.2f} s, "
        f"a forward pass {forward:.2f} s ({train / forward:.2f})"
    )


def threads(scene: Scene, rounds: int) -> None:
    """torch.matmul's gain shows how many physical cores lie behind the logical ones."""
    most, (a, out) = torch.get_num_threads(), torch.randn(2, 2 * SQUARE, 2 * SQUARE)
    work = {
        "optimised": race.inference(OURS, whole(scene), "fp32", True),
        "torch.matmul": lambda: torch.matmul(a, a, out=out),
    }

    def step(count: int, name: str) -> None:
        torch.set_num_threads(count)
        work[name]()

    counts = sorted({1, max(most // 2, 1), most})
    times = medians({(n, name): partial(step, n, name) for n in counts for name in work}, rounds)
    for name in work:
        gains = (f"{n} threads {times[1, name] / times[n, name]:.2f}x" for n in counts[1:])
        print(f"{scene.name}: {name} on 1 thread {times[1, name]:.2f} s,", ", ".join(gains))


def types(scene: Scene, rounds: int) -> None:
    """Each type on the best instruction set, and bf16 on each of those with AVX-512."""
    from sparseconv.backends._cpu import instruction_sets

    def step(instruction_set: str, work: Step) -> None:
        with sc.options(instruction_set=instruction_set):
            work()

    best, *others = instruction_sets
    cases = [(precision, best) for precision in ("fp32", "fp16", "bf16")]
    cases += [("bf16", name) for name in others if name.startswith("avx512")]
    for title, prepare in WORK.items():
        steps = {
            f"{precision} {name}": partial(step, name, prepare(OURS, whole(scene), precision))
            for precision, name in cases
        }
        compare(f"{scene.name}, {title}", steps, rounds)


def order(scene: Scene, rounds: int) -> None:
    """The whole network, and one narrow layer at batch 4, on each order of the rows."""
    for title, prepare in WORK.items():
        views = reordered(whole(scene)[0])
        steps = {name: prepare(OURS, [view], "fp32") for name, view in views.items()}
        compare(f"{scene.name}, {title}", steps, rounds)
    views = reordered(scenes.views(scene, 4, "cpu")[0])
    conv = OURS.conv(NARROW, NARROW, 3, 0, False)
    steps = {name: race.layer(OURS, view, "fp32", conv) for name, view in views.items()}
    compare(f"{scene.name}, a layer of {NARROW} channels at batch 4", steps, rounds)


def reordered(view: Batch) -> dict[str, Batch]:
    """In the scanner's order, with each sample along a Z-order curve, and shuffled."""
    axes, bits = view.coords[:, 1:].long(), range(20)
    keys = sum((axes[:, axis] >> bit & 1) << 3 * bit + axis for axis in range(3) for bit in bits)
    curve = torch.argsort(keys)
    orders = {
        "as scanned": torch.arange(len(axes)),
        "Z-order": curve[torch.argsort(view.coords[curve, 0], stable=True)],
        "shuffled": torch.randperm(len(axes)),
    }
    return {name: replace(view, coords=view.coords[rows]) for name, rows in orders.items()}


def _alone(library: str, view: Batch, rounds: int) -> tuple[float, float]:
    """Seconds, and the process's peak memory in MB."""
    step = race.inference(LIBRARIES[library](), [view], "fp32", False)
    return medians({0: step}, rounds)[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory(scene: Scene, rounds: int) -> None:
    sizes = (scenes.resized(scene, voxels, "cpu") for voxels in (SMALL, 10 * SMALL))
    runs = [("spconv", whole(scene)[0]), *(("sparseconv", v) for v in (*whole(scene), *sizes))]
    for library, view in runs:
        title = f"{scene.name}: {library}, {len(view.coords)} voxels:"
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            try:
                seconds, peak = pool.apply(_alone, (library, view, rounds))
            except ImportError as error:
                print(title, error)
            else:
                print(title, f"{seconds:.2f} s, {peak:.0f} MB", flush=True)


PARTS = {part.__name__: part for part in (efficiency, threads, types, order, memory)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    scenes.add_option(parser)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    print(sc.backends.select(torch.empty(0)))
    for scene in scenes.load(args.scene):
        for name in args.parts or PARTS:
            PARTS[name](scene, args.rounds)


if __name__ == "__main__":
    main()
