"""Telling a first column of point numbers from x, in a table that does not name its columns."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .cloud import Array
from .columns import NAME_THEM, are_whole
from .errors import InputError
from .pieces import Pieces

_SAMPLE_ROWS = 1000


def refuse_point_numbers(table: Pieces[Sequence[Array]]) -> None:
    """Raise if the first of four or more columns of numbers may name the points."""
    parts, rows = [], 0
    for columns in table:
        if len(columns) < 4 or any(values.dtype.kind not in "iuf" for values in columns[:4]):
            return
        parts.append(np.stack([values[:_SAMPLE_ROWS] for values in columns[:4]], dtype=np.float64))
        if (rows := rows + len(columns[0])) >= _SAMPLE_ROWS:
            break
    sample = np.concatenate(parts, axis=1)[:, :_SAMPLE_ROWS]
    sample = sample[:, np.isfinite(sample).all(axis=0)]
    if sample.size and are_whole(sample[0]) and _may_be_numbers(*sample):
        raise InputError(f"the first column may be x or the points' numbers; {NAME_THEM}")


def _may_be_numbers(first: Array, second: Array, third: Array, fourth: Array) -> bool:
    if len(first) == 1:
        return not any(map(are_whole, (second, third, fourth)))
    # A raster, a profile or a wall has one axis that stands still, or two that repeat.
    distinct = [len(np.unique(values)) for values in (first, second)]
    if distinct[0] == 1 or 2 * max(distinct) <= len(first):
        return False
    if not are_whole(second) or (not are_whole(third) and not are_whole(fourth)):
        return True  # x would have as many decimals as y
    if 10 * distinct[0] < 9 * len(first) or len(first) < 3 or distinct[1] == 1:
        return False
    if (np.diff(first) > 0).all() and not are_whole(fourth) and len(set(np.diff(second) > 0)) > 1:
        return True  # a grid of whole x and y, with heights that have decimals
    return _is_evenly_spaced(first) and not _is_evenly_spaced(second)


def _is_evenly_spaced(values: Array) -> bool:
    """Whether most steps between the sorted values are the smallest, as in numbers with gaps."""
    steps = np.diff(np.unique(values))
    return bool(2 * np.count_nonzero(steps == steps.min()) > len(steps))
