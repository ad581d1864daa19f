import re

import pytest
import torch

import sparseconv as sc

from support import cells_of, cloud, random_coords, sites_of

LOW, HIGH = -(2**31), 2**31 - 1


@pytest.mark.parametrize("dims", range(1, 8))
@pytest.mark.parametrize("low", [-2, -66, 2**16 - 2, LOW, HIGH - 3])
def test_lookup_and_strides_match_a_dict(device, dims, low):
    """The values of ``low`` put sites on both sides of the limits of packed keys."""
    coords, queries = (random_coords(300, 4, dims, 3, low) for _ in range(2))
    coords, queries = coords[::2], queries.clone()
    for sites in (coords, queries):
        sites[sites[:, 0] == 2, 0] = 5000
    grid = sc.Grid(coords.to(device))
    rows = {site: row for row, site in enumerate(sites_of(coords))}
    assert grid.lookup(queries.to(device)).tolist() == [rows.get(s, -1) for s in sites_of(queries)]
    for factor in (2, 4, *([3] if low != LOW else []), (2, *[1] * (dims - 1))):
        child = grid.strided(factor)
        assert sites_of(child.coords) == cells_of(coords, child.stride)
        assert child.batch_size == grid.batch_size


def test_many_scattered_sites_keep_their_order(device):
    coords = torch.randint(LOW, HIGH, (40_000, 4), dtype=torch.int32)
    coords[:, 0] = 0
    coords[::2, 1:] >>= 26
    coords = torch.tensor(cells_of(coords, (1, 1, 1)))
    grid = sc.Grid(coords.to(device))
    assert grid.lookup(grid.coords).tolist() == list(range(len(coords)))
    assert sites_of(grid.strided(2).strided(4).coords) == cells_of(coords, (8, 8, 8))


def test_a_cell_below_int32_is_refused(device):
    grid = sc.Grid(torch.tensor([[0, LOW]], device=device))
    with pytest.raises(ValueError, match="below the int32 range"):
        grid.strided(3)
    with pytest.raises(ValueError, match="does not fit in int32"):
        grid.strided(2**30).strided(2)


def test_strided_grids_and_maps_are_shared(device):
    x = sc.SparseTensor(torch.ones(50, 2, device=device), random_coords(50).to(device))
    assert x.grid.strided(2).coords is x.grid.strided(2).coords
    assert x.grid.strided(2).parent is x.grid
    layers = [sc.nn.Conv3d(2, 2, 3), sc.nn.Conv3d(2, 5, 3), sc.nn.Conv3d(2, 2, 3, dilation=2)]
    first, second, dilated = (layer._geometry.kernel_map(x.grid, x.grid) for layer in layers)
    assert first is second
    assert first is not dilated
    coarse = x.grid.strided(2)
    down = sc.nn.Conv3d(2, 2, 2, 2)._geometry.kernel_map(x.grid, coarse)
    assert (
        sc.nn.ConvTranspose3d(2, 2, 2, 2)._geometry.kernel_map(coarse, x.grid).T.links is down.links
    )


def test_a_grid_does_not_follow_later_writes_to_its_input(device):
    coords = random_coords(20).to(device)
    grid, before = sc.Grid(coords), coords.clone()
    coords += 1
    assert torch.equal(grid.coords, before)


def test_batch_offsets_count_empty_samples(device):
    coords = torch.tensor([[0, 1], [0, 2], [2, 1]], device=device)
    assert sc.Grid(coords, batch_size=4).batch_offsets.tolist() == [0, 2, 2, 3, 3]
    assert sc.Grid(coords.flip(0)).batch_size == 3
    with pytest.raises(ValueError, match="in order of batch index"):
        _ = sc.Grid(coords.flip(0)).batch_offsets


@pytest.mark.parametrize(
    ("coords", "options", "error", "message"),
    [
        ([[0, 1, 2], [0, 3, 4], [0, 1, 2]], {}, ValueError, r"\[0, 1, 2\] is repeated.*voxelize"),
        ([[0, HIGH, LOW]] * 2, {}, ValueError, "is repeated"),
        ([[0, 1], [-3, 1]], {}, ValueError, "batch index.*-3"),
        ([[0, 2**31]], {}, ValueError, "int32, got 2147483648"),
        ([[0.0, 1.5]], {}, TypeError, "integers, got torch.float32.*voxelize"),
        ([[0]], {}, ValueError, r"got \[1, 1\]"),
        ([[0] * 9], {}, ValueError, r"D from 1 to 7.*\[1, 9\]"),
        ([[2, 1]], {"batch_size": 2}, ValueError, "batch_size is 2.*at least 3"),
        ([[0, 1]], {"stride": 0}, ValueError, "stride must be from 1"),
        ([[0, 1]], {"stride": (1, 2)}, ValueError, "one value or 1"),
    ],
)
def test_bad_coordinates_are_named(device, coords, options, error, message):
    with pytest.raises(error, match=message):
        sc.Grid(torch.tensor(coords, device=device), **options)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64, torch.uint32])
def test_any_integer_type_is_taken(dtype):
    coords = random_coords(10)
    assert torch.equal(sc.Grid(coords.to(dtype)).coords, coords)


@pytest.mark.parametrize(("stride", "site"), [(2, [0, 4, -3, 0]), ((1, 1, 4), [1, 3, 3, 6])])
def test_sites_off_their_stride_are_refused(device, stride, site):
    coords = torch.tensor([[0, 0, 0, 0], site], device=device)
    with pytest.raises(ValueError, match=re.escape(f"{site} is not on the tensor stride")):
        sc.Grid(coords, stride=stride)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("is_derived", [False, True])
def test_a_grid_whose_coords_were_written_to_is_refused(device, mode, is_derived):
    layer = sc.nn.SumPool3d(3, 1)
    with mode():
        x = cloud(50, 2, device)
        x = sc.nn.SumPool3d(2)(x) if is_derived else x
        layer(x)
        x.coords[:, 1:].mul_(2)
        for use in (layer, sc.optimize_for_inference(layer), sc.SparseTensor.dense):
            with pytest.raises(RuntimeError, match="changed in place"):
                use(x)


@pytest.mark.parametrize("low", [-4, -(2**31), 2**31 - 8])
def test_cells_and_holds_match_a_search(device, low):
    fine, steps = sc.Grid(random_coords(60, low=low).to(device)), (1, 2, 4)
    cells = [cells_of(site[None], steps)[0] for site in fine.coords]
    others = cells_of(random_coords(150, low=low), steps)
    coarse = sc.Grid(torch.tensor(others, device=device), stride=steps)
    assert fine.cells(coarse).dtype is torch.int64
    assert fine.cells(coarse).tolist() == [others.index(c) if c in others else -1 for c in cells]
    assert coarse.holds(fine).tolist() == [site in cells for site in others]
    assert fine.cells(fine).tolist() == list(range(60))


def test_a_cell_that_starts_below_int32_is_in_no_grid(device):
    fine = sc.Grid(torch.tensor([[0, -(2**31)], [0, 2 - 2**31]], device=device))
    assert fine.cells(sc.Grid(fine.coords[1:], stride=3)).tolist() == [-1, 0]


def test_cells_and_holds_need_strides_that_divide():
    fine = sc.Grid(random_coords(10))
    with pytest.raises(ValueError, match=r"\(2, 2, 2\) must divide \(3, 3, 3\)"):
        fine.strided(2).cells(fine.strided(3))
    with pytest.raises(ValueError, match=r"\(2, 2, 2\) must divide \(1, 1, 1\)"):
        fine.holds(fine.strided(2))
    with pytest.raises(TypeError, match=r"expected a Grid, such as x\.grid, got Tensor"):
        fine.cells(fine.coords)
