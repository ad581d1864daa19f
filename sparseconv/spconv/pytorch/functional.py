"""The sum of tensors on different sites."""

from __future__ import annotations

import torch

from sparseconv.backends import checks
from sparseconv.backends.torch_internals import is_under_compile
from sparseconv.functional.recording import computed
from sparseconv.spconv.pytorch._graphs import outside_graph
from sparseconv.spconv.pytorch.core import SparseConvTensor, require_tensor
from sparseconv.tensor.repeats import summed_in_order


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum by coordinate, on sorted sites. It keeps the keys of an operand on just those."""
    if is_under_compile():
        return outside_graph(sparse_add, *tens)
    check_alike("sparse_add", tens)
    grids = [x._located().grid for x in tens]
    parts = [computed(x._operand_on("sparse_add", g)) for x, g in zip(tens, grids, strict=True)]
    for part in parts:
        checks.floating("sparse_add", part)
        checks.same_device("sparse_add", "one operand is", parts[0], "another", part)
        if part.shape[1] != parts[0].shape[1]:
            raise ValueError(
                f"sparse_add: the operands have {parts[0].shape[1]} and {part.shape[1]} channels"
            )
    coords = [grid._sites.coords for grid in grids]
    indices, sums = summed_in_order(torch.cat(coords), torch.cat(parts))
    for x, own in zip(tens, coords, strict=True):
        if torch.equal(own, indices):
            return x.replace_feature(sums)
    out = tens[0].replace_feature(sums)
    out.indices, out.indice_dict = indices, {}
    return out


sparse_add_hash_based = sparse_add


def check_alike(op: str, tensors: tuple[SparseConvTensor, ...]) -> None:
    if not tensors:
        raise ValueError(f"{op}: expected one or more SparseConvTensors")
    first = tensors[0]
    for x in tensors:
        require_tensor(op, x)
        if x.spatial_shape != first.spatial_shape or x.batch_size != first.batch_size:
            raise ValueError(
                f"{op}: the operands have {first.batch_size} samples of {first.spatial_shape} "
                f"and {x.batch_size} of {x.spatial_shape}"
            )
