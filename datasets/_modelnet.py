"""ModelNet40: meshes of single objects, for classification."""

from __future__ import annotations

import os
import zlib
from pathlib import Path

import numpy as np

from sparseconv.io import read
from sparseconv.io.columns import NORMAL
from sparseconv.io.errors import InputError
from sparseconv.io.files import PathLike

from ._classes import Classes
from ._scene import Scene
from ._splits import Published, visible

_NAMES = (
    "airplane bathtub bed bench bookshelf bottle bowl car chair cone cup curtain desk door dresser "
    "flower_pot glass_box guitar keyboard lamp laptop mantel monitor night_stand person piano "
    "plant radio range_hood sink sofa stairs stool table tent toilet tv_stand vase wardrobe xbox"
)


class ModelNet40(Published):
    """``points`` random points on each mesh in ``root/CLASS/train`` or ``root/CLASS/test``.

    A shape is centred, and scaled to fit the unit ball. Its points have the normals ``nx``, ``ny``
    and ``nz``, and all have its class as their code. They depend on ``seed`` and the file's name.
    """

    classes = Classes({name: [code] for code, name in enumerate(_NAMES.split())})
    splits = ("train", "test", "all")
    _layout = "CLASS/train and CLASS/test"

    def __init__(
        self, root: PathLike, split: str = "train", *, points: int = 2048, seed: int = 0
    ) -> None:
        if points < 1 or seed < 0:
            raise InputError(f"expected points from 1 and a seed from 0, got {points} and {seed}")
        self._points, self._seed = points, seed
        super().__init__(root, split)

    @classmethod
    def _is_root(cls, root: Path) -> bool:
        return any(any((root / name).glob("t*/*.off")) for name in cls.classes)

    def _find(self, root: Path, split: str) -> list[Path]:
        parts = ("train", "test") if split == "all" else (split,)
        folders = [root / name / part for name in self.classes for part in parts]
        return [path for folder in folders for path in visible(folder, "*.off")]

    def __getitem__(self, index: int) -> Scene:
        path = self.paths[index]
        mesh = read(path)
        corners = np.zeros((0, 3, 3)) if mesh.faces is None else mesh.xyz[mesh.faces]
        normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        areas = np.linalg.norm(normals, axis=1)
        if not 0 < areas.sum() < np.inf:
            raise InputError(f"{path}: the mesh has no finite surface to take points from")
        corners -= (corners.min(axis=(0, 1)) + corners.max(axis=(0, 1))) / 2
        corners /= np.linalg.norm(corners, axis=2).max()

        rng = np.random.default_rng([self._seed, zlib.crc32(os.fsencode(path.name))])
        faces = rng.choice(len(areas), self._points, p=areas / areas.sum())
        weights = rng.dirichlet(np.ones(3), self._points)
        xyz = (corners[faces] * weights[..., None]).sum(axis=1)
        unit = (normals[faces] / areas[faces, None]).astype(np.float32).T.copy()
        codes = np.full(self._points, self.classes[path.parent.parent.name][0], np.int64)
        return Scene(str(path), xyz, dict(zip(NORMAL, unit, strict=True)), codes)
