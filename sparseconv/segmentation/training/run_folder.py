"""A run's folder: its models, its logs, and the checkpoint from which it resumes."""

from __future__ import annotations

import json
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from sparseconv.io.errors import InputError, naming
from sparseconv.io.files import atomic_write, remove_partial
from sparseconv.segmentation.locks import exclusively
from sparseconv.segmentation.model.file import MODEL_NAME, read_tensors, write_tensors

from .events import EventFile

_LOG_NAME = "log.json"


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    best_miou: float | None = None
    log: list[dict[str, Any]] = field(default_factory=list)


class RunFolder:
    """Refuses a ``folder`` that has something in it, unless that is a run to ``resume``."""

    def __init__(self, folder: Path, *, resume: bool) -> None:
        self.folder = folder
        self.model, self.last = folder / MODEL_NAME, folder / "last.safetensors"
        self._checkpoint, self._log = folder / "checkpoint", folder / _LOG_NAME
        self._events = folder / "events.out.tfevents.sparseconv"
        self._files = [self.model, self.last, self._checkpoint, self._log, self._events]
        self._event_file: EventFile | None = None
        self._entries_written = 0
        self._lock_file, self._resume = folder / ".lock", resume
        self._held: ExitStack | None = None
        self._require_free()

    def owns(self, path: Path) -> bool:
        """Whether the run itself writes ``path``."""
        return path.resolve() in [own.resolve() for own in (self.folder, *self._files)]

    def _require_free(self) -> None:
        folder = self.folder
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} already exists and is a file; a run is a folder")
        # What a killed run leaves behind of a write, or of its lock, does not make a run.
        entries = folder.iterdir() if folder.exists() else ()
        used = any(path.suffix != ".partial" and path != self._lock_file for path in entries)
        if used and not self._resume:
            raise InputError(f"{folder} already exists; choose another --out, or add --resume")
        if used and not self._checkpoint.exists():
            raise InputError(f"{folder} has no checkpoint to resume from")

    def claim(self, settings: dict[str, str]) -> tuple[dict[str, Tensor], Progress]:
        """Make the folder this process's own until ``close``, and return its checkpoint.

        If there is one, it must have been made with ``settings``.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        self._held = ExitStack()
        refusal = f"another run is training in {self.folder}; choose another --out"
        self._held.enter_context(exclusively(self._lock_file, refusal))
        self._require_free()  # again, since reading the data took a while
        remove_partial(self._files)
        if not self._checkpoint.exists():
            return {}, Progress()
        state, metadata = read_tensors(self._checkpoint)
        with naming(self._checkpoint):
            try:
                earlier = dict(json.loads(metadata["settings"]))
                progress = Progress(**json.loads(metadata["progress"]))
            except (KeyError, TypeError, ValueError) as error:
                raise InputError(f"the checkpoint is damaged ({error!r})") from error
        if changed := [name for name, value in settings.items() if earlier.get(name) != value]:
            raise InputError(f"cannot resume {self.folder} with other {', '.join(changed)}")
        self.write_logs(progress)
        return state, progress

    def save(self, state: dict[str, Tensor], settings: dict[str, str], progress: Progress) -> None:
        metadata = {"settings": json.dumps(settings), "progress": json.dumps(asdict(progress))}
        write_tensors(self._checkpoint, state, metadata)
        self.write_logs(progress)

    def write_logs(self, progress: Progress) -> None:
        write_json(self._log, progress.log)
        self._event_file = self._event_file or EventFile(self._events)
        for entry in progress.log[self._entries_written :]:
            self._event_file.add(entry["time"], entry["step"], _scalars(entry))
        self._entries_written = len(progress.log)
        self._event_file.flush()

    def close(self) -> None:
        if self._event_file:
            self._event_file.close()
        if self._held:
            self._held.close()


def _scalars(entry: dict[str, Any]) -> dict[str, float]:
    scalars = {f"train/{name}": entry[name] for name in ("loss", "learning_rate")}
    if scores := entry.get("validation"):
        scalars |= {f"validation/{name}": scores[name] for name in ("miou", "accuracy")}
        scalars |= {f"iou/{name}": value for name, value in scores["iou"].items()}
    return scalars


def read_log(folder: Path) -> list[dict[str, Any]]:
    """The entries of the run in ``folder``; none if it has no log of a run."""
    try:
        entries = json.loads((folder / _LOG_NAME).read_bytes())
        for entry in entries:
            _scalars(entry)
    except (OSError, KeyError, TypeError, ValueError):
        return []
    return entries


def write_json(path: Path, value: object) -> None:
    with atomic_write(path) as stream:
        stream.write(
            json.dumps(value, indent=2, ensure_ascii=False).encode(errors="backslashreplace")
            + b"\n"
        )
