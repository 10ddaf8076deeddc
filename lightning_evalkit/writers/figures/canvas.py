"""A picture of one byte a pixel, which is quick to draw and to compress."""

import io

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from lightning_evalkit.writers.figures.lettering import mask

# Twice the size of TensorBoard's cards.
WIDTH, HEIGHT = 660, 520
MARGIN = 10
TITLE, BODY, SMALL = 26, 22, 19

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
        self.image: Image.Image = background.image.copy() if background else Image.new("L", (WIDTH, HEIGHT))
        self.draw = ImageDraw.Draw(self.image)

    def title(self, text: str) -> None:
        self.text(MARGIN, 22, text, TITLE)

    def text(
        self,
        x: float,
        y: float,
        text: str,
        size: int = BODY,
        *,
        align: float = 0,
        shade: int = INK,
        upright: bool = False,
    ) -> None:
        """`align` is the share of the text before the point: 0.5 centres it. Upright text reads upwards."""
        ink = mask(text, size)
        if upright:
            ink = ink.transpose(Image.Transpose.ROTATE_90)
            corner = x - ink.width / 2, y - ink.height * (1 - align)
        else:
            corner = x - ink.width * align, y - ink.height / 2
        self.draw.bitmap((round(corner[0]), round(corner[1])), ink, fill=shade)

    def box(self, left: float, top: float, right: float, bottom: float, shade: int) -> None:
        self.image.paste(shade, (round(left), round(top), round(right), round(bottom)))

    def png(self) -> bytes:
        """Finishes the picture."""
        self.image.putpalette(_PALETTE)
        file = io.BytesIO()
        self.image.save(file, "PNG", compress_level=1)
        return file.getvalue()
