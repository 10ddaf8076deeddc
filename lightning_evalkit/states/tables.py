"""From each rank's scores to the whole dataset's rank tables.

Ranks exchange their positives. Each then counts its own negatives against all of them, and the counts add up.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_evalkit.formulas.ranking import RankTable
from lightning_evalkit.states.counting import count_runs, count_sorted
from lightning_evalkit.states.histograms import cell_edges, sort_keys, sum_equal
from lightning_evalkit.states.runs import Positives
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
        return cls(
            Positives.join(parts), "f8", np.array([h.dropped_bits for h in scores.histograms], np.uint8)
        )


class TableBuilder:
    """Builds one view's tables. `counts` is filled by `count`, summed over ranks, and read by `tables`."""

    def __init__(
        self, view: str, offers: Sequence[Offer], scores: Scores, grid: np.ndarray | None, cells: int
    ) -> None:
        """`grid` holds keys to add as thresholds, and `cells` bounds the number of scores on all ranks."""
        self._view, self._scores = view, scores
        width = 1 if view == "pooled" else scores.layout.width
        dtype = np.dtype(max(offer.dtype for offer in offers))
        self._bits = None
        if scores.histograms is not None:
            bits = np.max([offer.dropped_bits for offer in offers], axis=0)
            self._bits, grid = (bits.max(keepdims=True) if width == 1 else bits).tolist(), None
        self._thresholds, self._hits, self._grids = [], [], []
        # Counting at -inf gives the number of negatives.
        extra = np.array([-np.inf] if grid is None else [-np.inf, *grid], dtype)
        for index, (keys, weights) in enumerate(
            Positives.join([offer.positives for offer in offers]).by_class(width)
        ):
            keys = (
                keys.astype(dtype, copy=False) if self._bits is None else cell_edges(keys, self._bits[index])
            )
            thresholds, hits = _with_extra(*sum_equal(*sort_keys(keys, weights)), extra)
            self._thresholds.append(thresholds)
            self._hits.append(hits)
            self._grids.append(
                None if grid is None else len(thresholds) - 1 - thresholds.searchsorted(extra[1:])
            )
        self._bounds = np.cumsum([0, *map(len, self._thresholds)]).tolist()
        whole = not (scores.layout.weighted or self._bits or view == "balanced")
        self.counts = np.zeros(
            (2, self._bounds[-1]), (np.int32 if cells < 2**31 else np.int64) if whole else float
        )

    def _by_class(self, counts: np.ndarray) -> list[np.ndarray]:
        return [counts[:, span] for span in map(slice, self._bounds, self._bounds[1:])]

    def count(self) -> None:
        into, runs = self._by_class(self.counts), self._scores.runs
        if self._bits is not None:
            for index, histogram in enumerate(self._scores.histograms or ()):
                table = index if len(into) > 1 else 0
                edges = cell_edges(histogram.edges, self._bits[table])
                count_sorted(edges, histogram.weights[0], self._thresholds[table], into[table])
            return
        if self._view == "pooled":
            runs = [run.pooled() for run in runs]
        elif self._view == "balanced":
            support = np.array([hits.sum() for hits in self._hits], float)
            runs = [run.balanced(support) for run in runs]
        count_runs(runs, self._thresholds, into)

    def tables(self, counts: np.ndarray) -> list[RankTable]:
        columns = zip(self._thresholds, self._hits, self._by_class(counts), self._grids, strict=True)
        return [
            RankTable(
                thresholds[::-1],
                hits[::-1],
                fp=negatives[0, ::-1],
                fp_above=negatives[1, ::-1],
                positives=hits.sum(dtype=float),
                negatives=np.float64(negatives[0, 0]),
                grid=grid,
                dropped_bits=None if self._bits is None else self._bits[index],
            )
            for index, (thresholds, hits, negatives, grid) in enumerate(columns)
        ]


def _with_extra(keys: np.ndarray, hits: np.ndarray, extra: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Adds ascending thresholds that need not be any positive's."""
    if len(extra) == 1:
        if len(keys) and keys[0] == extra[0]:
            return keys, hits
        return np.concatenate([extra, keys]), np.concatenate([np.zeros(1, hits.dtype), hits])
    extra = np.unique(extra)
    places = keys.searchsorted(extra)
    new = keys.searchsorted(extra, "right") == places
    return np.insert(keys, places[new], extra[new]), np.insert(hits, places[new], 0)
