"""Every layer runs on a device that has no float64, such as Apple's.

A dispatch mode stands for that device. It keeps the values on the host, and refuses float64 and any
mixing with the host's tensors.
"""

import contextlib
import copy

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import sparseconv as sc
import sparseconv.minkowski as ME
import sparseconv.spconv.pytorch as spconv

from networks import AttentionLayers, MinkowskiLayers, MoreLayers, ResamplingLayers, SpconvLayers
from support import EveryLayer, cloud

DEVICE = torch.device("cpu", 1)  # autograd takes only kinds of device that torch was built for
aten = torch.ops.aten


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu = False

    def __new__(cls, inner):
        if inner.dtype in (torch.float64, torch.complex128):
            raise TypeError("this device has no float64")
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout
        )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Device().__torch_dispatch__(func, types, args, kwargs)

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype).to(DEVICE)

    def tolist(self):
        return self.inner.tolist()


class Device(TorchDispatchMode):
    def before_kernel(self):
        """With this, layers call the back end itself, and not operators that hide its work."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        is_remote = any(type(each) is Remote for each in tensors)
        may_mix = func is aten.copy_.default or (
            "index" in func.__name__ and type(args[0]) is Remote and "index_" not in func.__name__
        )
        if is_remote and not may_mix and any(type(t) is not Remote and t.ndim for t in tensors):
            raise RuntimeError(f"{func} has tensors on two devices")
        if kwargs.get("device") is not None:
            is_remote, kwargs["device"] = kwargs["device"] == DEVICE, torch.device("cpu")
        args, kwargs = tree_map_only(Remote, lambda each: each.inner, (args, kwargs))
        out = func(*args, **kwargs)
        if (
            func._schema.returns
            and (alias := func._schema.returns[0].alias_info)
            and alias.is_write
        ):
            return tensors[0]
        return tree_map_only(torch.Tensor, Remote, out) if is_remote else out


class Literals(TorchFunctionMode):
    """torch builds a tensor from a list out of a dispatch mode's sight."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        return func(*args, **kwargs)


@contextlib.contextmanager
def on_the_device():
    with sc.options(backend="portable"), Device(), Literals():
        yield


def results(run, *inputs):
    """The outputs, and the gradient of the first input."""
    first = inputs[0].detach().requires_grad_()
    outputs = run(first, *inputs[1:])
    loss = sum(out.sin().sum() for out in outputs if out.requires_grad)
    return [each.detach() for each in (*outputs, *torch.autograd.grad(loss, first))]


def check(run, *inputs, net=None):
    moved = copy.deepcopy(net)
    with sc.options(backend="portable"):
        want = results(lambda *args: run(net, *args), *inputs)
    with on_the_device():
        for module in moved.modules() if net else ():
            for table in (module._parameters, module._buffers):
                table.update({k: v.detach().to(DEVICE) for k, v in table.items() if v is not None})
        got = results(lambda *args: run(moved, *args), *(each.to(DEVICE) for each in inputs))
        assert all(type(each) is Remote for each in got)
        torch.testing.assert_close([each.inner for each in got], want, rtol=1e-3, atol=1e-4)


def test_the_device_refuses_what_apple_s_does():
    with on_the_device():
        x = torch.ones(2, device=DEVICE)
        for wide in (x.double, lambda: x.new_tensor([1], dtype=torch.float64)):
            with pytest.raises(TypeError, match="no float64"):
                wide()
        with pytest.raises(RuntimeError, match="two devices"):
            x + torch.ones(2)
        assert x.cpu().double().tolist() == [1, 1]


@pytest.mark.parametrize(
    "make",
    [
        *(EveryLayer, MoreLayers, AttentionLayers, ResamplingLayers, MinkowskiLayers, SpconvLayers),
        lambda: sc.models.SPVCNN(5, 2, planes=(4,) * 9, depth=1).eval(),
    ],
)
def test_every_layer(make):
    def run(net, features, coords):
        out = net(sc.SparseTensor(features, coords))
        return out if isinstance(out, tuple) else [out.features]

    x = cloud(60, 5)
    check(run, x.features, x.coords, net=make())


def test_points_have_the_voxels_that_they_have_elsewhere():
    def run(_, points, features, batch):
        x, inverse = sc.voxelize(points, features, 0.1, batch=batch)
        bounds = (0, 0, 0), (0.5, 0.5, 0.5)
        some, kept = sc.voxelize(points, features, 0.1, batch=batch, bounds=bounds, max_points=1)
        spread = sc.splat(points, features, 0.1, batch=batch)
        sampled = [f(x, points, 0.1, batch=batch) for f in (sc.interpolate, sc.devoxelize)]
        return x.coords, inverse, some.coords, kept, spread.coords, spread.features, *sampled

    # On the voxels' faces, where a division in float32 would round the other way.
    faces = torch.randint(-3, 8, (40, 3)) * torch.tensor(0.1)
    assert not torch.equal((faces / 0.1).floor(), (faces.double() / 0.1).floor().float())
    check(run, torch.cat([faces, torch.rand(40, 3)]), torch.randn(80, 2), torch.arange(80) % 2)


def test_the_points_of_the_drop_ins():
    def run(_, features, points):
        coords = ME.utils.batched_coordinates([points], dtype=torch.float32, device=points.device)
        splatted = ME.TensorField(features, coords).splat()
        voxelise = spconv.utils.PointToVoxel([1] * 3, [0] * 3 + [4] * 3, 3, 50, 2, points.device)
        return (
            splatted.features_at_coordinates(coords),
            ME.SparseTensor(features, coords).C,
            ME.utils.sparse_quantize(points, quantization_size=0.5, device=points.device),
            *voxelise(points),
        )

    check(run, torch.randn(50, 2), 4 * torch.rand(50, 3))
