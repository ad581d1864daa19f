"""The table of class names that LAS has for its classification."""

from __future__ import annotations

import struct

import laspy

from sparseconv.io.class_names import ClassNames

FIELD = "classification"
_RECORD, _ENTRY, _ENTRIES = ("LASF_Spec", 0), struct.Struct("<B15s"), 256


def read_lookup(header: laspy.LasHeader) -> dict[int, str]:
    return {code: name.decode(errors="replace") for code, name in _entries(header).items()}


def write_lookup(header: laspy.LasHeader, names: ClassNames) -> None:
    """Names are cut to the table's 15 bytes. Other codes keep those that they have."""
    entries = _entries(header)
    for name, (code, *_) in names.codes.items():
        entries[code] = name.encode()[: _ENTRY.size - 1].decode(errors="ignore").encode()
    table = b"".join(_ENTRY.pack(code, entries.get(code, b"")) for code in range(_ENTRIES))
    header.vlrs[:] = [r for r in header.vlrs if (r.user_id, r.record_id) != _RECORD]
    header.vlrs.append(laspy.VLR(*_RECORD, "Classification", table))


def _entries(header: laspy.LasHeader) -> dict[int, bytes]:
    tables = [r.record_data_bytes() for r in header.vlrs if (r.user_id, r.record_id) == _RECORD]
    whole = b"".join(table[: len(table) // _ENTRY.size * _ENTRY.size] for table in tables)
    names = ((code, name.partition(b"\0")[0].strip()) for code, name in _ENTRY.iter_unpack(whole))
    return {code: name for code, name in names if name}
