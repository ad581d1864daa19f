"""What stands in for the parts that an older torch lacks. Those run on any version."""

import weakref

import pytest
import torch
import torch._dynamo

import sparseconv as sc
import sparseconv.minkowski as ME
import sparseconv.spconv.pytorch as spconv
from sparseconv.backends import torch_internals, torch_older

from support import cloud


class Given(torch.nn.Module):
    """A model that takes plain tensors, and starts in one of the ways to make a sparse one."""

    def __init__(self, start):
        super().__init__()
        self.start, self.layer = start, sc.nn.Conv3d(3, 4, 3)
        self.theirs = ME.MinkowskiConvolution(3, 4, 3, dimension=3)

    def forward(self, features, coords):
        if self.start == "minkowski":
            return self.theirs(ME.SparseTensor(features, coords)).F
        if self.start == "spconv":
            return spconv.SparseConvTensor(features, coords, [8] * 3, 2).dense()
        if self.start == "points":
            return self.layer(sc.voxelize(features, features, 0.1).tensor).features
        return self.layer(sc.SparseTensor(features, coords)).features


TOOLS = {
    "compile": ("torch.compile", lambda net, args: torch.compile(net, backend="eager")(*args)),
    "strict": ("torch.export", lambda net, args: torch.export.export(net, args, strict=True)),
    "lenient": ("torch.export", lambda net, args: torch.export.export(net, args, strict=False)),
    "func": ("torch.func", lambda net, args: torch.func.vjp(lambda _: net(*args), torch.ones(1))),
}


@pytest.mark.parametrize("start", ["sparse", "coords", "points", "minkowski", "spconv"])
@pytest.mark.parametrize("way", TOOLS)
def test_a_tool_that_is_too_old_says_which_version_it_takes(way, start):
    (tool, trace), x = TOOLS[way], cloud(30, 3)
    if tool not in torch_older.LACKING:
        pytest.skip(f"this torch has {tool}")
    if way in ("compile", "strict") and not torch._dynamo.is_dynamo_supported():
        pytest.skip("this torch has no compiler for this Python")
    torch.compiler.reset()
    net, args = Given(start), (x.features, x.coords)
    if start == "sparse":
        net, args = sc.models.MinkUNet(3, 2, "MinkUNetTiny"), (x,)
    version = torch_older.FIRST_VERSIONS[tool]
    with pytest.raises(RuntimeError, match=f"{tool} on sparse tensors needs torch {version} "):
        trace(net, args)
    assert len(net(*args))


def test_hooks_on_saved_tensors_are_seen_and_left_as_they_were():
    packed, x = [], torch.ones(3, requires_grad=True)
    assert torch_older.saved_tensor_hooks(True) is None
    with torch.autograd.graph.disable_saved_tensors_hooks("not here"):
        assert torch_older.saved_tensor_hooks(True) is None
        with pytest.raises(RuntimeError, match="not here"), torch.autograd.graph.save_on_cpu():
            pass
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        assert torch_older.saved_tensor_hooks(True) is not None
        with torch_older.dispatching_as(torch_internals.dispatch_keys()):
            kept, changed = x.exp(), x.exp()
        assert not packed
        x.exp()
        assert len(packed) == 1
    assert torch.equal(torch.autograd.grad(kept.sum(), x)[0], kept)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        changed.add_(1).sum().backward()


@pytest.mark.parametrize("module", [torch_older, torch_internals], ids=["older", "chosen"])
def test_a_node_lets_go_of_what_it_holds_with_its_graph(module):
    class Holding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, held):
            ctx.held = held
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            module.forget_unless_retained(ctx, "held")
            return grad, None

    held = torch.nn.Identity()
    y, held = Holding.apply(torch.ones((), requires_grad=True), held), weakref.ref(held)
    y.backward(retain_graph=True)
    assert held() is not None
    y.backward()
    assert held() is None


def test_each_tensor_moves_by_its_own_share():
    starts, ends, shares = torch.randn(4, 3), torch.randn(4, 3), [0.1, 0.5, 0.1, 1.0]
    want = starts + torch.tensor(shares)[:, None] * (ends - starts)
    torch_older.lerp_each(list(starts), list(ends), shares)
    torch.testing.assert_close(starts, want)


def test_a_backward_pass_has_the_options_of_its_caller(device):
    seen, x = [], torch.ones(1, device=device, requires_grad=True)
    y = x.exp()
    y.register_hook(lambda grad: seen.append(sc.backends.select(grad).name))
    with sc.options(backend="portable"):
        y.backward()
    assert seen == ["portable"]
