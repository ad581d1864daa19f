"""Every release runs the programs of format 1. These files never change.

Between them they have every operation. Each .npz has a cloud, and what the plain model gave for it.
"""

import json

import numpy as np
import pytest
import safetensors
import torch

import sparseconv as sc

from deploy import cases

NAMES = "format_1_segmenter", "format_1_detector"


def stored(name):
    arrays = {
        key: torch.from_numpy(each) for key, each in np.load(cases.DATA / f"{name}.npz").items()
    }
    x = sc.SparseTensor(arrays.pop("in.features"), arrays.pop("in.coords"))
    suffixes = [key.removeprefix("features") for key in arrays if key.startswith("features")]
    return x, {each: (arrays[f"features{each}"], arrays.get(f"coords{each}")) for each in suffixes}


@pytest.mark.parametrize("name", NAMES)
def test_python_runs_format_1(name, native):
    x, want = stored(name)
    got = sc.load_program(cases.DATA / f"{name}.safetensors", native)(x.to(native))
    cases.assert_near(cases.outputs_of(got), want, 1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_the_runner_runs_format_1(name, native, path):
    x, want = stored(name)
    path.write_bytes((cases.DATA / f"{name}.safetensors").read_bytes())
    cases.assert_near(cases.through_runner(path, x, "--device", native), want, 1e-5)


def test_they_have_every_operation():
    operations = set()
    for name in NAMES:
        with safetensors.safe_open(cases.DATA / f"{name}.safetensors", "pt") as file:
            assert file.metadata()["format_version"] == "1"
            values = json.loads(file.metadata()["program"])["values"]
        operations |= {value["operation"] for value in values}
    assert operations == {
        *("weight", "shape", "cells", "reach", "origins", "map", "transpose", "convolve"),
        *("norm", "activate", "cat", "convert", "pool", "pool_samples", "dense"),
    }
