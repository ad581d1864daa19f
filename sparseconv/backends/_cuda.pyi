"""A call that takes an optional workspace returns the bytes that it lacked, or zero."""

from torch import Tensor

from sparseconv.backends._plans import *
from sparseconv.backends._shared import *
from sparseconv.backends._shared import _Stream
from sparseconv.backends.contract import Epilogue, Links, Norm, Pattern

MAX_SORTED_OFFSETS: int

class InsufficientResourcesError(RuntimeError): ...

class Math:
    def __init__(self, target: int, tf32: bool, /) -> None: ...

class Spgemm:
    def __init__(
        self,
        a: Pattern,
        a_values: Tensor,
        b: Pattern,
        b_values: Tensor,
        cols: int,
        row_offsets: Tensor,
        /,
    ) -> None: ...
    def estimate(self, buffer: Tensor | None, stream: _Stream, /) -> int: ...
    def compute(self, buffer: Tensor | None, stream: _Stream, /) -> int: ...
    def entries(self) -> int: ...
    def copy(self, cols: Tensor, values: Tensor, stream: _Stream, /) -> None: ...

def target(stream: _Stream, /) -> int: ...
def new_stream(priority: int, beside: _Stream, /) -> int: ...
def cusparse_version() -> str: ...
def spmm(
    pattern: Pattern,
    values: Tensor,
    dense: Tensor,
    out: Tensor,
    workspace: Tensor | None,
    stream: _Stream,
    /,
) -> int: ...
def pairs_bytes(links: Links, /) -> int: ...
def list_pairs(links: Links, pairs: Tensor, stream: _Stream, /) -> None: ...
def gather_gemm_scatter(
    feats: Tensor,
    weight: Tensor,
    links: Links,
    pairs: Tensor,
    sums: Tensor,
    math: Math,
    stream: _Stream,
    /,
) -> None: ...
def apply_epilogue(
    sums: Tensor, links: Links, epilogue: Epilogue, out: Tensor, stream: _Stream, /
) -> None: ...
def weight_gradient(
    feats: Tensor,
    grad: Tensor,
    links: Links,
    pairs: Tensor,
    out: Tensor,
    math: Math,
    workspace: Tensor | None,
    stream: _Stream,
    /,
) -> int: ...
def tiles_bytes(links: Links, /) -> int: ...
def sort_tiles(
    links: Links, tiles: Tensor, workspace: Tensor | None, stream: _Stream, /
) -> int: ...
def tile_width(links: Links, channels: int, math: Math, stream: _Stream, /) -> int: ...
def implicit_gemm(
    feats: Tensor,
    more_feats: Tensor | None,
    weight: Tensor,
    links: Links,
    tiles: Tensor | None,
    epilogue: Epilogue,
    out: Tensor,
    math: Math,
    is_packed: bool,
    packed: Tensor | None,
    stream: _Stream,
    /,
) -> int: ...
def batch_norm(
    feats: Tensor,
    norm: Norm,
    batches: Tensor | None,
    momentum: float | None,
    residual: Tensor | None,
    relu: bool,
    out: Tensor,
    statistics: Tensor,
    workspace: Tensor | None,
    stream: _Stream,
    /,
) -> int: ...
def normalise_again(
    feats: Tensor, statistics: Tensor, relu: bool, out: Tensor, stream: _Stream, /
) -> None: ...
def batch_norm_backward(
    feats: Tensor,
    out: Tensor | None,
    grad: Tensor,
    statistics: Tensor,
    relu: bool,
    for_feats: Tensor,
    for_weight: Tensor,
    for_bias: Tensor,
    for_residual: Tensor | None,
    workspace: Tensor | None,
    stream: _Stream,
    /,
) -> int: ...
