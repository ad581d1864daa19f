"""The reports and pictures that a flag names."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from sparseconv.io.errors import InputError
from sparseconv.io.files import refuse_overwriting

# How a file begins that may be replaced by another of its kind.
JSON = re.compile(rb'\{\s*"miou"')
PNG = re.compile(rb"\x89PNG")


def check_output(
    path: Path, kind: re.Pattern[bytes], inputs: Iterable[Path], overwrite: bool
) -> None:
    """Refuse a ``path`` that holds something else, as after a slip in the order of arguments."""
    refuse_overwriting(list(inputs), [path])
    if path.is_file() and not overwrite:
        with open(path, "rb") as stream:
            if (start := stream.read(200)) and not kind.match(start):
                raise InputError(
                    f"{path} holds something else; choose another name, or add --overwrite"
                )
