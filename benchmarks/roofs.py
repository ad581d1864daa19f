"""How much of wide flat roofs an aerial model calls building, and of steep hills ground.

    python benchmarks/roofs.py RUN TILE [--roof 6] [--ground 2]

The scenes are made. Their density is that of TILE, a labelled scan, and their intensities are
drawn from its roofs and its ground.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path

import numpy as np

import sparseconv as sc

ROOFS = [(10, 5), (20, 12), (50, 8), (100, 5)]  # width and height, in metres
HILLS = [30, 45]  # the steepest slope, in degrees
BORDER, HILL_WIDTH, NOISE = 12, 90, 0.02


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

    def right(xy: np.ndarray, z: np.ndarray, codes: np.ndarray) -> np.ndarray:
        ones, intensity = np.ones(len(z), np.uint8), np.zeros(len(z))
        for code in np.unique(codes):
            real = tile.attributes["intensity"][tile.codes == code]
            intensity[codes == code] = rng.choice(real, np.count_nonzero(codes == code))
        fields = {"intensity": intensity, "return_number": ones, "number_of_returns": ones}
        return segmenter.predict(np.c_[xy, rng.normal(z, NOISE)], fields)[0] == codes

    for width, height in ROOFS:
        xy = square(width + 2 * BORDER)
        roof = np.abs(xy).max(axis=1) < width / 2
        hits = right(xy, height * roof, np.where(roof, args.roof, args.ground))
        print(f"roof {width} m wide, {height} m high: {hits[roof].mean():.1%} building", end="; ")
        print(f"around it {hits[~roof].mean():.1%} ground")
    for degrees in HILLS:
        xy, sigma = square(HILL_WIDTH), HILL_WIDTH / 5
        top = math.tan(math.radians(degrees)) * sigma * math.sqrt(math.e)
        z = top * np.exp(-(xy**2).sum(axis=1) / (2 * sigma**2))
        hits = right(xy, z, np.full(len(z), args.ground))
        print(f"hill of {degrees} degrees, {top:.0f} m high: {hits.mean():.1%} ground")


if __name__ == "__main__":
    main()
