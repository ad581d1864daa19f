"""How flat, thin, upright and crowded the neighbourhood of each voxel is, at several scales.

A network could work these out from its voxels, but not in a short run on a few scans. Saved models
depend on every number here.
"""

from __future__ import annotations

import itertools
import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparseconv import SparseTensor
from sparseconv.nn import Conv3d

CHANNELS = 8
"""For each scale."""
# The moments are the sums of these products of 1, x, y and z.
_PRODUCTS = [(0, 0), (0, 1), (0, 2), (0, 3), (1, 1), (2, 2), (3, 3), (1, 2), (1, 3), (2, 3)]
_BLUR = 1e-3  # in square cells: keeps a lone voxel's covariance from being zero


@torch.no_grad()
def describe_shape(voxels: SparseTensor, offsets: Tensor, scales: int) -> Tensor:
    """[N, `CHANNELS` * scales], from windows 3, 6, 12 and so on voxels wide.

    ``offsets`` [N, 3] lead from the voxels' centres to their centroids. Voxels count alike, however
    many points they hold. Moments are taken about each cell's own centre, so float32 is enough.
    """
    window, halve = _moment_layers(offsets.device)
    places = offsets.T.contiguous()
    factors = [torch.ones_like(places[0]), *places]
    level = voxels.with_features(torch.stack([factors[a] * factors[b] for a, b in _PRODUCTS], 1))
    cells, rows, columns = voxels.coords[:, 1:].T.contiguous(), None, []
    with torch.autocast(offsets.device.type, enabled=False):
        for scale in range(scales):
            if scale:
                corners, level = level.coords.clone(), halve(level)
                corners[:, 1:] &= -(2**scale)
                parents = level.grid.lookup(corners)
                rows = parents if rows is None else parents[rows]
                places = (places + ((cells >> scale - 1) & 1) - 0.5) / 2
            planes = _planes(window(level).features, scale)
            if rows is not None:
                planes = [values.index_select(0, rows) for values in planes]
            columns += _descriptors(planes, places)
    return torch.stack(columns).T


@cache
def _moment_layers(device: torch.device) -> tuple[Conv3d, Conv3d]:
    """Convolutions that sum moments: over 27 cells, and over the 8 that make up a coarser one."""

    def layer(shifts: list[float], stride: int) -> Conv3d:
        moves = [_moved((x, y, z), 1 / stride) for z, y, x in itertools.product(shifts, repeat=3)]
        conv = Conv3d(10, 10, len(shifts), stride, bias=False, device="meta")
        conv.weight = nn.Parameter(torch.stack(moves).to(device), requires_grad=False)
        return conv

    return layer([-1, 0, 1], 1), layer([-0.5, 0.5], 2)


def _moved(shift: tuple[float, ...], factor: float) -> Tensor:
    """[10, 10]: from the moments of points, those of ``factor * (points + shift)``."""
    affine = torch.eye(4, dtype=torch.float32)
    affine[1:, 0] = affine.new_tensor(shift)
    affine[1:] *= factor
    a, b = torch.tensor(_PRODUCTS).T
    terms = affine[a, :, None] * affine[b, None, :]
    return (terms[:, a, b] + terms[:, b, a] * (a != b)).T


def _planes(moments: Tensor, scale: int) -> list[Tensor]:
    """Each window's centroid, six numbers for the normal of its plane, and five for its shape."""
    moments = moments.T.contiguous()
    x, y, z, xx, yy, zz, xy, xz, yz = moments[1:] / moments[0]
    xx, yy, zz = ((aa - a * a).clamp_min(0) + _BLUR for aa, a in ((xx, x), (yy, y), (zz, z)))
    covariance = torch.stack([xx, yy, zz, xy - x * y, xz - x * z, yz - y * z])
    xx, yy, zz, xy, xz, yz = covariance / (xx + yy + zz)
    # The adjugate weighs each axis of the covariance by the product of the other two variances.
    # On a surface it is thus the outer product of the normal, and no eigenvectors are needed.
    diagonal = [yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy]
    mixed = [xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - yz * xx]
    breadth = (diagonal[0] + diagonal[1] + diagonal[2]).clamp_min(1e-6)
    normal = torch.stack([*diagonal, *mixed]) / breadth
    thickness = (xx * normal[0] + xy * normal[3] + xz * normal[4]).clamp(1e-5, 1)
    shape = [
        thickness.log() / 2 + 2,
        6 * breadth.sqrt() - 2.5,
        2 * normal[2] - 1,
        3 * zz.sqrt() - 1,
        moments[0].log() - math.log(9 * 4**scale),
    ]
    return [x, y, z, *normal, *shape]


def _descriptors(planes: list[Tensor], places: Tensor) -> list[Tensor]:
    """The shape, and how far each voxel is above the centroid, above the plane, and off it."""
    x, y, z = (own - mean for own, mean in zip(places, planes[:3], strict=True))
    xx, yy, zz, xy, xz, yz, *shape = planes[3:]
    above = x * xz + y * yz + z * zz
    off = x * (x * xx + y * xy + z * xz) + y * (x * xy + y * yy + z * yz) + z * above
    return [*shape, 2 * F.softsign(2 * z), 2 * F.softsign(5 * above), 2 * F.softsign(20 * off)]
