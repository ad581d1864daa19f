"""What every layer promises, tested across all of them at once."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from filelock import FileLock
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import sparseconv as sc

from networks import AttentionLayers, MinkowskiLayers, MoreLayers, ResamplingLayers, SpconvLayers
from support import EveryLayer, assert_near, cloud, leaf, needs_fork, random_coords


@pytest.fixture(
    params=[
        EveryLayer,
        MoreLayers,
        AttentionLayers,
        ResamplingLayers,
        MinkowskiLayers,
        SpconvLayers,
    ]
)
def network(request):
    """Between them, these have each kind of layer of every front end."""
    return request.param


def results(net, x, run=None):
    """Outputs and all gradients."""
    x = leaf(x)
    outputs = (run or net)(x)
    loss = sum(out.double().sin().sum() for out in outputs)
    return [*outputs, *torch.autograd.grad(loss, [x.features, *net.parameters()])]


def fresh(x):
    return sc.SparseTensor(x.features, x.coords, batch_size=x.batch_size)


def assert_same_bits(first, second):
    for a, b in zip(first, second, strict=True):
        assert torch.equal(a, b)


def test_the_same_bits_on_every_run(network, conv_device, precision):
    precision.require(conv_device)
    net = network().to(conv_device, precision.dtype)
    x = cloud(3000, 5, conv_device, precision.dtype, extent=20)
    first = results(net, x)
    for _ in range(2):
        assert_same_bits(first, results(net, fresh(x)))


def test_a_sample_does_not_depend_on_its_batch(network, device):
    net = network().to(device).eval()
    samples = [cloud(rows, 5, device, batch_size=1) for rows in (200, 1, 90)]
    with torch.no_grad():
        together, apart = net(sc.collate(samples)), zip(*map(net, samples), strict=True)
    for joined, parts in zip(together, apart, strict=True):
        assert_near(joined, torch.cat(parts), 1e-5)


@pytest.mark.parametrize("rows", [0, 1, 2])
@pytest.mark.parametrize("training", [False, True])
def test_few_rows_and_missing_samples(network, conv_device, precision, rows, training):
    precision.require(conv_device)
    net = network().to(conv_device, precision.dtype).train(training)
    x = cloud(rows, 5, conv_device, precision.dtype, batch_size=4)
    per_site, per_sample, *grads = results(net, x)
    assert (per_site.shape, per_sample.shape) == ((rows, 3), (4, 9))
    assert per_sample.any(1).tolist() == [b in x.coords[:, 0] for b in range(4)]
    assert all(grad.isfinite().all() and (rows or not grad.any()) for grad in grads)


@pytest.mark.parametrize("shift", [-(2**31), 2**31 - 8, -4, 2**16 - 4])
def test_results_do_not_depend_on_where_the_cloud_lies(network, device, shift):
    net, x = network().to(device, torch.float64), cloud(200, 5, device, torch.float64)
    shift -= shift % getattr(net, "period", 1)
    moved = sc.SparseTensor(x.features, x.coords + torch.tensor([0, *[shift] * 3], device=device))
    for pair in zip(results(net, moved), results(net, x), strict=True):
        torch.testing.assert_close(*pair)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("training", [False, True])
def test_autocast(network, device, dtype, training):
    net, x = network().to(device).train(training), cloud(400, 5, device)
    want = results(net, x)
    mixed = torch.autocast(device, dtype)(net)
    got = results(net, x, mixed)
    assert [t.dtype for t in got] == [dtype] * 2 + [torch.float32] * (len(got) - 2)
    assert_near(got[0], want[0], 4 * torch.finfo(dtype).eps)
    all_grads = [torch.cat([g.flatten() for g in grads[2:]]) for grads in (got, want)]
    assert torch.cosine_similarity(*all_grads, dim=0) > 0.98
    with torch.no_grad():
        assert_near(mixed(x)[0], want[0], 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    "layer",
    [
        sc.nn.Conv3d(8, 8, 3, groups=8),
        sc.nn.GroupNorm(2, 8),
        sc.nn.Conv3d(8, 8, 3),
        sc.nn.BatchNorm(8),
        sc.nn.AvgPool3d(3, 1),
        sc.nn.MaxPool3d(3, 1),
    ],
)
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.T.contiguous().T,
        lambda t: torch.cat([t, t], 1)[:, 8:],
        lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view_as(t),
    ],
    ids=["transposed", "columns", "unaligned"],
)
def test_strided_inputs_and_gradients(conv_device, layer, view):
    layer = copy.deepcopy(layer).to(conv_device, torch.float16)
    x = cloud(150, 8, conv_device, torch.float16)
    upstream, found = torch.randn_like(x.features), []
    for form in (view, torch.clone):
        features = form(x.features).requires_grad_()
        y = layer(x.with_features(features)).features
        found.append([y, *torch.autograd.grad(y, [features, *layer.parameters()], form(upstream))])
    for pair in zip(*found, strict=True):
        assert_near(*pair, 2e-3)


def test_second_derivatives(network, device):
    net, x = network().to(device, torch.float64), leaf(cloud(30, 5, device, torch.float64))
    with sdpa_kernel(SDPBackend.MATH):  # torch's fused attention has none
        assert torch.autograd.gradgradcheck(
            lambda f: net(x.with_features(f)), x.features, fast_mode=True
        )


@pytest.mark.parametrize("network", [AttentionLayers, ResamplingLayers])
def test_both_optimisers_give_the_plain_results(network, device):
    net = network().to(device)
    trained, fast = sc.optimize_for_training(net), sc.optimize_for_inference(net)
    for rows in (400, 0, 1, 700):
        x = cloud(rows, 5, device)
        want = results(net, x)
        for pair in zip(
            [*results(net, fresh(x), trained), *fast(fresh(x))], want + want[:2], strict=True
        ):
            torch.testing.assert_close(*pair, rtol=1e-4, atol=1e-4)


def test_the_call_after_an_error_works(network, device):
    net, x = network().to(device), cloud(50, 5, device)
    want = results(net, x)
    elsewhere = "meta" if device == "cpu" else "cpu"
    for bad in (x.with_features(x.features[:, :4]), x.to(torch.float64), x.to(elsewhere)):
        with pytest.raises((TypeError, ValueError)):
            net(bad)
    assert_same_bits(results(net, x), want)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_and_pickles(network, device, clone):
    net, x = network().to(device), cloud(100, 5, device)
    want = results(net, x)
    assert_same_bits(results(clone(net), clone(x)), want)


@pytest.mark.parametrize("start", [pytest.param("fork", marks=needs_fork), "spawn"])
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_loader_workers(start):
    samples = [cloud(rows, 5, batch_size=1) for rows in (3000, 20, 0, 40)]
    net = EveryLayer().eval()
    want = net(sc.collate(samples))  # threads have run before the fork
    loader = DataLoader(
        samples, 4, num_workers=1, collate_fn=sc.collate, multiprocessing_context=start, timeout=120
    )
    assert_same_bits(net(next(iter(loader))), want)


@needs_fork
def test_forked_workers_can_voxelize():
    clouds = [torch.rand(50_000, 3) for _ in range(2)]

    def collate(batch):
        return sc.collate([sc.voxelize(points, points, 0.02) for points in batch])

    want = collate(clouds)
    loader = DataLoader(
        clouds, 2, num_workers=1, collate_fn=collate, multiprocessing_context="fork", timeout=120
    )
    x, inverse = next(iter(loader))
    assert_same_bits([x.features, inverse], [want.tensor.features, want.inverse])


def test_checkpointing(network, device):
    net, x = network().to(device), cloud(100, 5, device)
    again = results(net, x, lambda x: checkpoint(net, x, use_reentrant=False))
    assert_same_bits(again, results(net, fresh(x)))


def test_maps_made_in_inference_mode_serve_training(network, device):
    net, x = network().to(device).eval(), cloud(100, 5, device)
    with torch.inference_mode():
        net(x)
    assert_same_bits(results(net, x), results(net, fresh(x)))


def test_everything_dies_with_its_tensors(network, device):
    net, conv = network().to(device), sc.nn.Conv3d(5, 5, 3).to(device)
    lasting = cloud(50, 5, device)
    gc.collect()
    gc.disable()
    try:
        counts = []
        for _ in range(4):
            x = cloud(200, 5, device)
            # A GPU's autograd thread lets go of the gradients in its own time.
            with torch.autograd.set_multithreading_enabled(False):
                results(net, x), conv(x, lasting), conv(lasting, x)
            coords = weakref.ref(x.grid.strided(2).coords)
            del x
            assert coords() is None
            tensors = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
            counts.append((tensors, torch.cuda.memory_allocated() if device == "cuda" else 0))
    finally:
        gc.enable()
    assert counts[1] == counts[2] == counts[3]


def test_work_runs_on_the_current_stream(network, gpu):
    net, x = network().cuda().half(), cloud(2000, 5, "cuda", torch.float16, extent=16)
    want = results(net, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x.features)
        torch.cuda._sleep(20_000_000)  # work on any other stream would now read zeros
        got = results(net, x.with_features(late.copy_(x.features)))
    torch.cuda.synchronize()
    assert_same_bits(got, want)


@pytest.fixture
def most_of_the_gpu(conv_device, tmp_path_factory):
    """Test processes take turns, and each gives its memory back to the card afterwards."""
    if conv_device == "cpu" or torch.cuda.mem_get_info()[1] < 70 << 30:
        pytest.skip("needs a GPU with 70 GB")
    with FileLock(tmp_path_factory.getbasetemp().parent / "gpu.lock"):
        yield
        torch.cuda.empty_cache()


def test_buffers_past_two_to_the_31_elements(most_of_the_gpu):
    rows, channels = 2**23 + 300, 256
    coords = torch.nn.functional.pad(torch.arange(rows, device="cuda")[:, None], (1, 0))
    features = torch.zeros(rows, channels, device="cuda", dtype=torch.float16)
    features[-200:].normal_()
    layer = sc.nn.Conv(channels, channels, 3, bias=False, dims=1).cuda().half()
    found = []
    for part in (slice(None), slice(-250, None)):
        x = leaf(sc.SparseTensor(features[part], coords[part]))
        y = layer(x).features
        slope, for_weight = torch.autograd.grad(y, [x.features, layer.weight], y.detach())
        found.append([y[-250:].clone(), slope[-250:].clone(), for_weight])
    for pair in zip(*found, strict=True):
        assert_near(*pair, 1e-3)


def test_cpu_and_gpu_order_sites_alike(gpu):
    coords = random_coords(50_000, 60, low=-30)
    with sc.options(backend="cpu"):
        want = sc.Grid(coords).strided(2).strided(3).coords
    assert torch.equal(sc.Grid(coords.cuda()).strided(2).strided(3).coords.cpu(), want)
