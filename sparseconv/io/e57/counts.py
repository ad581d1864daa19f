"""Checking a scan's count of points against its data, of which libE57 reads only that many."""

from __future__ import annotations

import math
import struct
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO
from xml.etree import ElementTree

from sparseconv.io.errors import UncountedPointsError

# Each page ends in a checksum, which logical offsets do not count.
_PAGE, _CONTENT = 1024, 1020
_DATA_PACKET = 1
# A field's stream is filled up to a whole word, of 64 bits at most.
_PADDING_BITS = 64


def check_counts(path: Path) -> None:
    """For a file that libE57 has opened, so that its header and XML are sound."""
    # Whatever else is wrong with the file, libE57 names when it reads the points.
    with open(path, "rb") as stream, suppress(ElementTree.ParseError, struct.error, OverflowError):
        offset, length = struct.unpack("<24xQQ", stream.read(40))
        root = ElementTree.fromstring(_read(stream, _logical(offset), length))
        for points in root.iterfind("{*}data3D/*/{*}points"):
            count = int(points.attrib["recordCount"])
            leaves = [node for node in points.iterfind("{*}prototype//*") if not len(node)]
            sizes = _stream_sizes(stream, int(points.attrib["fileOffset"]), len(leaves))
            fields = [(_bits(node), size) for node, size in zip(leaves, sizes, strict=True)]
            spare = [(8 * size - count * bits, bits) for bits, size in fields if bits]
            if any(more >= max(bits, _PADDING_BITS) for more, bits in spare):
                raise UncountedPointsError(count, sum(more for more, _ in spare) // 8)


def _bits(node: ElementTree.Element) -> int:
    """Of one value; 0 where that is not fixed."""
    kind = node.get("type")
    if kind == "Float":
        return 32 if node.get("precision") == "single" else 64
    if kind not in ("Integer", "ScaledInteger"):
        return 0
    return (int(node.get("maximum", 2**63 - 1)) - int(node.get("minimum", -(2**63)))).bit_length()


def _stream_sizes(stream: BinaryIO, section: int, fields: int) -> list[int]:
    """The bytes of each field, over all the packets of the section at this physical offset."""
    start, sizes = _logical(section), [0] * fields
    length, first = struct.unpack("<8xQQ", _read(stream, start, 24))
    at = _logical(first) if first else start + length
    while at < start + length:
        packet = _read(stream, at, 6 + 2 * fields)
        if len(packet) < 6 + 2 * fields:
            break
        kind, last, streams, *parts = struct.unpack(f"<BxHH{fields}H", packet)
        if kind == _DATA_PACKET and streams == fields:
            sizes = [size + part for size, part in zip(sizes, parts, strict=True)]
        at += last + 1
    return sizes


def _logical(physical: int) -> int:
    return physical // _PAGE * _CONTENT + physical % _PAGE


def _read(stream: BinaryIO, logical: int, size: int) -> bytes:
    page, skip = divmod(logical, _CONTENT)
    stream.seek(page * _PAGE)
    pages = (stream.read(_PAGE)[:_CONTENT] for _ in range(math.ceil((skip + size) / _CONTENT)))
    return b"".join(pages)[skip : skip + size]
