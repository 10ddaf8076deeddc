"""From each rank's score store to the whole dataset's rank tables.

Ranks exchange their positives. Each then counts its own negatives against all of them, and the counts add up.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lightning_evalkit.counts import Counts
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.states.positives import Positives
from lightning_evalkit.states.score_store import RankPositives, ScoreStore
from lightning_evalkit.states.sorted_scores import bin_edges, spans


@dataclass(frozen=True, eq=False)
class RankTable:
    """One class's ROC curve as counts, at descending thresholds that include every positive's score.

    The counts are shaped `[..., thresholds]`. Leading axes are bootstrap replicates.
    """

    thresholds: np.ndarray
    # The positives at exactly the threshold.
    positives_at: np.ndarray
    # The negatives at or above it, and those above it.
    fp: np.ndarray
    fp_above: np.ndarray
    # All positives and negatives.
    positives: np.ndarray
    negatives: np.ndarray
    # The index of each threshold of a report's grid.
    grid: np.ndarray | None = None
    # With histograms, how many last bits each score lost. Then a tie can hide an order.
    dropped_bits: int | None = None

    @property
    def tp(self) -> np.ndarray:
        """The positives at or above each threshold."""
        return np.cumsum(self.positives_at, -1, dtype=float)

    def counts_at(self, tp: np.ndarray, fp: np.ndarray) -> Counts:
        """`[points, 1]`, for points on the curve of a table without leading axes."""
        tp = tp[:, None]
        predicted = tp + fp[:, None]
        support = np.full_like(tp, self.positives)
        return Counts.from_totals(tp, predicted, support, self.positives + self.negatives)


class RankTableBuilder:
    """Builds the tables of one view: call `count_negatives`, sum its result over the ranks, and give that to `build`.

    `grid` holds ranking scores to add as thresholds. `num_scores` is at least the number of scores on all ranks.
    """

    def __init__(
        self,
        view: str,
        ranks: Sequence[RankPositives],
        input_format: InputFormat,
        grid: np.ndarray | None,
        num_scores: int,
    ) -> None:
        self._view = view
        num_tables = 1 if view == "pooled" else input_format.task.num_ranked_classes
        positives = Positives.concatenate([rank.positives for rank in ranks])
        scores = positives.scores.astype(max(rank.dtype for rank in ranks), copy=False)

        self._dropped_bits: list[int] | None = None
        if ranks[0].dropped_bits is not None:
            dropped_bits = np.max([np.asarray(rank.dropped_bits) for rank in ranks], axis=0)
            if num_tables == 1:
                dropped_bits = np.full_like(dropped_bits, dropped_bits.max())
            scores = bin_edges(scores, dropped_bits[positives.classes])
            self._dropped_bits = dropped_bits.tolist()
            # A threshold of the grid could lie inside a bin.
            grid = None
        self._grid = None if grid is None else grid.astype(scores.dtype)

        # Counting at -inf gives the number of negatives.
        extra = np.append([-np.inf], [] if grid is None else grid[grid > -np.inf]).astype(scores.dtype)
        self._thresholds = replace(positives, scores=scores).to_thresholds(num_tables).including(extra)

        self._count_dtype: type = np.int32 if num_scores < 2**31 else np.int64
        if input_format.has_weights or self._dropped_bits or view == "balanced":
            self._count_dtype = np.float64

    def zero_counts(self) -> np.ndarray:
        return np.zeros((2, len(self._thresholds.values)), self._count_dtype)

    def count_negatives(self, store: ScoreStore, out: np.ndarray) -> None:
        """Add this rank's negatives to `out`, which comes from `zero_counts`."""
        store.count_negatives(self._thresholds, self._view, self._dropped_bits, out)

    def build(self, counts: np.ndarray) -> list[RankTable]:
        values, positives_at, bounds = self._thresholds
        positives = self._thresholds.support()
        negatives = counts[0, bounds[:-1]].astype(float)
        tables = []
        for index, span in enumerate(spans(bounds)):
            ascending = values[span]
            grid = None if self._grid is None else len(ascending) - 1 - ascending.searchsorted(self._grid)
            table = RankTable(
                thresholds=ascending[::-1],
                positives_at=positives_at[span][::-1],
                fp=counts[0, span][::-1],
                fp_above=counts[1, span][::-1],
                positives=positives[index],
                negatives=negatives[index],
                grid=grid,
                dropped_bits=None if self._dropped_bits is None else self._dropped_bits[index],
            )
            tables.append(table)
        return tables
