"""Writing LAS and LAZ. A cloud from such a file keeps its header and records."""

from __future__ import annotations

import copy
import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, cast

import laspy
import lazrs
import numpy as np
from laspy.point.dims import DimensionInfo, DimensionKind
from laspy.vlrs.known import ExtraBytesStruct

from sparseconv.io.cloud import Array, PointCloud, Source, require_finite
from sparseconv.io.errors import InputError
from sparseconv.io.prefetch import prefetch

from .compression import laz_backend
from .crs import write_metadata
from .fields import new_point_format, with_standard_fields
from .reader import COORDINATES, LasSource, Records, check_fit, check_name, check_writable
from .scale import choose_scale, refine_scale, steps_of

logger = logging.getLogger(__name__)


def write(stream: BinaryIO, cloud: PointCloud, *, compress: bool) -> None:
    require_finite(cloud.xyz)
    if isinstance(source := cloud._source, LasSource):
        header = _copied_header(source)
        refine_scale(header, cloud.xyz)
    else:
        header = _new_header(cloud)
    attributes = with_standard_fields(cloud, header.point_format)
    _declare_extra_dimensions(header, dict(_in_short_runs(attributes)))
    points = laspy.ScaleAwarePointRecord.zeros(len(cloud), header=header)
    for name, steps in zip(COORDINATES, steps_of(header, cloud.xyz).T, strict=True):
        points.array[name] = steps
    _assign(points, attributes)
    if isinstance(source, LasSource):
        _restore_unscaled(points, attributes, source)
    with _writing(stream, header, cloud._source, compress) as writer:
        writer.write_points(points)


def write_changed(
    stream: BinaryIO,
    head: PointCloud,
    pieces: Iterator[tuple[Records, dict[str, Array]]],
    *,
    compress: bool,
) -> None:
    """Write the records of the file that ``head`` begins, each piece with its new fields."""
    first = next(pieces)
    header = _copied_header(cast(LasSource, head._source))
    _declare_extra_dimensions(header, dict(_in_short_runs(head.attributes | first[1])))

    def joined(records: Records, changes: dict[str, Array]) -> laspy.ScaleAwarePointRecord:
        old, layout = records.points.array, records.points.point_format
        points = laspy.ScaleAwarePointRecord.zeros(len(old), header=header)
        _leading(points.array, layout)[:] = _leading(old, layout)
        for name in set(layout.extra_dimension_names) - changes.keys():
            if name in points.point_format.dimension_names:
                points.array[name] = old[name]  # as stored, since scaling it twice may round it
            else:
                _assign(points, {name: old[name]})
        _assign(points, changes)
        return points

    with _writing(stream, header, head._source, compress) as writer:
        for points in prefetch(itertools.starmap(joined, itertools.chain([first], pieces))):
            writer.write_points(points)


def _leading(array: Array, layout: laspy.PointFormat) -> Array:
    """The standard dimensions of each record, as one field of raw bytes."""
    standard = {"names": ["bytes"], "formats": [f"V{layout.num_standard_bytes}"]}
    return array.view(np.dtype({**standard, "itemsize": array.itemsize}))["bytes"]  # type: ignore[call-overload]


def _copied_header(source: LasSource) -> laspy.LasHeader:
    header = copy.deepcopy(source.header)
    check_writable(header)
    if header.version.minor == 0:  # laspy cannot write 1.0, whose points 1.1 lays out alike
        header.version = laspy.header.Version(1, 1)
    return header


def _restore_unscaled(
    points: laspy.ScaleAwarePointRecord, attributes: dict[str, Array], source: LasSource
) -> None:
    """Put back the stored bits of each scaled value that is still as it was read."""
    for name, stored in (source.unscaled or {}).items():
        if name in attributes and attributes[name].shape == stored.shape:
            dimension = points.point_format.dimension_by_name(name)
            if dimension.is_scaled:
                same = stored * dimension.scales + dimension.offsets == attributes[name]
                points.array[name][same] = stored[same]


def _assign(points: laspy.ScaleAwarePointRecord, attributes: dict[str, Array]) -> None:
    for name, values in _in_short_runs(attributes) if len(points) else ():
        dimension = points.point_format.dimension_by_name(name)
        if dimension.is_standard:
            check_fit(values, dimension, points.point_format.id)
            values = values.astype(dimension.dtype or np.uint8, copy=False)
        if dimension.is_scaled:
            points.array[name] = _unscaled(values, dimension)
        else:
            points[name] = values


def _unscaled(values: Array, dimension: DimensionInfo) -> Array:
    """What to store for a scaled extra dimension. laspy would round floats too."""
    stored: Array = (values - dimension.offsets) / dimension.scales
    if dimension.kind == DimensionKind.FloatingPoint:
        return stored
    limits, stored = np.iinfo(dimension.dtype.base), np.rint(stored)
    if not (fits := (stored >= limits.min) & (stored <= limits.max)).all():
        raise InputError(
            f"{values[~fits][0]} does not fit the scale and offset of {dimension.name!r}"
        )
    # The largest 64-bit integers, which often mean "no data", round up to one that does not fit.
    top = stored == limits.max
    whole = np.where(top, 0, stored).astype(limits.dtype)
    whole[top] = limits.max
    return whole


@contextmanager
def _writing(
    stream: BinaryIO, header: laspy.LasHeader, source: Source, compress: bool
) -> Iterator[laspy.LasWriter]:
    try:
        # "ignore" passes text that is not ASCII through as the bytes that were read.
        with laspy.LasWriter(
            stream,
            header,
            do_compress=compress,
            closefd=False,
            encoding_errors="ignore",
            laz_backend=laz_backend(),
        ) as writer:
            yield writer
            if header.evlrs:
                writer.write_evlrs(header.evlrs)
    except lazrs.LazrsError as error:
        raise OSError(f"writing failed; is the disk full? ({error})") from error
    except laspy.LaspyException as error:
        raise InputError(f"the cloud cannot be written as LAS ({error})") from error
    if isinstance(source, LasSource) and source.was_copc:
        logger.warning("COPC input is written as plain %s", "LAZ" if compress else "LAS")


def _in_short_runs(attributes: dict[str, Array]) -> Iterator[tuple[str, Array]]:
    """Cut up runs of 8 or more raw bytes, whose length laspy would read back as flags."""
    for name, values in attributes.items():
        if values.dtype != np.uint8 or values.ndim != 2 or values.shape[1] < 8:
            yield name, values
            continue
        for index, run in enumerate(np.array_split(values, -(-values.shape[1] // 7), axis=1)):
            yield f"{name}_{index}", run


def _new_header(cloud: PointCloud) -> laspy.LasHeader:
    header = laspy.LasHeader(version="1.4", point_format=new_point_format(cloud.attributes))
    header.generating_software = "sparseconv"
    header.global_encoding.wkt = True  # required of these point formats
    choose_scale(header, cloud.xyz)
    write_metadata(header, cloud._source.metadata())
    return header


def _declare_extra_dimensions(header: laspy.LasHeader, attributes: dict[str, Array]) -> None:
    """Make the header's extra dimensions those of ``attributes``, keeping unchanged ones as is."""
    point_format = header.point_format
    kept = {
        dimension.name
        for dimension in point_format.extra_dimensions
        if dimension.name in attributes and _reads_as(dimension, attributes[dimension.name])
    }
    originals = {s.format_name(): s for s in _descriptors(header) if s.format_name() in kept}
    header.remove_extra_dims([n for n in point_format.extra_dimension_names if n not in kept])
    for name, values in attributes.items():
        check_name(name)
        if name in point_format.dimension_names:
            continue
        dtype = np.dtype(np.uint8) if values.dtype == bool else values.dtype.newbyteorder("<")
        try:
            header.add_extra_dim(laspy.ExtraBytesParams(name, np.dtype((dtype, values.shape[1:]))))
        except (laspy.LaspyException, ValueError, TypeError) as error:
            raise InputError(
                f"LAS cannot hold the attribute {name!r}: {values.dtype} {list(values.shape)}"
            ) from error

    # laspy rebuilds descriptors without their no-data values, and fills in wrong ranges.
    descriptors = _descriptors(header)
    descriptors[:] = [originals.get(s.format_name(), s) for s in descriptors]
    for descriptor in descriptors:
        if descriptor.data_type != 0:  # for raw bytes, "options" is their number
            descriptor.options &= ~(descriptor.MIN_BIT_MASK | descriptor.MAX_BIT_MASK)


def _descriptors(header: laspy.LasHeader) -> list[ExtraBytesStruct]:
    records = header.vlrs.get("ExtraBytesVlr")
    descriptors: list[ExtraBytesStruct] = records[0].extra_bytes_structs if records else []
    return descriptors


def _reads_as(dimension: DimensionInfo, values: Array) -> bool:
    """Whether ``values`` has the type and width that reading ``dimension`` gives."""
    dtype = np.float64 if dimension.is_scaled else dimension.dtype.base
    return bool(values.dtype == dtype and values.shape[1:] == dimension.dtype.shape)
