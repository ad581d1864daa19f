"""Label a large LAZ file for speed and memory, and one scene in four ways for agreement.

    python benchmarks/survey.py RUN [--tile FILE] [--points 50e6] [--scene-points 1e6]

The scans are copies of a tile in metres, laid side by side: by default a generated street, which
has no returns. A time is that of one `label_scans` call in a new process, reading and writing
included; memory is the peak resident size of that process.
"""

from __future__ import annotations

import argparse
import copy
import math
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import laspy
import numpy as np
import torch

import sparseconv as sc
from sparseconv.segmentation.labelling.one_file import _WORKING
from sparseconv.segmentation.model.classifier import Classifier

FOOT = 0.3048


def in_a_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def lay_out(tile: Path, target: Path, points: int) -> None:
    """Write ``points`` points of mirrored copies of ``tile``, whose edges meet, in a square."""
    las = laspy.read(tile)
    header, records = copy.deepcopy(las.header), las.points.array
    local = [records[axis].astype(np.int64) - records[axis].min() for axis in "XY"]
    header.offsets = np.r_[np.floor(las.header.mins[:2]), header.offsets[2]]
    copies = math.ceil(points / len(records))
    side = math.ceil(math.sqrt(copies))
    with laspy.open(target, "w", header=header) as writer:
        for first in range(0, copies, side):
            row = np.tile(records, (min(side, copies - first), 1))
            for index, piece in enumerate(row):
                for axis, values, place in zip("XY", local, (index, first // side), strict=True):
                    width = values.max() + 1
                    piece[axis] = place * width + (width - 1 - values if place % 2 else values)
            wanted = row.reshape(-1)[: points - first * len(records)]
            writer.write_points(laspy.PackedPointRecord(wanted, header.point_format))


def guess(classifier: Classifier, xyz: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """Stands in for the network. Constant answers would be too quick to compress."""
    return torch.rand(len(xyz), len(classifier.spec.classes), device=xyz.device)


def timed(args: argparse.Namespace, scan: Path, out: Path) -> tuple[float, float, float, str]:
    if args.no_network:
        Classifier.probabilities = guess
    segmenter = sc.segmentation.load(args.run, args.device)
    start, cpu_start = time.perf_counter(), time.process_time()
    sc.segmentation.label_scans(segmenter, scan, out, units="m", memory=args.memory, overwrite=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return time.perf_counter() - start, time.process_time() - cpu_start, peak, str(segmenter.device)


def speed(args: argparse.Namespace, folder: Path, points: int) -> None:
    # A process inherits its parent's peak, so the parent must stay small.
    in_a_new_process(lay_out, args.tile, folder / "large.laz", points)
    start = time.perf_counter()
    seconds, cpu, peak, device = in_a_new_process(timed, args, folder / "large.laz", folder / "out")
    print(
        f"{points:,} points on {device}: {seconds:.1f} s ({cpu:.1f} of CPU), "
        f"{points / seconds / 1e6:.3f} million a second, peak {peak / 1e9:.2f} GB; "
        f"{time.perf_counter() - start:.1f} s with start-up",
        flush=True,
    )


def agreement(args: argparse.Namespace, folder: Path, points: int) -> None:
    segmenter, scene = sc.segmentation.load(args.run, args.device), folder / "scene.laz"
    lay_out(args.tile, scene, points)
    las = laspy.read(scene)

    def labels(scans: Path, units: str = "m", memory: float = args.memory) -> np.ndarray:
        options = {"units": units, "memory": memory, "keep": (), "overwrite": True}
        outputs = sc.segmentation.label_scans(segmenter, scans, folder / "out", **options)
        return np.concatenate([laspy.read(path).classification for path in outputs.values()])

    def memory_for(tile_points: float) -> float:
        return 0.1 * tile_points / segmenter._classifier.capacity(0.1e9) / _WORKING

    whole = labels(scene, memory=memory_for(2 * points))
    print(f"of {points:,} points labelled whole, the share with the same label when")
    print(f"  tiled: {np.mean(labels(scene, memory=memory_for(points / 3)) == whole):.3%}")

    quarter = (las.xyz[:, :2] > np.median(las.xyz[:, :2], axis=0)) @ np.array([1, 2])
    (folder / "four").mkdir()
    for index in range(4):
        las[quarter == index].write(folder / "four" / f"{index}.laz")
    same = labels(folder / "four") == whole[np.argsort(quarter, kind="stable")]
    print(f"  cut into four files: {np.mean(same):.3%}")

    feet = laspy.LasData(copy.deepcopy(las.header), las.points.copy())
    feet.header.vlrs.extract("WktCoordinateSystemVlr")
    feet.header.vlrs.extract("GeoKeyDirectoryVlr")
    feet.header.scales, feet.header.offsets = np.full(3, 0.01), np.floor(las.header.mins / FOOT)
    feet.x, feet.y, feet.z = las.xyz.T / FOOT
    feet.write(folder / "feet.laz")
    print(f"  in hundredths of a foot: {np.mean(labels(folder / 'feet.laz', 'ft') == whole):.3%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="a trained model")
    parser.add_argument("--tile", type=Path, help="a LAS or LAZ file")
    parser.add_argument("--points", type=float, default=50e6, help="0 leaves out the timing")
    parser.add_argument("--scene-points", type=float, default=1e6, help="0 leaves out agreement")
    parser.add_argument("--memory", type=float, default=2, help="as for `sparseconv segment`")
    parser.add_argument("--no-network", action="store_true", help="time all but the network")
    parser.add_argument("--device")
    parser.add_argument("--scratch", type=Path, help="a folder with room for 70 bytes a point")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        folder = Path(scratch)
        if args.tile is None:
            street, args.tile = sc.datasets.StreetScenes(1)[0], folder / "street.laz"
            las = laspy.create(point_format=6)
            las.x, las.y, las.z = street.xyz.T
            las.intensity = street.attributes["intensity"]
            las.write(args.tile)
        for points in (args.points / 10, args.points) if args.points else ():
            speed(args, folder, int(points))
        if args.scene_points:
            agreement(args, folder, int(args.scene_points))


if __name__ == "__main__":
    main()
