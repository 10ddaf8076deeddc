"""Turns kept inputs into what a report shows: the file of a thumbnail, or a text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lightning_evalkit.inputs import thumbnails
from lightning_evalkit.inputs.pixel_range import black_and_white
from lightning_evalkit.inputs.sample_inputs import Decode, InputKind, text_of
from lightning_evalkit.messages import describe_error
from lightning_evalkit.states.mistakes_with_inputs import KeptInput

# By the number of channels and whether the pixels are bytes: `[pictures, low and high, channels]`.
PixelExtremes = dict[tuple[int, bool], np.ndarray]


class ShownInput(NamedTuple):
    image: bytes | None = None
    text: str | None = None
    # Why it has neither.
    error: str | None = None


class InputDisplay:
    """`extremes` are those of each rank, so that all ranks show a colour alike."""

    def __init__(self, extremes: Sequence[PixelExtremes], decode: Decode | None) -> None:
        self._decode = decode
        self._black_and_white = {}
        for key in set().union(*extremes):
            of_all_ranks = np.concatenate([of_rank[key] for of_rank in extremes if key in of_rank])
            self._black_and_white[key] = black_and_white(of_all_ranks[:, 0], of_all_ranks[:, 1], are_bytes=key[1])

    def show(self, kept: KeptInput) -> ShownInput:
        if kept.kind is InputKind.UNUSABLE:
            return ShownInput(error=kept.text)
        if kept.kind is InputKind.TEXT:
            return ShownInput(text=kept.text)
        values = kept.arrays()["values"]
        if kept.kind is InputKind.IMAGE:
            return ShownInput(image=thumbnails.encode(values, *self._black_and_white[_key_of(values)]))
        try:
            return ShownInput(text=text_of(kept.kind, values, self._decode))
        except Exception as error:
            return ShownInput(
                error=f"decode failed with {describe_error(error).rstrip('.')}. It gets one sample's token ids as a "
                "list of integers, and must return a string, as tokenizer.decode does."
            )


def pixel_extremes(inputs: Iterable[KeptInput]) -> PixelExtremes:
    """Of those that are images. This waits for the device."""
    found = defaultdict(list)
    for kept in inputs:
        if kept.kind is InputKind.IMAGE:
            found[_key_of(kept.arrays()["values"])].append(_extremes_of(kept.arrays()))
    return {key: np.array(extremes, float) for key, extremes in found.items()}


def _key_of(pixels: np.ndarray) -> tuple[int, bool]:
    return len(pixels), pixels.dtype == np.uint8


def _extremes_of(image: dict[str, np.ndarray]) -> np.ndarray:
    extremes = np.stack([image["low"], image["high"]])
    if np.isfinite(extremes).all():
        return extremes
    finite = np.ma.masked_invalid(image["values"].reshape(len(image["values"]), -1))
    return np.stack([finite.min(1).filled(0), finite.max(1).filled(0)])
