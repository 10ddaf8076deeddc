"""Ranking scores in a bounded number of bins.

A bin holds the scores that share their leading bits. So no range has to be known, and a coarser histogram's
bins are unions of a finer one's: any two add up. Only bins that hold a score take up room.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from lightning_evalkit.states.cpu_store.blocks import ScoreBlock, concatenate_weights
from lightning_evalkit.states.cpu_store.threads import map_in_threads
from lightning_evalkit.states.positives import Positives
from lightning_evalkit.states.sorted_scores import bin_edges, sort_scores, sortable_bits, sum_ties

ROWS_AT_ONCE = 2**20
# float64's mantissa: at worst there is one bin for each power of two.
_MAX_DROPPED_BITS = 52


def bins_per_class(num_classes: int) -> int:
    return min(max(2**22 // num_classes, 256), 2**15)


@dataclass(frozen=True, eq=False)
class Histogram:
    """Of one class: the ascending lower edges of its bins, and their weights of negatives and positives."""

    edges: np.ndarray = field(default_factory=lambda: np.empty(0))
    # `[2, bins]`
    weights: np.ndarray = field(default_factory=lambda: np.empty((2, 0)))
    dropped_bits: int = 0

    def plus(self, scores: np.ndarray, weights: np.ndarray | None, positive: bool, max_bins: int) -> Histogram:
        """A histogram that also holds these scores, with wider bins if there would be too many."""
        scores, weights = sort_scores(scores, weights)
        new_edges, amounts, _ = sum_ties(bin_edges(scores, self.dropped_bits), weights)
        new_weights = np.zeros((2, len(new_edges)))
        new_weights[int(positive)] = amounts

        all_edges, all_weights = sort_scores(np.append(self.edges, new_edges), np.hstack([self.weights, new_weights]))
        edges, bin_weights, _ = sum_ties(all_edges, all_weights)
        histogram = Histogram(edges, bin_weights, self.dropped_bits)
        return histogram if len(edges) <= max_bins else histogram._widened(max_bins)

    def _widened(self, max_bins: int) -> Histogram:
        codes = sortable_bits(self.edges.view(np.int64)).view(np.uint64)
        # Neighbours share a bin once all bits in which they differ are dropped.
        difference = np.partition(codes[1:] ^ codes[:-1], -max_bins)[-max_bins]
        needed_bits = min(int(difference).bit_length(), _MAX_DROPPED_BITS)
        dropped_bits = max(self.dropped_bits, needed_bits)
        edges, weights, _ = sum_ties(bin_edges(self.edges, dropped_bits), self.weights)
        return Histogram(edges, weights, dropped_bits)


def add_to_histograms(histograms: Sequence[Histogram], blocks: Sequence[ScoreBlock]) -> list[Histogram]:
    """For each class, a new histogram that also holds the blocks' scores."""
    num_classes = len(histograms)
    max_bins = bins_per_class(num_classes)
    chunks = list(_chunks(blocks))
    positives = [Positives.concatenate([b.positives for b in chunk]).sorted_by_class(num_classes) for chunk in chunks]

    def add_class(index: int) -> Histogram:
        histogram = histograms[index]
        for chunk, (scores, weights, bounds) in zip(chunks, positives, strict=True):
            negatives = np.concatenate([block.negatives[index] for block in chunk])
            histogram = histogram.plus(negatives, concatenate_weights(chunk), False, max_bins)
            span = slice(bounds[index], bounds[index + 1])
            histogram = histogram.plus(scores[span], None if weights is None else weights[span], True, max_bins)
        return histogram

    num_scores = sum(block.negatives.size for block in blocks)
    return map_in_threads(add_class, range(num_classes), num_scores, "Making histograms")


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
    if chunk:
        yield chunk
