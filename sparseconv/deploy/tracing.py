"""A model as plain data that serves every cloud.

Stand-ins keep the sites, their number and the features from the model's Python. The batch size and
the shape are plain integers, so the model is called with several of each, and the records compared.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparseconv.deploy import clouds
from sparseconv.deploy.clouds import Cloud
from sparseconv.deploy.description import DTYPES, Values
from sparseconv.deploy.refusal import Place
from sparseconv.deploy.results import Results
from sparseconv.deploy.tape import SavingTape
from sparseconv.program.optimize import ForInference, frozen_copy

_MANY_SAMPLES = 100_003
_FEW_SAMPLES = 1, 2, 3, 4


def _noting(comparison: Any) -> Any:
    def compare(self: _BatchSize, other: Any) -> Any:
        if type(other) is int:
            self.compared.add(other)
        return comparison(self, other)

    return compare


class _BatchSize(int):
    """It notes the numbers that it is compared with, since a branch may turn there."""

    compared: set[int]
    __eq__, __ne__, __lt__ = map(_noting, (int.__eq__, int.__ne__, int.__lt__))
    __le__, __gt__, __ge__ = map(_noting, (int.__le__, int.__gt__, int.__ge__))
    __hash__ = int.__hash__


class Trace(NamedTuple):
    document: dict[str, Any]  # the file's JSON
    weights: dict[str, Tensor]


class _Call(NamedTuple):
    trace: Trace
    samples: set[int]  # that its results have a row for each of
    places: list[Place]

    def is_like(self, other: _Call) -> bool:
        if self.trace.document != other.trace.document:
            return False
        pairs = zip(self.trace.weights.values(), other.trace.weights.values(), strict=True)
        return all(a is b or torch.equal(bytes_of(a), bytes_of(b)) for a, b in pairs)


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)


def trace(op: str, model: nn.Module, example: Any, dtype: torch.dtype | None) -> Trace:
    """A tuple as the ``example`` holds the model's arguments."""
    if isinstance(model, ForInference):
        model, dtype = model._model, dtype or vars(model)["_dtype"]
    model = frozen_copy(op, model, dtype)
    arguments = example if type(example) is tuple else (example,)
    cloud = clouds.cloud_in(op, arguments)
    if not min(cloud.stride):
        raise ValueError(f"{op}: the example cannot be the result of a global pooling")

    compared: set[int] = set()

    def call(samples: int, shape: tuple[int, ...] = cloud.shape) -> _Call:
        size = _BatchSize(samples)
        size.compared = compared
        return _call(op, model, arguments, cloud._replace(samples=size, shape=shape), dtype)

    own = cloud.samples or (int(cloud.coords[:, 0].max()) + 1 if len(cloud.coords) else 1)
    calls = {own: (first := call(own))}
    turns = {n + step for n in compared for step in (-1, 0, 1) if 0 < n + step < _MANY_SAMPLES}
    for samples in sorted({*_FEW_SAMPLES, *turns, _MANY_SAMPLES} - {own}):
        try:
            calls[samples] = call(samples)
        except Exception as error:
            raise ValueError(
                f"{op}: a program serves every batch size, but with {samples} the model raises "
                f"{type(error).__name__}: {error}"
            ) from error
    fixed = max(calls[_MANY_SAMPLES].samples - {_MANY_SAMPLES}, default=0)
    for samples, other in calls.items():
        if not (first.is_like(other) and other.samples <= {fixed or samples}):
            raise _difference(op, first, other, own, samples)

    has_fixed_shape = bool(cloud.shape) and not _takes_other_shapes(first, own, cloud.shape, call)
    first.trace.document["input"] |= {
        "shape": [*cloud.shape],
        "has_fixed_shape": has_fixed_shape,
        "fixed_samples": fixed,
    }
    return first.trace


def _call(
    op: str, model: nn.Module, arguments: Any, cloud: Cloud, dtype: torch.dtype | None
) -> _Call:
    tape = SavingTape(op, model, dtype, cloud.samples or 1)
    channels, dtype = cloud.features.shape[1], dtype or cloud.features.dtype
    with tape.recording():
        features, coords = tape.new_input(cloud.stride, channels, dtype)
        arguments = clouds.with_cloud(arguments, cloud._replace(features=features, coords=coords))
        given = [each.copy() for each in arguments if isinstance(each, dict)]
        results = Results(op, model(*arguments), given)
    piece, outputs, known = tape.finish([each.pending for each in results.all])

    held = itertools.chain(model.named_parameters(), model.named_buffers())
    values = Values(piece.program, known, {id(each): name for name, each in held}, cloud.shape)
    document = {
        "input": {"stride": [*cloud.stride], "dtype": DTYPES[dtype], "channels": channels},
        "values": values.listed,
        "outputs": [
            {"value": values.numbers[value], **result.fields(cloud.shape)}
            for value, result in zip(outputs, results.all, strict=True)
        ],
        "returns": results.arrangement,
    }
    return _Call(Trace(document, values.weights), values.samples, tape.places)


def _takes_other_shapes(first: _Call, samples: int, shape: tuple[int, ...], call: Any) -> bool:
    """If not, the program refuses them. A dense result has one shape, for example."""
    others = [[size // 2 + 1 for size in shape], [2 * size + 1 for size in shape]]
    others.append([2**20 + axis for axis in range(len(shape))])
    try:
        return all(first.is_like(call(samples, tuple(other))) for other in others)
    except Exception:
        return False


def _difference(op: str, first: _Call, other: _Call, own: int, samples: int) -> ValueError:
    pairs = itertools.zip_longest(first.places, other.places)
    place = next((ours or theirs for ours, theirs in pairs if ours != theirs), None)
    reason = (
        f"the model does one thing at a batch size of {own} and another at {samples}, or another "
        "on each call, and a program has no branches"
    )
    if first.is_like(other):
        reason = "the model's results do not all have the same number of samples"
    return ValueError(f"{op}: {reason}") if place is None else place.error(op, reason)
