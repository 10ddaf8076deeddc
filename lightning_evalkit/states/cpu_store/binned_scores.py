"""The histograms of a store on the CPU, with the scores that are on their way into them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lightning_evalkit.states.cpu_store.bin_counter import BinCounter
from lightning_evalkit.states.cpu_store.blocks import ScoreBlock
from lightning_evalkit.states.cpu_store.histograms import (
    NEGATIVES,
    POSITIVES,
    HistogramSource,
    add_histograms,
    empty_histograms,
    negatives_of,
    single_scores,
)
from lightning_evalkit.states.histograms import NO_SCORE, Histograms
from lightning_evalkit.states.positives import ClassThresholds, Positives
from lightning_evalkit.states.score_store import RankPositives
from lightning_evalkit.states.sorted_scores import drop_bits, from_codes, spans

# Sorting the scores that wait takes several times their memory, so they do not wait for long.
MAX_WAITING_BYTES = 2**24


class BinnedScores:
    """Most scores go into a `BinCounter`. The others wait until enough have come."""

    def __init__(self, num_classes: int) -> None:
        # The size of the scores that wait.
        self.nbytes = 0
        self._histograms = empty_histograms(num_classes)
        self._counter: BinCounter | None = None
        self._waiting: dict[int, list[Positives]] = {NEGATIVES: [], POSITIVES: []}

    def counts_quickly(self, num_rows: int) -> bool:
        """Whether `count` takes this many more rows."""
        return self._counter is not None and self._counter.takes(num_rows)

    def count(self, block: ScoreBlock) -> None:
        """For float32 scores."""
        assert self._counter is not None
        self._wait(NEGATIVES, self._counter.add(block))
        self._wait(POSITIVES, self._counter.add_positives(block.positives))

    def add_blocks(self, blocks: Sequence[ScoreBlock]) -> None:
        """Afterwards no score waits."""
        blocks = [block for block in blocks if block.num_rows]
        are_float32 = all(block.negatives.dtype == np.float32 for block in blocks)
        if blocks and are_float32 and not self.counts_quickly(sum(block.num_rows for block in blocks)):
            self._sort_in([], empties_counter=True)
            self._counter = BinCounter.suited_to(blocks, self._histograms.dropped_bits)
        to_sort = []
        for block in blocks:
            if are_float32 and self.counts_quickly(block.num_rows):
                self.count(block)
            else:
                to_sort.append(block)
                self._wait(POSITIVES, block.positives)
        self._sort_in(to_sort)

    def add_histograms(self, other: Histograms) -> None:
        self._add([lambda classes: iter([other.of_classes(classes)])], other.edges.size)

    def finalize(self) -> None:
        """Prepare for `positives` and `count_negatives`."""
        self._sort_in([], empties_counter=True)

    def positives(self) -> RankPositives:
        edges, weights, dropped_bits = self._histograms
        cells = np.nonzero(weights[POSITIVES] > 0)
        classes = cells[0].astype(np.min_scalar_type(len(edges)))
        positives = Positives(from_codes(edges[cells]), classes, weights[POSITIVES][cells])
        return RankPositives(Positives.concatenate([positives]), "f8", dropped_bits.astype(np.uint8))

    def count_negatives(self, thresholds: ClassThresholds, view: str, dropped_bits: list[int], out: np.ndarray) -> None:
        """As for a `ScoreStore`."""
        edges, weights, _ = self._histograms
        class_spans = spans(thresholds.bounds)
        coarse = from_codes(drop_bits(edges, np.array(dropped_bits)[:, None]))
        coarse[edges == NO_SCORE] = np.nan
        weight_from = np.zeros((len(edges), edges.shape[1] + 1))
        np.cumsum(weights[NEGATIVES, :, ::-1], 1, out=weight_from[:, -2::-1])
        for index, (class_edges, class_weights) in enumerate(zip(coarse, weight_from, strict=True)):
            span = class_spans[0 if view == "pooled" else index]
            out[0, span] += class_weights[class_edges.searchsorted(thresholds.values[span], "left")]
            out[1, span] += class_weights[class_edges.searchsorted(thresholds.values[span], "right")]

    def copy(self) -> BinnedScores:
        return copy.copy(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not share the counter, and its table is larger than the histograms."""
        self._sort_in([], empties_counter=True)
        return vars(self) | {"_waiting": {NEGATIVES: [], POSITIVES: []}}

    def _wait(self, side: int, found: Positives) -> None:
        self._waiting[side].append(found)
        self.nbytes += found.nbytes
        # Each time costs a pass over all bins.
        if self.nbytes > max(MAX_WAITING_BYTES, self._histograms.edges.nbytes):
            self._sort_in([])

    def _sort_in(self, to_sort: Sequence[ScoreBlock], empties_counter: bool = False) -> None:
        """The negatives of these blocks, all scores that wait, and if asked the counter, in one pass over the bins."""
        dropped_bits = self._histograms.dropped_bits
        sources = [negatives_of(to_sort, dropped_bits)]
        size = sum(block.negatives.size for block in to_sort)
        for side, parts in self._waiting.items():
            found = Positives.concatenate(parts)
            if len(found.scores):
                sources.append(single_scores(found, side, dropped_bits))
                size += len(found.scores)
        if empties_counter and self._counter is not None:
            sources.append(self._counter.histograms)
            size += self._counter.size
        if size:
            self._add(sources, size)
        self._waiting = {NEGATIVES: [], POSITIVES: []}
        self.nbytes = 0
        if empties_counter:
            self._counter = None

    def _add(self, sources: Sequence[HistogramSource], size: int) -> None:
        def all_sources(classes: slice) -> Iterator[Histograms]:
            for source in sources:
                yield from source(classes)

        self._histograms = add_histograms(self._histograms, all_sources, size)
