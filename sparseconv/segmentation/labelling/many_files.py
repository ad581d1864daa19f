"""Labelling a survey: which file goes where, which process takes it, and what is already done."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from os.path import realpath
from pathlib import Path

import numpy as np
from torch import Tensor

from sparseconv.datasets._files import DEFAULT_LABEL_FIELD
from sparseconv.io.cloud import Array
from sparseconv.io.columns import Hints
from sparseconv.io.errors import USER_ERRORS, InputError
from sparseconv.io.files import PathLike, refuse_overwriting, remove_partial
from sparseconv.io.formats import LAS_SUFFIXES, find, read_extent, writable_name
from sparseconv.io.units import in_metres, metres_per_unit
from sparseconv.segmentation.distributed import SINGLE_PROCESS, World
from sparseconv.segmentation.failures import explain, memory_errors
from sparseconv.segmentation.model.file import digest
from sparseconv.segmentation.storage import nearest_existing

from .context import Context
from .journal import Journal, versions
from .one_file import NOISE_CODES, Settings, label_file, read_points
from .segmenter import DEFAULT_MEMORY, Segmenter
from .survey import Survey, bounds_without_strays
from .tiled_scan import reach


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
    made = set(map(realpath, Journal(out, None).outputs() & set(plan.values())))
    plan = {s: t for s, t in plan.items() if realpath(s) not in made or realpath(s) == realpath(t)}
    sources: dict[Path, Path] = {}
    for source, target in plan.items():
        if (other := sources.setdefault(target, source)) != source:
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
    world: World = SINGLE_PROCESS,
) -> Iterator[Outcome]:
    """Label ``plan``, which is this process's share. A file that fails does not stop the rest."""

    def read(path: Path) -> Iterator[Tensor]:
        pieces = read_points(segmenter, settings.open(path), settings.units, None)
        return (points for _, points, _ in pieces)

    sources = list(plan)
    several = context and sum(world.all_gather(len(plan))) > 1
    bounds = _survey_bounds(sources, settings, world) if several else {}
    survey = Survey(bounds, reach(segmenter._classifier))
    recorded = asdict(settings) | {"keep": sorted(settings.keep), "memory": None}
    weights = digest(segmenter._classifier.network.state_dict())
    journal = Journal(out, [weights, segmenter._spec.to_metadata(), recorded])
    remove_partial(plan.values())
    with closing(Context(survey, sources, read, out, segmenter.device)) as adjacent:
        for source, target in plan.items():
            inputs = versions([source, *survey.neighbours(source)])
            try:
                count = None
                if not (resume and journal.has(target, inputs)):
                    with memory_errors():
                        around = adjacent.around(source)
                        count = label_file(segmenter, source, target, settings, around)
                    journal.add(target, inputs)
                outcome = Outcome(source, target, count)
            except USER_ERRORS as error:
                cause = explain(error)
                named = cause.startswith((f"{source}: ", f"{target}: "))
                outcome = Outcome(source, target, failure=cause if named else f"{source}: {cause}")
            adjacent.finish(source)
            yield outcome


def _survey_bounds(sources: list[Path], settings: Settings, world: World) -> dict[Path, Array]:
    """Where every process's files lie, in metres."""

    def declared(path: Path) -> Array:
        if path.suffix.lower() not in LAS_SUFFIXES:
            return measured(path)
        return in_metres(read_extent(path), settings.units, None)[:, :2]

    def measured(path: Path) -> Array:
        scan = settings.open(path)
        corners = bounds_without_strays(piece.xyz for piece in scan.pieces(needed=()))
        return corners * metres_per_unit(scan.head, settings.units, None)[:2]

    def gathered(find_bounds: Callable[[Path], Array], paths: list[Path]) -> dict[Path, Array]:
        own = {}
        for path in paths:
            with suppress(*USER_ERRORS):  # a bad file is reported when its own turn comes
                if len(corners := find_bounds(path)) and np.isfinite(corners).all():
                    own[path] = corners
        return {path: corners for part in world.all_gather(own) for path, corners in part.items()}

    bounds = gathered(declared, sources)
    # One stray point is enough to make a header claim the ground of other files.
    survey = Survey(bounds, 0)
    doubtful = [p for p in sources if p.suffix.lower() in LAS_SUFFIXES and survey.overlaps(p)]
    return bounds | gathered(measured, doubtful)


def label_scans(
    segmenter: Segmenter,
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    label_field: str = DEFAULT_LABEL_FIELD,
    keep: Collection[int] = NOISE_CODES,
    units: str | None = None,
    columns: Sequence[str] | None = None,
    decimal: str | None = None,
    context: bool = True,
    resume: bool = False,
    memory: float = DEFAULT_MEMORY,
) -> dict[Path, Path]:
    """What ``sparseconv segment`` does; returns each input file's output.

    If any files fail, the rest are still labelled, and then a ``ValueError`` names every failure.
    """
    if not isinstance(segmenter, Segmenter):
        raise TypeError(f"label_scans: expected a Segmenter, got {type(segmenter).__name__}")
    if isinstance(keep, str):
        raise TypeError(f"label_scans: keep takes whole numbers, as in (7, 18), got {keep!r}")
    codes = [int(code) for code in keep]
    settings = Settings(label_field, codes, units, Hints(columns, decimal), memory)
    plan = plan_outputs([inputs] if isinstance(inputs, str | os.PathLike) else inputs, Path(out))
    outcomes = label_files(segmenter, plan, Path(out), settings, context=context, resume=resume)
    if failures := [outcome.failure for outcome in outcomes if outcome.failure]:
        raise InputError("\n".join([f"{len(failures)} of {len(plan)} files failed:", *failures]))
    return plan
