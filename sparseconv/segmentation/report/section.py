"""A thin upright slice through a scan."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from sparseconv.io.cloud import Array
from sparseconv.io.errors import InputError

from .rendering import Camera, frame

_THICKNESS = 0.02  # of the length


@dataclass(frozen=True)
class Section:
    """From ``ends[0]``, which is drawn on the left, to ``ends[1]``: [2, 2], as x and y."""

    ends: Array
    thickness: float

    @classmethod
    def through(cls, xyz: Array, ends: Array | None, thickness: float | None) -> Section:
        """Without ``ends``, through the median point and along the longer of x and y."""
        if ends is None:
            xy = xyz[frame(xyz)[0], :2]
            along = int(np.ptp(xy, axis=0).argmax())
            ends = np.quantile(xy, [0.5, 0.5], axis=0, method="nearest")
            ends[:, along] = xy[:, along].min(), xy[:, along].max()
        if not (length := math.dist(*ends)):
            raise InputError("a section needs two ends that lie apart")
        return cls(ends, thickness or float(f"{_THICKNESS * length:.1g}"))

    @property
    def camera(self) -> Camera:
        dx, dy = self.ends[1] - self.ends[0]
        return Camera(math.atan2(dy, dx), 0)

    def holds(self, xyz: Array) -> Array:
        """A mask [N] of the points within it."""
        length, axes = math.dist(*self.ends), self.camera.axes[:2, ::2]
        along, across = ((xyz[:, :2] - self.ends.mean(axis=0)) @ axes).T
        return (np.abs(along) <= length * (0.5 + 1e-9)) & (np.abs(across) <= self.thickness / 2)
