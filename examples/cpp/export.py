"""Write a program and a generated sweep for label_sweep.cpp, and the labels that Python gives it.

    python examples/cpp/export.py FOLDER

The network has not been trained. Load your own weights before it is saved.
"""

import sys
from pathlib import Path

import numpy as np
import torch

import sparseconv as sc

METRES = 0.2


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    xyz = torch.from_numpy(sc.datasets.StreetScenes(1)[0].xyz).float()
    sweep = torch.cat([xyz, torch.rand(len(xyz), 1)], 1)
    sweep.numpy().tofile(folder / "sweep.bin")

    x, inverse = sc.voxelize(xyz, sweep, METRES)
    model = sc.models.MinkUNet(4, 8, "MinkUNetTiny")
    sc.save_program(model, x, folder / "program.safetensors")

    logits = sc.load_program(folder / "program.safetensors")(x).features
    np.savetxt(folder / "python.txt", logits.argmax(1)[inverse], "%d")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
