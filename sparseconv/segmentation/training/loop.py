"""Stepping a trainer to the end of its budget, with reports and checkpoints on the way."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from sparseconv.io.errors import InputError
from sparseconv.segmentation.distributed import World
from sparseconv.segmentation.model.classifier import Classifier
from sparseconv.segmentation.model.file import ModelSpec, save_model

from .batches import Batch
from .run_folder import Progress, RunFolder
from .trainer import Trainer
from .validation import Validation

logger = logging.getLogger(__name__)

_ENTRIES, _ENTRIES_TO_A_REPORT = 100, 10
_CHECKPOINT_SECONDS = 30.0


@dataclass(frozen=True)
class Budget:
    """A run ends at whichever limit it reaches first."""

    steps: float = math.inf
    seconds: float = math.inf

    def spent(self, progress: Progress) -> float:
        return min(1.0, max(progress.step / self.steps, progress.seconds / self.seconds))


@dataclass(frozen=True)
class TrainingLoop:
    """Every process takes the same steps, and the main one alone writes."""

    trainer: Trainer
    spec: ModelSpec
    validation: Validation
    keeps_best: bool
    budget: Budget
    run: RunFolder
    settings: dict[str, str]
    progress: Progress
    world: World
    rounds: Sequence[float] = ()
    """The shares of the run at which the model becomes the teacher."""

    def advance(self, batches: Iterable[Batch]) -> None:
        """To the end of the run, or until there is a new teacher."""
        progress = self.progress
        saved, clock = self._save(), time.monotonic()
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        hidden = None if self.world.is_main else True
        style: dict[str, Any] = {"bar_format": layout, "disable": hidden, "leave": False}
        with tqdm(desc="training", total=1, initial=self.budget.spent(progress), **style) as bar:
            for batch in batches:
                before = self.budget.spent(progress)
                self.trainer.step(batch, progress.step, before)
                now = time.monotonic()
                progress.step += 1
                progress.seconds, clock = (
                    progress.seconds + self._mean_over_processes(now - clock),
                    now,
                )
                spent = self.budget.spent(progress)
                bar.update(spent - bar.n)
                earlier, entries = int(before * _ENTRIES), int(spent * _ENTRIES)
                reports = entries // _ENTRIES_TO_A_REPORT > earlier // _ENTRIES_TO_A_REPORT
                if entries > earlier:
                    self._log(self.trainer.rate(before))
                if reports:
                    self._report(progress.log[-1])
                if new_round := any(before < share <= spent for share in self.rounds):
                    self.trainer.appoint_teacher()
                if reports or now - saved >= _CHECKPOINT_SECONDS:
                    saved = self._save()
                if spent >= 1 or new_round:
                    return

    def _mean_over_processes(self, seconds: float) -> float:
        """The same in every process, where the clock decides when to stop."""
        if self.budget.seconds == math.inf:
            return seconds
        return (
            float(self.world.all_sum(torch.tensor(seconds, dtype=torch.float64))) / self.world.size
        )

    def _save(self) -> float:
        if self.world.is_main:
            self.run.save(self.trainer.state(), self.settings, self.progress)
        return time.monotonic()

    def _log(self, rate: float) -> None:
        step, loss = self.progress.step, self.trainer.recent_loss()
        if not math.isfinite(loss):
            raise InputError(f"training diverged: the loss is {loss} at step {step}")
        entry = {"step": step, "time": time.time(), "seconds": self.progress.seconds}
        self.progress.log.append(entry | {"loss": loss, "learning_rate": rate})

    def _report(self, entry: dict[str, Any]) -> None:
        """Save the model as the last one, and as the run's own unless a better one came before."""
        line = f"step {entry['step']}, {entry['seconds']:.0f} s: loss {entry['loss']:.3f}"
        progress, model, best = self.progress, self.trainer.model, True
        if self.validation:
            scores = self.validation.score(Classifier(self.spec, model), self.world)
            entry["validation"] = scores.to_json()
            line += f", validation mIoU {scores.miou:.1f}"
            best = progress.best_miou is None or scores.miou >= progress.best_miou
            if best and self.keeps_best:
                progress.best_miou = scores.miou
                line += " (best so far)"
        if self.world.is_main:
            for path in [self.run.last, self.run.model][: 1 + best]:
                save_model(path, self.spec, model.state_dict())
        logger.info("%s", line)
