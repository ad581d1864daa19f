"""Local and global pooling."""

from __future__ import annotations

import torch

from sparseconv.backends import checks
from sparseconv.blas._matrix import SparseMatrix, fixed
from sparseconv.functional import pooling
from sparseconv.functional.recording import computed
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.layer import Geometry
from sparseconv.geometry.rules import Cells, Origins
from sparseconv.geometry.window import MAX_VOLUME, Window
from sparseconv.minkowski._base import Tensor
from sparseconv.minkowski._common import MinkowskiModuleBase, Operation, StrideType, require
from sparseconv.minkowski._convolution import Sites, key_of, output_key
from sparseconv.minkowski._enums import PoolingMode
from sparseconv.minkowski._kernel import KernelGenerator, layer_generator
from sparseconv.minkowski._key import CoordinateMapKey
from sparseconv.minkowski._manager import CoordinateManager
from sparseconv.minkowski._maps import is_set
from sparseconv.minkowski._tensors import (
    SparseTensor,
    from_arguments,
    in_manager,
    on_map,
    tensor_on,
)
from sparseconv.tensor import operations

_MOST_PROBED = 64  # offsets. In a larger cell, it is quicker for each site to look for its cell.


def _reduction(mode: PoolingMode, scope: str) -> str:
    require("the pooling mode", mode, PoolingMode)
    found, kind = mode.name.split("_")[:2]
    if found != scope:
        raise ValueError(f"expected a {scope} pooling mode, got {mode.name}")
    return {"SUM": "sum", "AVG": "mean", "MAX": "max"}[kind]


def _matrix_in_parts(inputs: Grid, outputs: Grid, window: Window) -> SparseMatrix:
    """`pooling.window_matrix` for more offsets than one kernel map holds."""
    taps = window.all_taps()
    windows = (
        window._replace(taps=taps[k : k + MAX_VOLUME]) for k in range(0, len(taps), MAX_VOLUME)
    )
    parts = [pooling.window_matrix(inputs._kernel_map(outputs, each)) for each in windows]
    rows, cols = torch.cat([m.rows for m in parts]), torch.cat([m.cols for m in parts])
    return fixed(rows, cols, (len(outputs), len(inputs)))


def _fills_cells(fine: Grid, coarse: Grid, factor: tuple[int, ...]) -> bool:
    """Whether a window of size ``factor`` finds all of a cell, whose sites may be off stride."""
    is_on_stride = set(fine.stride) == {1} or _is_made_by(fine, Cells)
    return is_on_stride and _is_made_by(coarse, Cells) and coarse.stride == fine._coarser(factor)


def _is_made_by(grid: Grid, rule: type) -> bool:
    return grid._origin is not None and isinstance(grid._origin[1], rule)


def _pool_locally(
    x: SparseTensor, mode: PoolingMode, generator: KernelGenerator, transposed: bool, sites: Sites
) -> SparseTensor:
    require("pooling: the input", x, SparseTensor)
    manager, reduce = x._manager, _reduction(mode, "LOCAL")
    if transposed and reduce == "max":
        raise ValueError("transposed pooling sums, so its mode cannot be LOCAL_MAX_POOLING")
    reduce = "sum" if transposed else reduce
    key = output_key(x, generator, transposed, sites)
    fine, coarse = (key, x.coordinate_map_key) if transposed else (x.coordinate_map_key, key)
    grids, stride = (manager._grid(fine), manager._grid(coarse)), generator._stride
    if generator.kernel_volume <= MAX_VOLUME:
        outputs, geometry = manager._grid(key), generator._geometries[transposed]
        if not generator._pools_cells:
            return on_map(operations.pool("pooling", x._x, reduce, geometry, outputs), key, manager)
        if generator.kernel_volume <= _MOST_PROBED and _fills_cells(*grids, stride):
            geometry = Geometry(Window.box(stride, (1,) * len(stride), stride), stride, transposed)
            reduce = "max_by_row" if reduce == "max" else reduce
            return on_map(operations.pool("pooling", x._x, reduce, geometry, outputs), key, manager)
    checks.floating("pooling", x._F)
    if generator._pools_cells:
        matrix = manager._membership(fine, coarse)
    else:
        matrix = _matrix_in_parts(*grids, generator._region)
    out = (
        matrix._multiply(x._F, transposed=True)
        if transposed
        else pooling.pool(computed(x._F), matrix, reduce)
    )
    return in_manager(out, key, manager)


def _pool_globally(x: Tensor, mode: PoolingMode, key: CoordinateMapKey | None) -> SparseTensor:
    require("global pooling: the input", x, Tensor)
    checks.floating("global pooling", x._F)
    manager, reduce = x._manager, _reduction(mode, "GLOBAL")
    if key is None or not is_set(key):
        key = manager._report(key, manager._origin(manager._samples(x.coordinate_key)))
    elif any(key.get_tensor_stride()):
        raise ValueError(f"global pooling: the output's tensor stride must be 0, got {key}")
    origins = manager._grid(key)
    if (
        isinstance(x, SparseTensor)
        and _is_made_by(origins, Origins)
        and x._x.batch_size <= origins.batch_size
    ):
        return on_map(
            operations.pool_samples("global pooling", x._x, reduce, origins), key, manager
        )
    out = pooling.pool(computed(x._F), manager._membership(x.coordinate_key, key), reduce)
    return in_manager(out, key, manager)


class MinkowskiPoolingBase(MinkowskiModuleBase):
    """A convolution's sites and windows. If size equals stride, a window is the output's cell."""

    def __init__(
        self,
        kernel_size: StrideType,
        stride: StrideType = 1,
        dilation: StrideType = 1,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        pooling_mode: PoolingMode = PoolingMode.LOCAL_AVG_POOLING,
        dimension: int | None = -1,
    ) -> None:
        super().__init__()
        _reduction(pooling_mode, "LOCAL")
        generator = layer_generator(kernel_generator, (kernel_size, stride, dilation), dimension)
        self.kernel_generator, self.dimension = generator, generator.dimension
        self.is_transpose, self.pooling_mode = is_transpose, pooling_mode
        self.pooling = (
            MinkowskiLocalPoolingTransposeFunction
            if is_transpose
            else MinkowskiLocalPoolingFunction
        )

    def forward(self, input: SparseTensor, coordinates: Sites = None) -> SparseTensor:
        settings = self.pooling_mode, self.kernel_generator, self.is_transpose
        return _pool_locally(input, *settings, coordinates)

    def extra_repr(self) -> str:
        return self.kernel_generator._describe()


class _LocalPooling(MinkowskiPoolingBase):
    _mode: PoolingMode

    def __init__(
        self,
        kernel_size: StrideType = -1,
        stride: StrideType = 1,
        dilation: StrideType = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        geometry = kernel_size, stride, dilation, kernel_generator
        super().__init__(*geometry, False, self._mode, dimension)


class MinkowskiAvgPooling(_LocalPooling):
    """The mean over the voxels that are present in each window."""

    _mode = PoolingMode.LOCAL_AVG_POOLING


class MinkowskiSumPooling(_LocalPooling):
    _mode = PoolingMode.LOCAL_SUM_POOLING


class MinkowskiMaxPooling(_LocalPooling):
    _mode = PoolingMode.LOCAL_MAX_POOLING


class MinkowskiPoolingTranspose(MinkowskiPoolingBase):
    """Has the sites of a transposed convolution. It sums, and never divides."""

    def __init__(
        self,
        kernel_size: StrideType,
        stride: StrideType,
        dilation: StrideType = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, True, dimension=dimension)
        # Unlike a convolution, it lets a generator that it was given decide.
        given = (
            expand_coordinates if kernel_generator is None else kernel_generator.expand_coordinates
        )
        self.kernel_generator.expand_coordinates = given


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """One row for each sample of a tensor or a field, in order, at tensor stride 0."""

    def __init__(self, mode: PoolingMode = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX) -> None:
        super().__init__()
        _reduction(mode, "GLOBAL")
        self.pooling_mode, self.pooling = mode, MinkowskiGlobalPoolingFunction

    def forward(self, input: Tensor, coordinates: Sites = None) -> SparseTensor:
        if isinstance(coordinates, torch.Tensor):
            coordinates = input._manager._insert(coordinates, [0] * input._manager.D)[0]
        elif isinstance(coordinates, SparseTensor):
            coordinates = key_of(coordinates, input._manager)
        return _pool_globally(input, self.pooling_mode, coordinates)

    def extra_repr(self) -> str:
        return f"mode={self.pooling_mode.name}"


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    def __init__(self, mode: PoolingMode = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX) -> None:
        super().__init__(mode)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    """The same as its base class."""


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    def __init__(self, mode: PoolingMode = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX) -> None:
        super().__init__(mode)


class _LocalPoolingFunction(Operation):
    _transposed: bool

    @classmethod
    def apply(
        cls,
        input_features: torch.Tensor,
        pooling_mode: PoolingMode,
        kernel_generator: KernelGenerator,
        in_coordinate_map_key: CoordinateMapKey,
        out_coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
    ) -> torch.Tensor:
        x = from_arguments(input_features, in_coordinate_map_key, coordinate_manager)
        settings = pooling_mode, kernel_generator, cls._transposed
        return _pool_locally(x, *settings, out_coordinate_map_key)._F


class MinkowskiLocalPoolingFunction(_LocalPoolingFunction):
    _transposed = False


class MinkowskiLocalPoolingTransposeFunction(_LocalPoolingFunction):
    _transposed = True


class MinkowskiGlobalPoolingFunction(Operation):
    @classmethod
    def apply(
        cls,
        input_features: torch.Tensor,
        pooling_mode: PoolingMode,
        in_coordinate_map_key: CoordinateMapKey,
        out_coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
    ) -> torch.Tensor:
        x = tensor_on(input_features, in_coordinate_map_key, coordinate_manager)
        return _pool_globally(x, pooling_mode, out_coordinate_map_key)._F
