"""Text in any script, from the fonts that the system has."""

from __future__ import annotations

import itertools
import logging
import os
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import cast

from PIL import ImageDraw, ImageFont, features

from .tables import printable

logger = logging.getLogger(__name__)

Font = ImageFont.FreeTypeFont

FONT_FOLDERS = (
    *("~/.fonts", "~/.local/share/fonts", "/usr/local/share/fonts", "/usr/share/fonts"),
    *("~/Library/Fonts", "/Library/Fonts", "/System/Library/Fonts"),
    *("$LOCALAPPDATA/Microsoft/Windows/Fonts", "$WINDIR/Fonts"),
)
_NO_CHARACTER = "\U0010ffff"  # every font draws this as it does what it lacks
_PROBE_SIZE = 24
_STYLES = ("bold", "italic", "oblique", "condensed", "light", "thin", "black", "mono", "serif")


class Lettering:
    """One line of ``text``. What no font can draw is spelt in Latin letters, with a notice."""

    def __init__(self, text: str, size: int) -> None:
        self._runs = [(part, _font(path, size)) for part, path in _runs(printable(text))]
        self.width = sum(font.getlength(part) for part, font in self._runs)
        self._size = size

    def draw(self, draw: ImageDraw.ImageDraw, x: float, y: float, color: tuple[int, ...]) -> None:
        """From ``x`` to the right, with its middle at the height ``y``."""
        for part, font in self._runs:
            draw.text((x, y + 0.35 * self._size), part, color, font, anchor="ls")
            x += font.getlength(part)


def _runs(text: str) -> list[tuple[str, Path | None]]:
    """Stretches of ``text`` with the font for each. None is Pillow's own, which has ASCII."""
    if text.isascii():
        return [(text, None)]
    if _needs_shaping(text) and not features.check("raqm"):
        return _in_latin(text, "install FriBiDi, with which Pillow joins and orders its letters")
    # One font for all of it keeps the order of text that runs from right to left.
    if whole := next(_fonts_with(text), None):
        return [(text, whole)]
    runs: list[tuple[str, Path | None]] = []
    for _, letters in itertools.groupby(text, _script):
        part = "".join(letters)
        if part.isascii() or (path := next(_fonts_with(part), None)):
            runs.append((part, None if part.isascii() else path))
        else:
            return _in_latin(text, "install a font that has its script, such as one of Noto")
    return runs


def _in_latin(text: str, cure: str) -> list[tuple[str, Path | None]]:
    from anyascii import anyascii

    latin = anyascii(text)
    logger.warning("the picture spells %s as %s; %s", text, latin, cure)
    return [(latin, None)]


def _script(character: str) -> str:
    return "" if character.isascii() else unicodedata.name(character, "?").split()[0]


def _needs_shaping(text: str) -> bool:
    backwards = any(unicodedata.bidirectional(c) in ("R", "AL") for c in text)
    return backwards or any(unicodedata.category(c) == "Mc" for c in text)


def _fonts_with(text: str) -> Iterator[Path]:
    letters = sorted(set(text) - {" "}, reverse=True)
    return (path for path in _system_fonts(FONT_FOLDERS) if all(_has(path, c) for c in letters))


@cache
def _system_fonts(folders: tuple[str, ...]) -> list[Path]:
    """Plain styles come first."""
    roots = (Path(os.path.expanduser(os.path.expandvars(folder))) for folder in folders)
    files = (path for root in roots if root.is_absolute() for path in root.rglob("*"))
    fonts = [path for path in files if path.suffix.lower() in (".ttf", ".otf", ".ttc")]
    # macOS has a font that draws a box with the name of its script for any character.
    fonts = [path for path in fonts if not path.name.startswith("LastResort")]
    return sorted(fonts, key=lambda path: (sum(s in path.name.lower() for s in _STYLES), path))


@cache
def _has(path: Path, character: str) -> bool:
    with suppress(OSError, ValueError):  # a damaged font, or one of bitmaps in another size
        font = _font(path, _PROBE_SIZE, ImageFont.Layout.BASIC)
        drawn, lacking = (bytes(font.getmask(c)) for c in (character, _NO_CHARACTER))
        return drawn != lacking and any(drawn)
    return False


@lru_cache(maxsize=32)
def _font(path: Path | None, size: int, layout: ImageFont.Layout | None = None) -> Font:
    if path is None:
        return cast(Font, ImageFont.load_default(size))
    return ImageFont.truetype(path, size, layout_engine=layout)
