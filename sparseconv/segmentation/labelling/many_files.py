"""Labelling a survey: which file goes where, which process takes it, and what is already done."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from os.path import realpath
from pathlib import Path

import numpy as np
from torch import Tensor

from sparseconv.io.cloud import Array, finite_rows
from sparseconv.io.columns import Hints
from sparseconv.io.errors import USER_ERRORS, InputError
from sparseconv.io.files import PathLike, folded, refuse_overwriting
from sparseconv.io.formats import find, writable_name
from sparseconv.io.units import ASSUMING_METRES, UnitNotices
from sparseconv.segmentation.distributed import SINGLE_PROCESS, World
from sparseconv.segmentation.failures import explain, memory_errors
from sparseconv.segmentation.model.checks import Conventions
from sparseconv.segmentation.model.file import digest
from sparseconv.segmentation.storage import nearest_existing

from .context import Context
from .journal import Journal, Origin, Version, not_replaced, remove_leftovers, versions
from .one_file import label_file, read_points
from .segmenter import DEFAULT_MEMORY, Segmenter
from .settings import Settings
from .survey import Survey, find_survey
from .tiled_scan import reach

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """What became of one input: its ``points`` were labelled, it failed, or it was already done."""

    source: Path
    target: Path
    points: int | None = None
    failure: str | None = None
    """Not the exception, whose traceback would hold on to a tile while the next file runs."""


def plan_outputs(inputs: Iterable[PathLike], out: Path) -> dict[Path, Path]:
    """Map each input file to its place in ``out``, refusing to write twice or over an input."""
    nearest = nearest_existing(out)
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file; the output must be a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{nearest} is not writable; choose another output folder")
    plan = {source: out / writable_name(name) for source, name in find(inputs).items()}
    # Where ``out`` is inside an input folder, what an earlier run made of these files is not input.
    made = set(map(realpath, Journal(out).outputs() & set(plan.values())))
    plan = {s: t for s, t in plan.items() if realpath(s) not in made or realpath(s) == realpath(t)}
    sources: dict[str, Path] = {}
    for source, target in plan.items():
        if (other := sources.setdefault(folded(target), source)) != source:
            raise InputError(f"{other} and {source} would both be written to {target}")
    # A broken link is one bad file, which is reported when its turn comes.
    refuse_overwriting(list(filter(os.path.exists, plan)), list(plan.values()))
    return plan


def partition(plan: dict[Path, Path], processes: int) -> list[dict[Path, Path]]:
    """Stretches of ``plan``, in which files tend to be neighbours, of about equal bytes."""
    sizes = [1 + (source.stat().st_size if os.path.exists(source) else 0) for source in plan]
    shares: list[dict[Path, Path]] = [{} for _ in range(processes)]
    total, before = sum(sizes), 0
    for (source, target), size in zip(plan.items(), sizes, strict=True):
        shares[(2 * before + size) * processes // (2 * total)][source] = target
        before += size
    return shares


def label_files(
    segmenter: Segmenter,
    plan: dict[Path, Path],
    out: Path,
    settings: Settings,
    *,
    context: bool,
    resume: bool,
    overwrite: bool,
    world: World = SINGLE_PROCESS,
) -> Iterator[Outcome]:
    """Label ``plan``, which is this process's share. A file that fails does not stop the rest."""

    def read(path: Path) -> Iterator[Tensor]:
        return (points for _, points, _ in read_points(segmenter, settings.open(path), settings))

    @contextmanager
    def writing(
        target: Path, origin: Origin, inputs: list[Version], seen: list[Version]
    ) -> Iterator[None]:
        with journal.writing(target, origin, inputs):
            if not overwrite and versions([target]) != seen:
                raise not_replaced(target, "something else has written it meanwhile")
            yield

    def label(source: Path, target: Path, inputs: list[Version]) -> int:
        origin, seen = Origin.of(source), versions([target])
        if not overwrite and os.path.lexists(target):
            _require_same_input(journal.origin(target), origin, source, target, settings)
        guard = writing(target, origin, inputs, seen)
        with memory_errors():
            around = adjacent.around(source)
            return label_file(segmenter, source, target, settings, around, notices, guard)

    sources, notices = list(plan), UnitNotices(deferred=world.size > 1)
    up, survey = settings.conventions.up_for(segmenter._spec), Survey({}, 0)
    if context and sum(world.all_gather(len(plan))) > 1:
        survey = find_survey(sources, settings, up, reach(segmenter._classifier), world)
    keep = None if settings.keep is None else sorted(settings.keep)
    recorded = asdict(settings) | {"keep": keep, "memory": None}
    weights = digest(segmenter._classifier.network.state_dict())
    journal = Journal(out, [weights, segmenter._spec.to_metadata(), recorded])
    remove_leftovers(plan.values())
    with closing(Context(survey, sources, read, out, segmenter.device)) as adjacent:
        for source, target in plan.items():
            inputs = versions([source, *survey.neighbours(source)])
            try:
                done = resume and journal.has(target, inputs)
                outcome = Outcome(source, target, None if done else label(source, target, inputs))
            except USER_ERRORS as error:
                cause = explain(error)
                named = cause.startswith((f"{source}: ", f"{target}: "))
                outcome = Outcome(source, target, failure=cause if named else f"{source}: {cause}")
            adjacent.finish(source)
            yield outcome
    assumed = [name for name in world.all_gather(notices.first) if name]
    if assumed and world.size > 1 and world.is_main:
        logger.warning(ASSUMING_METRES, assumed[0])


def _require_same_input(
    earlier: Origin, origin: Origin, source: Path, target: Path, settings: Settings
) -> None:
    """An input that was edited is still the same. Another scan that has taken its place is not."""

    def first_points(path: Path, hints: Hints) -> Array:
        xyz = next(iter(Settings(hints=hints, memory=settings.memory).open(path).pieces(()))).xyz
        return np.unique(np.ascontiguousarray(xyz[finite_rows(xyz)]).view("V24"))

    if earlier.content == origin.content:
        return
    if earlier.place == origin.place:
        now, then = first_points(source, settings.hints), first_points(target, Hints())
        shared = len(np.intersect1d(now, then, assume_unique=True))
        if not len(then) or 2 * shared > min(len(now), len(then)):
            return
    raise not_replaced(target, f"it is the result of another scan than {source}")


def label_scans(
    segmenter: Segmenter,
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    label_field: str | None = None,
    keep: Collection[int] | None = None,
    units: str | None = None,
    up: str | None = None,
    intensity: str | None = None,
    columns: Sequence[str] | None = None,
    decimal: str | None = None,
    context: bool = True,
    resume: bool = False,
    overwrite: bool = False,
    min_confidence: float = 0.0,
    probabilities: bool = False,
    memory: float = DEFAULT_MEMORY,
) -> dict[Path, Path]:
    """What ``sparseconv segment`` does in one process; returns each input file's output.

    If any files fail, the rest are still labelled, and then a ``ValueError`` names every failure.
    """
    if not isinstance(segmenter, Segmenter):
        raise TypeError(f"label_scans: expected a Segmenter, got {type(segmenter).__name__}")
    if isinstance(keep, str):
        raise TypeError(f"label_scans: keep takes whole numbers, as in (7, 18), got {keep!r}")
    codes = None if keep is None else [int(code) for code in keep]
    stated, hints = Conventions(units, up, intensity), Hints(columns, decimal)
    settings = Settings(label_field, codes, stated, hints, memory, min_confidence, probabilities)
    plan = plan_outputs([inputs] if isinstance(inputs, str | os.PathLike) else inputs, Path(out))
    outcomes = label_files(
        segmenter, plan, Path(out), settings, context=context, resume=resume, overwrite=overwrite
    )
    if failures := [outcome.failure for outcome in outcomes if outcome.failure]:
        raise InputError("\n".join([f"{len(failures)} of {len(plan)} files failed:", *failures]))
    return plan
