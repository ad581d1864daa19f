"""`export_onnx`. It translates the values of a saved program to ONNX's standard operators."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn

from sparseconv.deploy.tracing import trace
from sparseconv.io.files import PathLike, atomic_write
from sparseconv.io.libraries import require


def export_onnx(model: nn.Module, example: Any, path: PathLike) -> None:
    """Write ``model``, in eval mode, as an ONNX graph that finds its own sites and kernel maps.

    Its inputs are "coords", int32 [N, 1 + D], and "features" [N, C], for any N. Its outputs are
    "out_coords" and "out_features". It takes the models and examples that `save_program` does.
    """
    require("onnx")
    from sparseconv.deploy.onnx.translation import translated

    contents = translated(trace("export_onnx", model, example, None)).SerializeToString()
    with atomic_write(Path(path)) as file:
        file.write(contents)
