"""Adds scores to `Histograms` on their device. No shape depends on a value, so nothing waits for the device."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from lightning_evalkit import arrays
from lightning_evalkit.inputs.invalid_values import LikelyScoreType, read_score_type
from lightning_evalkit.states import histograms as limits
from lightning_evalkit.states.device_store.tiles import Tile
from lightning_evalkit.states.histograms import NO_SCORE, Histograms
from lightning_evalkit.states.host_copy import HostCopy

_ALL_BUT_SIGN = 2**63 - 1


def add_tile(histograms: Histograms | None, tile: Tile, tile_size: int) -> Histograms:
    """New histograms that also hold the tile's scores. It sorts about `tile_size` values at a time."""
    num_rows, num_classes = tile.scores.shape
    if histograms is None:
        histograms = _empty(num_classes, 0, tile.scores)
    length = histograms.edges.shape[1] + num_rows
    max_bins = limits.bins_per_class(num_classes)
    result = _empty(num_classes, min(max_bins, length), tile.scores)
    step = max(1, 2 * tile_size // length)
    for start in range(0, num_classes, step):
        classes = slice(start, start + step)
        _add_to_classes(histograms.of_classes(classes), tile, classes, max_bins, out=result.of_classes(classes))
    return result


def histograms_to_host(histograms: Histograms) -> Histograms:
    return arrays.with_fallback(
        lambda: _to_host_in_few_bytes(histograms), lambda: Histograms(*map(arrays.to_numpy, histograms))
    )


class TravellingHistograms:
    """Histograms on their way to the host. They take more bytes than `histograms_to_host`, which has to wait."""

    def __init__(self, histograms: Histograms, score_type: LikelyScoreType, highest_count: int | None) -> None:
        """`highest_count` is the most that a bin can hold, or None if the scores have weights."""
        weights = histograms.weights
        if highest_count is not None and highest_count < 2**31:
            dtype = torch.int16 if highest_count < 2**15 else torch.int32
            weights = arrays.with_fallback(lambda: histograms.weights.to(dtype), lambda: histograms.weights)
        self._copy = HostCopy(histograms._asdict() | {"weights": weights, "score_type": score_type})

    def has_arrived(self) -> bool:
        return self._copy.is_done()

    def result(self) -> tuple[Histograms, str]:
        """With what their scores were taken for. This waits until they have arrived."""
        values = self._copy.result()
        histograms = Histograms(values["edges"], values["weights"].astype(float, copy=False), values["dropped_bits"])
        return histograms, read_score_type(values["score_type"])


def _empty(num_classes: int, num_bins: int, like: Tensor) -> Histograms:
    return Histograms(
        like.new_empty((num_classes, num_bins), dtype=torch.int64),
        like.new_zeros((2, num_classes, num_bins), dtype=torch.float64),
        like.new_zeros(num_classes, dtype=torch.int64),
    )


def _add_to_classes(old: Histograms, tile: Tile, classes: slice, max_bins: int, out: Histograms) -> None:
    sides = (tile.is_negative[:, classes].T, tile.is_positive[:, classes].T)
    codes = _to_codes(tile.scores[:, classes].T).masked_fill_(~(sides[0] | sides[1]), NO_SCORE)

    all_codes = torch.cat([old.edges, codes], 1).sort().values
    out.dropped_bits.copy_(torch.maximum(old.dropped_bits, _bits_to_drop(all_codes, max_bins)))
    kept_bits = torch.full_like(out.dropped_bits, -1) << out.dropped_bits
    all_edges = (all_codes & kept_bits[:, None]).masked_fill_(all_codes == NO_SCORE, NO_SCORE)
    del all_codes
    out.edges.copy_(_distinct(all_edges, out.edges.shape[1]))
    del all_edges

    # Whichever bin an ignored cell falls into, it weighs nothing.
    old_cells = _cells(out.edges, old.edges)
    new_cells = _cells(out.edges, codes)
    for total, old_weights, is_on_side in zip(out.weights, old.weights, sides, strict=True):
        new_weights = is_on_side.double() if tile.weights is None else is_on_side * tile.weights
        total.view(-1).index_add_(0, old_cells, old_weights.reshape(-1))
        total.view(-1).index_add_(0, new_cells, new_weights.reshape(-1))


def _to_codes(scores: Tensor) -> Tensor:
    """As `sorted_scores.to_codes`, and contiguous."""
    bits = (scores.contiguous().double() + 0.0).view(torch.int64)
    return (bits ^ ((bits >> 63) & _ALL_BUT_SIGN)).clamp_(max=NO_SCORE)


def _bits_to_drop(codes: Tensor, max_bins: int) -> Tensor:
    """As `bits_to_drop` of the CPU."""
    if codes.shape[1] <= max_bins:
        return codes.new_zeros(len(codes))
    differences = codes[:, 1:] ^ codes[:, :-1]
    differences.masked_fill_(differences < 0, _ALL_BUT_SIGN)
    differences.masked_fill_(codes[:, 1:] == NO_SCORE, 0)
    # Deterministic mode forbids `kthvalue` on CUDA.
    deciding = differences.topk(max_bins, sorted=False).values.amin(1, keepdim=True)
    has_higher_bits = deciding >> torch.arange(63, device=codes.device) > 0
    return has_higher_bits.sum(1)


def _distinct(codes: Tensor, width: int) -> Tensor:
    """The first `width` distinct values of each ascending row, padded with `NO_SCORE`."""
    num_classes, length = codes.shape
    previous = torch.cat([codes[:, :1], codes[:, :-1]], 1)
    bin_of_code = (codes != previous).cumsum(1)
    bins = torch.arange(width, device=codes.device).repeat(num_classes, 1)
    starts = torch.searchsorted(bin_of_code, bins)
    return codes.gather(1, starts.clamp(max=length - 1)).masked_fill_(starts == length, NO_SCORE)


def _cells(edges: Tensor, codes: Tensor) -> Tensor:
    """For each code, the place of its bin in the flattened `edges`."""
    num_classes, width = edges.shape
    before_first = torch.arange(num_classes, device=edges.device)[:, None] * width - 1
    return (torch.searchsorted(edges, codes, right=True) + before_first).view(-1)


def _to_host_in_few_bytes(histograms: Histograms) -> Histograms:
    """Unweighted counts are small whole numbers, and the lower half of most edges is dropped bits."""
    width = max(1, int((histograms.edges != NO_SCORE).any(0).sum()))
    dropped_bits = arrays.to_numpy(histograms.dropped_bits)
    shift = 32 if dropped_bits.min() >= 32 else 0
    edges = _narrowed(histograms.edges[:, :width] >> shift).astype(np.int64) << shift
    weights = [_narrowed(side[:, :width]) for side in histograms.weights]
    return Histograms(edges, np.array(weights, float), dropped_bits)


def _narrowed(values: Tensor) -> np.ndarray:
    for dtype in (torch.int16, torch.int32):
        narrow = values.to(dtype)
        if (narrow == values).all():
            return arrays.to_numpy(narrow)
    return arrays.to_numpy(values)
