"""The state of a training run, and one step of it."""

from __future__ import annotations

import copy
import gc
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn

from sparseconv.io.cloud import Array
from sparseconv.nn import ConvNormAct, SyncBatchNorm
from sparseconv.segmentation.distributed import SINGLE_PROCESS, World
from sparseconv.segmentation.model.file import ModelSpec
from sparseconv.segmentation.model.network import Network

from .batches import Batch
from .optimizer import Muon
from .recipe import Recipe

_WARM_UP = 0.05
_AVERAGED = 0.05  # the model is a moving average over about this share of the steps so far


class Trainer:
    """Muon and AdamW on a cosine schedule: in fp32 on the CPU, and in mixed precision on a GPU."""

    def __init__(
        self,
        network: Network,
        spec: ModelSpec,
        recipe: Recipe,
        class_counts: Array,
        device: torch.device,
        world: World,
    ) -> None:
        self.model = copy.deepcopy(network).to(device).requires_grad_(False)
        self.teacher: Network | None = None
        """The model as it was when it last labelled the blank points, if it has."""
        self.dtype = _compute_dtype(device)
        self._network = (_synchronised(network) if world.size > 1 else network).to(device).train()
        self._forward: nn.Module = DistributedDataParallel(network) if world.size > 1 else network
        self._device, self._spec, self._world = device, spec, world
        self._peak_rate = recipe.learning_rate
        self._parameters = dict(network.named_parameters())
        self._averages, self._weights = _floating(self.model), _floating(network)
        groups: list[dict[str, Any]] = [
            {"params": [p for p in network.parameters() if p.ndim == 2]},
            {"params": [p for p in network.parameters() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True)
        self._muon = Muon([p for p in network.parameters() if p.ndim == 3], recipe.weight_decay)
        self._scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.weigh(class_counts)
        self._classes = torch.arange(len(class_counts), device=device)
        self._losses = torch.zeros(2, device=device)  # their sum and their number

    def weigh(self, class_counts: Array) -> None:
        share = torch.from_numpy(class_counts / class_counts.sum()).float().to(self._device)
        self._class_weights = (share + 0.01) ** -0.7

    def appoint_teacher(self) -> None:
        self.teacher = copy.deepcopy(self.model)

    def rate(self, progress: float) -> float:
        warm_up = min(1.0, 0.05 + progress / _WARM_UP)
        return self._peak_rate * warm_up * (1 + math.cos(math.pi * progress)) / 2

    def step(self, batch: Batch, step: int, progress: float) -> None:
        """Learn from ``batch``, after ``step`` steps and the share ``progress`` of the run."""
        for group in (*self._adam.param_groups, *self._muon.param_groups):
            group["lr"] = self.rate(progress)

        with torch.autocast(self._device.type, self.dtype, enabled=self.dtype != torch.float32):
            places = batch.xyz.double() / self._spec.voxel_size
            logits = self._forward(places, batch.features, batch.batch)
        target = (batch.labels[:, None] == self._classes).float()
        loss = segmentation_loss(logits.float(), target, self._class_weights, self._world)
        self._network.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.step(self._adam)
        self._scaler.step(self._muon)
        self._scaler.update()
        average = get_ema_multi_avg_fn(1 - 1 / (1 + _AVERAGED * step))
        average(self._averages, self._weights, None)
        self._losses[0].add_(loss.detach())
        self._losses[1].add_(1)

    def close(self) -> None:
        """Drop the `DistributedDataParallel` wrapper, which must die before its process group.

        As the group's last owner it would hold the GIL and wait for Gloo's threads, which may
        be waiting for the GIL.
        """
        self._forward = self._network
        if self._world.size > 1:
            gc.collect()  # the imports that the first wrapper sets off leave it in a cycle

    def recent_loss(self) -> float:
        """The mean since the last call."""
        total, count = self._losses.tolist()
        self._losses.zero_()
        return total / count

    def state(self) -> dict[str, Tensor]:
        """All that ``restore`` needs to go on as if nothing had happened, as named tensors."""
        state = {"losses": self._losses}
        modules = {"network": self._network, "model": self.model, "teacher": self.teacher}
        for prefix, module in modules.items():
            if module is not None:
                state |= {f"{prefix}/{name}": value for name, value in module.state_dict().items()}
        for name, parameter in self._parameters.items():
            for key, value in self._optimizer_of(parameter).state.get(parameter, {}).items():
                state[f"optimizer/{name}/{key}"] = value
        for key, value in self._scaler.state_dict().items():
            dtype = torch.float64 if isinstance(value, float) else torch.int64
            state[f"scaler/{key}"] = torch.tensor(value, dtype=dtype)
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}

        self._losses.copy_(state["losses"])
        self._network.load_state_dict(under("network/"))
        if teacher := under("teacher/"):
            self.model.load_state_dict(teacher)
            self.appoint_teacher()
        self.model.load_state_dict(under("model/"))
        for name, parameter in self._parameters.items():
            moments = under(f"optimizer/{name}/").items()
            self._optimizer_of(parameter).state[parameter] = {
                k: v.to(self._device, copy=True) for k, v in moments
            }
        if scaler := under("scaler/"):
            self._scaler.load_state_dict({key: value.item() for key, value in scaler.items()})

    def _optimizer_of(self, parameter: Tensor) -> torch.optim.Optimizer:
        return self._muon if parameter.ndim == 3 else self._adam


def _synchronised(network: Network) -> Network:
    for unit in [module for module in network.modules() if isinstance(module, ConvNormAct)]:
        shared = SyncBatchNorm(unit.conv.out_channels)
        shared.load_state_dict(unit.norm.state_dict())
        unit.norm = shared
    return network


def _floating(network: Network) -> list[Tensor]:
    return [value for value in network.state_dict().values() if value.is_floating_point()]


def _compute_dtype(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bf16 else torch.float16


def segmentation_loss(
    logits: Tensor, target: Tensor, class_weights: Tensor, world: World = SINGLE_PROCESS
) -> Tensor:
    """Weighted cross entropy plus soft IoU loss, over the rows [N, classes] of all processes.

    ``target`` is one-hot, and zero for a point with no label. The IoU term makes rare classes
    count as they do in the score.
    """
    log_probability = logits.log_softmax(dim=1)
    probability, labelled = log_probability.exp(), target.sum(dim=1, keepdim=True)
    terms = [target, target * log_probability, target * probability, labelled * probability]
    truth, likelihood, overlap, predicted = world.all_sum(torch.stack(terms).sum(dim=1))
    weight = (class_weights * truth).sum().clamp_min(1e-6)
    cross_entropy = -(class_weights * likelihood).sum() / weight
    present = truth > 0
    missed = (1 - overlap / (predicted + truth - overlap).clamp_min(1e-6)) * present
    return cross_entropy + missed.sum() / present.sum().clamp_min(1)
