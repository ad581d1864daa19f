"""spconv 2.3.8's API, on sparseconv's kernels. docs/spconv.md lists every difference."""

from sparseconv.spconv import _left_out, constants, core, pytorch, utils
from sparseconv.spconv._install import install
from sparseconv.spconv.core import ConvAlgo

__version__ = "2.3.8"  # projects parse this, and some cannot take a suffix
__all__ = ["ConvAlgo", "constants", "core", "install", "pytorch", "utils"]

_left_out.explain_all()
