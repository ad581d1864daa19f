"""Reading sweeps: rows of little-endian float32, with no header."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sparseconv.io.cloud import Array, InMetres, PointCloud
from sparseconv.io.columns import AXES, NAME_THEM, Hints, are_bytes, cloud_of
from sparseconv.io.errors import InputError
from sparseconv.io.pieces import Pieces
from sparseconv.io.point_numbers import refuse_point_numbers
from sparseconv.io.rows import binary_rows

from .width import has_width

_KITTI, _NUSCENES = (*AXES, "remission"), (*AXES, "intensity", "ring")
_SEQUENCE_NOTES = ("calib.txt", "poses.txt", "times.txt")
_SAMPLE_VALUES = 20_000


def read(path: Path, hints: Hints, step: int) -> Pieces[PointCloud]:
    size = path.stat().st_size
    names = hints.columns or _usual_names(path, size // 4)
    if size % (4 * len(names)):
        raise InputError(
            f"the file is cut off: {size} bytes are not rows of {','.join(names)} in float32; "
            f"if it has other rows, {NAME_THEM}"
        )
    if not hints.columns and not has_width(_sample(path), size // 4, len(names)):
        raise InputError(
            f"its numbers do not look like rows of {','.join(names)} in float32; {NAME_THEM}"
        )
    dtype = np.dtype(("<f4", (len(names),)))
    pieces = binary_rows(path, 0, dtype, size // dtype.itemsize, step)
    if not hints.columns:
        refuse_point_numbers(pieces.map(lambda rows: list(rows.T)))
    return pieces.map(lambda rows: cloud_of(dict(zip(names, rows.T, strict=True)), InMetres()))


def _usual_names(path: Path, values: int) -> tuple[str, ...]:
    if path.name.lower().endswith(".pcd.bin"):
        return _NUSCENES
    return _NUSCENES if _has_rings(path, values) and has_width(_sample(path), values, 5) else _KITTI


def _sample(path: Path) -> Array:
    with np.errstate(invalid="ignore"):  # other bytes may be signalling NaN
        return np.fromfile(path, "<f4", _SAMPLE_VALUES).astype(np.float64)


def _has_rings(path: Path, values: int) -> bool:
    """Whether every fifth value is a laser's number, and not every fourth could be a remission."""

    def last_column(width: int) -> Iterator[Array]:
        pieces = binary_rows(path, 0, np.dtype(("<f4", (width,))), values // width, 4096)
        return (rows[:, -1] for rows in pieces)

    if values % 5 or not all(are_bytes(rings) for rings in last_column(5)):
        return False
    return bool(values % 4) or any(((v < 0) | (v > 1)).any() for v in last_column(4))


def read_labels(path: Path, points: int) -> dict[str, Array]:
    """The ``label`` and ``instance`` that SemanticKITTI keeps apart from a sweep, if any."""
    beside = path.with_suffix(".label")
    for file in (beside, path.absolute().parent.parent / "labels" / beside.name):
        if file.is_file():
            if (size := file.stat().st_size) != 4 * points:
                raise InputError(f"{file} has {size} bytes, but {points} labels take {4 * points}")
            label, instance = np.fromfile(file, "<u2").reshape(-1, 2).T.copy()
            return {"label": label, "instance": instance}
    return {}


def describes_sequence(path: Path) -> bool:
    """Whether this is one of KITTI's tables of numbers that are not points."""
    return path.name in _SEQUENCE_NOTES and (path.parent / "velodyne").is_dir()
