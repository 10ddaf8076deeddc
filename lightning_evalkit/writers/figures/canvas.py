"""An image to draw on. Each pixel is one byte, an index into a palette, which is quick to draw and to compress."""

import io
import zlib
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageColor

from lightning_evalkit.writers.figures.fonts import MAX_OPACITY, text_mask

# About twice the size of TensorBoard's cards.
WIDTH = 640
HEIGHT = 400
MARGIN = 8

TITLE_SIZE = 23
TEXT_SIZE = 21
SMALL_TEXT_SIZE = 19

# The palette from WHITE to DARK is one gradient, so the mean of two of these indices is a blend of their colours.
WHITE = 0
PALE_BLUE = 22
LIGHT_BLUE = 75
BLUE = 175
DARK = 239
_GRADIENT = {WHITE: "#ffffff", 60: "#bcd4ea", 120: "#6ba3d1", BLUE: "#21619f", DARK: "#0b1a30"}

# The rest of the palette is Paul Tol's colours, which colour-blind people can tell apart.
_LINE_COLOUR_CODES = "#0077bb #ee7733 #009988 #cc3311 #33bbee #ee3377 #332288 #999933 #882255 #999999".split()  # noqa: SIM905
LINE_COLOURS = range(DARK + 1, DARK + 1 + len(_LINE_COLOUR_CODES))

_LINE_RADIUS = 1.5


def _make_palette() -> bytes:
    stops = np.array([ImageColor.getrgb(code) for code in _GRADIENT.values()])
    indices = np.arange(DARK + 1)
    gradient = np.column_stack([np.interp(indices, list(_GRADIENT), channel) for channel in stops.T])
    line_colours = [ImageColor.getrgb(code) for code in _LINE_COLOUR_CODES]
    return np.vstack([gradient, line_colours]).astype(np.uint8).tobytes()


_PALETTE = _make_palette()


class Canvas:
    """A white image, or a copy of `background`. Positions are pixels from the top left corner."""

    def __init__(self, background: "Canvas | None" = None) -> None:
        self.pixels: np.ndarray
        if background is None:
            self.pixels = np.full((HEIGHT, WIDTH), WHITE, np.uint8)
        else:
            self.pixels = background.pixels.copy()

    def title(self, text: str) -> None:
        self.text(MARGIN, 17, text, TITLE_SIZE)

    def text(
        self,
        x: float,
        y: float,
        text: str,
        size: int = TEXT_SIZE,
        *,
        align: float = 0,
        colour: int = DARK,
        background: int = WHITE,
        vertical: bool = False,
    ) -> None:
        """Draw one line. It starts at the point with `align=0`, and ends there with 1. Vertical text reads upwards."""
        patch = text_pixels(text, size, colour, background, vertical)
        height, width = patch.shape
        if vertical:
            left = int(x - width * 0.5)
            top = int(y - height * (1 - align))
        else:
            left = int(x - width * align)
            top = int(y - height * 0.5)
        left = max(left, 0)
        top = max(top, 0)
        self.pixels[top : top + height, left : left + width] = patch[: HEIGHT - top, : WIDTH - left]

    def rectangle(self, left: float, top: float, right: float, bottom: float, colour: int) -> None:
        self.pixels[int(top) : int(bottom), int(left) : int(right)] = colour

    def line(self, x: np.ndarray, y: np.ndarray, colour: int) -> None:
        """Join the points, by drawing a dot at each pixel of the way."""
        distances = np.zeros(len(x))
        np.cumsum(np.hypot(x[1:] - x[:-1], y[1:] - y[:-1]), out=distances[1:])
        steps = np.arange(distances[-1] + 1)
        self.dots(np.interp(steps, distances, x), np.interp(steps, distances, y), _LINE_RADIUS, colour)

    def dots(self, x: np.ndarray, y: np.ndarray, radius: float, colour: int) -> None:
        centres = np.rint(y).astype(int) * WIDTH + np.rint(x).astype(int)
        self.pixels.put(centres[:, None] + _dot_offsets(radius), colour)

    def png(self) -> bytes:
        image = Image.fromarray(self.pixels)
        image.putpalette(_PALETTE)
        file = io.BytesIO()
        image.save(file, "PNG", compress_level=1, compress_type=zlib.Z_RLE)
        return file.getvalue()


@lru_cache(maxsize=4096)
def text_pixels(text: str, size: int, colour: int, background: int, vertical: bool) -> np.ndarray:
    """One line of text as palette indices."""
    patch = _colours_by_opacity(colour, background).take(text_mask(text, size))
    return np.rot90(patch) if vertical else patch


@cache
def _colours_by_opacity(colour: int, background: int) -> np.ndarray:
    return np.linspace(background, colour, MAX_OPACITY + 1).astype(np.uint8)


@cache
def _dot_offsets(radius: float) -> np.ndarray:
    """The pixels of a dot, as offsets from its centre in the flattened image."""
    reach = int(radius)
    y, x = np.mgrid[-reach : reach + 1, -reach : reach + 1]
    return (y * WIDTH + x)[np.hypot(x, y) <= radius]
