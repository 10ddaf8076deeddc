"""Makes and joins `Histograms` in NumPy, by sorting a tile of classes at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lightning_evalkit.states import histograms as limits
from lightning_evalkit.states.cpu_store.blocks import ScoreBlock, concatenate_weights
from lightning_evalkit.states.cpu_store.threads import map_in_threads
from lightning_evalkit.states.histograms import NO_SCORE, Histograms
from lightning_evalkit.states.positives import Positives
from lightning_evalkit.states.sorted_scores import drop_bits, to_codes

ROWS_AT_ONCE = 2**20
_TILE_SIZE = 2**16
NEGATIVES, POSITIVES = 0, 1

# For some classes, histograms that may have too many bins.
HistogramSource = Callable[[slice], Iterator[Histograms]]


def empty_histograms(num_classes: int) -> Histograms:
    edges = np.full((num_classes, 1), NO_SCORE)
    return Histograms(edges, np.zeros((2, num_classes, 1)), np.zeros(num_classes, np.int64))


def add_histograms(histograms: Histograms, source: HistogramSource, size: int) -> Histograms:
    """New histograms that also hold what `source` yields, which is about `size` values in all."""
    num_classes = len(histograms.edges)
    max_bins = limits.bins_per_class(num_classes)
    size += histograms.edges.size
    step = max(1, _TILE_SIZE * num_classes // size)
    tiles = [slice(start, min(start + step, num_classes)) for start in range(0, num_classes, step)]

    def add_to_tile(classes: slice) -> Histograms:
        total = histograms.of_classes(classes)
        for addition in source(classes):
            total = _join(total, addition, max_bins)
        return total

    parts = map_in_threads(add_to_tile, tiles, size, "Making histograms")
    width = max(part.edges.shape[1] for part in parts)
    edges = np.full((num_classes, width), NO_SCORE)
    weights = np.zeros((2, num_classes, width))
    for classes, part in zip(tiles, parts, strict=True):
        edges[classes, : part.edges.shape[1]] = part.edges
        weights[:, classes, : part.edges.shape[1]] = part.weights
    return Histograms(edges, weights, np.concatenate([part.dropped_bits for part in parts]))


def negatives_of(blocks: Sequence[ScoreBlock], dropped_bits: np.ndarray) -> HistogramSource:
    chunks = [(chunk, concatenate_weights(chunk)) for chunk in _chunks(blocks)]

    def source(classes: slice) -> Iterator[Histograms]:
        for chunk, weights in chunks:
            scores = np.concatenate([block.negatives[classes] for block in chunk], 1)
            if weights is None:
                scores.sort()
            else:
                order = scores.argsort()
                scores = np.take_along_axis(scores, order, 1)
                weights = weights[order]
            yield _of_sorted_scores(scores, weights, NEGATIVES, dropped_bits[classes])

    return source


def single_scores(found: Positives, side: int, dropped_bits: np.ndarray) -> HistogramSource:
    """`side` says whether they are `NEGATIVES` or `POSITIVES`."""
    scores, weights, bounds = found.sorted_by_class(len(dropped_bits))

    def source(classes: slice) -> Iterator[Histograms]:
        starts = bounds[:-1][classes, None]
        ends = bounds[1:][classes, None]
        longest = int((ends - starts).max())
        step = max(1, ROWS_AT_ONCE // len(starts))
        for first in range(0, longest, step):
            places = starts + np.arange(first, min(first + step, longest))
            padded = np.where(places < ends, scores.take(places, mode="clip"), np.nan)
            amounts = None if weights is None else weights.take(places, mode="clip")
            yield _of_sorted_scores(padded, amounts, side, dropped_bits[classes])

    return source


def bits_to_drop(codes: np.ndarray, max_bins: int) -> np.ndarray:
    """For each row of ascending codes, the fewest bits that leave at most `max_bins` bins."""
    if codes.shape[1] <= max_bins:
        return np.zeros(len(codes), np.int64)
    # Neighbours share a bin once all bits in which they differ are dropped.
    differences = (codes[:, 1:] ^ codes[:, :-1]).view(np.uint64)
    differences[codes[:, 1:] == NO_SCORE] = 0
    differences.partition(-max_bins)
    has_higher_bits = differences[:, -max_bins, None] >> np.arange(64, dtype=np.uint64) > 0
    return has_higher_bits.sum(1)


def codes_of(scores: np.ndarray) -> np.ndarray:
    """NaN stands for no score."""
    codes = to_codes(scores)
    codes[np.isnan(scores)] = NO_SCORE
    return codes


def _of_sorted_scores(
    scores: np.ndarray, weights: np.ndarray | None, side: int, dropped_bits: np.ndarray
) -> Histograms:
    edges, amounts = _sum_bins(codes_of(scores), None if weights is None else weights[None], dropped_bits)
    both_sides = np.zeros((2, *edges.shape))
    both_sides[side] = amounts[0]
    return Histograms(edges, both_sides, dropped_bits)


def _join(first: Histograms, second: Histograms, max_bins: int) -> Histograms:
    codes = np.concatenate([first.edges, second.edges], 1)
    weights = np.concatenate([first.weights, second.weights], 2)
    # A stable sort is quick on sorted runs.
    order = codes.argsort(kind="stable") + np.arange(len(codes))[:, None] * codes.shape[1]
    codes = codes.take(order)
    weights = weights.reshape(2, -1).take(order, axis=1)
    dropped_bits = np.max([first.dropped_bits, second.dropped_bits, bits_to_drop(codes, max_bins)], axis=0)
    return Histograms(*_sum_bins(codes, weights, dropped_bits), dropped_bits)


def _sum_bins(codes: np.ndarray, weights: np.ndarray | None, dropped_bits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The edges and weights of the bins of `[classes, n]` ascending codes with `[sides, classes, n]` weights."""
    num_classes, length = codes.shape
    edges = drop_bits(codes, dropped_bits[:, None])
    edges[codes == NO_SCORE] = NO_SCORE
    is_new = np.ones(codes.shape, bool)
    np.not_equal(edges[:, 1:], edges[:, :-1], out=is_new[:, 1:])
    starts = np.flatnonzero(is_new)
    if weights is None:
        sums = np.diff(starts, append=codes.size)[None]
    else:
        sums = np.add.reduceat(weights.reshape(len(weights), -1), starts, axis=1)

    bin_edges = edges.take(starts)
    is_bin = bin_edges != NO_SCORE
    sizes = np.diff(starts[is_bin].searchsorted(np.arange(num_classes + 1) * length))
    is_used = np.arange(max(1, sizes.max())) < sizes[:, None]
    padded_edges = np.full(is_used.shape, NO_SCORE)
    padded_edges[is_used] = bin_edges[is_bin]
    padded_sums = np.zeros((len(sums), *is_used.shape))
    for padded, side in zip(padded_sums, sums, strict=True):
        padded[is_used] = side[is_bin]
    return padded_edges, padded_sums


def _chunks(blocks: Sequence[ScoreBlock]) -> Iterator[list[ScoreBlock]]:
    chunk: list[ScoreBlock] = []
    num_rows = 0
    for block in blocks:
        chunk.append(block)
        num_rows += block.num_rows
        if num_rows >= ROWS_AT_ONCE:
            yield chunk
            chunk = []
            num_rows = 0
    if num_rows:
        yield chunk
