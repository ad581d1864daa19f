"""Says where in a model a recording is, from the stack of calls."""

from __future__ import annotations

import inspect
import linecache
import sys
from types import FrameType
from typing import NamedTuple

from torch import nn


class Place(NamedTuple):
    operation: str
    layer: str
    file: str
    line: int

    def error(self, op: str, reason: str) -> ValueError:
        source = linecache.getline(self.file, self.line).strip()
        return ValueError(
            f"{op}: cannot save {self.operation}, in {self.layer}: {reason}\n"
            f'  File "{self.file}", line {self.line}\n    {source}'
        )


class Locator:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._names = model, {id(each): name for name, each in model.named_modules()}

    def here(self) -> Place:
        """The line is the innermost of the user's, and the operation is what runs below it."""
        frames = self._frames()
        layers = [frame for frame in frames if id(self._module_in(frame)) in self._names]
        own = [frame for frame in frames if _is_users(frame)]
        anchor = max([*layers[-1:], *own[-1:]], key=frames.index, default=frames[0])
        layer = self._module_in(layers[-1]) if layers else self._model
        name = type(layer).__name__
        operation = _operation(frames[frames.index(anchor) + 1 :]) if anchor in own else name
        if path := self._names[id(layer)]:
            name = f"the layer {path} ({name})"
        line = own[-1] if own else anchor
        return Place(operation, name, line.f_code.co_filename, line.f_lineno)

    def _frames(self) -> list[FrameType]:
        """Those inside the model's call, from the outermost."""
        frames, frame = [], inspect.currentframe()
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
        frames.reverse()
        calls = (i for i, each in enumerate(frames) if _self_in(each) is self._model)
        return frames[next(calls, -1) :]

    @staticmethod
    def _module_in(frame: FrameType) -> object:
        return _self_in(frame) if frame.f_code.co_name == "forward" else None


def _self_in(frame: FrameType) -> object:
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None


def _package(frame: FrameType) -> list[str]:
    return frame.f_globals.get("__name__", "").split(".")


def _is_users(frame: FrameType) -> bool:
    """Our own networks count, since they are written as a user's are."""
    names = _package(frame)
    is_library = names[0] in ("sparseconv", "torch", *sys.stdlib_module_names)
    return not is_library or names[:2] == ["sparseconv", "models"]


def _operation(frames: list[FrameType]) -> str:
    """The first function of ours, or the one of torch's that led to it."""
    frame = next(each for each in frames if _package(each)[0] == "sparseconv")
    if (function := frame.f_locals.get("func")) is None:
        name = frame.f_code.co_name
        if name in ("__init__", "forward"):
            return type(_self_in(frame)).__name__
        return {"_refuse": "this use of a size", "__eq__": "==", "__len__": "len"}.get(name, name)
    if function.__name__ == "__get__":
        function = function.__self__
    return str(function.__name__)
