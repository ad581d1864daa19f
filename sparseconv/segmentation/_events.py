"""Scalars for TensorBoard. Its event format is small enough to need neither it nor protobuf."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

from sparseconv.io.files import atomic_write

_VERSION = b"brain.Event:2"


def write_events(path: Path, entries: Iterable[tuple[float, int, Mapping[str, float]]]) -> None:
    """Make ``path`` hold ``entries``: each a time since 1970, a step, and values by name."""
    events = [_field(3, _VERSION)]
    for time, step, scalars in entries:
        values = (_field(1, n.encode()) + struct.pack("<Bf", 0x15, v) for n, v in scalars.items())
        summary = b"".join(_field(1, value) for value in values)
        events.append(struct.pack("<BdB", 0x09, time, 0x10) + _varint(step) + _field(5, summary))
    data = b"".join(_checked(struct.pack("<Q", len(e))) + _checked(e) for e in events)
    # A running TensorBoard follows a file that grows, but not one that is replaced.
    if path.exists() and data.startswith(written := path.read_bytes()):
        with open(path, "ab") as stream:
            stream.write(data[len(written) :])
    else:
        with atomic_write(path) as stream:
            stream.write(data)


def _field(number: int, payload: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _checked(data: bytes) -> bytes:
    """``data``, and its masked CRC-32C."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
