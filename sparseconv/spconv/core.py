"""spconv's choice of algorithm."""

from enum import Enum


class ConvAlgo(Enum):
    """A hint with no effect."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2
