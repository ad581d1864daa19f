"""PyTorch's own tools, on sparse tensors and models."""

import copy
import gc
import random

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.optim import swa_utils
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import sparseconv as sc
import sparseconv.minkowski as ME
import sparseconv.spconv.pytorch as spconv

from networks import spconv_tensor
from random_networks import FRONT_ENDS
from support import EveryLayer, assert_near, cloud, leaf

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def small(device="cpu"):
    return sc.models.MinkUNet(3, 2, sc.models.Variant((8, 8), (1, 1), 8, 3)).to(device)


def test_a_tensor_is_a_pytree_with_its_parent_grids():
    x = cloud(50, 3)
    y = sc.nn.AvgPool3d(2)(x)
    copied = _pytree.tree_map(torch.clone, {"y": y})["y"]
    assert len(_pytree.tree_leaves(y)) == 3
    assert torch.equal(copied.features, y.features)
    assert torch.equal(sc.nn.ConvTranspose3d(3, 1, 2, 2)(copied).coords, x.coords)


class Subclass(spconv.SparseConvTensor):
    pass


DROP_INS = {
    "minkowski": lambda x: ME.SparseTensor(x.features.repeat(2, 1), x.coords.repeat(2, 1)),
    "field": lambda x: ME.TensorField(x.features, x.coords.float()),
    "spconv": spconv_tensor,
    "subclass": lambda x: Subclass(x.features, x.coords, [8] * 3, 2),
}
KEPT = {"minkowski": ["C", "inverse_mapping"], "field": ["C"]}


@pytest.mark.parametrize("kind", DROP_INS)
def test_a_drop_ins_tensor_is_a_pytree_of_its_features(kind):
    x = DROP_INS[kind](cloud(50, 3))
    x.note, features = "kept", x.features
    (found,) = _pytree.tree_leaves(x)
    assert found is features
    _pytree.tree_map(lambda _: None, x)  # as torch's own tools do, to visit the leaves
    y = _pytree.tree_map(torch.neg, x)
    assert (type(y), y.note) == (type(x), "kept")
    assert torch.equal(y.features, -features)
    assert x.features is features
    for name in KEPT.get(kind, ["indices"]):
        assert torch.equal(getattr(y, name), getattr(x, name))
    assert sc.collate([{"x": x}, {"x": y}])["x"][1] is y


@pytest.mark.parametrize("front_end", ["nn", "minkowski", "spconv"])
def test_a_checkpoint_repeats_its_dropout(device, front_end):
    front, x = FRONT_ENDS[front_end], leaf(cloud(100, 4, device))

    def drop(y):
        return front.replace(y, torch.nn.functional.dropout(y.features))

    out = checkpoint(drop, front.given(x), use_reentrant=False).features
    (grad,) = torch.autograd.grad(out.sum(), x.features)
    assert torch.equal(grad != 0, out != 0)


def test_detach_and_cpu(device):
    x = leaf(cloud(50, 3, device))
    assert x.detach().grid is x.grid
    assert not x.detach().features.requires_grad
    assert x.cpu().coords.is_cpu
    assert torch.equal(x.cpu().features, x.features.cpu())


@needs_gpu
def test_a_loader_pins_tensors_for_the_gpu():
    samples = [(cloud(30, 3, batch_size=1), torch.arange(30)) for _ in range(2)]
    ((x, _),) = DataLoader(samples, 2, collate_fn=sc.collate, pin_memory=True)
    assert x.features.is_pinned()
    assert x.coords.is_pinned()
    net = small("cuda").eval()
    assert torch.equal(net(x.to("cuda", non_blocking=True)).features, net(x.cuda()).features)


@pytest.mark.parametrize("reentrant", [False, True])
def test_both_kinds_of_checkpointing(device, reentrant):
    net, x = small(device), leaf(cloud(100, 3, device))
    inputs = [x.features, *net.parameters()]
    want = torch.autograd.grad(net(x).features.sin().sum(), inputs)
    out = checkpoint(
        lambda f: net(x.with_features(f)).features, x.features, use_reentrant=reentrant
    )
    out.sin().sum().backward()
    assert all(torch.equal(each.grad, grad) for each, grad in zip(inputs, want, strict=True))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("front_end", ["nn", "minkowski"])
@pytest.mark.parametrize("crossing", ["in and out", "in", "out"])
def test_a_tensor_cannot_cross_the_edge_of_a_reentrant_checkpoint(front_end, crossing):
    front, x = FRONT_ENDS[front_end], cloud(50, 4)
    first, second, third = (front.conv(random.Random(0), 4, 4, 3) for _ in range(3))
    x = first(front.given(x))

    def through():
        if crossing == "out":
            return checkpoint(lambda f: second(front.replace(x, f)), x.features, use_reentrant=True)
        if crossing == "in":
            return checkpoint(lambda x: second(x).features, x, use_reentrant=True)
        return checkpoint(second, x, use_reentrant=True)

    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        third(through())


def test_weight_averaging_and_its_batch_norm_update(device):
    first, second, x = small(device), small(device), cloud(100, 3, device)
    averaged, by_hand = swa_utils.AveragedModel(first), copy.deepcopy(first)
    for net in (first, second):
        averaged.update_parameters(net)
    swa_utils.update_bn([x], averaged)
    with torch.no_grad():
        for mean, other in zip(by_hand.parameters(), second.parameters(), strict=True):
            mean.lerp_(other, 0.5)
        want = by_hand(x).features
        assert_near(averaged(x).features, want, 1e-4)
        # The running variance is the unbiased one, so eval mode is only close.
        assert_near(averaged.eval()(x).features, want, 0.1)


@pytest.mark.parametrize("grad", [False, True])
def test_forward_mode_derivatives_are_refused_and_not_dropped(device, grad):
    x = cloud(50, 3, device)
    for layer in (sc.nn.AvgPool3d(2), sc.nn.MaxPool3d(2), sc.nn.Conv3d(3, 3, 3).to(device)):
        layer(x)
        with torch.set_grad_enabled(grad), forward_ad.dual_level():
            dual = x.with_features(forward_ad.make_dual(x.features, x.features + 1))
            with pytest.raises(NotImplementedError, match="no forward-mode"):
                layer(dual)


@pytest.mark.needs("torch.func")
def test_function_transforms(device):
    net, x = EveryLayer().to(device, torch.float64).eval(), cloud(60, 5, device, torch.float64)
    weights = dict(net.named_parameters())

    def loss(weights, features):
        outputs = torch.func.functional_call(net, weights, x.with_features(features))
        return sum(out.sin().sum() for out in outputs)

    stack = torch.randn(3, *x.features.shape, dtype=x.dtype, device=device)
    got = torch.vmap(torch.func.grad(loss), (None, 0))(weights, stack)
    for index, features in enumerate(stack):
        want = torch.autograd.grad(loss(weights, features), [*weights.values()])
        torch.testing.assert_close([each[index] for each in got.values()], list(want))

    def summary(features):
        return net(x.with_features(features))[1]

    want = torch.autograd.functional.jacobian(summary, x.features)
    torch.testing.assert_close(torch.func.jacrev(summary)(x.features), want)


def test_fake_tensors_are_refused_and_leave_no_trace(device):
    layer, x = sc.nn.Conv3d(3, 3, (1, 7, 2)).to(device), cloud(50, 3, device)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(RuntimeError, match="no values"):
        layer(x)
    with sc.options(backend="portable"):
        want = layer(sc.SparseTensor(x.features, x.coords)).features
    assert_near(layer(x).features, want, 1e-5)


def test_a_weight_whose_storage_was_freed_is_refused():
    layer, x = sc.nn.Conv3d(8, 8, 3), cloud(50, 8)
    layer.weight.untyped_storage().resize_(0)
    with sc.options(backend="cpu"), pytest.raises(RuntimeError, match="storage was freed"):
        layer(x)


def test_the_flop_counter_counts_both_passes(device):
    layer, x = sc.nn.Conv3d(8, 16, 3, groups=2).to(device), leaf(cloud(100, 8, device))
    pairs = sc.nn.SumPool3d(3, 1)(
        x.with_features(torch.ones_like(x.features[:, :1]))
    ).features.sum()
    for run in (layer, sc.optimize_for_training(layer)):
        with FlopCounterMode(display=False) as counter:
            out = run(x).features
            forward = counter.get_total_flops()
            out.sum().backward()
        assert pairs <= forward / (2 * 4 * 16) <= 27 * len(x)
        assert counter.get_total_flops() == 3 * forward


@pytest.mark.parametrize("training", [False, True])
def test_the_profiler_names_convolutions(device, training):
    net, x = small(device).train(training), cloud(100, 3, device)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities) as profile, torch.set_grad_enabled(training):
        net(x)
    layers = sum(isinstance(each, sc.nn.Conv | sc.nn.ConvTranspose) for each in net.modules())
    assert sum(event.name == "sparseconv::convolve" for event in profile.events()) == layers


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("accelerator", "mode"),
    [("cpu", "bf16-mixed"), pytest.param("cuda", "16-mixed", marks=needs_gpu)],
)
def test_lightning_in_mixed_precision(accelerator, mode):
    lightning, losses = pytest.importorskip("pytorch_lightning"), []

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = small()

        def training_step(self, x):
            logits = self.net(x).features
            assert logits.itemsize == 2
            losses.append(torch.nn.functional.cross_entropy(logits, (x.features[:, 0] > 0).long()))
            return losses[-1]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.03)

    loader = DataLoader([cloud(100, 3) for _ in range(40)], 2, collate_fn=sc.collate)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator=accelerator, devices=1, precision=mode, max_epochs=3, **quiet
    )
    trainer.fit(Task(), loader)
    assert losses[-1] < losses[0] / 2


def test_reprs_give_shapes_and_geometry():
    assert repr(cloud(5, 3)) == (
        "SparseTensor(features=[5, 3], stride=(1, 1, 1), batch_size=2, "
        "dtype=torch.float32, device=cpu)"
    )
    assert repr(sc.nn.Conv2d(3, 4, 3, 2, bias=False)) == (
        "Conv2d(3, 4, kernel_size=(3, 3), stride=(2, 2), bias=False)"
    )


@needs_gpu
def test_the_step_after_running_out_of_memory_works():
    net, x = small("cuda"), cloud(100, 3, "cuda")
    large = cloud(400_000, 3, "cuda", extent=100)
    want = net(x).features
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**26) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            net(large).features.sum().backward()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.equal(net(x).features, want)
    got = net(large).features
    assert torch.equal(got, net(sc.SparseTensor(large.features, large.coords)).features)
