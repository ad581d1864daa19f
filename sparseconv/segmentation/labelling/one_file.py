"""Writing a model's labels into a copy of one scan."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from sparseconv.io.cloud import Array
from sparseconv.io.errors import naming
from sparseconv.io.fields import intensity_scale, with_linear_intensity
from sparseconv.io.prefetch import prefetch
from sparseconv.io.scans import Piece, Scan
from sparseconv.io.units import UnitNotices, declares_units, metres_per_unit, scaled
from sparseconv.segmentation.model import noise
from sparseconv.segmentation.model.checks import check_geometry
from sparseconv.segmentation.model.features import finite_points
from sparseconv.segmentation.model.orientation import upright
from sparseconv.segmentation.model.profile import Probe, Profile
from sparseconv.segmentation.storage import ArrayStore

from .output_fields import OutputFields, PointStates
from .segmenter import Segmenter, check_sample, kept_and_noise
from .settings import Settings
from .tiled_scan import BinnedPiece, TiledScan

# Shares of the memory: for points that wait for their tile, and for the tile itself.
_WAITING, _WORKING = 0.15, 0.7
_FEWEST_PROBED = 20_000
_BAR = {"unit": "", "unit_scale": True, "delay": 1, "leave": False, "disable": None}


def read_points(
    segmenter: Segmenter,
    scan: Scan,
    settings: Settings,
    name: str | None = None,
    more_fields: Iterable[str] = (),
) -> Iterator[tuple[Piece, Tensor, Array | None]]:
    """Each piece, with what ``finite_points`` makes of it. A ``name`` asks for notices."""
    spec, stated = segmenter._spec, settings.conventions
    factors, up = metres_per_unit(scan.head, stated.units, name), stated.up_for(spec)
    scale = intensity_scale(scan.head, stated.intensity)
    _, unseen = kept_and_noise(spec, scan.head.attributes, settings.keep)
    needed = [name for feature in spec.features for name in feature.kind.attributes]
    for piece in prefetch(scan.pieces([*needed, *noise.FIELDS, *more_fields])):
        xyz = upright(scaled(piece.xyz, factors), up)
        attributes = with_linear_intensity(piece.attributes, scale)
        left_out = noise.marked(piece.attributes, len(xyz), unseen)
        yield piece, *finite_points(spec.features, xyz, attributes, segmenter.device, left_out)


def label_file(
    segmenter: Segmenter,
    source: Path,
    target: Path,
    settings: Settings,
    context: Iterable[Tensor] = (),
    notices: UnitNotices | None = None,
    writing: AbstractContextManager[None] | None = None,
) -> int:
    """Copy ``source`` to ``target`` with labels and confidence; returns the number of points.

    The copy is made within ``writing``, which by default leaves making its folder to the caller.
    """
    scan, memory, stated = settings.open(source), settings.memory * 1e9, settings.conventions
    name = (notices or UnitNotices()).name_for(scan.head, stated.units, str(source))

    probe = Probe(max(settings.piece_points, _FEWEST_PROBED))

    def prepared() -> Iterator[tuple[BinnedPiece | None, PointStates]]:
        for piece, points, used in prefetch(
            read_points(segmenter, scan, settings, name, fields.read)
        ):
            if binned := tiled.prepare(points):
                probe.add(binned.points.rows[:, :3])
            yield binned, fields.survey(piece, used)

    def relabel(index: int, attributes: Mapping[str, Array]) -> dict[str, Array]:
        used, kept = (None if number is None else store.read(number) for number in masks[index])
        return fields.fill(attributes, tiled.results(index), PointStates(used, kept))

    with closing(ArrayStore(target.parent, _WAITING * memory)) as store:
        tiled, masks = TiledScan(segmenter._classifier, store, settings.probabilities), []
        with naming(source):
            fields = OutputFields(segmenter._spec, scan, settings)
            for piece, states in prefetch(prepared()):
                tiled.add(piece)
                masks.append([None if mask is None else store.add(mask) for mask in states])
            del piece
            fields.settle()
            if tiled.count:
                check_sample(segmenter._spec, tiled.sample.numpy(), stated)
            profile, assumed = Profile.of(probe), not declares_units(scan.head)
            check_geometry(str(source), profile, segmenter._spec, stated, assumed_metres=assumed)
            for points in context:
                tiled.add_context(tiled.prepare(points))
            with tqdm(desc=source.name, total=tiled.count, **_BAR) as bar:
                for count in tiled.label(segmenter._classifier.capacity(_WORKING * memory)):
                    bar.update(count)
        with writing or nullcontext():
            scan.copy(target, relabel, fields.class_names)
    return scan.count
