"""Reading LAS and LAZ, through laspy. Attributes carry laspy's names for the dimensions."""

from __future__ import annotations

import copy
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import laspy
import lazrs
import numpy as np
from laspy.point.dims import DimensionInfo, DimensionKind
from laspy.vlrs.known import ClassificationLookupVlr

from sparseconv.io.class_names import ClassNames
from sparseconv.io.cloud import Array, PointCloud, Source
from sparseconv.io.columns import Hints
from sparseconv.io.errors import InputError
from sparseconv.io.intensity import DECIBELS, IntensityScale, says_decibels
from sparseconv.io.metadata import Metadata

from . import crs, lookup
from .compression import laz_backend
from .layout import check_chunks, check_layout, record_bytes

COORDINATES = ("X", "Y", "Z")
# Reading in pieces lets a header that overstates its points fail before memory runs out.
_POINTS_PER_READ = 2_000_000
_HEAD_POINTS = 50_000
# Point formats from 6 on are compressed in layers, and the first five are enough for these.
BASIC_FIELDS = ("intensity", "return_number", "number_of_returns", "classification", "withheld")
_Layers = laspy.DecompressionSelection
_BASIC_LAYERS = (
    _Layers.base() | _Layers.Z | _Layers.CLASSIFICATION | _Layers.FLAGS | _Layers.INTENSITY
)


@dataclass(frozen=True)
class LasSource(Source):
    header: laspy.LasHeader
    was_copc: bool
    unscaled: Mapping[str, Array] | None = None
    """The stored values of scaled extra dimensions, where float64 cannot give them back."""

    def metadata(self) -> Metadata:
        return crs.read_metadata(self.header)

    def metres_per_unit(self) -> tuple[float, float] | None:
        return crs.metres_per_unit(self.header)

    def class_names(self, field: str) -> dict[str, tuple[int, ...]]:
        names = super().class_names(field)
        if not names and field == lookup.FIELD:
            for code, name in lookup.read_lookup(self.header).items():
                names[name] = (*names.get(name, ()), code)
        return names

    def with_class_names(self, names: ClassNames) -> LasSource:
        header = copy.deepcopy(self.header)
        crs.write_class_names(header, names)
        if names.field == lookup.FIELD:
            lookup.write_lookup(header, names)
        return replace(self, header=header)

    def intensity_scale(self, name: str) -> IntensityScale | None:
        extra = {entry.name: entry for entry in self.header.point_format.extra_dimensions}
        return DECIBELS if name in extra and says_decibels(extra[name].description) else None

    def label_type(self, name: str, codes: list[int], current: Array | None) -> np.dtype[Any]:
        point_format = self.header.point_format
        check_writable(self.header)
        check_name(name)
        if name in point_format.dimension_names:
            dimension = point_format.dimension_by_name(name)
            if dimension.num_elements != 1 or dimension.is_scaled:
                raise InputError(f"the field {name!r} cannot hold one whole number a point")
            check_fit(np.array(codes), dimension, point_format.id)
        return np.min_scalar_type(max(codes)) if current is None else current.dtype


@contextmanager
def _open(path: Path, basic: bool = False, whole: bool = False) -> Iterator[laspy.LasReader]:
    size, layers = path.stat().st_size, _BASIC_LAYERS if basic else _Layers.all()
    with open(path, "rb") as stream:
        try:
            check_layout(stream, size)
            stream.seek(0)
            with laspy.open(
                stream, closefd=False, laz_backend=laz_backend(), decompression_selection=layers
            ) as reader:
                if reader.header.are_points_compressed and reader.header.point_count:
                    check_chunks(stream, reader.header, size, whole)
                _keep_class_names(stream, reader.header)
                yield reader
        except InputError:
            raise
        except (laspy.LaspyException, lazrs.LazrsError, struct.error, LookupError) as error:
            raise InputError(f"the file is damaged or cut off ({error})") from error
        except (OverflowError, ValueError) as error:
            raise InputError(f"the header is damaged ({error})") from error


def _keep_class_names(stream: BinaryIO, header: laspy.LasHeader) -> None:
    """Put back the bytes of the table of class names, of which laspy keeps letters and digits."""
    for index, record in enumerate(header.vlrs):
        if isinstance(record, ClassificationLookupVlr):
            data = record_bytes(stream, record.user_id, record.record_id)
            header.vlrs[index] = laspy.VLR(
                record.user_id, record.record_id, record.description, data
            )


def read_extent(path: Path) -> PointCloud:
    """The two corners that the header gives, without reading the points."""
    with _open(path) as reader:
        header = reader.header
    corners = np.array([header.mins, header.maxs])[: 2 if header.point_count else 0]
    return PointCloud(corners, _source=LasSource(header, was_copc=False))


class Records(Mapping[str, Array]):
    """Points as the file stores them. An attribute is unpacked only when it is asked for."""

    def __init__(self, array: Array, header: laspy.LasHeader, basic: bool = False) -> None:
        if not np.isfinite([header.scales, header.offsets]).all():
            raise InputError("the header is damaged: it has a non-finite scale or offset")
        self.points = laspy.ScaleAwarePointRecord(
            array, header.point_format, header.scales, header.offsets
        )
        self.header = header
        names = BASIC_FIELDS if basic else header.point_format.dimension_names
        self._names = [name for name in names if name not in COORDINATES]

    def xyz(self) -> Array:
        xyz = np.empty((len(self.points), 3))
        with np.errstate(invalid="ignore", over="ignore"):
            for axis, name in enumerate(COORDINATES):
                values = self.points.array[name] * self.points.scales[axis]
                np.add(values, self.points.offsets[axis], out=xyz[:, axis])
        return xyz

    def cloud(self) -> PointCloud:
        extra = self.header.point_format.extra_dimensions
        wide = [d.name for d in extra if d.is_scaled and d.dtype.base.itemsize == 8]
        unscaled = {name: self.points.array[name].copy() for name in wide}
        source = LasSource(self.header, _drop_copc_index(self.header), unscaled)
        return PointCloud(self.xyz(), dict(self), _source=source)

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        return np.array(self.points[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def read_records(path: Path, count: int, basic: bool = False) -> Iterator[Records]:
    """``count`` points at a time, with only the `BASIC_FIELDS` if ``basic``.

    A file with no points gives one empty piece.
    """
    with _open(path, basic, whole=True) as reader:
        for _ in range(0, max(reader.header.point_count, 1), count):
            yield Records(reader.read_points(count).array, reader.header, basic)


def read_head(path: Path) -> tuple[PointCloud, int]:
    """The first points, and the number of them all."""
    with _open(path) as reader:
        records = Records(reader.read_points(_HEAD_POINTS).array, reader.header)
    return records.cloud(), reader.header.point_count


def read(path: Path, hints: Hints) -> PointCloud:
    pieces = list(read_records(path, _POINTS_PER_READ))
    header, array = pieces[0].header, np.concatenate([piece.points.array for piece in pieces])
    del pieces
    return Records(array, header).cloud()


def _drop_copc_index(header: laspy.LasHeader) -> bool:
    """Remove the records that index a COPC file's bytes, which no rewritten file matches."""
    found = False
    for records in (header.vlrs, header.evlrs or []):
        found |= any(record.user_id == "copc" for record in records)
        records[:] = [record for record in records if record.user_id != "copc"]
    return found


def check_name(name: str) -> None:
    packed = ("bit_fields", "raw_classification", "classification_flags")
    if name.upper() in COORDINATES or name in packed or name in laspy.point.dims.OLD_LASPY_NAMES:
        raise InputError(f"the field name {name!r} is reserved in LAS")
    if not 0 < len(name.encode()) <= 32:
        raise InputError(f"a LAS field name takes 1 to 32 bytes, got {name!r}")


def check_fit(values: Array, dimension: DimensionInfo, point_format: int) -> None:
    name = dimension.name
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise InputError(f"{name!r} takes a number a point, got {values.dtype} {values.shape}")
    if not (fitting := fits(values, dimension)).all():
        raise InputError(
            f"{name!r} in point format {point_format} holds whole numbers from {dimension.min} "
            f"to {dimension.max}, which {values[~fitting][0]} is not"
        )


def fits(values: Array, dimension: DimensionInfo) -> Array:
    """A mask of the numbers that a standard or unscaled dimension can hold."""
    if dimension.kind == DimensionKind.FloatingPoint:
        return np.ones(len(values), bool)
    inside: Array = (values >= dimension.min) & (values <= dimension.max)
    return inside & (values == np.floor(values)) if values.dtype.kind == "f" else inside


def check_writable(header: laspy.LasHeader) -> None:
    if header.global_encoding.waveform_data_packets_internal:
        raise InputError("waveforms stored inside a LAS file cannot be written back")
