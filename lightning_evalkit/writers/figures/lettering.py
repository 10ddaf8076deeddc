"""Text as pixels, in a font that has its letters."""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from lightning_evalkit.report.text import printable

# Pillow's own font has little but ASCII. These come with Linux, macOS or Windows.
SYSTEM_FONTS = (
    "DejaVuSans.ttf",
    "NotoSansCJK-Regular.ttc",
    "Arial Unicode.ttf",
    "segoeui.ttf",
    "msyh.ttc",
    "malgun.ttf",
    "Nirmala.ttf",
)
_PROBE_SIZE = 20
# More than fits into any figure.
_MOST_LETTERS = 60
# Few shades make small files.
SHADES = 5


@lru_cache(maxsize=4096)
def mask(text: str, size: int) -> np.ndarray:
    """The ink of one line, from 0 to SHADES. All lines of a size have the same height and baseline."""
    if len(text) > 1 and not text.strip("0123456789."):
        # Numbers are new in every epoch, and FreeType is slow.
        return np.concatenate([mask(digit, size) for digit in text], axis=1)
    font = _font_for(text, size) or _built_in(size)
    image = Image.new("L", (math.ceil(font.getlength(text)), round(size * 1.3)))
    ImageDraw.Draw(image).text((0, size), text, fill=255, font=font, anchor="ls")
    # Softened: TensorBoard shrinks a picture by dropping pixels, which would turn a crisp 5 into a 6.
    ink = np.asarray(image.filter(ImageFilter.BoxBlur(0.35))) / 190
    return (np.minimum(ink, 1) * SHADES).round().astype(np.uint8)


def text_width(text: str, size: int) -> int:
    return mask(text, size).shape[1]


def labels(names: Sequence[str], indices: Sequence[int], size: int, width: int) -> list[str]:
    """The names at `indices`, drawable within `width`. Those that would look alike get their index."""
    fitted = [_fitted(names[index], index, size, width, numbered=False) for index in indices]
    owners: dict[str, set[int]] = {}
    for label, index in zip(fitted, indices, strict=True):
        owners.setdefault(label, set()).add(index)
    return [
        label if len(owners[label]) == 1 else _fitted(names[index], index, size, width, numbered=True)
        for label, index in zip(fitted, indices, strict=True)
    ]


@lru_cache(maxsize=4096)
def _fitted(name: str, index: int, size: int, width: int, numbered: bool) -> str:
    text = printable(name).strip()
    if not text or _font_for(text, size) is None:
        text, numbered = text.encode("ascii", "backslashreplace").decode(), True
    prefix = f"#{index} " if numbered else ""
    font = _font_for(prefix + text, size)
    if font is None:
        return prefix.strip()
    label = prefix + text
    kept = min(len(text), _MOST_LETTERS)
    while kept and font.getlength(label) > width:
        kept -= 1
        # Long names tend to differ at one of their ends.
        tail = kept // 3
        label = f"{prefix}{text[: kept - tail]}..{text[len(text) - tail :]}"
    return label if _font_for(label, size) else f"#{index}"


def _font_for(text: str, size: int) -> ImageFont.FreeTypeFont | None:
    if text.isascii():
        return _built_in(size)
    # Without Raqm, joined and right-to-left scripts come out as another word.
    shaped = any(unicodedata.bidirectional(c) in ("R", "AL") or unicodedata.category(c)[0] == "M" for c in text)
    for file in _candidates(text):
        font = _installed(file, size)
        if font is None or (shaped and font.layout_engine != ImageFont.Layout.RAQM):
            continue
        if all(_has_glyph(file, letter) for letter in text):
            return font
    return None


def _candidates(text: str) -> Iterator[str]:
    yield from SYSTEM_FONTS
    for letter in text:
        if not letter.isascii():
            script = unicodedata.name(letter, "").partition(" ")[0]
            yield f"NotoSans{script.title()}-Regular.ttf"


@cache
def _built_in(size: int) -> ImageFont.FreeTypeFont:
    font = ImageFont.load_default(size)
    if not isinstance(font, ImageFont.FreeTypeFont):
        raise ImportError("this Pillow was built without FreeType. Install Pillow from a wheel")
    return font


@cache
def _installed(file: str, size: int) -> ImageFont.FreeTypeFont | None:
    try:
        return ImageFont.truetype(file, size)
    except OSError:
        return None


@lru_cache(maxsize=16384)
def _has_glyph(file: str, letter: str) -> bool:
    """A font draws the same box for every letter that it lacks, and no font has U+FFFF."""
    return _pixels(file, letter) != _pixels(file, "\uffff")


def _pixels(file: str, letter: str) -> bytes:
    image = Image.new("L", (3 * _PROBE_SIZE,) * 2)
    ImageDraw.Draw(image).text((_PROBE_SIZE,) * 2, letter, fill=255, font=_probe(file))
    return image.tobytes()


@cache
def _probe(file: str) -> ImageFont.FreeTypeFont:
    # The basic layout adds no dotted circle to a lone mark.
    return ImageFont.truetype(file, _PROBE_SIZE, layout_engine=ImageFont.Layout.BASIC)
