"""Feed an optimised MinkUNet34C a stream of clouds on the GPU, as a live sensor would.

    python benchmarks/sweeps.py [--scene FILE@METRES] [--sweeps N]

First it prints the latency over sweeps of varying size, and how often a graph was captured.
Then it compares clouds of 0 to 2 million voxels with the portable back end in fp64.
"""

from __future__ import annotations

import argparse
import copy
import sys
import time

import numpy as np
import scenes
import torch

import sparseconv as sc

from networks import CLASSES, IN_CHANNELS

SIZES = (100_000, 0, 1, 1_000, 2_000_000, 30_000, 500_000, 100_001)
TOLERANCE = {torch.float16: 3e-3, torch.bfloat16: 2.4e-2, torch.float32: 3e-3}  # TF32 for the last


def features(rows: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(rows, IN_CHANNELS, device="cuda").to(dtype)


def latency(net: torch.nn.Module, scene: scenes.Scene, sweeps: int) -> None:
    random = np.random.default_rng(1)
    draws = zip(random.uniform(0, 6.28, 40), random.uniform(0.6, 1, 40), strict=True)
    clouds = [scenes.voxelise(scene.points, scene.metres, *draw) for draw in draws]
    coords = [scenes.batch_of([cloud], "cuda").coords for cloud in clouds]
    most = max(map(len, coords))
    fast = sc.optimize_for_inference(net, dtype=torch.float16, max_voxels=most)
    feats, times = features(most, torch.float16), []
    for _ in range(sweeps + 1):
        sites = coords[random.integers(len(coords))]
        sites = sites[: len(sites) - random.integers(len(sites) // 50 + 1)]
        start = time.perf_counter()
        fast(sc.SparseTensor(feats[: len(sites)], sites))
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    median, worst = np.percentile(times[1:], [50, 99])
    print(
        f"{scene.name}: first call {times[0]:.0f} ms; {sweeps} sweeps of up to {most} voxels, "
        f"median {median:.2f} ms, 99th percentile {worst:.2f} ms ({worst / median:.2f}x); "
        f"captures {fast._runner.captures}"
    )


def agrees(net: torch.nn.Module, scene: scenes.Scene) -> bool:
    models = {dtype: sc.optimize_for_inference(net, dtype=dtype) for dtype in TOLERANCE}
    reference, passed = copy.deepcopy(net).double(), True
    for voxels in SIZES:
        coords, feats = (
            scenes.resized(scene, voxels, "cuda").coords,
            features(voxels, torch.float32),
        )
        with sc.options(backend="portable"), torch.no_grad():
            want = reference(sc.SparseTensor(feats.double(), coords)).features
        report = []
        for dtype, fast in models.items():
            got, again = (fast(sc.SparseTensor(feats, coords)).features for _ in range(2))
            error = float((got - want).norm() / want.norm()) if voxels else 0.0
            same = got.shape == want.shape and torch.equal(got, again)
            passed &= same and error < TOLERANCE[dtype]
            report.append(f"{dtype} {error:.1e}{'' if same else ' NOT REPEATABLE'}")
        print(f"{scene.name}: {voxels:>9} voxels, relative error", *report, sep="  ", flush=True)
    return passed


def calibrated(scene: scenes.Scene) -> torch.nn.Module:
    """With fresh running statistics, the logits would be little more than the head's bias."""
    net = sc.models.MinkUNet34C(IN_CHANNELS, CLASSES).cuda()
    coords = scenes.resized(scene, 100_000, "cuda").coords
    with torch.no_grad():
        for _ in range(30):
            net(sc.SparseTensor(features(len(coords), torch.float32), coords))
    return net.eval()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    scenes.add_option(parser)
    parser.add_argument("--sweeps", type=int, default=2000)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True
    passed = True
    for scene in scenes.load(args.scene):
        latency(sc.models.MinkUNet34C(IN_CHANNELS, CLASSES).cuda(), scene, args.sweeps)
        passed &= agrees(calibrated(scene), scene)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
