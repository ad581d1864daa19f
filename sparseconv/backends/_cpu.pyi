from torch import Tensor

from sparseconv.backends._shared import *
from sparseconv.backends._shared import _Stream
from sparseconv.backends.contract import Pattern

instruction_sets: list[str]
bfloat16_channels: list[int]
has_openmp: bool

def spmm(
    pattern: Pattern, values: Tensor, dense: Tensor, out: Tensor, stream: _Stream, /
) -> None: ...
def count_product(
    a: Pattern, b: Pattern, cols: int, counts: Tensor, stream: _Stream, /
) -> None: ...
def spgemm(
    a: Pattern,
    a_values: Tensor,
    b: Pattern,
    b_values: Tensor,
    cols: int,
    row_offsets: Tensor,
    out_cols: Tensor,
    out: Tensor,
    stream: _Stream,
    /,
) -> None: ...
