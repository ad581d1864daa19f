"""Models of every front end that can be saved, and clouds unlike their examples."""

import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import safetensors.torch
import torch
from torch import nn

import sparseconv as sc
import sparseconv.minkowski as ME
import sparseconv.spconv.pytorch as spconv
from sparseconv.tensor.sparse_tensor import HasFeatures

import networks
import support

DATA = Path(__file__).with_name("data")
SHAPE = [24, 24, 24]
CHANNELS = 4
EXTREMES = [
    [0, 2**31 - 1, 0, 0],
    [0, -(2**31), 0, 0],
    [0, 2**31 - 2, 1, 0],
    [1, 5, -(2**31), 2**31 - 1],
]


def clouds(inside=False):
    """By name. Those ``inside`` have a place in a dense tensor of `SHAPE`."""
    found = {
        "empty": support.random_coords(0),
        "one voxel": torch.tensor([[0, 3, 5, 7]]).int(),
        "ten times": support.random_coords(1500, 20, batch_size=3),
        "a sample missing": support.random_coords(90, 7) * torch.tensor([2, 1, 1, 1]).int(),
    }
    if not inside:
        found["negative"] = support.random_coords(200, 9, low=-6)
    return {name: tensor_at(coords) for name, coords in found.items()}


def tensor_at(coords):
    return sc.SparseTensor(torch.randn(len(coords), CHANNELS), coords)


def example():
    return tensor_at(support.random_coords(150))


def as_spconv(x, shape=SHAPE):
    return spconv.SparseConvTensor(x.features, x.coords.clone(), shape, max(x.batch_size, 1))


def as_bounded(x):
    return sc.SparseTensor(x.features, x.coords, shape=SHAPE)


class Lambda(nn.Module):
    """``function(x, *layers)``."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Backbone(nn.Module):
    """A detector's, which makes its own sparse tensor and folds the height into the channels."""

    def __init__(self):
        super().__init__()
        unit = networks.spconv_unit
        self.stem = unit(spconv.SubMConv3d(CHANNELS, 8, 3, indice_key="stem"))
        self.body = spconv.SparseSequential(
            unit(spconv.SparseConv3d(8, 8, 3, 2, 1)),
            networks.SpconvBlock(8, "block"),
            spconv.SparseMaxPool3d(3, 1, 1),
            unit(spconv.SparseConv3d(8, 6, (3, 1, 1), (2, 1, 1))),
        )

    def forward(self, batch):
        indices = batch["voxel_coords"].int()
        x = spconv.SparseConvTensor(batch["voxel_features"], indices, SHAPE, batch["batch_size"])
        fine = self.stem(x)
        dense = self.body(fine).dense()
        samples, channels, depth, height, width = dense.shape
        bird = dense.view(samples, channels * depth, height, width)
        batch.update(bird=bird, levels={"fine": fine}, stride=2)
        return batch


def as_batch(x):
    return {
        "voxel_features": x.features,
        "voxel_coords": x.coords,
        "batch_size": max(x.batch_size, 1),
    }


def grouped():
    layers = sc.nn
    return layers.Sequential(
        layers.Conv3d(CHANNELS, 12, 3, groups=2),
        layers.GELU(),
        layers.ConvNormAct(12, 12, 3, groups=12),
        layers.Conv3d(12, 24, layers.Kernel.cross(3), groups=12),
        layers.BatchNorm(24, track_running_stats=False),
        layers.Conv3d(24, 6, 3, 2, groups=6, expand=True),
        layers.ELU(),
        layers.ConvTranspose3d(6, 5, 2, 2, expand=True),
        layers.MaxPool3d(3, 2),
    )


def minkowski_classifier():
    return nn.Sequential(
        ME.MinkowskiConvolution(CHANNELS, 8, 3, dimension=3),
        ME.MinkowskiLeakyReLU(),
        ME.MinkowskiMaxPooling(2, 2, dimension=3),
        ME.MinkowskiGlobalAvgPooling(),
        ME.MinkowskiLinear(8, 3),
    )


def spconv_classifier():
    return spconv.SparseSequential(
        networks.spconv_unit(spconv.SparseConv3d(CHANNELS, 8, 3, 2)),
        spconv.SparseAvgPool3d(2),
        spconv.SparseGlobalMaxPool(),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(8, 3),
    )


def native_detector():
    body = sc.nn.Sequential(
        sc.nn.ConvNormAct(CHANNELS, 8, 3), sc.nn.ConvNormAct(8, 5, 3, 2, padding=1, expand=True)
    )
    return Lambda(lambda x, body: body(x).dense(), body)


def minkowski_detector():
    def dense(x, conv):
        corner = torch.tensor([-8, -8, -8]).int()
        return conv(x).dense(torch.Size([4, 3, 16, 16, 16]), corner)[0]

    return Lambda(dense, ME.MinkowskiConvolution(CHANNELS, 3, 3, 2, dimension=3))


class Case(NamedTuple):
    build: Any
    given: Any = lambda x: x
    inside: bool = False
    least_samples: int = 0  # of an empty cloud

    def model(self):
        return networks.randomised(self.build())


CASES = {
    "U-Net": Case(lambda: sc.models.MinkUNet(CHANNELS, 5, networks.small_variant(True))),
    "classifier": Case(lambda: sc.models.ResNet(CHANNELS, 5, (1, 1), (8, 16))),
    "every layer": Case(lambda: support.EveryLayer(CHANNELS)),
    "grouped": Case(grouped),
    "subdividing": Case(
        lambda: sc.nn.Sequential(
            sc.nn.Conv3d(CHANNELS, 4, 2, 2), sc.nn.Subdivide(2), sc.nn.Conv3d(4, 3, 3)
        )
    ),
    "detector": Case(native_detector, as_bounded, inside=True),
    "minkowski U-Net": Case(
        lambda: networks.MinkUNet(CHANNELS, 5, networks.small_variant()), networks.minkowski
    ),
    "minkowski classifier": Case(minkowski_classifier, networks.minkowski),
    "minkowski detector": Case(minkowski_detector, networks.minkowski),
    "spconv U-Net": Case(lambda: networks.SpconvUNet(CHANNELS, 5), as_spconv),
    "spconv classifier": Case(spconv_classifier, as_spconv, least_samples=1),
    "spconv detector": Case(Backbone, as_batch, least_samples=1),
}


def outputs_of(result, name=""):
    """By the suffix of its name in a file: each output's features, and its coords if it has any."""
    if isinstance(result, torch.Tensor):
        return {name: (result, None)}
    if isinstance(result, HasFeatures):
        names = "indices", "C", "coords"
        coords = next(getattr(result, each) for each in names if hasattr(result, each))
        return {name: (result.features, coords)}
    found = {}
    if isinstance(result, dict | list | tuple):
        for key, each in result.items() if isinstance(result, dict) else enumerate(result):
            if not str(key).startswith("voxel_"):
                found |= outputs_of(each, f"{name}.{key}")
    return found if name else dict(zip(["", *[*found][1:]], found.values(), strict=True))


def assert_near(got, want, tolerance=1e-4):
    assert got.keys() == want.keys()
    for name, (features, coords) in want.items():
        found = got[name][0].cpu()
        torch.testing.assert_close(found, features.cpu(), rtol=tolerance, atol=tolerance)
        assert coords is None or torch.equal(got[name][1].cpu(), coords.cpu())


def assert_same(got, want):
    assert_near(got, want, 0)


def runner():
    """It is in the prefix where libsparseconv is installed."""
    if not (path := os.environ.get("SPARSECONV_RUN")):
        pytest.skip("needs libsparseconv: set SPARSECONV_RUN to the path of sparseconv-run")
    return Path(path).resolve()


def run(*words):
    command = [runner(), *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)


def write_cloud(path, x, **more):
    tensors = {"coords": x.coords, "features": x.features, **more}
    safetensors.torch.save_file({k: v.cpu().contiguous() for k, v in tensors.items()}, path)
    return path


def through_runner(program, x, *options, **more):
    source, target = program.with_name("in.safetensors"), program.with_name("out.safetensors")
    done = run(program, write_cloud(source, x, **more), target, *options)
    assert done.returncode == 0, done.stderr
    tensors = safetensors.torch.load(target.read_bytes())
    suffixes = [name.removeprefix("coords") for name in tensors if name.startswith("coords")]
    return {each: (tensors[f"features{each}"], tensors[f"coords{each}"]) for each in suffixes}
