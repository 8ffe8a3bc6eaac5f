"""Users' text as pixels: always plain, and legible even where no font has its characters."""

import functools
import importlib.util
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]

_PROBE_SIZE = 16
_UNASSIGNED = "\U0010fffd"
_LONGEST_TEXT = 120
_OPACITY = 170


def label_picture(text: str, size: int, background: Colour, *, max_width: int) -> Image.Image:
    """`text` in black or white on a translucent ground (RGBA), shortened in the middle to fit `max_width`."""
    margin = max(1, size // 5)
    kept = min(len(text), _LONGEST_TEXT)
    while True:
        shown = text if kept == len(text) else f"{text[: kept - kept // 2]}…{text[len(text) - kept // 2 :]}"
        runs = [(run, _font(path, size)) for run, path in _runs(shown)]
        width = round(sum(font.getlength(run) for run, font in runs)) + 2 * margin
        if width <= max_width or kept <= 1:
            break
        kept = min(kept - 1, kept * max_width // width)
    picture = Image.new("RGBA", (width, size + 2 * margin), (*background, _OPACITY))
    ink = "black" if Image.new("RGB", (1, 1), background).convert("L").tobytes()[0] > 128 else "white"
    x = float(margin)
    for run, font in runs:
        ImageDraw.Draw(picture).text((x, margin + 0.8 * size), run, fill=ink, font=font, anchor="ls")
        x += font.getlength(run)
    return picture


def _runs(text: str) -> list[tuple[str, str]]:
    """Stretches of `text` with the font file of each. What no font has is spelled as a code: [U+732B]."""
    runs: list[tuple[str, str]] = []
    for character in text:
        path = _font_with(character) if character.isprintable() else None
        if path is None:
            character, path = f"[U+{ord(character):04X}]", _default_font()
        if runs and runs[-1][1] == path:
            character = runs.pop()[0] + character
        runs.append((character, path))
    return runs


@functools.cache
def _default_font() -> str:
    """The DejaVu Sans that comes with matplotlib, which is slow to import."""
    spec = importlib.util.find_spec("matplotlib")
    assert spec is not None and spec.origin is not None
    return str(Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf")


@functools.cache
def _installed_fonts() -> list[str]:
    from matplotlib import font_manager

    def plain_first(path: str) -> tuple[bool, bool, str]:
        name = Path(path).name.lower()
        return any(style in name for style in ("bold", "italic", "oblique", "thin")), "sans" not in name, path

    # A last-resort font claims every character, and draws a placeholder for it.
    return sorted(
        (p for p in font_manager.findSystemFonts() if "lastresort" not in p.lower()), key=plain_first
    )


@functools.cache
def _font_with(character: str) -> str | None:
    if character.isascii() or _has_glyph(_default_font(), character):
        return _default_font()
    return next((path for path in _installed_fonts() if _has_glyph(path, character)), None)


def _has_glyph(path: str, character: str) -> bool:
    try:
        font = _font(path, _PROBE_SIZE)
        mask = font.getmask(character)
        return mask.getbbox() is not None and bytes(mask) != bytes(font.getmask(_UNASSIGNED))
    except OSError:  # a damaged font, or one of fixed-size bitmaps
        return False


@functools.lru_cache(maxsize=64)
def _font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)
