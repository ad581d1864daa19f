"""The arguments that name a space-filling curve."""

from __future__ import annotations

from collections.abc import Sequence

from sparseconv.backends import checks
from sparseconv.backends.contract import Curve

CURVES = ("z", "hilbert")


def check_curve_name(op: str, curve: str) -> None:
    if curve not in CURVES:
        raise ValueError(f"{op}: curve must be one of {CURVES}, got {curve!r}")


def checked_curve(
    op: str, curve: str, axes: Sequence[int] | None, stride: tuple[int, ...]
) -> Curve:
    check_curve_name(op, curve)
    every = tuple(range(len(stride)))
    chosen = every if axes is None else tuple([checks.positive("axes", each, 0) for each in axes])
    if tuple(sorted(chosen)) != every:
        raise ValueError(f"{op}: axes must be a permutation of {every}, got {axes!r}")
    return Curve(curve == "hilbert", chosen, stride)
