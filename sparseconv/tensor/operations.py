"""The operations on sites that every front end's layers are made of.

Each is offered to the recorder, and otherwise runs at once. Callers have checked the features.
"""

from __future__ import annotations

from torch import Tensor

from sparseconv.backends import checks
from sparseconv.backends.contract import Epilogue
from sparseconv.functional import convolution, pooling, recording
from sparseconv.functional.recording import Operand
from sparseconv.functional.rectified_max import rectified_max
from sparseconv.functional.unit import unit
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.layer import Geometry
from sparseconv.tensor.sparse_tensor import SparseTensor, on_grid

_PLAIN = Epilogue()


def check_bias(op: str, bias: Tensor, weight: Tensor, channels: int) -> None:
    if bias.numel() != channels or bias.shape[-1] != channels:
        raise ValueError(f"{op}: bias must have {channels} channels, got {list(bias.shape)}")
    checks.same_device(op, "weight is", weight, "bias is", bias)


def convolve(
    feats: Operand,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    inputs: Grid,
    outputs: Grid,
    groups: int = 1,
    out_first: bool = False,
) -> SparseTensor:
    """``weight`` is [K, C_in / groups, C_out], or has the elements of that in fewer axes.

    With ``out_first`` it has those of [C_out, K, C_in / groups].
    """
    if (recorder := recording.current()) is not None:
        route = geometry, inputs, outputs
        if (out := recorder.convolve(feats, weight, bias, *route, groups, out_first)) is not None:
            return on_grid(out, outputs)
    feats, kmap = recording.computed(feats), geometry.kernel_map(inputs, outputs)
    if out_first or weight.ndim != 3:
        inner = feats.shape[1] // groups
        weight = convolution.matrices(weight, geometry.window.volume, inner, out_first)
    epilogue = _PLAIN if bias is None else Epilogue(bias if bias.ndim == 1 else bias.flatten())
    return on_grid(unit(feats, weight, kmap, groups, epilogue), outputs)


def pool(op: str, x: SparseTensor, reduce: str, geometry: Geometry, outputs: Grid) -> SparseTensor:
    """``reduce`` is "rectified_max" or one of `pool_windows`. A transposed geometry unpools."""
    feats, inputs = x._operand(), x._grid
    checks.floating(op, feats)
    recorder = recording.current()
    if recorder and (out := recorder.pool(feats, reduce, geometry, inputs, outputs)):
        return on_grid(out, outputs)
    feats, kmap = recording.computed(feats), geometry.kernel_map(inputs, outputs)
    if reduce == "rectified_max":
        return on_grid(rectified_max(feats, pooling.window_matrix(kmap)), outputs)
    return on_grid(pooling.pool_windows(feats, kmap, reduce), outputs)


def pool_samples(op: str, x: SparseTensor, reduce: str, origins: Grid) -> SparseTensor:
    """``origins`` is from `Grid._origins`, and has room for every sample of ``x``."""
    feats, inputs = x._operand(), x._grid
    checks.floating(op, feats)
    recorder = recording.current()
    if recorder and (out := recorder.pool(feats, reduce, None, inputs, origins)):
        return on_grid(out, origins)
    matrix = pooling.group_matrix(inputs._sites.coords[:, 0], origins.batch_size)
    return on_grid(pooling.pool(recording.computed(feats), matrix, reduce), origins)
