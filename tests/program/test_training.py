"""`optimize_for_training` in the loops that people write. The reference is the plain model."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.optim import swa_utils
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparseconv as sc

from networks import MinkUNet, minkowski, small_variant
from support import cloud, leaf, steps_of, times_planned


class Block(nn.Module):
    """Stock layers, with ``between`` applied to the features in the middle."""

    def __init__(self, between=None):
        super().__init__()
        self.first, self.second = (
            sc.nn.Sequential(sc.nn.Conv3d(a, 8, 3, bias=False), nn.BatchNorm1d(8), smooth())
            for a, smooth in ((3, nn.SiLU), (8, nn.Tanh))  # so that rounding flips no branch
        )
        self.down = sc.nn.ConvNormAct(8, 16, 2, 2, activation=False)
        self.up, self.head = sc.nn.ConvTranspose3d(16, 8, 2, 2), sc.nn.Linear(16, 2)
        self.between = between

    def forward(self, x):
        x = self.first(x)
        if self.between is not None:
            x = self.between(self, x)
        x = self.second(x) + x
        return self.head(sc.cat([self.up(self.down(x)), x]))


def twins(device, between=None):
    """An optimised model, the model in it, and a plain copy."""
    net = Block(between).to(device)
    return sc.optimize_for_training(net), net, copy.deepcopy(net)


def loss_of(run, x):
    return run(x).features.float().sin().mean()


def assert_same_state(net, plain, tolerance=1e-4):
    close = {"atol": tolerance, "rtol": 10 * tolerance}
    assert_close(net.state_dict(), plain.state_dict(), **close)
    grads = ({name: p.grad for name, p in each.named_parameters()} for each in (net, plain))
    assert_close(*grads, **close)


def test_an_optimiser_a_scheduler_and_an_average_go_on_working(device):
    (fast, net, plain), clouds = twins(device), [cloud(n, 3, device) for n in (200, 90, 300, 91)]
    averages = []
    for run, owner in ((fast, net), (plain, plain)):
        optimiser = torch.optim.SGD(owner.parameters(), 0.3, 0.9)
        schedule = torch.optim.lr_scheduler.StepLR(optimiser, 2)
        average = swa_utils.AveragedModel(run, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
        for x in clouds:
            optimiser.zero_grad()
            loss_of(run, x).backward()
            nn.utils.clip_grad_norm_(run.parameters(), 0.5)
            optimiser.step(), schedule.step(), average.update_parameters(run)
        averages.append(average.eval()(clouds[0]).features)
    assert_same_state(net, plain)
    assert_close(*averages, atol=1e-4, rtol=1e-3)


def test_stock_layers_are_fused_into_one_program(device):
    net = MinkUNet(3, 2, small_variant()).to(device)
    fast = sc.optimize_for_training(net)
    loss_of(fast, minkowski(cloud(400, 3, device, extent=32))).backward()
    (steps,) = steps_of(fast)
    assert set(steps) == {"convolve", "norm", "cat"}


def test_gradients_accumulate(device):
    (fast, net, plain), clouds = twins(device), [cloud(n, 3, device) for n in (200, 150, 210)]
    for run in (fast, plain):
        for x in clouds:
            loss_of(run, x).backward()
    assert_same_state(net, plain)


@pytest.mark.parametrize("together", [False, True])
def test_several_forward_passes_before_the_backward_pass(device, together):
    (fast, net, plain), clouds = twins(device), [cloud(n, 3, device) for n in (200, 150, 200)]
    for run in (fast, plain):
        for _ in range(2):
            losses = [loss_of(run, x) for x in clouds]
            with torch.no_grad():
                run(clouds[1])
            for loss in [sum(losses)] if together else losses:
                loss.backward()
    assert_same_state(net, plain)


def test_parameters_are_frozen_and_thawed_between_steps(device):
    (fast, net, plain), x = twins(device), cloud(200, 3, device)
    for frozen in ("first", "head", "down", None):
        for run, owner in ((fast, net), (plain, plain)):
            run.zero_grad(), run.requires_grad_(True), run.train()
            if frozen:
                getattr(owner, frozen).requires_grad_(False).eval()
            loss_of(run, x).backward()
        assert_same_state(net, plain)


def test_a_scaler_skips_the_steps_that_overflow(device):
    (fast, net, plain), x, scales = twins(device), cloud(300, 3, device), []
    for run in (fast, plain):
        optimiser = torch.optim.SGD(run.parameters(), 0.1)
        scaler = torch.amp.GradScaler(device, 2.0**40, backoff_factor=2.0**-15)
        for _ in range(4):
            optimiser.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = loss_of(run, x)
            scaler.scale(loss).backward()
            scaler.step(optimiser), scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [2**10, 2**10]
    assert_same_state(net, plain, 5e-3)


def test_a_graph_can_be_retained_and_is_otherwise_freed(device):
    (fast, net, _), x = twins(device), leaf(cloud(200, 3, device))
    loss, inputs = loss_of(fast, x), [x.features, *net.parameters()]
    first = torch.autograd.grad(loss, inputs, retain_graph=True)
    loss_of(fast, cloud(190, 3, device)).backward()
    assert all(map(torch.equal, torch.autograd.grad(loss, inputs), first))
    assert net.down.norm.num_batches_tracked == 2
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_second_derivatives_are_right_or_refused(device):
    (fast, net, plain), x = twins(device), leaf(cloud(200, 3, device))

    def penalise(run):
        (slope,) = torch.autograd.grad(loss_of(run, x), x.features, create_graph=True)
        slope.square().sum().backward()

    if sc.backends.select(x.features).name == "portable":
        penalise(fast), penalise(plain)
        assert_same_state(net, plain)
    else:
        with pytest.raises(RuntimeError, match="no second derivatives"):
            penalise(fast)


def test_a_step_between_the_two_passes_is_refused(device):
    fast, net, _ = twins(device)
    loss = loss_of(fast, cloud(200, 3, device))
    with torch.no_grad():
        net.up.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_hooks_of_modules_and_tensors(device):
    (fast, net, plain), x, logs = twins(device), cloud(200, 3, device), []
    for run, owner in ((fast, net), (plain, plain)):
        logs.append(log := {})

        def on_output(module, args, y, log=log):
            log["features"] = y.features
            y.features.register_hook(lambda grad: log.update(grad=grad) or 2 * grad)

        owner.second.register_forward_hook(on_output)
        owner.up.weight.register_hook(lambda grad, log=log: log.update(weight=grad.clone()))
        run.register_forward_hook(lambda module, args, y, log=log: log.update(out=y.features))
        loss_of(run, x).backward()
    assert len(logs[0]) == 4
    assert_close(*logs, atol=1e-4, rtol=1e-3)
    assert_same_state(net, plain)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features):
        return features.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Scaled(torch.autograd.Function):
    """In the newer form, with a default and with a sparse layer inside."""

    @staticmethod
    def forward(features, run, factor=3):
        return factor * features + run()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[2]

    @staticmethod
    def backward(ctx, grad):
        return ctx.factor * grad, None, None


def binds_a_function_early(net, x, reverse=Reversed.apply, scale=Scaled.apply):
    return x.with_features(scale(reverse(x.features), lambda: net.second(x).features))


def scales_a_weight(net, x):
    with torch.no_grad():
        net.second[0].weight.mul_(0.9)
    return x


def reads_running_statistics(net, x):
    return x.with_features(x.features - net.first[1].running_mean)


def has_a_part_without_gradients(net, x):
    with torch.no_grad():
        target = net.second(x)
    return x + target


def changes_the_options(net, x):
    with sc.options(backend="portable"):
        return net.second(x)


def branches_on_values(net, x):
    return net.second(x) if x.features.sum().item() > 0 and len(x) % 2 else x


BETWEEN = {
    "autograd function": lambda net, x: x.with_features(Reversed.apply(x.features)),
    "checkpoint": lambda net, x: checkpoint(net.second, x, use_reentrant=False),
    "re-entrant": lambda net, x: x.with_features(
        checkpoint(
            lambda f: net.second(sc.SparseTensor(f, x.grid)).features,
            x.features,
            use_reentrant=True,
        )
    ),
    "detach": lambda net, x: net.second(x.detach()) + x,
    "dropout": lambda net, x: x.with_features(nn.functional.dropout(x.features)),
    "prune": lambda net, x: sc.prune(x, x.coords[:, 1] % 3 > 0),
    "write": lambda net, x: (x.features[::2].mul_(2), x)[1],
    **{
        each.__name__: each
        for each in (
            binds_a_function_early,
            scales_a_weight,
            reads_running_statistics,
            has_a_part_without_gradients,
            changes_the_options,
            branches_on_values,
        )
    },
}


@pytest.mark.parametrize("between", BETWEEN)
def test_whatever_a_model_does_between_its_layers(device, between):
    fast, net, plain = twins(device, BETWEEN[between])
    for rows in (200, 151, 200):
        x = cloud(rows, 3, device)
        for run in (fast, plain):
            torch.manual_seed(rows)
            loss_of(run, x).backward()
        assert_same_state(net, plain)


def test_the_input_may_be_overwritten_once_the_call_returns(device):
    (fast, _, plain), x = twins(device), cloud(200, 3, device)
    for _ in range(2):
        own = x.with_features(x.features.clone())
        want, got = plain(x).features, fast(own).features
        own.features.zero_()
        assert_close(got, want, atol=1e-4, rtol=1e-3)


def test_it_behaves_as_a_module(device):
    (fast, net, plain), x = twins(device), cloud(200, 3, device)
    loss_of(fast, x).backward(), loss_of(plain, x).backward()
    assert list(fast.state_dict()) == list(net.state_dict())
    assert all(a is b for a, b in zip(fast.parameters(), net.parameters(), strict=True))
    assert repr(net) in repr(fast)
    assert not fast.eval().training
    assert not net.down.training
    assert net.train()
    assert fast.training

    torch.save(fast, stored := io.BytesIO())
    copies = copy.deepcopy(fast), torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    want = plain(x).features
    fast.load_state_dict((other := Block().to(device)).state_dict())
    for each in copies:
        assert_close(each(x).features, want, atol=1e-4, rtol=1e-3)
    assert_close(fast(x).features, other(x).features, atol=1e-4, rtol=1e-3)

    x = x.to(torch.float64)
    assert_close(fast.double()(x).features, other.double()(x).features)
    net.head.weight = nn.Parameter(other.head.weight.detach().mul_(2).clone())
    net.up.weight.data = other.up.weight.detach().neg_().clone()
    assert_close(fast(x).features, other(x).features)


def test_the_step_after_an_error_works(device):
    (fast, net, plain), x = twins(device), cloud(200, 3, device)
    for run in (fast, plain):
        with pytest.raises(ValueError, match="expected 3 input channels, got 4"):
            run(cloud(200, 4, device))
        loss_of(run, x).backward()
    assert_same_state(net, plain)


@pytest.mark.parametrize("rows", [0, 1, 2])
def test_tiny_clouds(device, rows):
    (fast, net, plain), x = twins(device), cloud(rows, 3, device)
    for run in (fast, plain):
        run(x).features.sum().backward()
    assert_same_state(net, plain, 1e-4 if rows < 2 else 0.1)


@pytest.mark.parametrize(("rows", "momentum"), [(0, 0.1), (50, 0.1), (50, None)])
def test_torchs_norm_called_twice_on_the_features(device, rows, momentum):
    def between(net, x):
        return x.with_features(net.norm(net.norm(x.features).sigmoid()))

    net = Block(between)
    net.norm = nn.BatchNorm1d(8, momentum=momentum)
    fast, plain = sc.optimize_for_training(net.to(device)), copy.deepcopy(net)
    for x in (cloud(rows, 3, device), cloud(60, 3, device)):
        for run in (fast, plain):
            run(x).features.sin().sum().backward()
    assert_same_state(net, plain, 1e-3)
    assert "_compiled_call_impl" not in vars(net.norm)


def test_bits_follow_no_capacity(device):
    (fast, net, _), x = twins(device), cloud(300, 3, device)
    roomy, inputs = sc.optimize_for_training(net, max_voxels=40_000), list(net.parameters())
    first, second = (torch.autograd.grad(loss_of(run, x), inputs) for run in (fast, roomy))
    assert all(map(torch.equal, first, second))


def test_steps_of_varying_size_keep_nothing(device):
    fast, _, _ = twins(device)
    gc.disable()
    try:
        for rows in range(100, 400, 20):
            x = cloud(rows, 3, device)
            y = fast(x)
            y.features.sum().backward()
            gone = [weakref.ref(each) for each in (x.features, y.features, x.grid._store)]
            del x, y
            assert not any(each() is not None for each in gone)
    finally:
        gc.enable()
    assert times_planned(fast) <= 1
    assert len(fast._runner._arenas._arenas) <= 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_steps_on_changing_streams():
    (fast, net, plain), x = twins("cuda"), cloud(300, 3, "cuda")
    for _ in range(3):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)
            loss_of(fast, x.with_features(x.features * 2)).backward()
        torch.cuda.current_stream().wait_stream(stream)
        loss_of(plain, x * 2).backward()
    assert_same_state(net, plain)
