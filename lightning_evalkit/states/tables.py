"""From each rank's scores to the whole dataset's rank tables.

Ranks exchange their positives. Each then counts its own negatives against all of them, and the counts add up.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lightning_evalkit.formulas.ranking import RankTable
from lightning_evalkit.states.counting import count_runs, count_sorted
from lightning_evalkit.states.histograms import cell_edges
from lightning_evalkit.states.positives import Positives, spans
from lightning_evalkit.states.scores import Scores


@dataclass(frozen=True, eq=False)
class Offer:
    """What a rank sends of its scores."""

    positives: Positives
    # The type of all its keys, as it may have no positive.
    dtype: str
    # For each class, if folded.
    dropped_bits: np.ndarray | None

    @classmethod
    def of(cls, scores: Scores) -> "Offer":
        if scores.histograms is None:
            wide = any(run.negatives.itemsize > 4 for run in scores.runs)
            return cls(Positives.join([run.positives for run in scores.runs]), "f8" if wide else "f4", None)
        parts = []
        for index, histogram in enumerate(scores.histograms):
            used = histogram.weights[1] > 0
            classes = np.full(used.sum(), index, np.min_scalar_type(len(scores.histograms)))
            parts.append(Positives(histogram.edges[used], classes, histogram.weights[1, used]))
        return cls(Positives.join(parts), "f8", np.array([h.dropped_bits for h in scores.histograms], np.uint8))


class TableBuilder:
    """Builds one view's tables. `counts` is filled by `count`, summed over ranks, and read by `tables`."""

    def __init__(self, view: str, offers: Sequence[Offer], scores: Scores, grid: np.ndarray | None, cells: int) -> None:
        """`grid` holds keys to add as thresholds, and `cells` bounds the number of scores on all ranks."""
        self._view, self._scores = view, scores
        width = 1 if view == "pooled" else scores.layout.width
        positives = Positives.join([offer.positives for offer in offers])
        keys = positives.keys.astype(max(offer.dtype for offer in offers), copy=False)
        self._bits = None
        if scores.histograms is not None:
            bits = np.max([offer.dropped_bits for offer in offers if offer.dropped_bits is not None], axis=0)
            bits, grid = (bits if width > 1 else np.full_like(bits, bits.max())), None
            keys, self._bits = cell_edges(keys, bits[positives.classes]), bits.tolist()
        self._grid = None if grid is None else grid.astype(keys.dtype)
        # Counting at -inf gives the number of negatives.
        extra = np.append(-np.inf, [] if grid is None else grid[grid > -np.inf]).astype(keys.dtype)
        self._thresholds = replace(positives, keys=keys).thresholds(width).including(extra)
        self._spans = spans(self._thresholds.bounds)
        whole = not (scores.layout.weighted or self._bits or view == "balanced")
        dtype = (np.int32 if cells < 2**31 else np.int64) if whole else np.float64
        self.counts = np.zeros((2, len(self._thresholds.keys)), dtype)

    def count(self) -> None:
        (keys, hits, bounds), runs = self._thresholds, self._scores.runs
        if self._bits is not None:
            for index, histogram in enumerate(self._scores.histograms or ()):
                span = self._spans[0 if self._view == "pooled" else index]
                edges = cell_edges(histogram.edges, self._bits[index])
                count_sorted(edges, histogram.weights[0], keys[span], self.counts[:, span])
            return
        if self._view == "pooled":
            runs = [run.pooled() for run in runs]
        elif self._view == "balanced":
            support = np.add.reduceat(hits, bounds[:-1], dtype=float)
            runs = [run.balanced(support) for run in runs]
        count_runs(runs, keys, bounds.tolist(), self.counts)

    def tables(self, counts: np.ndarray) -> list[RankTable]:
        keys, hits, bounds = self._thresholds
        positives, negatives = (np.add.reduceat(hits, bounds[:-1]).astype(float), counts[0, bounds[:-1]].astype(float))
        return [
            RankTable(
                keys[span][::-1],
                hits[span][::-1],
                fp=counts[0, span][::-1],
                fp_above=counts[1, span][::-1],
                positives=positives[index],
                negatives=negatives[index],
                grid=None if self._grid is None else span.stop - span.start - 1 - keys[span].searchsorted(self._grid),
                dropped_bits=None if self._bits is None else self._bits[index],
            )
            for index, span in enumerate(self._spans)
        ]
