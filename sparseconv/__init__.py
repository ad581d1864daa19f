"""Sparse convolution for PyTorch."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparseconv import _moved, blas, nn
from sparseconv.backends import options
from sparseconv.functional.attention import attention
from sparseconv.geometry.grid import Grid
from sparseconv.program import optimize_for_inference, optimize_for_training
from sparseconv.tensor.collate import collate
from sparseconv.tensor.combine import broadcast, union
from sparseconv.tensor.dense import from_dense
from sparseconv.tensor.sparse_tensor import SparseTensor, cat, prune
from sparseconv.tensor.voxelize import devoxelize, interpolate, splat, voxelize

if TYPE_CHECKING:
    from sparseconv import datasets, io, minkowski, models, segmentation, spconv
    from sparseconv.deploy import export_onnx, load_program, save_program

__version__ = "0.2.0"
__all__ = [
    "Grid",
    "SparseTensor",
    "attention",
    "blas",
    "broadcast",
    "cat",
    "collate",
    "datasets",
    "devoxelize",
    "export_onnx",
    "from_dense",
    "interpolate",
    "io",
    "load_program",
    "minkowski",
    "models",
    "nn",
    "optimize_for_inference",
    "optimize_for_training",
    "options",
    "prune",
    "save_program",
    "segmentation",
    "spconv",
    "splat",
    "union",
    "voxelize",
]

_moved.install()


def __getattr__(name: str) -> Any:
    """Load the heavier subpackages on first use."""
    if name in ("export_onnx", "load_program", "save_program"):
        return getattr(import_module(f"{__name__}.deploy"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
