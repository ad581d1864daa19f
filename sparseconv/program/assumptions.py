"""What a replayed record takes for granted. Each call checks that it still holds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from sparseconv.backends.torch_internals import names_of_children, snapshot

MISSING: Any = object()
_requires_grad = attrgetter("requires_grad")


class Assumptions:
    def __init__(self) -> None:
        self._containers: list[Any] = []
        self._contents: list[Any] = []
        self._lookups: dict[tuple[int, str], Callable[[], Any]] = {}
        self._found: list[Any] = []
        self._tensors: list[Tensor] = []
        self._forms: Any = self._forms_now()

    def hold(self) -> bool:
        try:
            return (
                self._containers == self._contents
                and [look() for look in self._lookups.values()] == self._found
                and self._forms_now() == self._forms
            )
        except (RuntimeError, ValueError):  # a tensor or an array was replaced
            return False

    def look_up(self, owner: Any, name: str) -> Any:
        """An item of a dict, or else an attribute. It is assumed to stay, or to stay MISSING."""
        find: Any = dict.get if type(owner) is dict else getattr
        return self._assume((id(owner), name), partial(find, owner, name, MISSING))

    def _assume(self, key: tuple[int, str], look: Callable[[], Any]) -> Any:
        if key not in self._lookups:
            self._lookups[key] = look
            self._found.append(look())
        return look()

    def keep(self, container: dict[str, Any] | list[Any]) -> None:
        """Assume that a list, or an object's ``__dict__``, stays as it is."""
        self._containers.append(container)
        self._contents.append([*container] if isinstance(container, list) else snapshot(container))

    def keep_modules(self, part: nn.Module) -> None:
        """With their weights, and any objects of ours in which they keep settings."""
        for module in part.modules():
            self.keep(vars(module))
            self.look_up(module, "__class__")
            if isinstance(module, Iterable):  # equal dicts may differ in their order
                self._assume((id(module), "the order"), partial(names_of_children, module))
            for value in vars(module).values():
                is_ours = type(value).__module__.startswith("sparseconv.")
                if is_ours and not callable(value) and hasattr(value, "__dict__"):
                    self.keep(vars(value))
        self._tensors += itertools.chain(part.parameters(), part.buffers())
        self._forms = self._forms_now()

    def _forms_now(self) -> Any:
        questions = Tensor.data_ptr, Tensor.numel, Tensor.is_contiguous, _requires_grad
        return [[*map(ask, self._tensors)] for ask in questions]
