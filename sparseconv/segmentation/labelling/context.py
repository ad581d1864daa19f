"""The points that adjacent files lend to each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from sparseconv.io.errors import InputError
from sparseconv.segmentation.storage import ArrayStore

from .survey import Survey

_MOST_KEPT = 100  # each is an open scratch file


class Context:
    """Reads a file once for all the ``sources`` that adjoin it, and keeps its rim on disk.

    ``read`` gives a file's points in pieces, on ``device``.
    """

    def __init__(
        self,
        survey: Survey,
        sources: Iterable[Path],
        read: Callable[[Path], Iterable[Tensor]],
        scratch: Path,
        device: torch.device,
    ) -> None:
        self._survey, self._read, self._scratch, self._device = survey, read, scratch, device
        self._waiting: dict[Path, set[Path]] = defaultdict(set)
        self._rims: dict[Path, tuple[ArrayStore, list[int]]] = {}
        for source in sources:
            for path in survey.neighbours(source):
                self._waiting[path].add(source)

    def around(self, source: Path) -> Iterator[Tensor]:
        for path in self._survey.neighbours(source):
            store, numbers = self._rims.get(path) or self._read_rim(path)
            for number in numbers:
                points = torch.from_numpy(store.read(number)).to(self._device)
                yield points[self._survey.surround(source, path, points)]

    def finish(self, source: Path) -> None:
        """Drop what only ``source`` was still waiting for."""
        for path in self._survey.neighbours(source):
            self._waiting[path].discard(source)
            if not self._waiting[path] and path in self._rims:
                self._rims.pop(path)[0].close()

    def close(self) -> None:
        for store, _ in self._rims.values():
            store.close()

    def _read_rim(self, path: Path) -> tuple[ArrayStore, list[int]]:
        if len(self._rims) == _MOST_KEPT:
            self._rims.pop(next(iter(self._rims)))[0].close()
        store, numbers = ArrayStore(self._scratch, room=0), []
        try:
            for points in self._read(path):
                masks = [self._survey.surround(s, path, points) for s in self._waiting[path]]
                numbers.append(store.add(points[torch.stack(masks).any(dim=0)].cpu().numpy()))
        except (InputError, FileNotFoundError):  # it is reported when its own turn comes
            numbers.clear()
        except BaseException:
            store.close()
            raise
        self._rims[path] = store, numbers
        return store, numbers
