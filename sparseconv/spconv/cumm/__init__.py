"""What code for spconv uses of its companion package, cumm."""

from sparseconv.spconv.cumm import tensorview

__all__ = ["tensorview"]
