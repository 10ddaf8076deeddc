"""Makes thumbnails: finds the picture in an array, shrinks it on its device, and encodes it as a small file."""

import io
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.batches.contents import as_tensor

MAX_SIDE = 96
MAX_FILE_BYTES = 4096
# Of a larger image only some rows and columns are read. That still leaves 4 x 4 pixels or more to average.
_SIDE_TO_READ = 4 * MAX_SIDE
_JPEG_QUALITIES = (90, 80, 65, 45, 25, 10, 1)
_MAX_COLOUR_CHANNELS = 4


def pixels_of(image: Image.Image) -> np.ndarray:
    """A PIL image as `[channels, height, width]`. What is transparent becomes white."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode in ("L", "F") or image.mode.startswith("I"):
        return np.asarray(image)[None]
    return np.moveaxis(np.asarray(image.convert("RGB")), -1, 0)


def as_pictures(images: Array) -> Array:
    """A view `[samples, 1 or 3, height, width]` of a batch of images, volumes or videos."""
    while images.ndim > 4:
        shape = images.shape
        has_channels_first = shape[1] <= _MAX_COLOUR_CHANNELS < shape[-1]
        # The middle frame or slice.
        images = images[:, :, shape[2] // 2] if has_channels_first else images[:, shape[1] // 2]
    if images.ndim == 3:
        return images[:, None]
    _, first, second, last = images.shape
    if last < first and (last <= _MAX_COLOUR_CHANNELS or first == second):
        images = arrays.library(images).moveaxis(images, -1, 1)
    num_channels = images.shape[1]
    if num_channels in (3, 4):
        return images[:, :3]
    middle = (num_channels - 1) // 2
    return images[:, middle : middle + 1]


def shrink(pictures: Array) -> dict[str, Tensor]:
    """Copies with sides of at most `MAX_SIDE` as "values", and each channel's "low" and "high" before averaging."""
    step = max(max(pictures.shape[2:]) // _SIDE_TO_READ, 1)
    pixels = as_tensor(pictures[:, :, ::step, ::step])
    if pixels.device.type == "mps":  # It can average only whole numbers of pixels.
        pixels = pixels.cpu()
    are_bytes = pixels.dtype == torch.uint8
    pixels = pixels.float()
    scale = MAX_SIDE / max(pixels.shape[2:])
    if scale < 1:
        height, width = (max(round(side * scale), 1) for side in pixels.shape[2:])
        small = F.adaptive_avg_pool2d(pixels, (height, width))
    else:
        small = pixels.clone()
    values = small.round().to(torch.uint8) if are_bytes else small
    return {"values": values, "low": pixels.amin((2, 3)), "high": pixels.amax((2, 3))}


def encode(pixels: np.ndarray, black: np.ndarray, white: np.ndarray) -> bytes:
    """A PNG file if it fits into `MAX_FILE_BYTES`, and otherwise a JPEG file. `black` and `white` are by channel."""
    span = np.where(white > black, white - black, 1)
    brightness = (np.moveaxis(pixels, 0, -1) - black) / span
    levels = (np.nan_to_num(brightness).clip(0, 1) * 255).round().astype(np.uint8)
    image = Image.fromarray(levels[:, :, 0] if len(pixels) == 1 else levels)
    return next(content for content in _files_of(image) if len(content) <= MAX_FILE_BYTES)


def _files_of(image: Image.Image) -> Iterator[bytes]:
    """From the best to the smallest."""
    yield _saved(image, format="PNG")
    for quality in _JPEG_QUALITIES:
        yield _saved(image, format="JPEG", quality=quality, optimize=True)


def _saved(image: Image.Image, format: str, **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()
