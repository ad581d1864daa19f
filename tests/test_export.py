import random

import pytest
import torch

import sparseconv as sc

from random_networks import FRONT_ENDS
from support import EveryLayer, assert_near, cloud, leaf, with_gradients

pytestmark = pytest.mark.needs("torch.export")


class FromTensors(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, features, coords):
        return self.net(sc.SparseTensor(features, coords))


def test_an_exported_network_runs_on_another_cloud(device, tmp_path):
    net, x = FromTensors(EveryLayer()).to(device).eval(), cloud(100, 5, device)
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(net, (x.features, x.coords), dynamic_shapes=(rows, rows))
    torch.export.save(program, tmp_path / "net.pt2")
    run = torch.export.load(tmp_path / "net.pt2").module()

    other = cloud(333, 5, device, extent=10, batch_size=3, low=-4)
    for pair in zip(run(other.features, other.coords), net.net(other), strict=True):
        assert_near(*pair, 1e-5)
    with pytest.raises(ValueError, match="is repeated"):
        run(other.features, other.coords // 2)


def test_attention_and_resampling_are_exported_with_their_gradients(device):
    layers = sc.nn.Attention(4, 2, window=4, shift=1), sc.nn.SpaceToChannel(2)
    layers += sc.nn.Attention(32, 2, patch=16), sc.nn.ChannelToSpace(2), sc.nn.Subdivide(2)
    net, x = torch.nn.Sequential(*layers).to(device), cloud(100, 4, device)
    shapes = torch.export.ShapesCollection()
    shapes[x.features] = shapes[x.coords] = {0: torch.export.Dim("rows")}
    run = torch.export.export(net, (x,), dynamic_shapes=shapes).module()
    other = leaf(cloud(333, 4, device, extent=10, batch_size=3, low=-4))
    got, want = (with_gradients(each(other).features, [other.features]) for each in (run, net))
    for pair in zip(got, want, strict=True):
        assert_near(*pair, 1e-5)


class OnOneCloud(torch.nn.Module):
    def __init__(self, layer, x, from_buffer):
        super().__init__()
        self.layer = layer
        self.register_buffer("coords", x.coords)
        self.sites = lambda: self.coords if from_buffer else x.grid

    def forward(self, features):
        return self.layer(sc.SparseTensor(features, self.sites())).features


@pytest.mark.parametrize("has_maps", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: sc.nn.Conv3d(3, 4, 3),
        lambda: sc.nn.Conv3d(3, 4, 3, expand=True),
        lambda: sc.nn.AvgPool3d(2),
        lambda: sc.models.MinkUNet(3, 2, "MinkUNetTiny"),
    ],
    ids=["conv", "expanding", "pool", "u-net"],
)
def test_a_cloud_that_is_no_input_is_refused_and_unharmed(device, make, has_maps):
    layer, x = make().to(device).eval(), cloud(100, 3, device)
    want = layer(x if has_maps else sc.SparseTensor(x.features, x.coords)).features
    with pytest.raises(RuntimeError, match=r"would freeze.*as an input"):
        torch.export.export(OnOneCloud(layer, x, False), (x.features,))
    assert torch.equal(layer(x).features, want)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("front_end", ["minkowski", "spconv"])
def test_a_drop_ins_tensor_is_refused_as_an_input(front_end, strict):
    front = FRONT_ENDS[front_end]
    layer, x = front.conv(random.Random(0), 4, 4, 3), front.given(cloud(50, 4))
    with pytest.raises(RuntimeError, match="would freeze the sites"):
        torch.export.export(layer, (x,), strict=strict)


def test_a_model_may_hold_its_coordinates_as_a_buffer(device):
    layer, x = sc.nn.Conv3d(3, 4, 3, 2).to(device), cloud(100, 3, device)
    run = torch.export.export(OnOneCloud(layer, x, True), (x.features,)).module()
    assert_near(run(x.features), layer(x).features, 1e-5)


def test_sparse_tensors_cross_the_graph_s_boundary(device):
    variant = sc.models.Variant((4, 8, 8, 4), (1, 1, 1, 1), stem=4, stem_size=3)
    net, x = sc.models.MinkUNet(3, 2, variant).to(device).eval(), cloud(100, 3, device)
    shapes = torch.export.ShapesCollection()
    shapes[x.features] = shapes[x.coords] = {0: torch.export.Dim("rows")}
    program = torch.export.export(net, (x,), dynamic_shapes=shapes)

    other = cloud(400, 3, device, extent=12, batch_size=3)
    for form in (program, program.run_decompositions()):
        y = form.module()(other)
        assert torch.equal(y.coords, other.coords)
        assert_near(y.features, net(other).features, 1e-5)


class FromPoints(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(sc.nn.Conv3d(3, 4, 3), sc.nn.MaxPool3d(2))

    def forward(self, points):
        x, inverse = sc.voxelize(points, points, 0.1)
        return x.features[inverse], self.net(x).dense((5, 5, 5))


def test_voxelising_pooling_and_dense_tensors_are_exported(device):
    net, shapes = FromPoints().to(device), ({0: torch.export.Dim("points")},)
    program = torch.export.export(net, (torch.rand(100, 3, device=device),), dynamic_shapes=shapes)
    for count in (30, 500):
        points = torch.rand(count, 3, device=device)
        torch.testing.assert_close(program.module()(points), net(points))


def test_an_exported_u_net_hashes_each_grid_once():
    net = sc.models.MinkUNet(3, 2, sc.models.Variant((8,) * 4, (1,) * 4, stem=8)).eval()
    calls = [node.target for node in torch.export.export(net, (cloud(100, 3),)).graph.nodes]
    assert calls.count(torch.ops.sparseconv.hash_table.default) == 3
