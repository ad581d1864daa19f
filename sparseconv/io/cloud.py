"""The point cloud that every format reads to and writes from."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .class_names import ClassNames, names_in
from .errors import InputError
from .intensity import IntensityScale
from .metadata import Metadata

Array = NDArray[Any]


class Source:
    """What a format remembers of a file beyond its points, to write it back the same way."""

    def metadata(self) -> Metadata:
        """What a file of another format carries over."""
        return Metadata()

    def metres_per_unit(self) -> tuple[float, float] | None:
        """The declared horizontal and vertical units; raises if they are not those of a map."""
        return self.metadata().metres_per_unit()

    def intensity_scale(self, name: str) -> IntensityScale | None:
        """That of the intensities in the field ``name``, if the file or its format declares it."""
        return self.metadata().intensity

    def class_names(self, field: str) -> dict[str, tuple[int, ...]]:
        """The codes of each class that the file names in ``field``."""
        return names_in(self.metadata().remarks, field)

    def with_class_names(self, names: ClassNames) -> Source:
        """The same, with ``names`` in place of any that it has for their field."""
        metadata = self.metadata()
        kept = (remark for remark in metadata.remarks if not names.outdates(remark))
        return Described(replace(metadata, remarks=(*kept, *names.remarks())))

    def without_points(self) -> Source:
        """The same, less anything that it keeps for each point."""
        return self

    def label_type(self, name: str, codes: list[int], current: Array | None) -> np.dtype[Any]:
        """The type to store ``codes`` as, in the field ``name`` that now holds ``current``."""
        if current is not None and current.ndim == 1 and current.dtype.kind in "iuf":
            with np.errstate(over="ignore"):
                if (np.array(codes).astype(current.dtype) == codes).all():
                    return current.dtype
        return np.dtype(np.int32)


@dataclass(frozen=True)
class Described(Source):
    """A file of which nothing is kept but what it declares."""

    declared: Metadata

    def metadata(self) -> Metadata:
        return self.declared


class InMetres(Source):
    """A file whose format prescribes metres."""

    def metadata(self) -> Metadata:
        return Metadata(horizontal=(1.0,), vertical=(1.0,))

    def metres_per_unit(self) -> tuple[float, float]:
        return 1.0, 1.0


@dataclass(eq=False, repr=False)
class PointCloud:
    """Points ``xyz`` (float64 [N, 3], in the file's units) and ``attributes`` ([N] or [N, K] each).

    The vertices of a mesh also have ``faces``: triangles [F, 3], as rows of ``xyz``.

    A cloud that was read from a file remembers its header, so that writing it keeps the scale,
    point format and coordinate system. ``dataclasses.replace`` passes that memory on.
    """

    xyz: NDArray[np.float64]
    attributes: dict[str, Array] = field(default_factory=dict)
    faces: Array | None = field(default=None, kw_only=True)
    _source: Source = field(default=Source(), kw_only=True)

    def __post_init__(self) -> None:
        self.xyz = as_xyz(self.xyz)
        self.attributes = {name: np.asarray(array) for name, array in self.attributes.items()}
        for name, array in self.attributes.items():
            if array.shape[:1] != (len(self),):
                raise InputError(
                    f"attribute {name!r} has shape {array.shape}, but there are {len(self)} points"
                )
        if self.faces is not None:
            self.faces = as_faces(self.faces, len(self))

    def __len__(self) -> int:
        return len(self.xyz)

    def __repr__(self) -> str:
        return f"PointCloud({len(self)} points, attributes={list(self.attributes)})"


def as_xyz(xyz: ArrayLike) -> NDArray[np.float64]:
    points = np.asarray(xyz)
    if points.ndim != 2 or points.shape[1] != 3:
        raise InputError(f"xyz must have shape [N, 3], got {list(points.shape)}")
    if points.dtype.kind not in "fiu":
        raise TypeError(f"xyz must hold real numbers, got {points.dtype}")
    with np.errstate(invalid="ignore"):  # a signalling NaN is just another missing point
        return points.astype(np.float64, copy=False)


def as_faces(faces: ArrayLike, points: int) -> Array:
    rows = np.asarray(faces)
    if rows.ndim != 2 or rows.shape[1] != 3 or rows.dtype.kind not in "iu":
        raise InputError(f"faces must be integers [F, 3], got {rows.dtype} {list(rows.shape)}")
    if (outside := rows[(rows < 0) | (rows >= points)]).size:
        raise InputError(f"a face uses vertex {outside[0]}, but there are {points} points")
    return rows


def is_text(values: Array) -> bool:
    """Whether ``values`` are strings: of one width, or each as long as it needs to be."""
    if values.dtype.kind == "O":
        return all(isinstance(value, str) for value in values.flat)
    return values.dtype.kind in "UT"


def finite_rows(xyz: Array) -> Array:
    """A mask [N] of the points that are somewhere."""
    return np.isfinite(xyz[:, 0]) & np.isfinite(xyz[:, 1]) & np.isfinite(xyz[:, 2])


def require_finite(xyz: Array) -> None:
    if not np.isfinite(xyz).all():
        count = np.count_nonzero(~finite_rows(xyz))
        raise InputError(f"{count} of {len(xyz)} points have non-finite coordinates")
