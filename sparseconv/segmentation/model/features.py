"""The network's inputs. A saved model names its features, so what a name means never changes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparseconv.io.cloud import Array, finite_rows
from sparseconv.io.errors import InputError
from sparseconv.io.fields import field_values, full_color

from .rasters import (
    RADII,
    REACH,
    WALL_REACH,
    heights_above_ground,
    heights_and_walls,
    typical_brightest,
)


class Surroundings(NamedTuple):
    """What the features of a tile take from the rest of its scan."""

    summary: Tensor | None
    """Points that give the rasters, in the tile and around it. None for the tile's own."""
    sample: Tensor
    """Points from all over the scan, which give the scale of its attributes."""


def encode_heights(metres: Any) -> Any:
    """Linear within a kerb's height of the ground, and logarithmic above; in torch or NumPy."""
    library: Any = torch if isinstance(metres, Tensor) else np
    asinh = torch.asinh if library is torch else np.arcsinh
    return asinh(4 * library.clip(metres, -2, 30)) / 2


def decode_heights(values: Array) -> Array:
    return np.sinh(2 * values) / 4


def _height(points: Tensor, columns: slice, around: Surroundings) -> Tensor:
    return encode_heights(heights_above_ground(points, around.summary))


def _scaled_height(cell: float, points: Tensor, columns: slice, around: Surroundings) -> Tensor:
    summary = None if around.summary is None else around.summary[:, :3] / cell
    return encode_heights(heights_and_walls(points[:, :3] / cell, summary))


def _returns(points: Tensor, columns: slice, around: Surroundings) -> Tensor:
    # How many echoes a pulse can give depends on the scanner; whether it went on does not.
    number, count = points[:, columns].unbind(1)
    return torch.stack([number < count, number > 1], dim=1)


def _brightness(points: Tensor, columns: slice, around: Surroundings) -> Tensor:
    # Unlike a scan's median, the strong echoes nearby hardly depend on how much of it is forest,
    # and not at all on how it was cut into files.
    ratio = points[:, columns] / typical_brightest(points, columns.start, around.summary)
    return (ratio.clamp_min(0).log2() + 0.5).clamp(-3, 3).nan_to_num(0)


def _intensity(points: Tensor, columns: slice, around: Surroundings) -> Tensor:
    # Relative to the scan's median, since every scanner has its own scale.
    values, sample = points[:, columns], around.sample[:, columns]
    positive = sample[sample > 0].cpu().numpy()
    if not len(positive):
        return torch.zeros_like(values)
    return (values / float(np.median(positive))).clamp(1 / 8, 8).log2()


def _color(points: Tensor, columns: slice, around: Surroundings) -> Tensor:
    return points[:, columns] / full_color(float(around.sample[:, columns].max()))


def _standard(
    mean: float, std: float, points: Tensor, columns: slice, around: Surroundings
) -> Tensor:
    return ((points[:, columns] - mean) / std).clamp(-8, 8)


def _zeros(channels: int, points: Tensor, columns: slice, around: Surroundings) -> Tensor:
    return points.new_zeros(len(points), channels)


class FeatureKind(NamedTuple):
    compute: Callable[[Tensor, slice, Surroundings], Tensor]
    """[N, channels], from points whose given columns hold the ``attributes``."""
    attributes: tuple[str, ...]
    channels: int
    reach: float = 0.0
    """How far away, in metres along x or y, other points can change it."""


BUILT_IN = {
    "height": FeatureKind(_height, (), len(RADII), REACH),
    "returns": FeatureKind(_returns, ("return_number", "number_of_returns"), 2),
    "brightness": FeatureKind(_brightness, ("intensity",), 1, REACH),
    "intensity": FeatureKind(_intensity, ("intensity",), 1),
    "color": FeatureKind(_color, ("red", "green", "blue"), 3),
}


@dataclass(frozen=True)
class Feature:
    """One of ``BUILT_IN``, or with ``mean`` and ``std`` the attribute ``name``, standardised."""

    name: str
    mean: float | None = None
    std: float | None = None
    cell: float | None = None
    """For ``height``: the metres of a raster's cell, a power of 2. With it, walls count too."""
    absent: bool | None = None
    """Whether the scans lack it. The network then gets zeros, as it sometimes did in training."""

    def __post_init__(self) -> None:
        if self.cell is not None and (self.name != "height" or math.frexp(self.cell)[0] != 0.5):
            raise InputError(f"the feature {self.name!r} cannot have cells of {self.cell} m")
        if self.mean is None or self.std is None:
            if self.name not in BUILT_IN:
                raise InputError(f"unknown feature {self.name!r}")
        elif not (np.isfinite(self.mean) and 0 < self.std < np.inf):
            raise InputError(f"the feature {self.name!r} has mean {self.mean} and std {self.std}")

    @property
    def kind(self) -> FeatureKind:
        if self.cell:
            kind = FeatureKind(partial(_scaled_height, self.cell), (), 4, WALL_REACH * self.cell)
        elif self.mean is None or self.std is None:
            kind = BUILT_IN[self.name]
        else:
            kind = FeatureKind(partial(_standard, self.mean, self.std), (self.name,), 1)
        return (
            FeatureKind(partial(_zeros, kind.channels), (), kind.channels) if self.absent else kind
        )


def attribute_values(
    attributes: Mapping[str, Array], name: str, feature: str, rows: Array | None = None
) -> Array:
    if (values := field_values(attributes, name)) is None:
        raise InputError(
            f"the feature {feature!r} needs the attribute {name!r}; "
            f"the scan has {', '.join(attributes) or 'none'}"
        )
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise InputError(f"{name!r} must be one number a point, got {values.dtype} {values.shape}")
    values = values if rows is None else values[rows]
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise InputError(f"the attribute {name!r} has non-finite values")
    return values.astype(np.float32 if values.itemsize <= 2 else np.float64)


def finite_points(
    features: Sequence[Feature],
    xyz: Array,
    attributes: Mapping[str, Array],
    device: torch.device | str = "cpu",
    left_out: Array | None = None,
) -> tuple[Tensor, Array | None]:
    """Rows of float64: x, y, z and the attributes of ``features``, for the points that are finite.

    Those that the mask ``left_out`` marks are not among them. Also returns a mask of the points
    that have a row, or None if all do.
    """
    places = torch.from_numpy(np.require(xyz, np.float64, ["C", "W"])).to(device)
    finite = None if places.isfinite().all() else finite_rows(xyz)
    if left_out is not None and left_out.any():
        finite = ~left_out if finite is None else finite & ~left_out
    if finite is not None:
        places = places[torch.from_numpy(finite).to(device)]
    needed = (
        attribute_values(attributes, name, feature.name, finite)
        for feature in features
        for name in feature.kind.attributes
    )
    columns = [torch.from_numpy(values).to(device).double()[:, None] for values in needed]
    return torch.cat([places, *columns], dim=1), finite


def compute_features(
    features: Sequence[Feature], points: Tensor, around: Surroundings | None = None
) -> Tensor:
    """float32 [N, C]: a column of ones, which shows the network shape alone, then ``features``.

    ``points`` are from ``finite_points``. Without ``around`` they are the whole scan.
    """
    around = around or Surroundings(None, points)
    ones = points.new_ones(len(points), 1, dtype=torch.float32)
    values = [f.kind.compute(points, c, around).float() for f, c in attribute_columns(features)]
    return torch.cat([ones, *values], dim=1)


def attribute_columns(features: Sequence[Feature]) -> Iterator[tuple[Feature, slice]]:
    """Where ``finite_points`` puts each feature's attributes."""
    end = 3
    for feature in features:
        start, end = end, end + len(feature.kind.attributes)
        yield feature, slice(start, end)
