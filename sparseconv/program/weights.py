"""Where a model's weights lie, so that a captured graph can read them there."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sparseconv.backends import torch_internals

_PLAIN = Tensor, nn.Parameter


class Weights:
    """A weight still at its address here is resident. Any other is copied in at each run."""

    def __init__(self, model: nn.Module) -> None:
        _refuse_distributed(model)
        held = itertools.chain(model.parameters(), model.buffers())
        # Holding them keeps their ids from being used again.
        self._tensors = [
            each for each in held if type(each) in _PLAIN and each.layout is torch.strided
        ]
        self._storages = {id(each): torch_internals.storage_of(each) for each in self._tensors}
        floats = [each for each in self._tensors if each.is_floating_point()]
        self.addresses = {id(each): each.data_ptr() for each in floats}
        self.storages = {self._storages[id(each)] for each in floats}
        self._first = _first_of(model)
        self.device: torch.device = self._first[1]

    def storage_of(self, tensor: Tensor) -> int:
        if self.addresses.get(id(tensor)) == tensor.data_ptr():
            return self._storages[id(tensor)]
        return torch_internals.storage_of(tensor)

    def are_of(self, model: nn.Module) -> bool:
        """False after ``model`` was moved, converted or sharded as a whole."""
        return self._first == _first_of(model)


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
        if any("distributed.fsdp" in kind.__module__ for kind in type(module).__mro__):
            raise TypeError(
                "a sharded model frees its weights between layers, so it cannot be optimised"
            )
