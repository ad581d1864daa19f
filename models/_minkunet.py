"""The MinkUNet family."""

from __future__ import annotations

from torch import nn

from sparseconv.models._blocks import stage
from sparseconv.models._variants import VARIANTS, Variant
from sparseconv.nn import ConvNormAct, Linear
from sparseconv.tensor.sparse_tensor import SparseTensor, cat, require_sparse


class MinkUNet(nn.Module):
    """A residual U-Net that gives ``num_classes`` logits at each input site, in the same order.

    ``variant`` is a name in `VARIANTS`, or a `Variant` of your own.
    """

    _default = "MinkUNet34C"

    def __init__(
        self, in_channels: int, num_classes: int, variant: str | Variant | None = None
    ) -> None:
        super().__init__()
        variant = self._default if variant is None else variant
        if not isinstance(variant, Variant):
            if variant not in VARIANTS:
                raise ValueError(f"unknown model {variant!r}; choose from {', '.join(VARIANTS)}")
            variant = VARIANTS[variant]
        self.variant = variant
        levels, width = len(variant.planes) // 2, variant.stem
        stages = list(zip(variant.planes, variant.depths, strict=True))

        self.stem = ConvNormAct(in_channels, width, variant.stem_size)
        self.downs, self.encoders, skips = nn.ModuleList(), nn.ModuleList(), []
        for planes, depth in stages[:levels]:
            skips.append(width)
            self.downs.append(ConvNormAct(width, width, 2, 2))
            blocks, width = stage(width, planes, depth, variant.bottleneck)
            self.encoders.append(blocks)
        self.ups, self.decoders = nn.ModuleList(), nn.ModuleList()
        for planes, depth in stages[levels:]:
            self.ups.append(ConvNormAct(width, planes, 2, 2, transposed=True))
            blocks, width = stage(planes + skips.pop(), planes, depth, variant.bottleneck)
            self.decoders.append(blocks)
        self.head = Linear(width, num_classes)

    def forward(self, x: SparseTensor) -> SparseTensor:
        require_sparse(type(self).__name__, x)
        x._stride_ahead(len(self.downs))
        x, skips = self.stem(x), []
        for down, encoder in zip(self.downs, self.encoders, strict=True):
            skips.append(x)
            x = encoder(down(x))
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = cat([up(x), skips.pop()])
            x = decoder(x)
        return self.head(x)


class MinkUNet14(MinkUNet):
    """`MinkUNet`, by default in the variant "MinkUNet14"."""

    _default = "MinkUNet14"


class MinkUNet18(MinkUNet):
    """`MinkUNet`, by default in the variant "MinkUNet18"."""

    _default = "MinkUNet18"


class MinkUNet34(MinkUNet):
    """`MinkUNet`, by default in the variant "MinkUNet34"."""

    _default = "MinkUNet34"


class MinkUNet34C(MinkUNet):
    """`MinkUNet`, by default in the variant "MinkUNet34C"."""

    _default = "MinkUNet34C"


class MinkUNet50(MinkUNet):
    """`MinkUNet`, by default in the variant "MinkUNet50"."""

    _default = "MinkUNet50"


class MinkUNet101(MinkUNet):
    """`MinkUNet`, by default in the variant "MinkUNet101"."""

    _default = "MinkUNet101"
