from torch import Tensor

from sparseconv.backends._plans import *
from sparseconv.backends._shared import *
from sparseconv.backends._shared import Settings, _Stream
from sparseconv.backends.contract import Pattern
from sparseconv.backends.native import Native

architectures: str
toolkit: str

class InsufficientResourcesError(RuntimeError): ...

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
def kernel_target(major: int, code: int, has_hopper_kernels: bool, /) -> int: ...
def new_stream(priority: int, beside: _Stream, /) -> int: ...
def linear(
    backend: Native,
    feats: Tensor,
    weight: Tensor,
    out_first: bool,
    bias: Tensor | None,
    settings: Settings,
    /,
) -> Tensor: ...
def cusparse_version() -> str: ...
def spmm(
    backend: Native,
    pattern: Pattern,
    values: Tensor,
    dense: Tensor,
    out: Tensor,
    settings: Settings,
    /,
) -> None: ...
