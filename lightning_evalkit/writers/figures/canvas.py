"""A picture of one byte a pixel, which is quick to draw and to compress."""

import io
import zlib
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageColor

from lightning_evalkit.writers.figures.lettering import SHADES, mask

# About twice the room in TensorBoard's cards.
WIDTH, HEIGHT = 640, 400
MARGIN = 8
TITLE, BODY, SMALL = 23, 21, 19

# Pixel values from PAPER to INK are one ramp, so blending two of them blends their colours.
PAPER, FAINT, MUTED, STRONG, INK = 0, 22, 75, 175, 239
_RAMP = {PAPER: "#ffffff", 60: "#bcd4ea", 120: "#6ba3d1", STRONG: "#21619f", INK: "#0b1a30"}
# Paul Tol's colours, which colour-blind people can tell apart.
_SERIES = "#0077bb #ee7733 #009988 #cc3311 #33bbee #ee3377 #332288 #999933 #882255 #999999".split()  # noqa: SIM905
SERIES = range(INK + 1, INK + 1 + len(_SERIES))


def _palette() -> bytes:
    stops = np.array([ImageColor.getrgb(colour) for colour in _RAMP.values()])
    ramp = np.column_stack([np.interp(np.arange(INK + 1), list(_RAMP), channel) for channel in stops.T])
    return np.vstack([ramp, [ImageColor.getrgb(colour) for colour in _SERIES]]).astype(np.uint8).tobytes()


_PALETTE = _palette()


class Canvas:
    def __init__(self, background: "Canvas | None" = None) -> None:
        self.pixels: np.ndarray = background.pixels.copy() if background else np.full((HEIGHT, WIDTH), PAPER, np.uint8)

    def title(self, text: str) -> None:
        self.text(MARGIN, 17, text, TITLE)

    def text(
        self,
        x: float,
        y: float,
        text: str,
        size: int = BODY,
        *,
        align: float = 0,
        ink: int = INK,
        paper: int = PAPER,
        upright: bool = False,
    ) -> None:
        """`align` is the share of the text before the point: 0.5 centres it. Upright text reads upwards."""
        patch = _lettered(text, size, ink, paper, upright)
        height, width = patch.shape
        left = int(x - width * (0.5 if upright else align))
        top = int(y - height * (1 - align if upright else 0.5))
        left, top = max(left, 0), max(top, 0)
        self.pixels[top : top + height, left : left + width] = patch[: HEIGHT - top, : WIDTH - left]

    def box(self, left: float, top: float, right: float, bottom: float, shade: int) -> None:
        self.pixels[int(top) : int(bottom), int(left) : int(right)] = shade

    def line(self, x: np.ndarray, y: np.ndarray, shade: int) -> None:
        along = np.zeros(len(x))
        np.cumsum(np.hypot(x[1:] - x[:-1], y[1:] - y[:-1]), out=along[1:])
        steps = np.arange(along[-1] + 1)
        self.dots(np.interp(steps, along, x), np.interp(steps, along, y), 1.5, shade)

    def dots(self, x: np.ndarray, y: np.ndarray, radius: float, shade: int) -> None:
        centres = np.rint(y).astype(int) * WIDTH + np.rint(x).astype(int)
        self.pixels.put(centres[:, None] + _disc(radius), shade)

    def png(self) -> bytes:
        image = Image.fromarray(self.pixels)
        image.putpalette(_PALETTE)
        file = io.BytesIO()
        image.save(file, "PNG", compress_level=1, compress_type=zlib.Z_RLE)
        return file.getvalue()


@lru_cache(maxsize=4096)
def _lettered(text: str, size: int, ink: int, paper: int, upright: bool) -> np.ndarray:
    patch = _blend(ink, paper).take(mask(text, size))
    return np.rot90(patch) if upright else patch


@cache
def _blend(ink: int, paper: int) -> np.ndarray:
    return np.linspace(paper, ink, SHADES + 1).astype(np.uint8)


@cache
def _disc(radius: float) -> np.ndarray:
    """The pixels around a centre, as offsets into the flat picture."""
    y, x = np.mgrid[-int(radius) : int(radius) + 1, -int(radius) : int(radius) + 1]
    return (y * WIDTH + x)[np.hypot(x, y) <= radius]
