"""The reports and pictures that a flag names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from sparseconv.io.errors import InputError
from sparseconv.io.files import refuse_overwriting
from sparseconv.segmentation.report.page import BEGINNING
from sparseconv.segmentation.storage import nearest_existing

# How a file begins that may be replaced by another of its kind.
JSON = re.compile(rb'\{\s*"miou"')
HTML = re.compile(re.escape(BEGINNING))
PNG = re.compile(rb"\x89PNG")


def check_output(
    path: Path, kind: re.Pattern[bytes], inputs: Iterable[Path], overwrite: bool
) -> None:
    """Refuse a ``path`` that holds something else, as after a slip in the order of arguments."""
    refuse_overwriting(list(inputs), [path])
    if path.is_dir():
        raise InputError(f"{path} is a folder; expected the name of a file")
    if not (folder := nearest_existing(path.parent)).is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{path} cannot be written, as {folder} is not a folder that is writable")
    if path.is_file() and not overwrite:
        with open(path, "rb") as stream:
            if (start := stream.read(200)) and not kind.match(start):
                raise InputError(
                    f"{path} holds something else; choose another name, or add --overwrite"
                )
