"""The errors that bad input raises, as opposed to a fault in the library."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch


class InputError(ValueError):
    """A file, option or value that the user can mend. Its message says all there is to say."""


class UncountedPointsError(InputError):
    def __init__(self, counted: int, size: int) -> None:
        super().__init__(
            f"the file is damaged: its header counts {counted or 'no'} points, and leaves out "
            f"{size} bytes; the program that wrote it may not have finished, so export it again "
            "or correct the count"
        )


class DegreesError(InputError):
    def __init__(self, system: str) -> None:
        super().__init__(
            f"the coordinates are in degrees ({system}); reproject them to metres or feet"
        )


class GeocentricError(InputError):
    def __init__(self) -> None:
        super().__init__("the coordinates are geocentric, so z is not up; reproject them to a map")


class UnclearUnitsError(InputError):
    def __init__(self, cause: str, vertical: float | None = None) -> None:
        super().__init__(f"the header {cause}; give --units (units= in Python)")
        self.vertical = vertical
        """Metres in the unit of the heights, where that much is clear."""


class MissingExtraError(ImportError):
    """An optional package is absent or does not load. The message says how to install it."""


# What the user can cause and mend. Anything else is a fault of ours, and keeps its traceback.
USER_ERRORS = (InputError, MissingExtraError, OSError, MemoryError, torch.OutOfMemoryError)


class Translation:
    """Raises what ``translate`` makes of a block's error in its place, unless that is None.

    From Python 3.12 on, a generator that did this would leave the block's frames, and all the
    memory that they hold, in a reference cycle.
    """

    def __init__(self, translate: Callable[[BaseException], Exception | None]) -> None:
        self._translate = translate

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and (translated := self._translate(error)) is not None:
            try:
                raise translated from error
            finally:
                del translated  # its traceback holds this frame


def naming(name: str | os.PathLike[str]) -> Translation:
    """Put ``name`` before the message of any ``InputError`` that the block raises."""

    def named(error: BaseException) -> InputError | None:
        return InputError(f"{os.fspath(name)}: {error}") if isinstance(error, InputError) else None

    return Translation(named)
