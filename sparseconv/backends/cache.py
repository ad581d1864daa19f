"""What is derived once and kept, whichever of torch's tools is at work when it is first needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from sparseconv.backends.torch_internals import is_transforming

_T = TypeVar("_T")


class Cache:
    """Results that are made on first use. Copies and pickles start empty."""

    def __init__(self) -> None:
        self._results: dict[Any, Any] = {}
        self._is_traced = torch.compiler.is_compiling()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()

    def forget(self, key: Any) -> None:
        del self._results[key]

    def get(self, key: Any, make: Callable[[], _T]) -> _T:
        if key in self._results:
            return self._results[key]
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # or a later call could not save it for backward
                return self.get(key, make)
        made = make()
        # A real owner must not keep the stand-ins of a trace or a transform.
        # Nor may a backward pass write anywhere while it is compiled.
        is_own = self._is_traced == torch.compiler.is_compiling()
        if is_own and not (is_dynamo_compiling() or is_transforming()):
            self._results[key] = made
        return made
