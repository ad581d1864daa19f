"""The processes that ``torchrun`` starts for one command."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from sparseconv.io.errors import USER_ERRORS

from .device import resolve_device

logger = logging.getLogger(__name__)

T = TypeVar("T")

# One process may have hours more to read or label than another. A dead one is noticed at once.
_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class World:
    """This process's place among ``size``, ``local_size`` of which share its machine."""

    rank: int = 0
    size: int = 1
    local_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Every process's ``value``, by rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def run_on_main(self, decision: Callable[[], T]) -> T:
        """Run ``decision`` in the main process, and give all its result or its refusal."""
        if self.size == 1:
            return decision()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = decision()
            except USER_ERRORS as error:
                outcome[1] = error
        distributed.broadcast_object_list(outcome)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def all_sum(self, values: Tensor) -> Tensor:
        """The sum over all processes.

        Its gradient is this process's part times their number, which `DistributedDataParallel`
        averages into the gradient that one process would find.
        """
        if self.size == 1:
            return values
        sums = values.detach().clone()
        distributed.all_reduce(sums)
        return sums + self.size * (values - values.detach())


SINGLE_PROCESS = World()


@contextmanager
def process_group(device: str | None) -> Iterator[tuple[World, torch.device]]:
    """The processes that the environment describes, and this process's device."""
    chosen, size = resolve_device(device), int(os.environ.get("WORLD_SIZE", 1))
    if size == 1 or "LOCAL_RANK" not in os.environ:
        yield SINGLE_PROCESS, chosen
        return
    local_rank = int(os.environ["LOCAL_RANK"])
    world = World(int(os.environ["RANK"]), size, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    backend = "gloo"
    if chosen.type == "cuda":
        gpus = torch.cuda.device_count() if chosen.index is None else 1
        if chosen.index is None:
            chosen = torch.device("cuda", local_rank % gpus)
        torch.cuda.set_device(chosen)
        if not distributed.is_nccl_available():
            logger.warning("this build of torch has no NCCL; using Gloo")
        elif world.local_size <= gpus:
            backend = "cpu:gloo,cuda:nccl"
        elif world.is_main:
            logger.warning("processes share a GPU, which NCCL does not allow; using Gloo")
    distributed.init_process_group(backend, timeout=_TIMEOUT)
    try:
        yield world, chosen
    finally:
        distributed.destroy_process_group()
