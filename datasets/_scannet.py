"""ScanNet v2: meshes of rooms, labelled at their vertices."""

from __future__ import annotations

import logging
from pathlib import Path

import numpy as np

from sparseconv.io import read
from sparseconv.io.errors import InputError, naming

from ._classes import Classes
from ._files import finite_scene, pop_codes
from ._scene import UNLABELLED, Scene
from ._splits import Published, visible

logger = logging.getLogger(__name__)

_MESH, _TEST_FOLDER = "_vh_clean_2.ply", "scans_test"
_MESHES = f"scene*/scene*{_MESH}"
_LIST_FOLDERS = (".", "Tasks/Benchmark", "splits", "meta_data")


class ScanNet(Published):
    """The vertices of the meshes in ``root/scans``, with their colours and NYU40 codes.

    ``train`` and ``val`` need the benchmark's ``scannetv2_train.txt`` and ``scannetv2_val.txt`` in
    ``root``. ``test`` is ``root/scans_test``, whose labels are not published and are all -1 here.
    """

    classes = Classes.parse(
        "wall=1,floor=2,cabinet=3,bed=4,chair=5,sofa=6,table=7,door=8,window=9,bookshelf=10,"
        "picture=11,counter=12,desk=14,curtain=16,refrigerator=24,shower curtain=28,toilet=33,"
        "sink=34,bathtub=36,otherfurniture=39"
    )
    _layout = f"scans/SCENE/SCENE{_MESH}"

    @classmethod
    def _is_root(cls, root: Path) -> bool:
        return any(any((root / folder).glob(_MESHES)) for folder in ("scans", _TEST_FOLDER, "."))

    def _find(self, root: Path, split: str) -> list[Path]:
        if any(root.glob(_MESHES)):  # the folder of scans itself, or a selection from it
            scans, homes = root, [root, root.absolute().parent]
        else:
            scans, homes = root / "scans", [root]
        if split == "test":
            return visible(homes[-1] / _TEST_FOLDER, _MESHES)
        meshes = visible(scans, _MESHES)
        if split == "all":
            return meshes
        name = f"scannetv2_{split}.txt"
        lists = [home / folder / name for home in homes for folder in _LIST_FOLDERS]
        if (found := next(filter(Path.is_file, lists), None)) is None:
            raise InputError(
                f"{root}: copy {name} here from Tasks/Benchmark in ScanNet's repository, "
                "or take every scan with --split all"
            )
        listed = set(found.read_text("utf-8-sig", errors="replace").split())
        meshes = [mesh for mesh in meshes if mesh.parent.name in listed]
        if 0 < len(meshes) < len(listed):
            logger.warning(
                "%s lists %d scans, of which %d are here", found, len(listed), len(meshes)
            )
        return meshes

    def __getitem__(self, index: int) -> Scene:
        path = self.paths[index]
        cloud, labels = read(path), path.with_suffix(".labels.ply")
        codes = np.full(len(cloud), UNLABELLED, np.int64)
        if labels.exists() or path.parent.parent.name != _TEST_FOLDER:
            # The colours in that file show the labels, so nothing else is taken from it.
            truth = read(labels)
            with naming(labels):
                if len(truth) != len(cloud):
                    raise InputError(f"it has {len(truth)} vertices, and its mesh {len(cloud)}")
                codes = pop_codes(truth.attributes, "label")
        return finite_scene(path, cloud.xyz, cloud.attributes, codes)
