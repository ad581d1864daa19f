"""Results that were recorded from spconv 2.3.8."""

from pathlib import Path

import numpy as np
import pytest
import torch

import sparseconv.spconv.pytorch as spconv

from spconv_api import check

CASES = sorted(Path(check.__file__).with_name("cases").glob("*.npz"))


def test_every_case_is_there():
    assert len(CASES) == 60


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(device, path):
    with np.load(path) as file:
        case = dict(file)
    for dtype, tolerance in ((torch.float64, 0), (torch.float32, check.FLOAT32_TOLERANCE)):
        assert check.difference(case, check.run(case, spconv, device, dtype), tolerance) is None
