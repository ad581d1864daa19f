"""The scenes that a command's DATA stands for: files, folders and published datasets."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sparseconv.io.errors import InputError

from ._classes import Classes
from ._files import LabelledFiles
from ._modelnet import ModelNet40
from ._s3dis import S3DIS, is_area
from ._scannet import ScanNet
from ._scene import Scene, StoredScenes
from ._semantic_kitti import SemanticKITTI
from ._splits import Published

logger = logging.getLogger(__name__)

_LAYOUTS: tuple[type[Published], ...] = (SemanticKITTI, ScanNet, S3DIS)


class Collection(StoredScenes):
    """The root of a published dataset gives ``split`` or, without one, the ``usual`` split.

    Every other path goes to ``LabelledFiles``, with the options in ``reading``.
    """

    def __init__(
        self, paths: Sequence[Path], split: str | None, usual: str, **reading: Any
    ) -> None:
        self._published: list[Published] = []
        plain = []
        for path in paths:
            if ModelNet40._is_root(path):
                raise InputError(
                    f"{path}: ModelNet40 labels whole shapes, so it is not for segmentation"
                )
            layout = next((kind for kind in _LAYOUTS if kind._is_root(path)), None)
            if layout is None:
                plain.append(path)
                continue
            chosen = split or ("all" if is_area(path) else usual)
            self._published.append(layout(path, chosen))
            count = len(self._published[-1])
            logger.info("%s: %s, split %s, %d scenes", path, layout.__name__, chosen, count)
        if split and not self._published:
            names = ", ".join(kind.__name__ for kind in _LAYOUTS)
            raise InputError(f"--split needs the root folder of one of {names}")
        self._files = LabelledFiles(plain, **reading)
        parts: list[StoredScenes] = [*self._published, self._files]
        self._scenes = [(part, index) for part in parts for index in range(len(part))]
        self.paths = [path for part in parts for path in part.paths]

    def __getitem__(self, index: int) -> Scene:
        part, position = self._scenes[index]
        return part[position]

    def standard_classes(self) -> Classes | None:
        """Those of the published dataset, if there is one."""
        kinds = {type(part).__name__: part.classes for part in self._published}
        if len(kinds) > 1:
            raise InputError(
                f"{' and '.join(kinds)} number their classes differently; give --classes"
            )
        return next(iter(kinds.values()), None)

    def has_las_codes(self) -> bool:
        return not self._published and self._files._has_las_codes()
