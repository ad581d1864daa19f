"""Stand-ins for a cloud's sites while a model is saved for all clouds.

They have a type, a width and a device. Whatever asks for more could tie the program to one cloud,
and so is refused.
"""

from __future__ import annotations

from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from sparseconv.backends import torch_internals


class AnyCloud(Protocol):
    """What the stand-ins of one recording have in common."""

    samples: int
    device: torch.device

    def refuse(self, reason: str) -> NoReturn: ...


class UnknownRows:
    """A number of sites. It is only known to equal itself."""

    def __init__(self, cloud: AnyCloud) -> None:
        self._cloud = cloud

    def _refuse(self, *_: Any) -> NoReturn:
        self._cloud.refuse("it reads the number of sites, which each cloud has its own of")

    def __eq__(self, other: object) -> bool:
        return other is self or self._refuse()

    def __repr__(self) -> str:
        return "N"

    __bool__ = __index__ = __int__ = __float__ = __hash__ = __neg__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _refuse
    __mod__ = __rmod__ = __pow__ = __rpow__ = _refuse


class Unknown(Tensor):
    """A tensor of some ``shape`` whose values nothing may use."""

    cloud: AnyCloud
    _dtype: torch.dtype
    _shape: tuple[Any, ...]
    _reason = "it reads values that each cloud has its own of"

    @classmethod
    def _new(cls, cloud: AnyCloud, shape: tuple[Any, ...], dtype: torch.dtype) -> Any:
        tensor = torch_internals.stand_in(cls, dtype, cloud.device)
        tensor.cloud, tensor._shape, tensor._dtype = cloud, shape, dtype
        return tensor

    shape: Any = property(lambda self: self._shape)
    ndim: Any = property(lambda self: len(self._shape))
    dtype: Any = property(lambda self: self._dtype)
    device: Any = property(lambda self: self.cloud.device)
    is_cuda: Any = property(lambda self: self.device.type == "cuda")
    is_cpu: Any = property(lambda self: self.device.type == "cpu")
    is_meta: Any = False
    requires_grad: Any = False
    _version: Any = 0

    def dim(self) -> int:
        return len(self._shape)

    def size(self, dim: int | None = None) -> Any:
        return self._shape if dim is None else self._shape[dim]

    def __len__(self) -> int:
        return int(self._shape[0])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self._shape)})"

    def is_floating_point(self) -> bool:
        return self._dtype.is_floating_point

    def is_inference(self) -> bool:
        return False

    def _itself(self, *_: Any, **__: Any) -> Any:
        return self

    contiguous = detach = cpu = cuda = _itself

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.equal or args[0] is not args[1]:
            leaves = torch_internals.pytree.tree_leaves((args, kwargs))
            unknown = next(each for each in leaves if isinstance(each, Unknown))
            unknown.cloud.refuse(unknown._reason)
        return True

    __torch_dispatch__: Any = __torch_function__


class UnknownCoords(Unknown):
    """The coordinates of ``grid``. Nothing can write to them, so they are their own copy."""

    grid: Any
    _reason = "it reads the coordinates, which each cloud has its own of"

    @classmethod
    def of(cls, cloud: AnyCloud, grid: Any, rows: int | None = None) -> UnknownCoords:
        shape = UnknownRows(cloud) if rows is None else rows, 1 + len(grid.stride)
        coords = cls._new(cloud, shape, torch.int32)
        coords.grid = grid
        return coords

    clone = int = long = Unknown._itself

    def to(self, *args: Any, **kwargs: Any) -> Any:
        dtype = torch.empty(0, dtype=torch.int32).to(*args, **kwargs).dtype
        return self if dtype in (torch.int32, torch.int64) else self.cloud.refuse(self._reason)

    def new_tensor(self, data: Any, **options: Any) -> Tensor:  # type: ignore[override]
        return torch.empty(0, dtype=torch.int32, device=self.device).new_tensor(data, **options)

    def least(self) -> Tensor:
        """The least coordinate along each axis: [1, D]."""
        return Unknown._new(self.cloud, (1, self.shape[1] - 1), torch.int32)
