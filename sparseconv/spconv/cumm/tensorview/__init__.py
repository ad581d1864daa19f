"""The arrays that spconv's voxel generators for the CPU take and give."""

from __future__ import annotations

import numpy as np

from sparseconv.spconv.cumm.tensorview import gemm

__all__ = ["Tensor", "from_numpy", "gemm"]


class Tensor:
    """A NumPy array, under cumm's method names."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    @property
    def shape(self) -> list[int]:
        return list(self._array.shape)

    @property
    def ndim(self) -> int:
        return self._array.ndim

    def dim(self, axis: int) -> int:
        return self._array.shape[axis]

    def cpu(self) -> Tensor:
        return self

    def numpy(self) -> np.ndarray:
        return self._array.copy()

    def numpy_view(self) -> np.ndarray:
        return self._array


def from_numpy(array: np.ndarray) -> Tensor:
    """It shares the array's memory."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy: expected a NumPy array, got {type(array).__name__}")
    return Tensor(array)
