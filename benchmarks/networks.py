"""MinkUNet34C and a detector's backbone, from the layers of any library."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from libraries import Library

PLANES = (32, 64, 128, 256, 256, 128, 96, 96)
DEPTHS = (2, 3, 4, 6, 2, 2, 2, 2)
DETECTOR_PLANES = (16, 32, 64, 128)
STEM = 32
IN_CHANNELS = 4
CLASSES = 20


def norms(lib: Library, channels: int, folded: bool) -> list[nn.Module]:
    return [] if folded else [lib.norm(channels)]


class Block(nn.Module):
    def __init__(self, lib: Library, c_in: int, c_out: int, level: int, folded: bool) -> None:
        super().__init__()
        self.lib, self.relu = lib, lib.relu()
        self.body = nn.Sequential(
            lib.conv(c_in, c_out, 3, level, folded), *norms(lib, c_out, folded), lib.relu(),
            lib.conv(c_out, c_out, 3, level, folded), *norms(lib, c_out, folded),
        )  # fmt: skip
        self.shortcut = None
        if c_in != c_out:
            self.shortcut = nn.Sequential(
                lib.pointwise(c_in, c_out, folded), *norms(lib, c_out, folded)
            )

    def forward(self, x: Any) -> Any:
        shortcut = x if self.shortcut is None else self.shortcut(x)
        return self.relu(self.lib.add(self.body(x), shortcut))


class UNet(nn.Module):
    def __init__(self, lib: Library, folded: bool) -> None:
        super().__init__()
        self.lib = lib

        def tail(channels: int) -> list[nn.Module]:
            return [*norms(lib, channels, folded), lib.relu()]

        def blocks(c_in: int, stage: int, level: int) -> list[nn.Module]:
            widths = [c_in] + [PLANES[stage]] * (DEPTHS[stage] - 1)
            return [Block(lib, c, PLANES[stage], level, folded) for c in widths]

        widths = (STEM, *PLANES)
        self.stem = nn.Sequential(lib.conv(IN_CHANNELS, STEM, 5, 0, folded), *tail(STEM))
        self.encoders = nn.ModuleList(
            nn.Sequential(lib.down(c, c, level, folded), *tail(c), *blocks(c, level, level + 1))
            for level, c in enumerate(widths[:4])
        )
        self.ups, self.up_tails, self.decoders = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for stage, level in zip(range(4, 8), (3, 2, 1, 0), strict=True):
            self.ups.append(lib.up(widths[stage], PLANES[stage], level, folded))
            self.up_tails.append(nn.Sequential(*tail(PLANES[stage])))
            self.decoders.append(
                nn.Sequential(*blocks(PLANES[stage] + widths[level], stage, level))
            )
        self.head = lib.pointwise(PLANES[-1], CLASSES, True)

    def forward(self, x: Any) -> Any:
        x, skips = self.stem(x), []
        for encoder in self.encoders:
            skips.append(x)
            x = encoder(x)
        for up, tail, decoder in zip(self.ups, self.up_tails, self.decoders, strict=True):
            x = decoder(self.lib.cat(tail(up(x)), skips.pop()))
        return self.head(x)


class Detector(nn.Sequential):
    """The sparse backbone of CenterPoint: narrow layers, and strides that spread the sites."""

    def __init__(self, lib: Library, folded: bool) -> None:
        layers: list[nn.Module] = []
        for level, c in enumerate(DETECTOR_PLANES):
            entry = (
                lib.shrink(c // 2, c, folded) if level else lib.conv(IN_CHANNELS, c, 3, 0, folded)
            )
            layers += [entry, *norms(lib, c, folded), lib.relu()]
            layers += [Block(lib, c, c, level, folded) for _ in range(2)]
        super().__init__(*layers)
