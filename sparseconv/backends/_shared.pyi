"""What `_cpu` and `_cuda` both define. The headers in src/common say what each does."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from sparseconv.backends.contract import Epilogue, Links, Norm, Pattern, Sites
from sparseconv.backends.native import Native

_Stream: TypeAlias = tuple[int, int]

class Settings:
    def __init__(self, target: int, tf32: bool, algorithm: int, /) -> None: ...

class Reach:
    def __init__(
        self,
        offsets: Tensor,
        most: int,
        lattice: Sequence[int],
        scale: Sequence[int],
        divides: bool,
        bounds: Sequence[int],
        /,
    ) -> None: ...

class Curve:
    def __init__(
        self,
        hilbert: bool,
        axes: Sequence[int],
        stride: Sequence[int],
        levels: int,
        batch_bits: int,
        /,
    ) -> None: ...

class DenseLayout:
    def __init__(
        self,
        samples: int,
        shape: Sequence[int],
        origin: Sequence[int],
        stride: Sequence[int],
        channels_last: bool,
        /,
    ) -> None: ...

class ProgramPlan:
    arena_bytes: int
    constant_bytes: int
    grids: list[int]
    def __init__(
        self,
        types: Sequence[Any],
        stages: Sequence[Any],
        external: Sequence[int],
        constant: Sequence[int],
        capacities: Sequence[int],
        settings: Settings,
        stream: _Stream,
        /,
    ) -> None: ...
    def offset(self, value: int, /) -> int: ...

class Executor:
    def __init__(self, plan: ProgramPlan, arena: Tensor, constants: Tensor, /) -> None: ...
    def bind(self, addresses: Sequence[int], /) -> None: ...
    def prepare(self, stream: _Stream, /) -> None: ...
    def write_sites(self, grid: int, sites: Sites, stream: _Stream, /) -> None: ...
    def write_features(self, value: int, feats: Tensor, stream: _Stream, /) -> None: ...
    def run(self, stage: int, stream: _Stream, /) -> None: ...
    def statuses(self, stream: _Stream, /) -> list[list[int]]: ...

def hash_table_bytes(rows: int, /) -> int: ...
def build_hash_table(
    sites: Sites, table: Tensor, survey: Tensor | None, stream: _Stream, /
) -> None: ...
def cells_workspace_bytes(rows: int, /) -> int: ...
def cells(
    sites: Sites,
    stride: Sequence[int],
    coords: Tensor,
    inverse: Tensor | None,
    status: Tensor,
    workspace: Tensor,
    stream: _Stream,
    /,
) -> None: ...
def neighbours(
    sites: Sites,
    hash_table: Tensor,
    queries: Sites,
    offsets: Tensor,
    scale: Sequence[int],
    mirror: bool,
    table: Tensor,
    stream: _Stream,
    /,
) -> None: ...
def transpose(links: Links, transposed: Tensor, stream: _Stream, /) -> None: ...
def average_workspace_bytes(pattern: Pattern, /) -> int: ...
def average_weights(
    pattern: Pattern, values: Tensor, workspace: Tensor, stream: _Stream, /
) -> None: ...
def sddmm(
    pattern: Pattern, left: Tensor, right: Tensor, out: Tensor, stream: _Stream, /
) -> None: ...
def row_argmax(pattern: Pattern, dense: Tensor, winners: Tensor, stream: _Stream, /) -> None: ...
def route(
    transposed: Pattern, winners: Tensor, grad: Tensor, out: Tensor, stream: _Stream, /
) -> None: ...
def reach_workspace_bytes(rows: int, most: int, /) -> int: ...
def count_reached(
    sites: Sites, rule: Reach, capacity: int, status: Tensor, workspace: Tensor, stream: _Stream, /
) -> None: ...
def write_reached(
    sites: Sites, rule: Reach, coords: Tensor, workspace: Tensor, stream: _Stream, /
) -> None: ...
def order_along(
    backend: Native, sites: Sites, curve: Curve, order: Tensor, settings: Settings, /
) -> None: ...
def to_dense(
    feats: Tensor, sites: Sites, layout: DenseLayout, dense: Tensor, stream: _Stream, /
) -> None: ...
def from_dense(
    dense: Tensor, sites: Sites, layout: DenseLayout, feats: Tensor, stream: _Stream, /
) -> None: ...
def permute(backend: Native, feats: Tensor, order: Tensor, undoes: bool, /) -> Tensor: ...
def convolve(
    backend: Native,
    feats: Tensor,
    weight: Tensor,
    links: Links,
    epilogue: Epilogue,
    groups: int,
    transposed: bool,
    settings: Settings,
    /,
) -> Tensor: ...
def weight_gradient(
    backend: Native,
    feats: Tensor,
    grad: Tensor,
    links: Links,
    out: Tensor,
    groups: int,
    settings: Settings,
    /,
) -> None: ...
def normalise(
    backend: Native, feats: Tensor, norm: Norm, residual: Tensor | None, relu: bool, /
) -> Tensor: ...
def batch_norm(
    backend: Native,
    feats: Tensor,
    norm: Norm,
    batches: Tensor | None,
    momentum: float | None,
    residual: Tensor | None,
    relu: bool,
    /,
) -> tuple[Tensor, Tensor]: ...
def batch_norm_again(
    backend: Native, feats: Tensor, statistics: Tensor, relu: bool, /
) -> Tensor: ...
def batch_norm_backward(
    backend: Native,
    feats: Tensor,
    out: Tensor | None,
    statistics: Tensor,
    grad: Tensor,
    relu: bool,
    /,
) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...

class SavedProgram:
    weights: list[str]
    def __init__(self, document: Any, tensors: dict[str, tuple[str, list[int]]], /) -> None: ...
    def dtype(self, value: int, /) -> int: ...
    def grid(self, value: int, /) -> int: ...

class Session:
    def __init__(
        self,
        program: SavedProgram,
        weights: Sequence[int],
        settings: Settings,
        allocate: Callable[[int], Tensor],
        /,
    ) -> None: ...
    def run(
        self,
        coords: Tensor,
        features: Tensor,
        samples: int,
        shape: Sequence[int],
        stream: _Stream,
        /,
    ) -> None: ...
    def samples(self) -> int: ...
    def rows(self, output: int, /) -> int: ...
    def read(
        self, output: int, coords: Tensor | None, features: Tensor | None, stream: _Stream, /
    ) -> None: ...
    def bytes(self) -> int: ...

def program_text(metadata: dict[str, str], /) -> str: ...
def check_checksum(metadata: dict[str, str], found: int, /) -> None: ...
