"""Putting the failures that a user can mend into words."""

from __future__ import annotations

from sparseconv.io.errors import Translation


def explain(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory. {error}".strip()
    return str(error)


def memory_errors() -> Translation:
    """Raise ``MemoryError`` where torch, on the host, has only a ``RuntimeError`` for it."""

    def translate(error: BaseException) -> MemoryError | None:
        _, found, cause = str(error).partition("DefaultCPUAllocator: ")
        return MemoryError(cause) if found and isinstance(error, RuntimeError) else None

    return Translation(translate)
