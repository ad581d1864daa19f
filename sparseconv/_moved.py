"""Where the classes and functions that stored pickles name have gone."""

from __future__ import annotations

import pkgutil
import sys
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

# A release's "module:name", and what opens it today.
MOVED = {
    "sparseconv._grid:_restore": "sparseconv.geometry.grid:_restore",
    "sparseconv._tensor:_restore": "sparseconv.tensor.sparse_tensor:_restore",
    "sparseconv._voxelize:Voxels": "sparseconv.tensor.voxelize:Voxels",
    "sparseconv._window:Window": "sparseconv.geometry.window:StoredWindow",
    "sparseconv.inference._optimize:Optimized": "sparseconv.program.optimize:open_stored",
    "sparseconv.inference._optimize:_Recorder": "sparseconv.program.optimize:StoredRecorder",
    "sparseconv.minkowski._field:TensorField": "sparseconv.minkowski._tensors:TensorField",
    "sparseconv.minkowski._sparse_tensor:SparseTensor": (
        "sparseconv.minkowski._tensors:SparseTensor"
    ),
    **{
        f"sparseconv.segmentation.{old}:{name}": f"sparseconv.segmentation.{new}:{name}"
        for old, new, names in [
            ("_segmenter", "labelling.segmenter", ["Segmenter"]),
            ("_classifier", "model.classifier", ["Classifier"]),
            ("_features", "model.features", ["Feature"]),
            ("_model_file", "model.file", ["ModelSpec", "View"]),
            ("_network", "model.network", ["PointNetwork", "VoxelNetwork"]),
        ]
        for name in names
    },
    **{
        f"sparseconv.io.{old}:{name}": f"sparseconv.io.{new}:{name}"
        for old, new, names in [
            ("_cloud", "cloud", ["InMetres", "PointCloud", "Source"]),
            ("_columns", "columns", ["Hints"]),
            ("_e57", "e57.source", ["E57Source"]),
            ("_las", "las.reader", ["LasSource"]),
            ("_numpy", "npy", ["NumpySource"]),
            ("_pcd", "pcd", ["PcdSource"]),
            ("_ply", "ply.reader", ["PlySource", "Stored"]),
            ("_text", "text.source", ["TextSource"]),
            ("_text_layout", "text.layout", ["Layout"]),
            ("_text_table", "text.table", ["Block"]),
        ]
        for name in names
    },
}
# These check their arguments, so `torch.load` may call them in its restricted mode.
_SAFE = ("sparseconv._grid:_restore", "sparseconv._tensor:_restore")


class _Finder(MetaPathFinder, Loader):
    """Serves each module that is gone, with the names that pickles ask of it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if any(old.startswith((f"{name}:", f"{name}.")) for old in MOVED):
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        for old, new in MOVED.items():
            home, _, name = old.partition(":")
            if home == module.__name__:
                setattr(module, name, pkgutil.resolve_name(new))


def install() -> None:
    sys.meta_path.append(_Finder())
    torch.serialization.add_safe_globals([_named(old) for old in _SAFE])


def _named(old: str) -> Any:
    """Today's function under its old name, which is what `torch.load` knows it by."""
    function: Any = partial(pkgutil.resolve_name(MOVED[old]))
    function.__module__, _, function.__name__ = old.partition(":")
    function.__qualname__ = function.__name__
    return function
