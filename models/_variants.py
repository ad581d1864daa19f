"""The shapes of the MinkUNet family (Choy, Gwak and Savarese, CVPR 2019)."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Variant:
    """A U-Net of L levels below the input's: L stages down, then L stages up.

    ``planes`` and ``depths`` give each stage's width and number of blocks. ``stem`` and
    ``stem_size`` are the first convolution's width and kernel size. Bottleneck blocks put out
    four times their planes.
    """

    planes: tuple[int, ...]
    depths: tuple[int, ...]
    stem: int = 32
    stem_size: int = 5
    bottleneck: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "planes", tuple(self.planes))
        object.__setattr__(self, "depths", tuple(self.depths))
        if not self.planes or len(self.planes) % 2 or len(self.planes) != len(self.depths):
            raise ValueError(
                "planes and depths must have the same, even length; "
                f"got {len(self.planes)} and {len(self.depths)}"
            )
        if min(*self.planes, *self.depths, self.stem, self.stem_size) < 1:
            raise ValueError(f"every size must be at least 1, got {self}")


_DOWN = (32, 64, 128, 256)
_DEPTHS = {
    14: (1,) * 8,
    18: (2,) * 8,
    34: (2, 3, 4, 6, 2, 2, 2, 2),
    50: (2, 3, 4, 6, 2, 2, 2, 2),
    101: (2, 3, 4, 23, 2, 2, 2, 2),
}
_UP = {
    (14, ""): (256, 128, 96, 96),
    (14, "A"): (128, 128, 96, 96),
    (14, "B"): (128, 128, 128, 128),
    (14, "C"): (192, 192, 128, 128),
    (14, "D"): (384, 384, 384, 384),
    (18, ""): (256, 128, 96, 96),
    (18, "A"): (128, 128, 96, 96),
    (18, "B"): (128, 128, 128, 128),
    (18, "D"): (384, 384, 384, 384),
    (34, ""): (256, 128, 96, 96),
    (34, "A"): (256, 128, 64, 64),
    (34, "B"): (256, 128, 64, 32),
    (34, "C"): (256, 128, 96, 96),
    (50, ""): (256, 128, 96, 96),
    (101, ""): (256, 128, 96, 96),
}

VARIANTS: dict[str, Variant] = {
    "MinkUNetTiny": Variant((16, 32, 48, 64, 48, 32, 32, 16), (1,) * 8, stem=16, stem_size=3),
    **{
        f"MinkUNet{layers}{letter}": Variant(_DOWN + up, _DEPTHS[layers], bottleneck=layers >= 50)
        for (layers, letter), up in _UP.items()
    },
}
"""The named shapes of `MinkUNet`: a small "MinkUNetTiny", and "MinkUNet14", "18", "34", "50" and
"101". With other widths on the way up there are also "MinkUNet14A" to "14D", "18A", "18B", "18D"
and "34A" to "34C"."""
