"""Layers that make and take lists of tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from torch import nn

from sparseconv.functional import pointwise
from sparseconv.spconv.pytorch.core import SparseConvTensor
from sparseconv.spconv.pytorch.functional import check_alike, sparse_add
from sparseconv.spconv.pytorch.modules import SparseModule


class ConcatTable(SparseModule):
    """Lists what each of its children makes of the input."""

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]

    def add(self, module: nn.Module) -> ConcatTable:
        self.add_module(str(len(self._modules)), module)
        return self


class JoinTable(SparseModule):
    """Joins the channels, by row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        check_alike("JoinTable", tuple(input))
        return input[0]._holding(pointwise.cat([x._values._operand() for x in input]))


class AddTable(SparseModule):
    """Adds by row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        check_alike("AddTable", tuple(input))
        return functools.reduce(operator.add, input)


class AddTableMisaligned(SparseModule):
    """Adds by coordinate."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)
