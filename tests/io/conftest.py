import dataclasses
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sparseconv.io import read, write
from sparseconv.io.columns import Hints
from sparseconv.io.formats import writable_name
from sparseconv.io.scans import open_scan


@pytest.fixture
def crc32c():
    """The checksum that ends each page of an E57 file."""

    def checksum(page):
        crc = 2**32 - 1
        for byte in page:
            crc ^= byte
            for _ in range(8):
                crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
        return struct.pack(">I", crc ^ 2**32 - 1)

    return checksum


@pytest.fixture
def in_pieces(tmp_path, caplog):
    """Checks that a scan gives the values, notices and copy that reading it whole does.

    Returns what was written. ``fields`` are the changes, which by default add a label.
    """

    def check(path, fields=None, steps=(1, 3, 8), **hints):
        caplog.clear()
        cloud, notices = read(path, **hints), caplog.messages
        if fields is None:
            fields = {"new": np.arange(len(cloud), dtype=np.int32)}
        whole, copy = (writable_name(tmp_path / f"{n}{path.suffix}") for n in ("whole", "copy"))
        write(whole, dataclasses.replace(cloud, attributes=cloud.attributes | fields))
        for step in steps:
            caplog.clear()
            scan = open_scan(path, Hints(**hints), step)
            pieces = list(scan.pieces())
            sizes = [len(piece.xyz) for piece in pieces]
            assert (scan.count, max(sizes) <= step) == (len(cloud), True)
            assert_array_equal(np.concatenate([piece.xyz for piece in pieces]), cloud.xyz)
            for part in (scan.head, *pieces):
                assert list(part.attributes) == list(cloud.attributes)
            for name, values in cloud.attributes.items():
                parts = [piece.attributes[name] for piece in pieces]
                assert {part.dtype.char for part in parts} == {values.dtype.char}
                assert np.concatenate(parts).tobytes() == values.tobytes()
            split = {n: np.split(values, np.cumsum(sizes)) for n, values in fields.items()}
            scan.copy(copy, lambda index, _, split=split: {n: split[n][index] for n in split})
            assert copy.read_bytes() == whole.read_bytes()
            assert caplog.messages == notices
        return whole

    return check
