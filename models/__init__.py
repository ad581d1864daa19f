"""Ready-made networks."""

from sparseconv.models._completion import Completion, CompletionNet
from sparseconv.models._convert import from_minkowski
from sparseconv.models._minkunet import (
    MinkUNet,
    MinkUNet14,
    MinkUNet18,
    MinkUNet34,
    MinkUNet34C,
    MinkUNet50,
    MinkUNet101,
)
from sparseconv.models._point_transformer import PointTransformerV3
from sparseconv.models._resnet import ResNet, ResNet14, ResNet18, ResNet34, ResNet50, ResNet101
from sparseconv.models._spvcnn import SPVCNN
from sparseconv.models._variants import VARIANTS, Variant

__all__ = [
    "SPVCNN",
    "VARIANTS",
    "Completion",
    "CompletionNet",
    "MinkUNet",
    "MinkUNet14",
    "MinkUNet18",
    "MinkUNet34",
    "MinkUNet34C",
    "MinkUNet50",
    "MinkUNet101",
    "PointTransformerV3",
    "ResNet",
    "ResNet14",
    "ResNet18",
    "ResNet34",
    "ResNet50",
    "ResNet101",
    "Variant",
    "from_minkowski",
]
