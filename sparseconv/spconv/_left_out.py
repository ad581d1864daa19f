"""The names of spconv's that we leave out. Asking for one raises, with what to use instead."""

from __future__ import annotations

import dis
import sys
from functools import partial
from importlib.abc import MetaPathFinder
from typing import Any, NoReturn

from sparseconv.spconv._install import PACKAGE, public_name

_LAYERS = "call the layers, and read their pairs from x.indice_dict[key].indice_pairs"
_HALF = "use float16 or bfloat16, with sparseconv.optimize_for_inference"
_KERNELS = "sparseconv chooses its own kernels; see sparseconv.options"
_PROFILER = "use torch.profiler"
_ARRAYS = "use torch tensors, or NumPy arrays with cumm.tensorview.from_numpy"

# By module: some of its names or submodules, and the advice for those.
_ADVICE = {
    "spconv": {
        "algo algocore build core_cc cppconstants csrc gencode": _KERNELS,
        "benchmark debug_utils test_utils tools": _PROFILER,
        "SparseConvTensor SparseModule SparseSequential SubMConv2d SubMConv3d SparseConv2d "
        "SparseConv3d SparseInverseConv2d SparseInverseConv3d SparseMaxPool3d": (
            "that is version 1's name, so import it from spconv.pytorch"
        ),
    },
    "spconv.constants": {
        "AllocKeys PACKAGE_ROOT SPCONV_BWD_SPLITK SPCONV_DEBUG_NVRTC_KERNELS "
        "SPCONV_NVRTC_MODE": _KERNELS,
        "SPCONV_INT8_DEBUG": _HALF,
    },
    "spconv.core": {"AlgoHint ALL_IMPGEMM_PARAMS ALL_NATIVE_PARAMS": _KERNELS},
    "spconv.utils": {
        "rbbox_iou rbbox_intersection rbbox_iou_loss non_max_suppression_cpu "
        "rotate_non_max_suppression_cpu BoxOps": (
            "use the box functions of your detector's toolkit, or torchvision.ops for upright boxes"
        ),
        "Point2VoxelGPU1d Point2VoxelGPU2d Point2VoxelGPU3d Point2VoxelGPU4d": (
            "use spconv.pytorch.utils.PointToVoxel"
        ),
        "VoxelGenerator VoxelGeneratorV2 points_to_voxel": (
            "that is version 1's name, so use spconv.utils.Point2VoxelCPU3d"
        ),
    },
    "spconv.pytorch": {
        "quantization": _HALF,
        "interpreter": "in place of torch.fx, use sparseconv.optimize_for_inference",
        "hash": "use sparseconv.Grid and its lookup",
        "spatial": "spconv.pytorch.functional.sparse_add(x) merges the rows that share a site",
        "constants cppcore": _KERNELS,
    },
    "spconv.pytorch.conv": {
        "SparseConvolutionBase DEFAULT_SPARSE_CONV_TYPES": "use SparseConvolution, their base"
    },
    "spconv.pytorch.pool": {"ALL_POOL_LAYERS": "use SparseMaxPool and SparseAvgPool, their bases"},
    "spconv.pytorch.core": {
        "scatter_nd": "use SparseConvTensor.dense",
        "ThrustSortAllocator": "torch allocates all memory, so pass none",
    },
    "spconv.pytorch.functional": {
        "indice_conv indice_inverse_conv indice_subm_conv implicit_gemm indice_maxpool "
        "indice_maxpool_implicit_gemm indice_avgpool_implicit_gemm SparseConvFunction "
        "SparseInverseConvFunction SubMConvFunction SparseImplicitGemmFunction "
        "SparseMaxPoolFunction SparseMaxPoolImplicitGemmFunction "
        "SparseAvgPoolImplicitGemmFunction": _LAYERS
    },
    "spconv.pytorch.modules": {"PrintTensorMeta PrintCurrentTime": "use a forward hook"},
    "spconv.pytorch.ops": {
        "get_indice_pairs get_indice_pairs_implicit_gemm indice_conv indice_conv_backward "
        "fused_indice_conv implicit_gemm implicit_gemm_backward indice_maxpool "
        "indice_maxpool_backward indice_maxpool_implicit_gemm "
        "indice_maxpool_implicit_gemm_backward indice_avgpool_implicit_gemm "
        "indice_avgpool_implicit_gemm_backward": _LAYERS,
        "global_pool_rearrange": "use SparseGlobalMaxPool or SparseGlobalAvgPool",
        "maximum_value_int_": "use Tensor.clamp_",
    },
    "cumm": {"common constants conv core_cc dtypes gemm inliner nvrtc": _KERNELS},
    "cumm.tensorview": {
        "zeros empty full zeros_managed from_blob from_blob_strided from_const_blob": _ARRAYS,
        "CUDAKernelTimer CUDAEvent": _PROFILER,
    },
    "SparseConvTensor": {"q_scale dequantize": _HALF},
    "IndiceData": {
        "pair_fwd pair_bwd pair_mask_fwd_splits pair_mask_bwd_splits mask_argsort_fwd_splits "
        "mask_argsort_bwd_splits masks": "read indice_pairs, which every record has"
    },
}
LEFT_OUT = {
    f"{owner}.{name}": advice
    for owner, groups in _ADVICE.items()
    for names, advice in groups.items()
    for name in names.split()
}


def message(name: str) -> str:
    return f"sparseconv.spconv leaves out {name}: {LEFT_OUT[name]}"


def refuse_fx(value: object) -> None:
    if type(value).__module__.startswith("torch.fx."):
        raise TypeError(
            "sparseconv.spconv leaves out torch.fx tracing: use sparseconv.optimize_for_inference"
        )


def _missing(module: str, name: str) -> NoReturn:
    if (full := f"{module}.{name}") not in LEFT_OUT:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    # `from module import name` would replace an AttributeError, and its text, with its own error.
    caller = sys._getframe(1)
    is_import = caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]
    raise (ImportError if is_import else AttributeError)(message(full))


class Member:
    """Stands for an attribute of a class that is left out."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"{owner.__name__}.{name}"

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise AttributeError(message(self._name))


class _Finder(MetaPathFinder):
    """It comes last, and so is asked only for what no other finder has."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> None:
        parent = sys.modules.get(fullname.rpartition(".")[0])
        is_ours = getattr(parent, "__name__", "").startswith(PACKAGE)
        if is_ours and (name := public_name(fullname)) in LEFT_OUT:
            raise ModuleNotFoundError(message(name), name=fullname)


def explain_all() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith(PACKAGE) and public_name(name) in _ADVICE:
            vars(module)["__getattr__"] = partial(_missing, public_name(name))
    sys.meta_path.append(_Finder())
