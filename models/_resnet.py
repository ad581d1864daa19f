"""ResNet classifiers (He, Zhang, Ren and Sun, CVPR 2016)."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from sparseconv.backends import checks
from sparseconv.models._blocks import stage
from sparseconv.nn import ConvNormAct, GlobalAvgPool
from sparseconv.tensor.sparse_tensor import SparseTensor, require_sparse


class ResNet(nn.Module):
    """Gives logits [batch_size, num_classes] for a batch of 3-D shapes.

    Stage i halves the resolution and has ``depths[i]`` blocks of ``planes[i]`` channels, or as
    bottlenecks four times as many.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        depths: Sequence[int] = (2, 2, 2, 2),
        planes: Sequence[int] = (64, 128, 256, 512),
        bottleneck: bool = False,
    ) -> None:
        super().__init__()
        if not planes or len(planes) != len(depths):
            raise ValueError(
                f"depths and planes must have one length above zero, got {depths} and {planes}"
            )
        width = planes[0]
        self.stem, self.stages = ConvNormAct(in_channels, width, 3), nn.Sequential()
        for channels, depth in zip(planes, depths, strict=True):
            blocks, width = stage(width, channels, checks.positive("depths", depth), bottleneck, 2)
            self.stages.append(blocks)
        self.pool = GlobalAvgPool()
        self.head = nn.Linear(width, checks.positive("num_classes", num_classes))

    def forward(self, x: SparseTensor) -> Tensor:
        require_sparse(type(self).__name__, x)
        x._stride_ahead(len(self.stages))
        return self.head(self.pool(self.stages(self.stem(x))).features)


class _Named(ResNet):
    _depths: tuple[int, ...]
    _bottleneck = False

    def __init__(self, in_channels: int, num_classes: int) -> None:
        super().__init__(in_channels, num_classes, self._depths, bottleneck=self._bottleneck)


class ResNet14(_Named):
    """`ResNet` with 1, 1, 1 and 1 blocks."""

    _depths = 1, 1, 1, 1


class ResNet18(_Named):
    """`ResNet` with 2, 2, 2 and 2 blocks."""

    _depths = 2, 2, 2, 2


class ResNet34(_Named):
    """`ResNet` with 3, 4, 6 and 3 blocks."""

    _depths = 3, 4, 6, 3


class ResNet50(_Named):
    """`ResNet` with 3, 4, 6 and 3 bottleneck blocks."""

    _depths, _bottleneck = (3, 4, 6, 3), True


class ResNet101(_Named):
    """`ResNet` with 3, 4, 23 and 3 bottleneck blocks."""

    _depths, _bottleneck = (3, 4, 23, 3), True
