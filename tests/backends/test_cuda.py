"""The CUDA kernels at sizes that fill the card, against the portable back end in fp64."""

import pytest
import torch

import sparseconv as sc
from sparseconv import backends

from support import PRECISIONS, assert_near, cloud, cuda_target, leaf, tf32, with_gradients


@pytest.mark.parametrize(
    ("rows", "channels", "size", "stride"),
    [
        (150_000, (32, 32), 3, 1),
        (140_001, (4, 32), 5, 1),
        (60_000, (128, 96), 3, 1),
        (60_000, (64, 64), 3, 1),
        (50_000, (192, 128), 3, 1),
        (40_000, (384, 256), 3, 1),
        (2_000, (256, 512), 3, 1),
        (1_000, (264, 256), 4, 1),
        (150_000, (256, 128), 2, 2),
        (30_000, (40, 200), 1, 1),
    ],
)
def test_large_layers(gpu, precision, rows, channels, size, stride):
    layer = sc.nn.Conv3d(*channels, size, stride).to(gpu, precision.dtype)
    x = leaf(cloud(rows, channels[0], gpu, precision.dtype, extent=round((3 * rows) ** (1 / 3))))
    got = with_gradients(layer(x).features, [x.features, layer.weight])
    with sc.options(backend="portable"):
        x, layer = leaf(sc.SparseTensor(x.features.double(), x.coords)), layer.double()
        want = with_gradients(layer(x).features, [x.features, layer.weight])
    for pair in zip(got, want, strict=True):
        assert_near(*pair, precision.tolerance)


@tf32()
def test_tf32_is_rounded_not_cut(gpu):
    """Cutting would shrink every layer's output by a few parts in ten thousand."""
    layer, x = sc.nn.Conv3d(64, 64, 3, bias=False).cuda(), cloud(1000, 64, gpu)
    got, want = layer(x).features, layer.double()(x.to(torch.float64)).features
    assert 1e-5 < (got - want).norm() / want.norm() < PRECISIONS["tf32"].tolerance
    assert abs(got.norm() / want.norm() - 1) < 3e-5


def test_what_a_card_cannot_do_is_refused(gpu):
    layer, x = sc.nn.Conv3d(8, 8, 3).cuda(), cloud(10, 8, gpu)
    with sc.options(convolution="implicit_gemm"), pytest.raises(ValueError, match="float32"):
        layer(x)
    with cuda_target(75), pytest.raises(TypeError, match="bfloat16 needs an Ampere"):
        layer.bfloat16()(x.to(torch.bfloat16))
    assert "cuSPARSE 1" in backends.describe()["cuda:0 back end"]
