"""Features that are recorded and not yet computed, and their stand-in among torch's tensors."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends import torch_internals
from sparseconv.backends.checks import FLOATS
from sparseconv.backends.torch_internals import pytree
from sparseconv.functional.recording import Deferred, Operand, as_tensor
from sparseconv.geometry.grid import Grid

# What each of torch's functions is on deferred features. A result of None means that it cannot be
# recorded with those arguments. `torch_functions` fills it.
RECORDED: dict[Callable[..., Any], Callable[..., Any]] = {}


class Pending(Deferred):
    """It has a tensor's identity: an operation in place gives it the number of a later value."""

    __slots__ = (
        "__weakref__",
        "_proxy",
        "device",
        "dtype",
        "grid",
        "is_computed",
        "is_cuda",
        "number",
        "requires_grad",
        "shape",
        "tape",
        "tensor",
    )
    is_operand = True
    number: int
    requires_grad: bool

    def __init__(self, tape: Any, grid: Grid, dtype: torch.dtype, channels: int) -> None:
        self.tape, self.grid, self.dtype = tape, grid, dtype
        self.device, self.is_cuda = tape.device, tape.is_cuda
        self.shape, self.is_computed = (None, channels), False
        self.tensor: Tensor | None = None
        self._proxy: weakref.ref[Proxy] | None = None

    def to(self, dtype: torch.dtype) -> Operand:
        if dtype is self.dtype:
            return self
        if dtype in FLOATS and (tape := self.recorder()) is not None:
            return tape.convert(self, dtype)
        return self.computed().to(dtype)

    def as_operand(self) -> Operand:
        return self if self.tensor is None else self.tensor

    def as_tensor(self) -> Tensor:
        if self.tensor is not None:
            return self.tensor
        proxy = None if self._proxy is None else self._proxy()
        if proxy is None:
            proxy = torch_internals.stand_in(Proxy, self.dtype, self.device)
            proxy._pending, self._proxy = self, weakref.ref(proxy)
        return proxy

    def computed(self) -> Tensor:
        if self.tensor is None:
            self.tape.compute()
        if self.tensor is None:
            raise RuntimeError("these features were never computed: their model's call failed")
        return self.tensor

    def recorder(self) -> Any:
        # Asking the tape may make it run, and so compute these.
        if self.tensor is None and self.tape.is_open() and self.tensor is None:
            return self.tape
        return None

    def resolve(self, tensor: Tensor) -> None:
        """A stand-in that the model holds becomes the tensor itself."""
        proxy = None if self._proxy is None else self._proxy()
        if proxy is not None:
            torch_internals.swap(proxy, tensor)
            vars(tensor)["_pending"] = vars(proxy).pop("_pending")  # C++ may hold what it was
            tensor = proxy
        self.tensor, self.tape, self.is_computed = tensor, None, True


class Proxy(Deferred, Tensor):
    """What ``x.features`` is until something needs its values."""

    _pending: Pending

    def as_operand(self) -> Operand:
        return self._pending.as_operand()

    def as_tensor(self) -> Tensor:
        return self

    def computed(self) -> Tensor:
        return self._pending.computed()

    def recorder(self) -> Any:
        return self._pending.recorder()

    # These need no values. The number of rows is the grid's, which may have to be found.
    dtype: Any = property(lambda self: self._pending.dtype)
    device: Any = property(lambda self: self._pending.device)
    is_cuda: Any = property(lambda self: self._pending.is_cuda)
    ndim: Any = 2
    is_operand = False
    is_computed: Any = property(attrgetter("_pending.is_computed"))

    @property
    def shape(self) -> Any:  # type: ignore[override]
        """In a model that is being saved, the rows are no integer."""
        sizes = self._pending.grid._sites.coords.shape[0], self._pending.shape[1]
        return torch.Size(sizes) if isinstance(sizes[0], int) else sizes

    def dim(self) -> int:
        return 2

    def __len__(self) -> int:
        return len(self._pending.grid)

    def size(self, dim: int | None = None) -> Any:
        if dim in (1, -1):
            return self._pending.shape[1]
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return len(self) * self._pending.shape[1]

    def is_floating_point(self) -> bool:
        return True

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        record = RECORDED.get(func)
        if record is not None and (out := record(*args, **kwargs)) is not None:
            return as_tensor(out)
        for each in pytree.tree_leaves((args, kwargs)):
            if isinstance(each, Proxy):
                each.computed()
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached only by C++ that passed by ``__torch_function__``, and so by autograd."""

        def plain(proxy: Proxy) -> Tensor:
            is_used = func.overloadpacket.__name__ not in _LOOKS and torch.is_grad_enabled()
            if is_used and proxy._pending.requires_grad:
                raise RuntimeError(
                    f"{func} was given features that an optimised model has not computed yet, and "
                    "would lose their gradient; call .contiguous() on them first"
                )
            return proxy.computed()

        args, kwargs = pytree.tree_map_only(Proxy, plain, (args, kwargs or {}))
        return func(*args, **kwargs)


_LOOKS = (
    *("detach", "dim", "numel", "size", "storage_offset", "stride", "is_contiguous"),
    *("sym_numel", "sym_size", "sym_storage_offset", "sym_stride", "sym_is_contiguous"),
    *("is_non_overlapping_and_dense", "is_strides_like_format"),
)
