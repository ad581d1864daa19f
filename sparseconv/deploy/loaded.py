"""`load_program`, and the module that it gives. src/saved checks the file, and runs it."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from sparseconv import backends
from sparseconv.backends.contract import Sites
from sparseconv.backends.native import Native
from sparseconv.deploy import clouds
from sparseconv.deploy.clouds import Cloud
from sparseconv.deploy.description import DTYPES, FEATURES, SITES
from sparseconv.deploy.results import arranged
from sparseconv.deploy.saving import checker, checksum
from sparseconv.functional.recording import computed
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.shape import Shape
from sparseconv.io.files import PathLike

_OP = "a loaded program"
Types = dict[str, tuple[str, list[int]]]


def load_program(path: PathLike, device: torch.device | str | int | None = None) -> nn.Module:
    """The model that `save_program` wrote, on ``device``, which defaults to torch's default.

    It is called as the model was, and gives the bits of `optimize_for_inference`. The file need not
    be trusted: one that is damaged, inconsistent or of a newer format raises a ValueError.
    """
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            text, parts = checker().program_text(metadata), map(file.get_slice, names)
            types = {n: (p.get_dtype(), p.get_shape()) for n, p in zip(names, parts, strict=True)}
            document = _checked(text, types)
            weights = {name: file.get_tensor(name).clone() for name in names}
        checker().check_checksum(metadata, checksum(text, weights))
    except safetensors.SafetensorError as error:
        problem = f"it is truncated, or is no safetensors file ({error})"
        raise ValueError(f"load_program: cannot load {path}: {problem}") from None
    except ValueError as error:
        raise ValueError(f"load_program: cannot load {path}: {error}") from None
    device = torch.get_default_device() if device is None else device
    return LoadedProgram(document, weights).to(torch.device(device))


def _checked(text: str, types: Types) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (RecursionError, json.JSONDecodeError) as error:
        raise ValueError(f"its JSON is malformed ({error})") from None
    if any(size >= 2**63 for _, shape in types.values() for size in shape):
        raise ValueError("a tensor's shape is larger than the file")
    checker().SavedProgram(document, types)
    try:
        places = range(len(document["outputs"]))
        arranged(document["returns"], places.index, places.index)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ValueError("its returns are no arrangement of its outputs") from None
    return document


class LoadedProgram(nn.Module):
    """It can be moved, copied and pickled. Calls from several threads take turns."""

    def __init__(self, document: dict[str, Any], weights: dict[str, Tensor]) -> None:
        super().__init__()
        self._document, self._weights, self.training = document, weights, False
        self._marker = torch.empty(0, device="cpu")  # of the device, where there are no weights
        self._lock = threading.RLock()
        self._running: _Running | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_running": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_lock": threading.RLock()})

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> LoadedProgram:
        dtypes = {each.dtype for each in self._weights.values()}
        if any(fn(self._marker.to(dtype)).dtype is not dtype for dtype in dtypes):
            raise TypeError(f"{_OP} keeps its type; give save_program another dtype")
        with self._lock:
            weights = {name: fn(each) for name, each in self._weights.items()}
            self._running, self._weights, self._marker = None, weights, fn(self._marker)
        return self

    def extra_repr(self) -> str:
        given, device = self._document["input"], self._marker.device
        return f"channels={given['channels']}, dtype={given['dtype']}, device={device}"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run((args, kwargs))

    def _run(self, arguments: Any) -> Any:
        cloud = clouds.cloud_in(_OP, arguments)
        stride = tuple(self._document["input"]["stride"])
        if len(cloud.stride) == len(stride) and cloud.stride != stride and cloud.tensor is not None:
            raise ValueError(f"{_OP}: expected the tensor stride {stride}, got {cloud.stride}")
        with self._lock, torch.no_grad():
            device = self._marker.device
            if cloud.features.device != device:
                raise ValueError(
                    f"{_OP}: it is on {device}, but the cloud on {cloud.features.device}"
                )
            backend = backends.backend_for(device)
            if not isinstance(backend, Native):
                raise ValueError(
                    f"{_OP} needs the native back end for {device}, got {backend.name}"
                )
            if self._running is None or self._running.form != _form(backend):
                self._running = None  # which frees its memory first
                self._running = _Running(self._document, self._weights, backend)
            return self._running.call(cloud)


def _form(backend: Native) -> Any:
    """All that a session is fixed to."""
    return backend, backend.settings(torch.float32), backend.name == "cpu" and backend.stream()


class _Running:
    def __init__(
        self, document: dict[str, Any], weights: dict[str, Tensor], backend: Native
    ) -> None:
        self.form, self._document, self._backend = _form(backend), document, backend
        types = {name: (DTYPES[each.dtype], [*each.shape]) for name, each in weights.items()}
        self._program = backend.core.SavedProgram(document, types)
        held = [weights[name].contiguous() for name in self._program.weights]
        addresses, settings = [*map(Tensor.data_ptr, held)], backend.settings(torch.float32)
        self.session = backend.core.Session(self._program, addresses, settings, backend.workspace)
        self._weights = held  # after the session, which waits for its work when it goes

    def call(self, cloud: Cloud) -> Any:
        features, stream = computed(cloud.features), self._backend.stream()
        if features.dtype is not (dtype := self._dtype(FEATURES)):
            features = features.to(dtype)
        coords = clouds.int32_coords(cloud)
        self.session.run(coords, features, cloud.samples or 0, cloud.shape, stream)
        outputs = self._document["outputs"]
        grids: dict[Any, Grid] = {}
        results = [
            self._result(index, fields, cloud, grids) for index, fields in enumerate(outputs)
        ]
        return arranged(self._document["returns"], results.__getitem__, self._coords)

    def _dtype(self, value: int) -> torch.dtype:
        return [*DTYPES][self._program.dtype(value)]

    def _coords(self, index: int) -> Tensor:
        width = 1 + len(self._document["input"]["stride"])
        coords = self._backend.empty(self.session.rows(index), width)
        self.session.read(index, coords, None, self._backend.stream())
        return coords

    def _result(
        self, index: int, fields: dict[str, Any], cloud: Cloud, grids: dict[Any, Grid]
    ) -> Any:
        """Results on the same sites share one of ``grids``."""
        value, rows = fields["value"], self.session.rows(index)
        features = self._backend.empty(rows, *fields["shape"], dtype=self._dtype(value))
        self.session.read(index, None, features, self._backend.stream())
        if not fields["is_sparse"]:
            return features
        sites, stride = self._program.grid(value), tuple(fields["stride"])
        if sites == SITES and cloud.tensor is not None:
            return clouds.on_input(features, cloud.tensor)
        shape = self._shape(fields, cloud)
        if (key := (sites, stride, shape, rows)) not in grids:
            samples = self.session.samples()
            grids[key] = Grid._of(Sites(self._coords(index)), stride, samples, None, shape)
        return clouds.on_other(features, grids[key], cloud.tensor)

    def _shape(self, fields: dict[str, Any], cloud: Cloud) -> Shape | None:
        if not fields["is_bounded"]:
            return None
        shape = Shape.of(tuple(fields["root"] or cloud.shape or self._document["input"]["shape"]))
        rows = [*zip(*[iter(fields["resizes"])] * len(shape.root), strict=True)]
        for resize in zip(rows[::3], rows[1::3], rows[2::3], strict=True):
            shape = shape.resized(_OP, resize)
        return shape
