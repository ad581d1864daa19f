"""SemanticKITTI: sweeps of a lidar on a car."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from sparseconv.io.columns import AXES, Hints
from sparseconv.io.errors import InputError

from ._classes import Classes
from ._files import finite_scene, pop_codes, read_labelled
from ._scene import UNLABELLED, Scene
from ._splits import Published, visible

_SEQUENCES = {"train": [*range(8), 9, 10], "val": [8], "test": range(11, 22), "all": range(100)}
_LAST_LABELLED = 10


class SemanticKITTI(Published):
    """The sweeps in ``root/sequences`` (or ``root/dataset/sequences``), with their ``remission``.

    Training is sequences 00 to 10 without 08, which is for validation. The labels of the test
    sequences, 11 to 21, are not published, and are all -1 here.
    """

    # The single-scan task: moving things count as their kind, and lane markings as road.
    classes = Classes.parse(
        "car=10+252,bicycle=11,motorcycle=15,truck=18+258,other-vehicle=20+13+16+256+257+259,"
        "person=30+254,bicyclist=31+253,motorcyclist=32+255,road=40+60,parking=44,sidewalk=48,"
        "other-ground=49,building=50,fence=51,vegetation=70,trunk=71,terrain=72,pole=80,"
        "traffic-sign=81"
    )
    _layout = "sequences/NN/velodyne"

    @classmethod
    def _is_root(cls, root: Path) -> bool:
        return bool(_sequences(root))

    def _find(self, root: Path, split: str) -> list[Path]:
        folders = [f for f in _sequences(root) if int(f.parent.name) in _SEQUENCES[split]]
        return [path for folder in folders for path in visible(folder, "*.bin")]

    def __getitem__(self, index: int) -> Scene:
        path = self.paths[index]
        cloud = read_labelled(path, Hints((*AXES, "remission")))
        if "label" in cloud.attributes:
            codes = pop_codes(cloud.attributes, "label")
            del cloud.attributes["instance"]  # part of the truth, so not to become a feature
        elif int(path.parent.parent.name) > _LAST_LABELLED:
            codes = np.full(len(cloud), UNLABELLED, np.int64)
        else:
            raise InputError(f"{path}: its labels, ../labels/{path.stem}.label, are missing")
        return finite_scene(path, cloud.xyz, cloud.attributes, codes)


def _sequences(root: Path) -> list[Path]:
    folder = next((f for f in (root / "dataset/sequences", root / "sequences") if f.is_dir()), root)
    return visible(folder, "[0-9][0-9]/velodyne")
