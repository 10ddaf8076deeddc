"""Turns text into pixels, with a font that has its letters, and shortens class names to fit."""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from lightning_evalkit.report.text import printable

# Pillow's own font has little more than ASCII. These fonts come with Linux, macOS or Windows.
SYSTEM_FONTS = (
    "DejaVuSans.ttf",
    "NotoSansCJK-Regular.ttc",
    "Arial Unicode.ttf",
    "segoeui.ttf",
    "msyh.ttc",
    "malgun.ttf",
    "Nirmala.ttf",
)
# Few levels of opacity make small files.
MAX_OPACITY = 5
# This is more than fits into any figure.
_MAX_NAME_LENGTH = 60
_GLYPH_TEST_SIZE = 20


@lru_cache(maxsize=4096)
def text_mask(text: str, size: int) -> np.ndarray:
    """The opacity of each pixel of a line, up to MAX_OPACITY. Lines of one size share their height and baseline."""
    is_number = not text.strip("0123456789.")
    if is_number and len(text) > 1:
        # Numbers change in every epoch and FreeType is slow, so they are made of cached digits.
        return np.concatenate([text_mask(digit, size) for digit in text], axis=1)
    font = _font_for(text, size) or _built_in_font(size)
    image = Image.new("L", (math.ceil(font.getlength(text)), round(size * 1.3)))
    ImageDraw.Draw(image).text((0, size), text, fill=255, font=font, anchor="ls")
    # TensorBoard shrinks an image by dropping pixels. Without the blur, that could turn a 5 into a 6.
    blurred = np.asarray(image.filter(ImageFilter.BoxBlur(0.35)))
    opacity = np.minimum(blurred / 190, 1)
    return (opacity * MAX_OPACITY).round().astype(np.uint8)


def text_width(text: str, size: int) -> int:
    return text_mask(text, size).shape[1]


def fit_class_names(class_names: Sequence[str], indices: Sequence[int], size: int, width: int) -> list[str]:
    """The names at `indices`, each shortened to `width` pixels. Names that would look the same get their index."""
    labels = [_fit_name(class_names[index], index, size, width, with_index=False) for index in indices]
    classes_by_label: dict[str, set[int]] = {}
    for label, index in zip(labels, indices, strict=True):
        classes_by_label.setdefault(label, set()).add(index)
    for position, index in enumerate(indices):
        if len(classes_by_label[labels[position]]) > 1:
            labels[position] = _fit_name(class_names[index], index, size, width, with_index=True)
    return labels


@lru_cache(maxsize=4096)
def _fit_name(name: str, index: int, size: int, width: int, with_index: bool) -> str:
    text = printable(name).strip()
    if not text or _font_for(text, size) is None:
        text = text.encode("ascii", "backslashreplace").decode()
        with_index = True
    prefix = f"#{index} " if with_index else ""
    label = prefix + text
    font = _font_for(label, size)
    if font is None:
        return prefix.strip()
    length = min(len(text), _MAX_NAME_LENGTH)
    while length > 0 and font.getlength(label) > width:
        length -= 1
        # Long names often differ only at their start or their end, so keep both.
        end_length = length // 3
        start = text[: length - end_length]
        end = text[len(text) - end_length :]
        label = f"{prefix}{start}..{end}"
    return label if _font_for(label, size) else f"#{index}"


def _font_for(text: str, size: int) -> ImageFont.FreeTypeFont | None:
    """The first font that can draw all of `text`."""
    if text.isascii():
        return _built_in_font(size)
    needs_raqm = any(_needs_shaping(letter) for letter in text)
    for file in _candidate_font_files(text):
        font = _installed_font(file, size)
        if font is None:
            continue
        if needs_raqm and font.layout_engine != ImageFont.Layout.RAQM:
            continue
        if all(_has_glyph(file, letter) for letter in text):
            return font
    return None


def _needs_shaping(letter: str) -> bool:
    """Without the Raqm layout engine, right-to-left letters and combining marks come out as another word."""
    return unicodedata.bidirectional(letter) in ("R", "AL") or unicodedata.category(letter).startswith("M")


def _candidate_font_files(text: str) -> Iterator[str]:
    yield from SYSTEM_FONTS
    for letter in text:
        if not letter.isascii():
            # A letter's Unicode name starts with its script, as in "THAI CHARACTER KO KAI".
            script = unicodedata.name(letter, "").partition(" ")[0]
            yield f"NotoSans{script.title()}-Regular.ttf"


@cache
def _built_in_font(size: int) -> ImageFont.FreeTypeFont:
    font = ImageFont.load_default(size)
    if not isinstance(font, ImageFont.FreeTypeFont):
        raise ImportError("this Pillow was built without FreeType, so it cannot draw text. Install Pillow from a wheel")
    return font


@cache
def _installed_font(file: str, size: int) -> ImageFont.FreeTypeFont | None:
    try:
        return ImageFont.truetype(file, size)
    except OSError:
        return None


@lru_cache(maxsize=16384)
def _has_glyph(file: str, letter: str) -> bool:
    """A font draws the same box for every letter that it lacks, and no font has U+FFFF."""
    return _glyph_pixels(file, letter) != _glyph_pixels(file, "\uffff")


def _glyph_pixels(file: str, letter: str) -> bytes:
    size = _GLYPH_TEST_SIZE
    image = Image.new("L", (3 * size, 3 * size))
    ImageDraw.Draw(image).text((size, size), letter, fill=255, font=_glyph_test_font(file))
    return image.tobytes()


@cache
def _glyph_test_font(file: str) -> ImageFont.FreeTypeFont:
    # The basic layout adds no dotted circle to a combining mark that stands alone.
    return ImageFont.truetype(file, _GLYPH_TEST_SIZE, layout_engine=ImageFont.Layout.BASIC)
