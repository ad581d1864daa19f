"""Between a cloud and the named columns in which most formats store one."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .cloud import Array, PointCloud, Source, as_xyz, is_text
from .errors import InputError
from .lengths import UNIT_SUFFIX
from .pieces import Pieces

AXES = ("x", "y", "z")
COLOR, NORMAL = ("red", "green", "blue"), ("nx", "ny", "nz")
NAME_THEM = "name the columns with --columns (columns= in Python), as in x,y,z,intensity"

# In order of preference: a table may have both a z and a height above the ground.
_AXIS_NAMES = (
    ("x", "easting", "east", "rechtswert", "ostwert", "e"),
    ("y", "northing", "north", "hochwert", "nordwert", "n"),
    ("z", "elevation", "elev", "height", "altitude", "h", "höhe"),
)
_DECORATION = re.compile(
    rf"\s*[(\[].*[)\]]$|{UNIT_SUFFIX}|^(points?|pos(ition)?|coord)[\s_.:]*|[\s_]*coord\w*$"
)


@dataclass(frozen=True)
class Hints:
    """What the user says of files that do not describe themselves."""

    columns: Sequence[str] | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"the decimal mark must be '.' or ',', got {self.decimal!r}")
        if isinstance(self.columns, str):
            raise TypeError(f"columns must be a list of names, got the string {self.columns!r}")
        if self.columns is not None:
            require_distinct(self.columns)
            require_axes(self.columns)


def find_axes(names: Iterable[str]) -> list[str] | None:
    """Those of ``names`` that stand for x, y and z, if all three are there."""
    names = list(names)
    plain = {_undecorated(name): name for name in reversed(names)}
    plain |= {name: name for name in names if name in AXES}
    axes = [next((plain[n] for n in options if n in plain), "") for options in _AXIS_NAMES]
    return axes if all(axes) else None


def axis_of(name: str) -> int | None:
    """0, 1 or 2 if ``name`` can stand for x, y or z."""
    return next((i for i, names in enumerate(_AXIS_NAMES) if _undecorated(name) in names), None)


def _undecorated(name: str) -> str:
    return _DECORATION.sub("", unicodedata.normalize("NFKC", name[:80]).lower())


def axis_names(names: Iterable[str]) -> list[list[str]]:
    """The names of x, y and z as ``from_comments`` takes them, since they may hold units."""
    return [[name] for name in find_axes(names) or ()]


def require_axes(names: Iterable[str]) -> list[str]:
    names = list(names)
    if (axes := find_axes(names)) is None:
        raise InputError(f"expected fields for x, y and z, got {', '.join(names) or 'none'}")
    return axes


def require_distinct(names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"two fields are called {repeated[0]!r}")


def cloud_of(
    columns: Mapping[str, Array], source: Source, faces: Array | None = None
) -> PointCloud:
    """The cloud with these columns, as arrays of its own in the machine's byte order."""
    axes = require_axes(columns)
    for name in axes:
        if columns[name].ndim != 1 or columns[name].dtype.kind not in "fiu":
            raise InputError(f"the field {name!r} must be one number a point")
    attributes = {
        name: values.astype(values.dtype.newbyteorder("="), order="C")
        for name, values in columns.items()
        if name not in axes
    }
    with np.errstate(invalid="ignore"):
        xyz = as_xyz(np.stack([columns[name] for name in axes], axis=1))
    return PointCloud(xyz, attributes, faces=faces, _source=source)


def columns_of(cloud: PointCloud, stored: Mapping[str, np.dtype[np.generic]]) -> dict[str, Array]:
    """The inverse of ``cloud_of``, in the order of the fields that the file had ``stored``.

    Coordinates go back to their stored names, and to their stored type if that loses nothing.
    """
    axes = find_axes(stored) or list(AXES)
    require_distinct([*axes, *cloud.attributes])
    columns = {}
    for name, values in zip(axes, cloud.xyz.T, strict=True):
        with np.errstate(invalid="ignore", over="ignore"):
            narrow = values.astype(stored.get(name, np.float64))
        columns[name] = narrow if np.array_equal(narrow, values, equal_nan=True) else values
    columns |= cloud.attributes
    columns = {name: columns[name] for name in [*stored, *columns] if name in columns}
    for axis, found in zip(axes, require_axes(columns), strict=True):
        if found != axis:
            raise InputError(
                f"the attribute {found!r} would be read back as a coordinate, in place of "
                f"{axis!r}; give it another name"
            )
    return columns


def types_of(columns: Mapping[str, Array]) -> dict[str, np.dtype[np.generic]]:
    return {name: values.dtype.newbyteorder("=") for name, values in columns.items()}


def records_of(columns: Mapping[str, Array], byte_order: str = "<") -> Array:
    """One packed record for each row of ``columns``."""
    fields = [(name, v.dtype.newbyteorder(byte_order), v.shape[1:]) for name, v in columns.items()]  # type: ignore[arg-type]
    records = np.empty(len(next(iter(columns.values()))), fields)
    for name, values in columns.items():
        records[name] = values
    return records


def numeric_fields(columns: Mapping[str, Array], format_name: str) -> dict[str, Array]:
    """``columns`` for a format that has only numbers, under names that are single words."""
    names = [re.sub(r"\s", "_", name) or "_" for name in columns]
    require_distinct(names)
    fields = {}
    for name, values in zip(names, columns.values(), strict=True):
        kind, size = values.dtype.kind, values.dtype.itemsize
        if kind not in "biuf" or size > 8 or values.ndim > 2 or 0 in values.shape[1:]:
            form = "text" if is_text(values) else f"{values.dtype} {list(values.shape)}"
            raise InputError(f"{format_name} cannot hold the attribute {name!r}: {form}")
        wider = {"b1": "u1", "f2": "f4"}.get(f"{kind}{size}", f"{kind}{size}")
        fields[name] = values.astype(wider, copy=False)
    return fields


def column_names(
    table: Pieces[Sequence[Array]], width: int, given: Sequence[str] | None = None
) -> Sequence[str]:
    """For the first ``width`` bare columns: as ``given``, or where their values leave no doubt."""
    if given is not None:
        if len(given) != width:
            raise InputError(f"--columns has {len(given)} names for {width} columns")
        return given
    if width < 3:
        raise InputError(f"expected at least three columns, got {width}")
    if width == 6 and _are_normals(table, 3):
        return *AXES, *NORMAL
    if width == 6 and _are_colors(table, 3):
        return *AXES, *COLOR
    if width == 7 and all((columns[6] == 255).all() for columns in table) and _are_colors(table, 3):
        return *AXES, *COLOR, "alpha"
    if width == 9 and _are_colors(table, 3) and _are_normals(table, 6):
        return *AXES, *COLOR, *NORMAL
    if width == 9 and _are_normals(table, 3) and _are_colors(table, 6):
        return *AXES, *NORMAL, *COLOR
    return *AXES, *(f"column_{number}" for number in range(4, width + 1))


def are_whole(values: Array) -> bool:
    if values.dtype.kind != "f":
        return values.dtype.kind in "iu"
    return bool(np.isfinite(values).all() and (values == np.floor(values)).all())


def are_bytes(values: Array) -> bool:
    return are_whole(values) and bool(((values >= 0) & (values <= 255)).all())


def _are_colors(table: Pieces[Sequence[Array]], first: int) -> bool:
    return all(are_bytes(values) for columns in table for values in columns[first : first + 3])


def _are_normals(table: Pieces[Sequence[Array]], first: int) -> bool:
    """Whether more than nine in ten are unit vectors; the pass ends once they cannot be."""

    def others(columns: Sequence[Array]) -> int:
        if any(values.dtype.kind not in "iuf" for values in columns):
            return table.count
        with np.errstate(over="ignore", invalid="ignore"):
            length = np.linalg.norm(np.stack(columns, dtype=np.float64), axis=0)
        return int(np.count_nonzero(~(np.abs(length - 1) < 0.02)))

    counts = (others(columns[first : first + 3]) for columns in table)
    return all(10 * count < table.count for count in itertools.accumulate(counts))
