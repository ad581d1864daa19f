"""One contract, met by the ``cuda``, ``cpu`` and ``portable`` back ends. Internal."""

from sparseconv.backends._options import options
from sparseconv.backends._select import backend_for, describe, select

__all__ = ["backend_for", "describe", "options", "select"]
