"""MinkowskiEngine's module names."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

from sparseconv.minkowski._common import StrideType
from sparseconv.minkowski._runtime import get_minkowski_function, set_coordinate_map_type
from sparseconv.minkowski._tensors import _get_coordinate_map_key
from sparseconv.minkowski.utils.quantization import quantize, quantize_label

_PACKAGE = "sparseconv.minkowski"
_REAL = (
    "MinkowskiFunctional",
    "MinkowskiOps",
    "modules",
    "modules.resnet_block",
    "modules.senet_block",
    "utils",
    "utils.collation",
    "utils.coords",
    "utils.gradcheck",
    "utils.init",
    "utils.quantization",
    "utils.summary",
)
# Each of MinkowskiEngine's files also has the names that it imports, and users take them from
# there. So one namespace with every name stands for all of these.
_FILES = (
    "MinkowskiBroadcast",
    "MinkowskiChannelwiseConvolution",
    "MinkowskiCommon",
    "MinkowskiConvolution",
    "MinkowskiCoordinateManager",
    "MinkowskiInterpolation",
    "MinkowskiKernelGenerator",
    "MinkowskiNetwork",
    "MinkowskiNonlinearity",
    "MinkowskiNormalization",
    "MinkowskiPooling",
    "MinkowskiPruning",
    "MinkowskiSparseTensor",
    "MinkowskiTensor",
    "MinkowskiTensorField",
    "MinkowskiUnion",
    "diagnostics",
    "sparse_matrix_functions",
)


def add_files(package: ModuleType) -> None:
    """Make ``from sparseconv.minkowski.MinkowskiPooling import ...`` and its like work."""
    names = {name: getattr(package, name) for name in package.__all__ if name != "sum"}
    unexported = _get_coordinate_map_key, get_minkowski_function, set_coordinate_map_type
    names |= {function.__name__: function for function in unexported} | {"StrideType": StrideType}
    for container in ("np", "th"):
        names |= {f"quantize_{container}": quantize, f"quantize_label_{container}": quantize_label}
    for name in _FILES:
        module = module_from_spec(ModuleSpec(f"{_PACKAGE}.{name}", None))
        sys.modules[module.__name__] = module
        vars(module).update(names)
        vars(package).setdefault(name, module)  # a class of the same name comes first


def install() -> None:
    """Make ``import MinkowskiEngine``, its submodules and the bare ``MinkowskiOps`` resolve to us.

    That holds in this process and in those that `multiprocessing` starts from it, such as loader
    workers. Call it before anything imports MinkowskiEngine.
    """
    package, present = sys.modules[_PACKAGE], sys.modules.get("MinkowskiEngine")
    shims = str(Path(__file__).parent / "_shims")
    if present not in (None, package) and not getattr(present, "_SPARSECONV_SHIM", False):
        raise RuntimeError(f"install() must come first, but {present!r} is already imported")
    sys.modules["MinkowskiEngine"] = package
    for name in (*_REAL, *_FILES):
        module = sys.modules[f"MinkowskiEngine.{name}"] = import_module(f"{_PACKAGE}.{name}")
        if not name.startswith(("diagnostics", "modules", "utils")):  # projects have their own
            sys.modules[name] = module
    backend = sys.modules.setdefault("MinkowskiEngineBackend", ModuleType("MinkowskiEngineBackend"))
    vars(backend)["_C"] = sys.modules["MinkowskiEngineBackend._C"] = sys.modules["MinkowskiCommon"]
    # A spawned process inherits no modules, but it does inherit the path.
    if shims not in sys.path:
        sys.path.insert(0, shims)
