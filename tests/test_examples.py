import runpy
from pathlib import Path

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def main_of(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))["main"]


def test_the_classifier_learns():
    assert main_of("classify")(40, DEVICE) > 0.8


def test_the_completion_is_closer_than_its_input():
    before, after = main_of("complete")(80, DEVICE)
    assert after > before + 0.1


def test_the_detector_finds_the_car():
    assert main_of("detect")(40, DEVICE) > 0.7


def test_the_autoencoder_rebuilds_unseen_shapes():
    assert main_of("autoencoder")(80, DEVICE) > 0.6  # all children of the code's sites give 0.25


def test_the_transformer_labels_unseen_streets():
    assert main_of("transformer")(25, DEVICE) > 0.75
