"""Labelled scans in files and folders."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sparseconv.io import PointCloud
from sparseconv.io.bin.reader import read_labels
from sparseconv.io.cloud import Array, finite_rows
from sparseconv.io.columns import NAME_THEM, Hints
from sparseconv.io.errors import InputError, naming
from sparseconv.io.fields import find_field, intensity_scale, with_linear_intensity
from sparseconv.io.files import PathLike
from sparseconv.io.formats import find, read_with
from sparseconv.io.units import UnitNotices, declares_units, in_metres

from ._classes import MAX_CODE
from ._scene import UNLABELLED, Scene, StoredScenes

DEFAULT_LABEL_FIELD = "classification"


class LabelledFiles(StoredScenes):
    """One ``Scene`` for each file in ``paths`` (files or folders), in any format that is read.

    Labels come from ``label_field``; for a file without the default one, from ``label``. Withheld
    points have none, and points that are not finite are left out. ``units`` ("m", "cm", "mm", "ft"
    or "us-ft") overrides the files' own, and ``intensity`` ("linear", "db", "signed8", "signed12"
    or "signed16") their scale of intensities. ``columns`` and ``decimal`` are as for ``io.read``.
    """

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        *,
        label_field: str = DEFAULT_LABEL_FIELD,
        units: str | None = None,
        intensity: str | None = None,
        columns: Sequence[str] | None = None,
        decimal: str | None = None,
    ) -> None:
        self.paths = list(find([paths] if isinstance(paths, str | os.PathLike) else paths))
        self._label_field = label_field
        self._units, self._intensity, self._notices = units, intensity, UnitNotices()
        self._hints = Hints(columns, decimal)

    def __setstate__(self, state: dict[str, object]) -> None:
        """One that was pickled by an earlier release lacks these two."""
        self.__dict__.update({"_intensity": None, "_notices": UnitNotices()} | state)

    def __getitem__(self, index: int) -> Scene:
        path = self.paths[index]
        cloud = read_labelled(path, self._hints)
        field = _filled_labels(cloud.attributes, self._label_field) or ""
        with naming(path):
            codes = pop_codes(cloud.attributes, self._label_field)
            xyz = in_metres(
                cloud, self._units, self._notices.name_for(cloud, self._units, str(path))
            )
        codes[withheld(cloud.attributes, len(cloud))] = UNLABELLED
        attributes = with_linear_intensity(
            cloud.attributes, intensity_scale(cloud, self._intensity)
        )
        assumed = self._units is None and not declares_units(cloud)
        return replace(
            finite_scene(path, xyz, attributes, codes), label_field=field, assumed_metres=assumed
        )

    def _has_las_codes(self) -> bool:
        """Whether, to go by the first file, the labels are a classification in the sense of LAS."""
        if self._label_field != DEFAULT_LABEL_FIELD:
            return False
        attributes = read_labelled(self.paths[0], self._hints).attributes
        name = _filled_labels(attributes, DEFAULT_LABEL_FIELD)
        return name is not None and find_field([name], DEFAULT_LABEL_FIELD) is not None


def read_labelled(path: Path, hints: Hints) -> PointCloud:
    """The cloud, with the labels that a sweep keeps in a file of their own."""
    cloud = read_with(path, hints)
    if path.suffix.lower() == ".bin":
        cloud.attributes |= read_labels(path, len(cloud))
    return cloud


def find_labels(names: Iterable[str], field: str) -> str | None:
    names = list(names)
    fallback = find_field(names, "label") if field == DEFAULT_LABEL_FIELD else None
    return find_field(names, field) or fallback


def _filled_labels(attributes: Mapping[str, Array], field: str) -> str | None:
    """Every LAS file has a classification. Where that is all 0, the labels may be elsewhere."""
    name = find_labels(attributes, field)
    if name == DEFAULT_LABEL_FIELD and not attributes[name].any():
        return find_labels([other for other in attributes if other != name], field) or name
    return name


def pop_codes(attributes: dict[str, Array], field: str) -> Array:
    """Take the labels out of ``attributes``, as int64."""
    if (name := _filled_labels(attributes, field)) is None:
        unnamed = any(name.startswith("column_") for name in attributes)
        raise InputError(
            f"there is no label field {field!r}; the fields are {', '.join(attributes) or 'none'}"
            + (f"; {NAME_THEM}" if unnamed else "")
        )
    return as_codes(attributes.pop(name), name)


def as_codes(values: Array, field: str) -> Array:
    """Labels as int64. NaN, negative and huge values are how files say that there is none."""
    if values.dtype.kind not in "biuf":
        raise InputError(f"the label field {field!r} holds text, not class codes")
    if values.shape[1:] not in ((), (1,)):
        raise InputError(f"the label field {field!r} has {values.shape[1]} values a point, not one")
    if values.dtype.kind in "bu" and values.itemsize <= 2:
        return values.reshape(-1).astype(np.int64)
    wide = values.reshape(-1).astype(np.float64)
    wide[~((wide >= 0) & (wide <= MAX_CODE))] = UNLABELLED
    if (wide != np.floor(wide)).any():
        raise InputError(f"the label field {field!r} holds fractions, not class codes")
    return wide.astype(np.int64)


def withheld(attributes: Mapping[str, Array], count: int) -> Array:
    """A mask [N] of the points that the file marks as not to be used."""
    flags = attributes.get(find_field(attributes, "withheld") or "")
    if flags is None or flags.ndim != 1 or flags.dtype.kind not in "biuf":
        return np.zeros(count, bool)
    return flags > 0


def finite_scene(path: Path, xyz: Array, attributes: Mapping[str, Array], codes: Array) -> Scene:
    finite = finite_rows(xyz)
    rows = slice(None) if finite.all() else finite
    return Scene(str(path), xyz[rows], {k: v[rows] for k, v in attributes.items()}, codes[rows])
