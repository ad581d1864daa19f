"""What the published datasets share: a root folder, standard classes and named splits."""

from __future__ import annotations

import errno
import os
from abc import abstractmethod
from pathlib import Path
from typing import ClassVar

from sparseconv.io.errors import InputError
from sparseconv.io.files import PathLike

from ._classes import Classes
from ._scene import StoredScenes


class Published(StoredScenes):
    """One split of a dataset in the layout in which it is distributed."""

    classes: ClassVar[Classes]
    splits: ClassVar[tuple[str, ...]] = ("train", "val", "test", "all")
    _layout: ClassVar[str]
    """Where the scenes are below the root, for a message."""

    def __init__(self, root: PathLike, split: str = "train") -> None:
        root, name = Path(root), type(self).__name__
        if split not in self.splits:
            raise InputError(f"{name} has the splits {', '.join(self.splits)}, got {split!r}")
        if not root.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(root))
        if not self._is_root(root):
            raise InputError(f"{root}: expected {name}, with its scenes in {self._layout}")
        self.paths = self._find(root, split)
        if not self.paths:
            raise InputError(
                f"{root}: no scene here is in the {split} split of {name}; "
                "choose another, or all, with --split"
            )

    @classmethod
    @abstractmethod
    def _is_root(cls, root: Path) -> bool: ...

    @abstractmethod
    def _find(self, root: Path, split: str) -> list[Path]: ...


def visible(folder: Path, pattern: str) -> list[Path]:
    """Sorted, and without the hidden files that archives and file managers leave."""
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
