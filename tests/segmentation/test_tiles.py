import errno
import tempfile
from contextlib import closing

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from sparseconv.segmentation.labelling.bins import Bins, plan_tiles, sort_into_bins
from sparseconv.segmentation.storage import ArrayStore


@pytest.mark.parametrize("room", [0, 30_000, 10**9])
def test_tiles_hold_each_point_once_with_its_margin_and_within_the_limit(tmp_path, room):
    points = np.random.default_rng(0).uniform(-40, 40, (3000, 3))
    points[:, 2], points[0, :2] = np.arange(3000), 1e8
    cells, owners = np.floor(points[:, :2] / 3), np.zeros(3000, int)
    with closing(ArrayStore(tmp_path / "not yet made", room)) as store:
        bins = Bins(store)
        for piece in torch.from_numpy(points).split(700):
            bins.add(sort_into_bins(piece, 3))
        for box in plan_tiles(bins.runs, np.ones(len(bins.runs), bool), margin=2, limit=400):
            owners[box.holds(cells)] += 1
            seen = bins.read(bins.within(box.grown(2))).numpy()
            assert len(seen) <= 400
            assert_array_equal(seen[seen[:, 2].argsort()], points[box.grown(2).holds(cells)])
        assert not list(tmp_path.iterdir())
    assert_array_equal(owners, 1)


def test_a_full_disk_names_the_scratch_file_s_folder(tmp_path, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(OSError, match=rf"No space left on device, for a scratch.*{tmp_path.name}"):
        ArrayStore(tmp_path, 0).add(np.zeros(5))
