"""Inputs that tell which sample they belong to, and the mistakes that a report should list."""

import io

import numpy as np
import torch
from PIL import Image


def numbered_images(count):
    """Bytes `(count, 1, 4, 5)` that hold each sample's number."""
    images = torch.full((count, 1, 4, 5), 255, dtype=torch.uint8)
    images[:, 0, 0, 0] = torch.arange(count) // 256
    images[:, 0, 0, 1] = torch.arange(count) % 256
    return images


def pixels(mistake):
    return np.asarray(Image.open(io.BytesIO(mistake.image))).astype(int)


def number_of(mistake):
    """From a numbered image, or from the first word of a text."""
    if mistake.image is None:
        return None if mistake.text is None else int(mistake.text.split()[0])
    high, low = pixels(mistake)[0, :2]
    return 256 * high + low


def shown(report):
    return [number_of(mistake) for mistake in report.mistakes]


def spaced(ids):
    return " ".join(map(str, ids))


def worst(logits, target, temperature=1.0, threshold=0.5):
    """The numbers of the 100 samples with the lowest margins among the wrong ones. Negative targets do not count."""
    logits = logits.double() / temperature
    if logits.ndim == target.ndim:
        positive = logits.sigmoid()
        is_wrong = (positive >= threshold) != target.bool()
        margin = torch.where(target.bool(), 2 * positive - 1, 1 - 2 * positive)
    else:
        probabilities = logits.softmax(-1)
        is_wrong = logits.argmax(-1) != target
        margin = probabilities.gather(-1, target.clamp(min=0)[..., None])[..., 0] - probabilities.amax(-1)
    lowest = torch.where(is_wrong & (target >= 0), margin, torch.inf).reshape(len(target), -1).amin(1)
    return [number for number in lowest.argsort(stable=True)[:100].tolist() if lowest[number] < torch.inf]
