"""How much of wide flat roofs an aerial model calls building, and of steep hills ground.

    python benchmarks/roofs.py RUN TILE [--roof 6] [--ground 2]

The scenes are made. Their density is that of TILE, a labelled scan, and their intensities are
drawn from its roofs and its ground. Each is labelled whole, and again as files 50 m square, some of
which hold nothing but roof.
"""

from __future__ import annotations

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np

import sparseconv as sc

ROOFS = [(10, 5), (20, 12), (50, 8), (100, 5), (100, 12)]  # width and height, in metres
HILLS = [30, 45]  # the steepest slope, in degrees
BORDER, HILL_WIDTH, FILE_WIDTH, NOISE = 12, 90, 50, 0.02
PLACE = np.array([770_025.0, 6_277_025.0, 40.0])


def in_files(segmenter: sc.segmentation.Segmenter, cloud: sc.io.PointCloud) -> np.ndarray:
    _, owners = np.unique(cloud.xyz[:, :2] // FILE_WIDTH, axis=0, return_inverse=True)
    labels = np.zeros(len(cloud), int)
    with tempfile.TemporaryDirectory() as scratch:
        parts = {Path(scratch, f"{i}.ply"): owners.ravel() == i for i in range(owners.max() + 1)}
        for path, rows in parts.items():
            fields = {name: values[rows] for name, values in cloud.attributes.items()}
            sc.io.write(path, sc.io.PointCloud(cloud.xyz[rows], fields))
        outputs = sc.segmentation.label_scans(segmenter, parts, Path(scratch, "out"), units="m")
        for path, rows in parts.items():
            labels[rows] = sc.io.read(outputs[path]).attributes["classification"]
    return labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("tile", type=Path)
    parser.add_argument("--roof", type=int, default=6, help="the code of buildings")
    parser.add_argument("--ground", type=int, default=2, help="the code of the ground")
    args = parser.parse_args()
    segmenter, tile = sc.segmentation.load(args.run), sc.datasets.LabelledFiles(args.tile)[0]
    density = len(tile.xyz) / len(np.unique(np.floor(tile.xyz[:, :2]), axis=0))
    rng = np.random.default_rng(0)

    def square(width: float) -> np.ndarray:
        return rng.uniform(-width / 2, width / 2, (int(density * width**2), 2))

    def report(title: str, xy: np.ndarray, z: np.ndarray, roof: np.ndarray) -> None:
        codes = np.where(roof, args.roof, args.ground)
        ones, intensity = np.ones(len(z), np.uint8), np.zeros(len(z))
        for code in np.unique(codes):
            real = tile.attributes["intensity"][tile.codes == code]
            intensity[codes == code] = rng.choice(real, np.count_nonzero(codes == code))
        fields = {"intensity": intensity, "return_number": ones, "number_of_returns": ones}
        cloud = sc.io.PointCloud(np.c_[xy, rng.normal(z, NOISE)] + PLACE, fields)
        whole = segmenter.predict(cloud.xyz, fields)[0] == codes
        cut = in_files(segmenter, cloud) == codes
        shares = (
            f"{name} {whole[rows].mean():.1%}, in files {cut[rows].mean():.1%}"
            for name, rows in (("building", roof), ("ground", ~roof))
            if rows.any()
        )
        print(f"{title}: {'; '.join(shares)}", flush=True)

    for width, height in ROOFS:
        xy = square(width + 2 * BORDER)
        roof = np.abs(xy).max(axis=1) < width / 2
        report(f"roof {width} m wide, {height} m high", xy, height * roof, roof)
    for degrees in HILLS:
        xy, sigma = square(HILL_WIDTH), HILL_WIDTH / 5
        top = math.tan(math.radians(degrees)) * sigma * math.sqrt(math.e)
        z = top * np.exp(-(xy**2).sum(axis=1) / (2 * sigma**2))
        report(f"hill of {degrees} degrees, {top:.0f} m high", xy, z, np.zeros(len(z), bool))


if __name__ == "__main__":
    main()
