"""Finds a font that has a caption's letters."""

import os
import unicodedata
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
_SYSTEM_FOLDERS = [
    "/usr/share/fonts",
    "/usr/local/share/fonts",
    "~/.local/share/fonts",
    "/System/Library/Fonts",
    "/Library/Fonts",
    "$WINDIR/Fonts",
]


def typeset(text: str, size: int) -> tuple[str, Font]:
    """The text to draw and its font. A letter that the font lacks becomes its code, which an empty box would hide."""
    if text.isascii():
        return text, _font(None, size)
    text = unicodedata.normalize("NFC", text)
    path, missing = _best_font(frozenset(letter for letter in text if not letter.isascii()))
    return "".join(f"<U+{ord(letter):04X}>" if letter in missing else letter for letter in text), _font(path, size)


@lru_cache(maxsize=32)
def _font(path: Path | None, size: int) -> Font:
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)


@lru_cache(maxsize=4096)
def _best_font(letters: frozenset[str]) -> tuple[Path | None, frozenset[str]]:
    """The first font that lacks the fewest of `letters`, and those that it lacks. It must have a score's digits too."""
    best: tuple[Path | None, frozenset[str]] = None, letters
    for path in _font_files():
        with suppress(OSError):  # a damaged font, or one with bitmaps of a fixed size
            font = ImageFont.truetype(path, 16, layout_engine=ImageFont.Layout.BASIC)
            box = bytes(font.getmask("\U0010ffff"))  # no font has this one
            missing = frozenset(letter for letter in letters | {"0"} if bytes(font.getmask(letter)) == box)
            if "0" not in missing and len(missing) < len(best[1]):
                best = path, missing
        if not best[1]:
            break
    return best


@cache
def _font_files() -> list[Path]:
    """Noto Sans CJK, which is installed with ovdet, then the system's fonts with the plain sans-serif ones first."""
    from noto_cjk_sans_jp_regular import FONT_PATH

    folders = [Path(os.path.expandvars(folder)).expanduser() for folder in _SYSTEM_FOLDERS]
    files = [path for folder in folders for path in folder.rglob("*.[ot]t[fc]") if "LastResort" not in path.name]
    files.sort(key=lambda path: ("Sans" not in path.name, len(path.stem.removesuffix("-Regular")), path))
    return [Path(str(FONT_PATH)), *files]
