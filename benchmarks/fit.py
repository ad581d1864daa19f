"""Fit the full-size `SPVCNN` and `PointTransformerV3` to one labelled scan.

    python benchmarks/fit.py SCAN.npz [--voxel 0.05] [--steps 250]

The file has ``xyz`` [P, 3] in metres, ``intensity`` [P], and ``labels`` [P] from zero, with -1 for
none. The accuracy is that of the labelled points, in eval mode. It shows that a network can learn,
and not how well it generalises.
"""

from __future__ import annotations

import argparse
import time

import numpy as np
import timing
import torch
from torch import Tensor

import sparseconv as sc


def fit(name: str, xyz: Tensor, features: Tensor, labels: Tensor, args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    x, inverse = sc.voxelize(xyz, features, args.voxel)
    with torch.device(args.device):
        model = getattr(sc.models, name)(features.shape[1], int(labels.max()) + 1)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, args.rate, total_steps=args.steps, pct_start=0.15
    )

    def logits() -> Tensor:
        with torch.autocast(args.device, torch.bfloat16, enabled=args.device == "cuda"):
            return model(x, xyz, args.voxel) if name == "SPVCNN" else model(x).features[inverse]

    def accuracy(scores: Tensor) -> float:
        return (scores.argmax(1) == labels)[labels >= 0].float().mean().item()

    start = time.perf_counter()
    for step in range(args.steps):
        scores = logits()
        loss = torch.nn.functional.cross_entropy(scores.float(), labels, ignore_index=-1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % max(args.steps // 5, 1) == 0:
            print(f"  step {step:4}: loss {loss.item():.3f}, {accuracy(scores):.1%}", flush=True)
    model.eval()
    with torch.no_grad():
        final, seconds = accuracy(logits()), time.perf_counter() - start
    print(f"{name}: {final:.2%} after {args.steps} steps on {len(x)} voxels, in {seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--voxel", type=float, default=0.05, help="in metres")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--rate", type=float, default=2e-3, help="the peak learning rate")
    args = parser.parse_args()

    scan = np.load(args.scan)
    xyz, intensity, labels = (
        torch.from_numpy(scan[name]).to(args.device) for name in ("xyz", "intensity", "labels")
    )
    features = torch.cat([xyz, intensity[:, None]], 1).double()
    features = ((features - features.mean(0)) / features.std(0).clamp(min=1e-9)).float()
    print(f"{timing.machine(args.device)}; {len(xyz)} points")
    for name in ("SPVCNN", "PointTransformerV3"):
        fit(name, xyz, features, labels.long(), args)


if __name__ == "__main__":
    main()
