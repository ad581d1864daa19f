"""What a layer accepts takes effect: settings, hooks, devices, and torch's layers among ours."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import sparseconv as sc
import sparseconv.minkowski as ME

from networks import minkowski
from support import cloud


@pytest.mark.parametrize(
    ("kind", "given"),
    [(sc.nn.BatchNorm, None), (sc.nn.SyncBatchNorm, None), (ME.MinkowskiBatchNorm, minkowski)],
)
def test_a_norm_s_settings_can_be_assigned(kind, given):
    layer, theirs, x = kind(4), nn.BatchNorm1d(4, eps=0.5, momentum=0.7), cloud(50, 4)
    layer.eps, layer.momentum = 0.5, 0.7
    assert_close(layer(given(x) if given else x).features, theirs(x.features))
    assert_close(layer.bn.running_var, theirs.running_var)


@pytest.mark.parametrize(
    ("name", "value"), [("dilation", 2), ("dilation", (1, 3, 2)), ("stride", 2)]
)
@pytest.mark.parametrize(
    ("make", "given"),
    [
        (lambda **settings: sc.nn.Conv3d(4, 4, 3, **settings), None),
        (lambda stride=1, **settings: sc.nn.MaxPool3d(3, stride, **settings), None),
        (lambda **settings: ME.MinkowskiConvolution(4, 4, 3, dimension=3, **settings), minkowski),
        (lambda **settings: ME.MinkowskiAvgPooling(3, dimension=3, **settings), minkowski),
    ],
    ids=["conv", "pool", "minkowski conv", "minkowski pool"],
)
def test_a_window_s_settings_can_be_assigned(make, given, name, value):
    layer, built, x = make(), make(**{name: value}), (given or (lambda x: x))(cloud(200, 4))
    built.load_state_dict(layer.state_dict())
    layer(x)
    if given is None:
        setattr(layer, name, value)
    else:  # where MinkowskiEngine keeps them
        setattr(
            layer.kernel_generator,
            f"kernel_{name}",
            getattr(built.kernel_generator, f"kernel_{name}"),
        )
    assert torch.equal(layer(x).features, built(x).features)


def test_a_size_that_the_weight_does_not_fit_is_refused():
    layer = sc.nn.Conv3d(4, 4, 3)
    layer.kernel_size = 2
    with pytest.raises(ValueError, match=r"weight must be \[8, 4, 4\], got \[27, 4, 4\]"):
        layer(cloud(20, 4))


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (sc.nn.Conv2d, (4, 4, 3)),
        (sc.nn.ConvTranspose3d, (4, 4, 2, 2)),
        (sc.nn.ConvNormAct, (4, 4, 3)),
        (sc.nn.BatchNorm, (4,)),
        (sc.nn.SyncBatchNorm, (4,)),
        (sc.nn.GroupNorm, (2, 4)),
        (sc.nn.InstanceNorm, (4,)),
        (sc.nn.LayerNorm, (4,)),
        (sc.nn.Linear, (4, 4)),
    ],
)
def test_layers_take_a_device_and_a_dtype(kind, sizes):
    layer = kind(*sizes, device="meta", dtype=torch.float64)
    floats = [each for each in layer.state_dict().values() if each.is_floating_point()]
    assert {(each.device.type, each.dtype) for each in floats} == {("meta", torch.float64)}


@pytest.mark.parametrize(
    ("norm", "groups"),
    [(nn.GroupNorm(3, 6), 3), (nn.InstanceNorm1d(6), 6), (nn.InstanceNorm3d(6, affine=True), 6)],
)
def test_torch_s_sample_norms_in_a_sequential(device, norm, groups):
    x, norm = cloud(90, 6, device, batch_size=3), norm.to(device)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    samples = x.features.split(x.batch_offsets.diff().tolist())
    want = [F.group_norm(f.T[None], groups, norm.weight, norm.bias)[0].T for f in samples]
    assert_close(sc.nn.Sequential(nn.Sequential(norm))(x).features, torch.cat(want))


@pytest.mark.parametrize("layer", [nn.Conv1d(6, 6, 1), nn.MaxPool1d(1), nn.Dropout1d()], ids=str)
def test_torch_s_spatial_layers_are_refused(layer):
    with pytest.raises(TypeError, match="is for dense tensors"):
        sc.nn.Sequential(layer)(cloud(6, 6))


def test_hooks_of_nested_containers_run_and_may_change_values():
    conv, x = sc.nn.Conv3d(4, 4, 3), cloud(50, 4)
    inner = nn.Sequential(conv, nn.ReLU())
    outer = nn.Sequential(inner)
    inner.register_forward_pre_hook(lambda module, args: -args[0])
    outer.register_forward_hook(lambda module, args, y: y * 2)
    assert_close(sc.nn.Sequential(outer)(x).features, 2 * conv(-x).features.relu())


@pytest.mark.parametrize(
    "make",
    [
        lambda: sc.nn.Conv3d(8, 8, 3),
        lambda: sc.nn.Conv3d(8, 8, 3, groups=8),
        lambda: sc.nn.ConvNormAct(8, 8, 2, 2),
        lambda: sc.nn.BatchNorm(8).eval(),
        lambda: sc.nn.MaxPool3d(2),
        lambda: sc.nn.GlobalAvgPool(),
    ],
)
def test_negated_views_are_read_as_their_values(device, make):
    layer, x = make().to(device), cloud(60, 8, device)
    features = x.features.requires_grad_()
    views, values = (
        layer(x.with_features(f(features))).features for f in (torch._neg_view, torch.neg)
    )
    assert_close(views, values)
    upstream = torch.randn_like(values)
    got = torch.autograd.grad(views, features, torch._neg_view(upstream))
    assert_close(got, torch.autograd.grad(values, features, -upstream))
