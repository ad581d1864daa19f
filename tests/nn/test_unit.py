"""ConvNormAct and BatchNorm, against torch's own layers one after another."""

import copy

import pytest
import torch

import sparseconv as sc
from sparseconv.functional.normalisation import batch_norm
from sparseconv.models._blocks import ResidualBlock

from support import assert_near, cloud, double, leaf, with_gradients


def randomised(norm):
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        if tensor is not None:
            torch.nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


def finish(values, residual, activation):
    values = values if residual is None else values + residual
    return values.relu() if activation else values


@pytest.mark.parametrize("channels", [5, 96, 160])
@pytest.mark.parametrize(("with_residual", "activation"), [(True, True), (False, False)])
def test_eval_in_one_kernel(conv_device, precision, channels, with_residual, activation):
    precision.require(conv_device)
    unit = sc.nn.ConvNormAct(8, channels, 3, activation=activation)
    randomised(unit.norm)
    unit.to(conv_device, precision.dtype).eval()
    x = cloud(300, 8, conv_device, precision.dtype)
    added = torch.randn(channels, 300).to(x.features).T
    with torch.no_grad():
        got = unit(x, residual=x.with_features(added) if with_residual else None).features
        with sc.options(backend="portable"):
            unit.double()
            want = unit.norm.bn(unit.conv(x.to(torch.float64)).features)
    assert_near(
        got, finish(want, added if with_residual else None, activation), precision.tolerance
    )


@pytest.mark.parametrize(("rows", "channels"), [(2, 8), (300, 5), (5000, 96), (40, 2056)])
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("activation", [False, True])
def test_training_norm(device, precision, rows, channels, with_residual, activation):
    precision.require(device)
    wide_type = torch.float64 if precision.dtype is torch.float64 else torch.float32
    bn = randomised(torch.nn.BatchNorm1d(channels, eps=0.1)).to(device, wide_type)
    reference = copy.deepcopy(bn).cpu().double()
    x, added = (torch.randn(rows, channels).to(device, precision.dtype) for _ in range(2))
    x, added = (x + 3).requires_grad_(), added.requires_grad_() if with_residual else None
    wide_x, wide_added = double(x), double(added)

    got = batch_norm(x, bn, added, activation)
    want = finish(reference(wide_x), wide_added, False)
    want = want * (got.cpu() > 0) if activation else want  # rounding decides what is near zero
    results = (
        with_gradients(got, [x, bn.weight, bn.bias, *[added] * with_residual]),
        with_gradients(want, [wide_x, *reference.parameters(), *[wide_added] * with_residual]),
    )
    for pair in zip(*results, strict=True):
        assert_near(*pair, 3 * precision.tolerance)
    for pair in zip(bn.buffers(), reference.buffers(), strict=True):
        assert_near(*pair, 1e-5)


@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
def test_batch_norm_options(device, options):
    layer, reference = sc.nn.BatchNorm(8, **options), torch.nn.BatchNorm1d(8, **options)
    layer.to(device)
    for training in (True, True, False):
        x = cloud(50, 8, device)
        got, want = layer.train(training)(x), reference.train(training)(x.features.cpu())
        assert_near(got.features, want, 1e-5)


def test_a_large_mean_does_not_swamp_the_variance(device):
    x = cloud(900, 8, device)
    shifted = x.features + 1000
    want = torch.nn.functional.batch_norm(shifted.double(), None, None, training=True)
    assert_near(sc.nn.BatchNorm(8).to(device)(x.with_features(shifted)).features, want, 1e-3)


@pytest.mark.parametrize("rows", [0, 1])
def test_too_few_rows_leave_the_running_statistics_alone(device, rows):
    layer = randomised(sc.nn.BatchNorm(3)).to(device)
    before = copy.deepcopy(layer.state_dict())
    assert torch.equal(layer(cloud(rows, 3, device)).features, layer.bias.expand(rows, 3))
    torch.testing.assert_close(layer.state_dict(), before)


@pytest.mark.parametrize("with_residual", [False, True])
def test_second_derivatives_of_the_fused_unit(device, with_residual):
    def penalty(unit, x):
        x = leaf(x)
        y = unit(unit(x), residual=x if with_residual else None).features  # weights used twice
        (slope,) = torch.autograd.grad(y.square().sum(), x.features, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x.features, *unit.parameters()])

    unit, x = sc.nn.ConvNormAct(8, 8, 3).to(device), cloud(100, 8, device)
    got = penalty(unit, x)
    with sc.options(backend="portable"):
        want = penalty(unit.double(), x.to(torch.float64))
    for pair in zip(got, want, strict=True):
        assert_near(*pair, 1e-4)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("frozen", ["", "first.conv", "last.norm", "input"])
@pytest.mark.parametrize(("bottleneck", "stride"), [(False, 1), (True, 2)])
def test_a_block_s_units_train_as_one(device, bottleneck, stride, frozen, order):
    def results(block, x):
        x = x if frozen == "input" else leaf(x)
        wanted = [each for each in (x.features, *block.parameters()) if each.requires_grad]
        y = loss = block(x).features
        for _ in range(order):
            slopes = torch.autograd.grad(loss.sin().sum(), wanted, create_graph=order > 1)
            loss = torch.cat([slope.flatten() for slope in slopes]) / 100
        return y, *slopes, *block.buffers()

    block, x = ResidualBlock(8, 8, bottleneck, stride).to(device), cloud(200, 8, device)
    if "." in frozen:
        block.get_submodule(frozen).requires_grad_(False)
    reference = copy.deepcopy(block).double()
    got = results(block, x)
    with sc.options(backend="portable"):
        want = results(reference, x.to(torch.float64))
    for pair in zip(got, want, strict=True):
        assert_near(*pair, 1e-3)


def test_a_block_keeps_no_result_between_its_units():
    block, x, saved = ResidualBlock(8, 8, False), leaf(cloud(200, 8)), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(t) or t, lambda t: t):
        block(x)
    assert len({t.data_ptr() for t in saved if t.shape == (200, 8)}) == 4  # x, two sums, the result


@pytest.mark.parametrize("part", ["conv", "norm", "norm.bn"])
@pytest.mark.parametrize("training", [False, True])
def test_hooks_on_the_parts_still_run(device, part, training):
    unit, x, calls = sc.nn.ConvNormAct(3, 4, 3).to(device).train(training), cloud(30, 3, device), []
    with torch.no_grad():
        want = unit(x).features
        unit.get_submodule(part).register_forward_hook(lambda *_: calls.append(part))
        assert_near(unit(x).features, want, 1e-5)
    assert calls == [part]


@pytest.mark.parametrize("part", ["conv", "norm", "norm.bn"])
def test_a_forward_that_is_set_on_a_part_runs(device, part):
    unit, x, calls = sc.nn.ConvNormAct(3, 4, 3).to(device), cloud(30, 3, device), []
    module, want = unit.get_submodule(part), unit(x).features
    module.forward = lambda *args: calls.append(part) or type(module).forward(module, *args)
    assert_near(unit(x).features, want, 1e-5)
    assert calls == [part]


def test_a_backward_pre_hook_on_the_norm_runs(device):
    unit = sc.nn.ConvNormAct(3, 4, 3).to(device)
    unit.norm.bn.register_full_backward_pre_hook(lambda _, grads: (0 * grads[0],))
    unit(cloud(30, 3, device)).features.square().sum().backward()
    assert not unit.conv.weight.grad.any()


def test_a_wrong_residual_is_named():
    unit, x = sc.nn.ConvNormAct(3, 4, 3), cloud(30, 3)
    with pytest.raises(ValueError, match="4 channels, the residual 3"):
        unit(x, residual=x)
    with pytest.raises(ValueError, match="same sites"):
        unit(x, residual=cloud(30, 4))
    with pytest.raises(TypeError, match=r"float32, the residual torch\.float64"):
        unit(x, residual=x.with_features(torch.zeros(30, 4).double()))
