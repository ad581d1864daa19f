"""`Grid.order`, against Python's integers and the properties that define each curve."""

import itertools

import pytest
import torch

import sparseconv as sc

from support import random_coords

LEAST, MOST = -(2**31), 2**31 - 1


def z_key(site, axes, stride):
    cell = [site[1 + axis] // stride - LEAST for axis in axes]
    return site[0], [each >> level & 1 for level in reversed(range(32)) for each in cell]


def cube(side, dims, low):
    cells = torch.tensor(list(itertools.product(range(low, low + side), repeat=dims)))
    return torch.nn.functional.pad(cells[torch.randperm(len(cells))], (1, 0))


def scattered(dims, rows=150):
    """Clusters of every size, anywhere in int32, in samples that are mixed up."""
    centres = torch.tensor([0, LEAST, MOST, 2**20, -(2**30)])[torch.randint(5, (rows, dims))]
    noise = torch.randint(LEAST, MOST, (rows, dims)) >> torch.randint(32, (rows, 1))
    batch = torch.tensor([0, 3, MOST - 1])[torch.randint(3, (rows, 1))]
    coords = torch.cat([batch, (centres + noise).clamp(LEAST, MOST)], 1).unique(dim=0)
    return coords[torch.randperm(len(coords))]


@pytest.mark.parametrize("dims", range(1, 8))
def test_the_z_curve_interleaves_bits(device, dims):
    coords, axes = scattered(dims), torch.randperm(dims).tolist()
    order, sites = sc.Grid(coords.to(device)).order("z", axes), coords.tolist()
    assert order.dtype is torch.int64
    assert order.tolist() == sorted(range(len(sites)), key=lambda n: z_key(sites[n], axes, 1))


@pytest.mark.parametrize(("dims", "side"), [(1, 32), (2, 16), (3, 8), (4, 4), (7, 2)])
@pytest.mark.parametrize("corner", [0, -32, LEAST, 2**31 - 32, 123_456 * 32])
def test_the_hilbert_curve_takes_single_steps_and_fills_block_after_block(
    device, dims, side, corner
):
    coords = cube(side, dims, corner)
    path = coords[sc.Grid(coords.to(device)).order("hilbert").cpu()]
    assert len(path.unique(dim=0)) == len(coords)
    assert path.diff(dim=0).abs().sum(1).eq(1).all()
    for level in range(1, side.bit_length()):
        blocks = (path >> level).view(-1, 2 ** (level * dims), 1 + dims)
        assert blocks.eq(blocks[:, :1]).all()


def test_the_hilbert_curve_is_unbroken_across_all_of_int32(device):
    coarse = cube(8, 3, -4)
    path = coarse[sc.Grid((coarse * 2**29).to(device)).order("hilbert").cpu()]
    assert path.diff(dim=0).abs().sum(1).eq(1).all()


@pytest.mark.parametrize("curve", ["z", "hilbert"])
def test_axes_and_strides_act_on_the_cells(device, curve):
    coords = random_coords(300, low=-3).to(device)
    want = sc.Grid(coords[:, [0, 3, 1, 2]]).order(curve)
    strided = sc.Grid(coords * coords.new_tensor([1, 3, 2, 5]), stride=(3, 2, 5))
    assert torch.equal(strided.order(curve, (2, 0, 1)), want)
    assert not torch.equal(strided.order(curve), want)


@pytest.mark.parametrize("curve", ["z", "hilbert"])
@pytest.mark.parametrize("dims", [1, 2, 3, 4, 7])
def test_leaving_out_digits_changes_no_order(device, curve, dims):
    """One far site makes the kernels compare every digit, and the definition always does."""
    everywhere = scattered(dims)
    for corner in (0, -5, 2**20 - 3, LEAST, MOST - 11):
        near = torch.randint(0, 12, (80, 1 + dims)).unique(dim=0)
        near[:, 1:] += corner
        for coords in (near, torch.cat([near, everywhere]).unique(dim=0)):
            with sc.options(backend="portable"):
                want = sc.Grid(coords).order(curve)
            assert torch.equal(sc.Grid(coords.to(device)).order(curve).cpu(), want)


@pytest.mark.parametrize("rows", [0, 1, 30_000])
def test_any_number_of_rows(device, rows):
    coords = random_coords(rows, 50, batch_size=3, low=-20)
    with sc.options(backend="portable"):
        want = sc.Grid(coords).order("hilbert")
    assert torch.equal(want.sort().values, torch.arange(rows))
    assert torch.equal(sc.Grid(coords.to(device)).order("hilbert").cpu(), want)


def test_an_order_is_kept_until_someone_writes_to_it(device):
    grid = sc.Grid(random_coords(50).to(device))
    with torch.inference_mode():
        order = grid.order()
    want = order.clone()
    assert grid.order("z", (0, 1, 2)) is order
    assert grid.strided(2).order() is grid.strided(2).order()
    order.zero_()
    assert torch.equal(grid.order(), want)


def test_under_torch_s_deterministic_mode(device):
    coords = random_coords(50).to(device)
    torch.use_deterministic_algorithms(True)  # which writes to every new tensor
    try:
        order = sc.Grid(coords).order()
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(order, sc.Grid(coords).order())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["peano"], "'z', 'hilbert'.*'peano'"), (["z", (0, 1)], r"\(0, 1, 2\), got \(0, 1\)")],
)
def test_bad_curves_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        sc.Grid(random_coords(5)).order(*arguments)
