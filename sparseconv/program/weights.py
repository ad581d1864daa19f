"""Where a model's weights lie, so that a captured graph can read them there."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sparseconv.backends import torch_internals
from sparseconv.backends.checks import PLAIN
from sparseconv.program.pieces import Entry
from sparseconv.program.program import ABSENT, Kind


class Weights:
    """A weight still at its address here is resident. Any other is copied in at each run.

    Every record begins with ``entries``: two for each resident, without and with a gradient.
    """

    def __init__(self, model: nn.Module) -> None:
        _refuse_distributed(model)
        held = [
            each for each in itertools.chain(model.parameters(), model.buffers()) if _fits(each)
        ]
        self._memory = [each.detach() for each in held]  # so that no address is used again
        self.values = [each for each in held for _ in range(2)]
        self.entries: list[Entry] = [
            (None, each.data_ptr(), (), Kind.ARRAY, each.dtype, each.numel(), ABSENT, has_gradient)
            for each in held
            for has_gradient in (False, True)
        ]
        # By id: the number of the first entry, and the address.
        self.places = {id(each): (2 * i, each.data_ptr()) for i, each in enumerate(held)}
        self.storages = set(map(torch_internals.storage_of, held))
        self._first = _first_of(model)
        self.device: torch.device = self._first[1]

    def are_of(self, model: nn.Module) -> bool:
        """False after ``model`` was moved, converted or sharded as a whole."""
        return self._first == _first_of(model)


def _fits(tensor: Tensor) -> bool:
    is_dense = type(tensor) in PLAIN and tensor.layout is torch.strided
    return is_dense and tensor.is_floating_point() and tensor.is_contiguous()


def _first_of(model: nn.Module) -> tuple[type, torch.device, torch.dtype | None]:
    first = next(model.parameters(), None)
    if first is None:
        return Tensor, torch.device("cpu"), None
    return type(first), first.device, None if is_lazy(first) else first.dtype


def _refuse_distributed(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise TypeError(
                f"optimise the model first, and wrap the result in DistributedDataParallel; "
                f"got a {type(module).__name__} inside"
            )
        if any(".fsdp." in kind.__module__ for kind in type(module).__mro__):
            raise TypeError(
                "a sharded model frees its weights between layers, so it cannot be optimised"
            )
