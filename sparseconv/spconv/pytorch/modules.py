"""Containers, and torch's own layers among sparse ones."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import nn

from sparseconv.backends.torch_internals import hooked
from sparseconv.functional import normalisation, pointwise
from sparseconv.functional.recording import Deferred, as_tensor
from sparseconv.spconv.pytorch.core import SparseConvTensor, require_tensor


class SparseModule(nn.Module):
    """`SparseSequential` gives a module of this class the sparse tensor, and not its features."""

    _is_convolution = False

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name, self._sparse_unique_name = name, ""


class _OnFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    """torch's layer, on a sparse tensor or on a matrix."""


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    """torch's layer, on a sparse tensor or on a matrix."""


class SparseReLU(_OnFeatures, nn.ReLU):
    """torch's layer, on a sparse tensor or on a matrix."""


class SparseIdentity(_OnFeatures, nn.Identity):
    """torch's layer, on a sparse tensor or on a matrix."""


_TAKE_SPARSE = SparseModule, SparseBatchNorm, SparseReLU
_NORMS = nn.BatchNorm1d, nn.SyncBatchNorm


def is_spconv_module(module: object) -> bool:
    return isinstance(module, _TAKE_SPARSE)


def is_sparse_conv(module: object) -> bool:
    return isinstance(module, SparseModule) and module._is_convolution


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    for name, each in module.named_modules():
        if isinstance(each, SparseModule):
            each._sparse_unique_name = name


class SparseSequential(SparseModule):
    """Takes modules, one `OrderedDict` of them, or keywords.

    A module that is not `is_spconv_module` gets the features, and is skipped on zero rows.
    """

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, module in args[0].items() if is_named else enumerate(args):
            self.add_module(str(name), module)
        for name, module in kwargs.items():
            if name in self._modules:
                raise ValueError(f"SparseSequential: the name {name!r} is taken")
            self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, idx: int) -> Any:
        if not -len(self) <= operator.index(idx) < len(self):
            raise IndexError(f"index {idx} is out of range for {len(self)} modules")
        return list(self)[idx]

    def add(self, module: nn.Module, name: str | None = None) -> None:
        if name is None and (name := str(len(self))) in self._modules:
            raise KeyError(f"SparseSequential: the name {name!r} is taken")
        self.add_module(str(name), module)

    def forward(self, input: Any) -> Any:
        for module in self:
            if isinstance(module, _TAKE_SPARSE) or not isinstance(input, SparseConvTensor):
                input = module(input)
            else:
                input = _on_features(module, input)
        return input


def _on_features(module: nn.Module, x: SparseConvTensor) -> SparseConvTensor:
    feats, kind = x._values._operand(), type(module)
    is_deferred = isinstance(feats, Deferred)
    # With no rows too, since other processes wait for this one's statistics and gradients.
    if kind in _NORMS and (is_deferred or feats.ndim == 2):
        return x._holding(normalisation.apply(module, feats))
    if not is_deferred and not feats.shape[0]:
        return x
    if kind is nn.ReLU and not hooked(module):
        return x._holding(pointwise.relu(feats, module.inplace))  # type: ignore[arg-type]
    return x.replace_feature(module(as_tensor(feats)))


class ToDense(SparseModule):
    """`SparseConvTensor.dense`, as a layer."""

    def forward(self, x: SparseConvTensor) -> Any:
        require_tensor("ToDense", x)
        return x.dense()


class RemoveGrid(SparseModule):
    """Clears the tensor's ``grid``, which nothing here reads."""

    def forward(self, x: Any) -> Any:
        x.grid = None
        return x
