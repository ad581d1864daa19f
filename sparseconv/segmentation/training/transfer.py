"""Starting a network from the weights of one with other classes or features."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from sparseconv.segmentation.model.features import Feature
from sparseconv.segmentation.model.file import ModelSpec
from sparseconv.segmentation.model.network import Network


def transfer(old_spec: ModelSpec, old: Network, spec: ModelSpec, network: Network) -> None:
    """Copy every weight, but for classes and features only those whose names recur.

    A new feature's weights are 0, so the network starts by giving the answers that it gave.
    """
    weights, fresh = old.state_dict(), network.state_dict()
    for key in (f"head.{name}" for name in network.head.state_dict()):
        rows = dict(zip(old_spec.classes, weights[key], strict=True))
        pairs = zip(spec.classes, fresh[key], strict=True)
        weights[key] = torch.stack([rows.get(name, row) for name, row in pairs])
    for key, (axis, copies) in _input_axes(old_spec).items():
        parts = weights[key].movedim(axis, 0).chunk(copies)
        moved = [_with_features(part, old_spec, spec) for part in parts]
        weights[key] = torch.cat(moved).movedim(0, axis)
    network.load_state_dict(weights)


def _input_axes(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    """Each weight that takes the features: along which axis, and how many times over."""
    with torch.device("meta"):
        own = spec.build().state_dict()
        wider = replace(spec, features=(*spec.features, Feature("intensity"))).build().state_dict()
    return {
        key: (axis, more - size)
        for key in own.keys() & wider.keys()
        for axis, (size, more) in enumerate(zip(own[key].shape, wider[key].shape, strict=True))
        if more != size
    }


def _with_features(rows: Tensor, old_spec: ModelSpec, spec: ModelSpec) -> Tensor:
    """``rows`` ends with one for each channel of the old features."""
    sizes = [feature.kind.channels for feature in old_spec.features]
    common, *parts = rows.split([len(rows) - sum(sizes), *sizes])
    known = dict(zip(old_spec.features, parts, strict=True))
    new = (known.get(f, rows.new_zeros(f.kind.channels, *rows.shape[1:])) for f in spec.features)
    return torch.cat([common, *new])
