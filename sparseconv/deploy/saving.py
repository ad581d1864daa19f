"""`save_program`."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from sparseconv.deploy.description import DTYPES, FORMAT, VERSION
from sparseconv.deploy.tracing import bytes_of, trace
from sparseconv.io.files import PathLike, atomic_write


def save_program(
    model: nn.Module, example: Any, path: PathLike, *, dtype: torch.dtype | None = None
) -> None:
    """Write ``model``, in eval mode, as one ``.safetensors`` file that runs on any cloud.

    ``example`` is an input of the model, or a tuple of its arguments. Only its form matters.
    ``dtype`` converts the weights and the features. A model that a program cannot hold raises a
    ValueError, which names the operation and its line.
    """
    document, held = trace("save_program", model, example, dtype)
    weights = {name: each.detach().to("cpu", copy=True).contiguous() for name, each in held.items()}
    types = {name: (DTYPES[each.dtype], [*each.shape]) for name, each in weights.items()}
    try:
        checker().SavedProgram(document, types)
        text = json.dumps(document, separators=(",", ":"), allow_nan=False)
        metadata = {"format": FORMAT, "format_version": str(VERSION), "program": text}
        checker().program_text(metadata)
    except ValueError as error:
        raise ValueError(f"save_program: the model is past a limit of the file: {error}") from None
    metadata["checksum"] = f"{checksum(text, weights):08x}"
    with atomic_write(Path(path)) as file:
        file.write(safetensors.torch.save(weights, metadata))


def checksum(text: str, weights: Mapping[str, Tensor]) -> int:
    found = zlib.crc32(text.encode())
    for name in sorted(weights):
        found = zlib.crc32(bytes_of(weights[name]).numpy().data, found)
    return found


def checker() -> Any:
    """The native module, which alone says what a valid file is."""
    try:
        from sparseconv.backends import _cpu
    except ImportError as error:
        raise ImportError(
            "saved programs need sparseconv's native back end. Reinstall sparseconv with a C++ "
            "compiler on the PATH"
        ) from error
    return _cpu
