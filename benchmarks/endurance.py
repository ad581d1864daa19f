"""Train on a fresh cloud at every step, with the cycle collector off, and watch the memory.

    python benchmarks/endurance.py [--scene FILE@METRES] [--steps N] [--points N] [--model NAME]
                                   [--optimised]

It prints the peaks of each fifth of the run, and fails if the last fifth's exceed the second's by
more than a fiftieth. The first fifth fills the caches. It needs Linux.
"""

from __future__ import annotations

import argparse
import gc
import math
import random
import resource
import sys
from pathlib import Path

import scenes
import timing
import torch

import sparseconv as sc

from networks import CLASSES, IN_CHANNELS

PARTS, GROWTH = 5, 1.02


def fresh_cloud(points: torch.Tensor, metres: float, most: int) -> sc.SparseTensor:
    """Up to ``most`` points around a random one, turned by a random angle."""
    around = points - points[random.randrange(len(points))]
    count = min(random.randint(most // 2, most), len(points))
    nearest = around[around.norm(dim=1).topk(count, largest=False, sorted=False).indices]
    angle = random.uniform(0, math.tau)
    c, s = math.cos(angle), math.sin(angle)
    turned = nearest @ nearest.new_tensor([[c, s, 0], [-s, c, 0], [0, 0, 1]])
    return sc.voxelize(turned, torch.randn(count, IN_CHANNELS, device=points.device), metres).tensor


def megabytes(device: str) -> dict[str, float]:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    used = {"host": pages * resource.getpagesize()}
    if device == "cuda":
        # Each call of torch.cuda.memory_allocated() leaves a reference cycle of some 20 kB.
        stats = torch.cuda.memory_stats_as_nested_dict()
        used["GPU, between steps"] = stats["allocated_bytes"]["all"]["current"]
        used["GPU, reserved"] = stats["reserved_bytes"]["all"]["current"]
    return {name: size / 2**20 for name, size in used.items()}


def stays_flat(scene: scenes.Scene, device: str, args: argparse.Namespace) -> bool:
    points = torch.from_numpy(scene.points - scene.points.mean(0)).float().to(device)
    net = sc.models.MinkUNet(IN_CHANNELS, CLASSES, args.model).to(device)
    run = sc.optimize_for_training(net) if args.optimised else net
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)

    def step() -> dict[str, float]:
        x = fresh_cloud(points, scene.metres, args.points)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = run(x).features
        torch.nn.functional.cross_entropy(logits.float(), x.features.argmax(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        del x, logits
        return megabytes(device)

    peaks, size = [], max(args.steps // PARTS, 1)
    for part in range(1, PARTS + 1):
        readings = [step() for _ in range(size)]
        peaks.append({name: max(each[name] for each in readings) for name in readings[0]})
        report = (f"{name} {peak:.0f} MB" for name, peak in peaks[-1].items())
        print(f"{scene.name}, to step {part * size}:", "; ".join(report), flush=True)
    return all(peak <= GROWTH * peaks[1][name] for name, peak in peaks[-1].items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    scenes.add_option(parser)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--points", type=int, default=100_000, help="the most in a cloud")
    parser.add_argument("--model", default="MinkUNet34C", choices=sc.models.VARIANTS)
    parser.add_argument("--optimised", action="store_true", help="through optimize_for_training")
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    print(timing.machine(args.device))
    gc.disable()
    flat = [stays_flat(scene, args.device, args) for scene in scenes.load(args.scene)]
    return 0 if all(flat) else 1


if __name__ == "__main__":
    sys.exit(main())
