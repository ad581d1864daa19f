"""The user's choice of back end and algorithms."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from sparseconv.backends.torch_internals import context_of_backward, lending_context

_CHOICES = {
    "backend": ("auto", "portable", "cpu", "cuda"),
    "convolution": ("auto", "gather_gemm_scatter", "implicit_gemm"),
    "spmm": ("auto", "cusparse"),
    "instruction_set": ("auto", "amx", "avx512bf16", "avx512", "avx2", "neon", "neonbf16", "plain"),
}
CONVOLUTIONS = _CHOICES["convolution"]  # in the order of the native `Algorithm`


class Options(NamedTuple):
    backend: str = "auto"
    convolution: str = "auto"
    spmm: str = "auto"
    instruction_set: str = "auto"


_DEFAULTS = Options()
_current: ContextVar[Options | None] = ContextVar("sparseconv.options", default=None)
_open_blocks: list[Options] = []  # of all threads. With none, there is nothing to look up.


def chosen() -> Options:
    """This thread's options. Autograd's threads have those of the caller of ``backward``."""
    if not _open_blocks:
        return _DEFAULTS
    found = _current.get()
    if found is None and (context := context_of_backward()) is not None:
        found = context.get(_current)
    return found or _DEFAULTS


@contextmanager
def options(
    *,
    backend: str | None = None,
    convolution: str | None = None,
    spmm: str | None = None,
    instruction_set: str | None = None,
) -> Iterator[None]:
    """Choose implementations for this thread and its backward passes, until the block ends.

    Each option starts as ``"auto"``, and one that is left out keeps its value. ``convolution``
    and ``spmm`` choose among the CUDA back end's algorithms; the others have one of each.
    ``instruction_set`` chooses among the CPU back end's kernels that ``sparseconv info`` lists.
    """
    given = zip(_CHOICES, (backend, convolution, spmm, instruction_set), strict=True)
    changes = {name: value for name, value in given if value is not None}
    for name, value in changes.items():
        if value not in _CHOICES[name]:
            raise ValueError(f"options: {name} must be one of {_CHOICES[name]}, got {value!r}")
    inside = chosen()._replace(**changes)
    token = _current.set(inside)
    _open_blocks.append(inside)
    try:
        with lending_context():
            yield
    finally:
        _open_blocks.remove(inside)
        _current.reset(token)
