"""Real files of every format, against the values that other readers recorded for them."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sparseconv.io import read, write
from sparseconv.io.bin.reader import read_labels
from sparseconv.io.formats import LAS_SUFFIXES, writable_name

DATA = Path(__file__).parents[3] / "shared" / "data"
if not DATA.is_dir():
    pytest.skip("../shared/data is absent", allow_module_level=True)
EXPECTED = json.loads((DATA / "expected.json").read_text())
if find_spec("pye57") is None:
    EXPECTED = {name: entry for name, entry in EXPECTED.items() if not name.endswith(".e57")}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_sample_reads_as_recorded_and_survives_a_write(tmp_path, name):
    expected, cloud = EXPECTED[name], read(DATA / name)
    finite = cloud.xyz[np.isfinite(cloud.xyz).all(axis=1)]
    assert (len(cloud), len(finite)) == (expected["points"], expected["finite"])
    assert_allclose(finite.min(axis=0), expected["min"], rtol=1e-12, atol=1e-9)
    assert_allclose(finite.max(axis=0), expected["max"], rtol=1e-12, atol=1e-9)
    assert list(cloud.attributes) == expected["attributes"]
    if "labels" in expected:
        labels = cloud.attributes.get(expected["label_source"])
        if labels is None:
            labels = read_labels(DATA / name, len(cloud))["label"]
        codes, counts = np.unique(labels, return_counts=True)
        assert dict(zip(map(str, codes), counts, strict=True)) == expected["labels"]

    for copy in {writable_name(tmp_path / Path(name).name), tmp_path / "copy.ply"}:
        write(copy, cloud)
        again = read(copy)
        assert_array_equal(again.xyz, cloud.xyz)
        assert_array_equal(again.faces, cloud.faces)
        assert list(again.attributes) == list(cloud.attributes)
        for field, values in cloud.attributes.items():
            assert_array_equal(again.attributes[field], values)


@pytest.mark.parametrize("name", [name for name in EXPECTED if not name.endswith(LAS_SUFFIXES)])
def test_a_sample_is_the_same_in_pieces(in_pieces, name):
    in_pieces(DATA / name, steps=[1 + EXPECTED[name]["points"] // 7])
