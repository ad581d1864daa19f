"""S3DIS: six areas of office buildings, with a text file for each object in each room."""

from __future__ import annotations

import logging
import re
from pathlib import Path

import numpy as np

from sparseconv.io.cloud import Array
from sparseconv.io.columns import COLOR
from sparseconv.io.errors import InputError, naming
from sparseconv.io.files import PathLike
from sparseconv.io.rows import filled_lines, number_rows

from ._classes import Classes
from ._files import finite_scene
from ._scene import Scene
from ._splits import Published, visible

logger = logging.getLogger(__name__)

_ROW = np.dtype([("xyz", "f8", (3,)), ("color", "f8", (3,))])
_CONTROLS_TO_SPACES = bytes(
    32 if byte < 32 and byte not in b"\r\n" else byte for byte in range(256)
)


class S3DIS(Published):
    """The rooms in ``root/Area_N``, with their colours. ``root`` may also be one area.

    ``val`` and ``test`` are both ``test_area``, and ``train`` is the other five. Objects of other
    kinds than the 13 classes, such as stairs, count as clutter.
    """

    classes = Classes.parse(
        "ceiling=0,floor=1,wall=2,beam=3,column=4,window=5,door=6,table=7,chair=8,sofa=9,"
        "bookcase=10,board=11,clutter=12"
    )
    _layout = "Area_N/ROOM/Annotations"

    def __init__(self, root: PathLike, split: str = "train", *, test_area: int = 5) -> None:
        if test_area not in range(1, 7):
            raise InputError(f"S3DIS has the areas 1 to 6, got {test_area!r}")
        self._test_area = f"Area_{test_area}"
        super().__init__(root, split)

    @classmethod
    def _is_root(cls, root: Path) -> bool:
        return bool(_rooms(root))

    def _find(self, root: Path, split: str) -> list[Path]:
        return [
            room
            for room in _rooms(root)
            if split == "all"
            or (room.absolute().parent.name == self._test_area) == (split != "train")
        ]

    def __getitem__(self, index: int) -> Scene:
        room = self.paths[index]
        # The archive has a second copy of one wall, under a name that ends in " (1)".
        files = [f for f in visible(room / "Annotations", "*.txt") if not _is_copy(f)]
        if not files:
            raise InputError(f"{room}: its Annotations folder has no objects")
        objects = [_read_object(file) for file in files]
        kinds = [self.classes.get(f.stem.split("_")[0], self.classes["clutter"])[0] for f in files]
        codes = np.repeat(np.array(kinds, np.int64), [len(rows) for rows in objects])
        rows = np.concatenate(objects)
        colors = np.nan_to_num(rows["color"]).clip(0, 255).astype(np.uint8).T.copy()
        return finite_scene(room, rows["xyz"].copy(), dict(zip(COLOR, colors, strict=True)), codes)


def is_area(folder: Path) -> bool:
    return re.fullmatch(r"Area_\d", folder.absolute().name) is not None


def _rooms(root: Path) -> list[Path]:
    pattern = "*/Annotations" if is_area(root) else "Area_[0-9]/*/Annotations"
    return [folder.parent for folder in visible(root, pattern)]


def _is_copy(file: Path) -> bool:
    return file.stem.endswith(" (1)") and file.with_stem(file.stem[:-4]).exists()


def _read_object(file: Path) -> Array:
    """Version 1.2 has a few lines with a control character in place of a space or a digit."""
    lines = filled_lines(file.read_bytes().translate(_CONTROLS_TO_SPACES))
    with naming(file):
        try:
            return number_rows(lines, _ROW, "points")
        except InputError:
            whole = [line for line in lines if len(line.split()) == 6]
            if len(lines) - len(whole) != 1 or not whole or whole[-1] is not lines[-1]:
                raise
            logger.warning("%s: left out one damaged line", file)
            return number_rows(whole, _ROW, "points")
