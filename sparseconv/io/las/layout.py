"""The bytes of a LAS or LAZ file, where laspy takes them on trust or does not keep them."""

from __future__ import annotations

import io
import re
import struct
from typing import BinaryIO

import laspy
import lazrs

from sparseconv.io.errors import InputError, UncountedPointsError

_VLR_BYTES, _EVLR_BYTES = 54, 60
# More than the padding or the empty table of chunks that a file with no points may end in.
_SPARE_BYTES = 256
_LAYERS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}  # by point format, in LAZ
# LAStools appends it as an extended record, which the headers before LAS 1.4 cannot announce.
_SPATIAL_INDEX = re.compile(rb"..LAStools\0", re.S)
_BYTES_PER_READ = 2**20
_LARGEST_CHUNK = 2_000_000  # forty times the usual points, and still quick to unpack


def check_layout(stream: BinaryIO, size: int) -> None:
    """The header's counts and offsets must fit the file's size."""

    def number(code: str, offset: int) -> int:
        require(offset + struct.calcsize(code))
        stream.seek(offset)
        return int(struct.unpack(f"<{code}", stream.read(struct.calcsize(code)))[0])

    def require(end: int) -> None:
        if end > size:
            raise InputError(f"the file is cut off: it has {size} bytes and needs at least {end}")

    if stream.read(4) != b"LASF":
        raise InputError("not a LAS or LAZ file: it does not begin with 'LASF'")
    extended = number("B", 25) >= 4
    start = number("I", 96)
    count = number("Q", 247) if extended else number("I", 107)
    require(max(start, number("I", 100) * _VLR_BYTES))
    if extended and count == 0 and number("I", 107):
        raise InputError("the header is damaged: its two point counts disagree")
    compressed, record = number("B", 104) & 0x80, number("H", 105)
    if not compressed:
        require(start + count * record)
    elif count:
        table = number("q", start)
        if table == -1:  # a writer that could not seek leaves the offset at the very end
            table = number("q", size - 8)
        if table < start or number("I", table + 4) > size:
            raise InputError("the file is damaged: its table of compressed chunks is not valid")
    end = number("Q", 235) if extended and number("I", 243) else size
    if number("B", 25) >= 3 and start <= (waveforms := number("Q", 227)):
        end = min(end, waveforms)
    if not compressed:
        _check_rest(stream, start + count * record, min(end, size), count, record)
    elif count == 0 and end - start > _SPARE_BYTES:
        raise UncountedPointsError(0, end - start)
    if extended:
        position = number("Q", 235)
        for _ in range(number("I", 243)):
            position += _EVLR_BYTES + number("Q", position + 20)
            require(position)


def _check_rest(stream: BinaryIO, start: int, end: int, count: int, record: int) -> None:
    """What lies between the counted points and the ``end`` must not be more of them."""
    stream.seek(start)
    if end - start < record or _SPATIAL_INDEX.match(stream.read(_EVLR_BYTES)):
        return
    stream.seek(start)
    for at in range(start, end, _BYTES_PER_READ):
        if stream.read(min(_BYTES_PER_READ, end - at)).strip(b"\0"):
            raise UncountedPointsError(count, end - start)


def check_chunks(stream: BinaryIO, header: laspy.LasHeader, size: int, to_the_end: bool) -> None:
    """The decompressor allocates whatever the chunk table asks for, and panics if it cannot.

    Looking for uncounted points ``to_the_end`` unpacks the last chunk.
    """
    data = header.vlrs.get("LasZipVlr")[0].record_data
    record = lazrs.LazVlr(data)
    table = lazrs.read_chunk_table(stream, record)
    points, length = sum(entry[0] for entry in table), sum(entry[1] for entry in table)
    spare = 0 if record.uses_variable_size_chunks() else record.chunk_size()
    if length <= size and points - header.point_count > spare:
        raise UncountedPointsError(header.point_count, table[-1][1])
    if length > size or points < header.point_count:
        raise InputError("the file is damaged: its compressed chunks do not match its header")
    point_format, start = header.point_format, header.offset_to_point_data + 8
    if record.item_size() != point_format.size:
        raise InputError("the file is damaged: its compression does not match its point format")
    if point_format.id in _LAYERS:
        # Such a chunk has its first point, its number of points, and the size of each layer.
        layers = _LAYERS[point_format.id] + point_format.num_extra_bytes
        for count, length in table:
            stream.seek(start + point_format.size + 4)
            if count and sum(struct.unpack(f"<{layers}I", stream.read(4 * layers))) > length:
                raise InputError("the file is damaged: a compressed chunk overstates its size")
            start += length
    if spare and table and to_the_end:
        counted, length = header.point_count - (points - spare), table[-1][1]
        stream.seek(header.offset_to_point_data + 8 + sum(entry[1] for entry in table[:-1]))
        if _has_more(stream.read(length), counted, data, point_format):
            raise UncountedPointsError(header.point_count, length)
    stream.seek(header.offset_to_point_data)


def _has_more(chunk: bytes, counted: int, vlr: bytes, point_format: laspy.PointFormat) -> bool:
    """Whether the last chunk has more points than the header leaves for it."""
    if point_format.id in _LAYERS:
        return int.from_bytes(chunk[point_format.size :][:4], "little") > counted

    def unpacks(points: int, size: int) -> bool:
        stream = io.BytesIO()
        stream.write(struct.pack("<q", 8 + len(chunk)) + chunk)
        lazrs.write_chunk_table(stream, [(points, len(chunk))], lazrs.LazVlr(vlr))
        stream.seek(0)
        try:
            decompressor = lazrs.LasZipDecompressor(stream, vlr)
            stream.truncate(8 + size)
            decompressor.decompress_many(bytearray(points * point_format.size))
        except lazrs.LazrsError:
            return False
        return True

    # The older chunks have no count, but their last point needs their last byte.
    if not 0 <= counted < min(lazrs.LazVlr(vlr).chunk_size(), _LARGEST_CHUNK):
        return False
    return unpacks(counted, len(chunk) - 1) and unpacks(counted + 1, len(chunk))


def record_bytes(stream: BinaryIO, user_id: str, record_id: int) -> bytes:
    """What the first such variable-length record holds. The stream stays where it was."""
    position = stream.tell()
    try:
        stream.seek(94)
        header_size, _, count = struct.unpack("<HII", stream.read(10))
        stream.seek(header_size)
        for _ in range(count):
            user, number, length = struct.unpack("<2x16sHH32x", stream.read(_VLR_BYTES))
            data = stream.read(length)
            if (user.partition(b"\0")[0], number) == (user_id.encode(), record_id):
                return data
        raise LookupError(f"there is no record {record_id} of {user_id}")
    finally:
        stream.seek(position)
