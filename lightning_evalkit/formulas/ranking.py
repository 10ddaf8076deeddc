"""Metrics of how well scores rank one class above the rest."""

from dataclasses import dataclass

import numpy as np

from lightning_evalkit.formulas.counts import Counts


@dataclass(frozen=True, eq=False)
class RankTable:
    """Counts at descending thresholds, which include every positive's score. Shaped `[..., thresholds]`."""

    thresholds: np.ndarray
    # Positives at the threshold.
    hits: np.ndarray
    # Negatives at or above it, and above it.
    fp: np.ndarray
    fp_above: np.ndarray
    positives: np.ndarray
    negatives: np.ndarray
    # Where the thresholds of a report's grid are.
    grid: np.ndarray | None = None
    # If the scores were folded into a histogram, the bits that each lost. Then a tie can hide an order.
    dropped_bits: int | None = None

    @property
    def tp(self) -> np.ndarray:
        return np.cumsum(self.hits, -1, dtype=float)

    def counts_at(self, tp: np.ndarray, fp: np.ndarray) -> Counts:
        """`[points, 1]`, for points on the curve of a table without leading axes."""
        tp, fp = tp[:, None], fp[:, None]
        return Counts.from_margins(tp, tp + fp, np.full_like(tp, self.positives), self.positives + self.negatives)


def _weighted_sum(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", weights, values, dtype=float)


def auroc(table: RankTable) -> np.ndarray:
    """The share of positive-negative pairs in the right order, a tie counting half."""
    wrong = _weighted_sum(table.hits, table.fp) + _weighted_sum(table.hits, table.fp_above)
    return 1 - wrong / (2 * table.positives * table.negatives)


def auroc_error_bound(table: RankTable) -> np.ndarray:
    """Each pair that shares a histogram cell was counted half, and is really 0, half or 1."""
    tied = _weighted_sum(table.hits, table.fp - table.fp_above)
    return bool(table.dropped_bits) * tied / (2 * table.positives * table.negatives)


def weighted_pairwise_auroc(balanced: np.ndarray, against_rest: np.ndarray, support: np.ndarray) -> np.ndarray:
    """The mean over pairs of classes, each weighing its two sizes, from each class's two one-against-rest areas."""
    others, total = (support > 0).sum(-1, keepdims=True) - 1, support.sum(-1, keepdims=True)
    areas = np.where(support > 0, support * others * balanced + (total - support) * against_rest, 0)
    return areas.sum(-1) / (2 * others * total)[..., 0]


def partial_auroc(table: RankTable, max_fpr: float) -> np.ndarray:
    """The area up to `max_fpr`, rescaled after McClish so that chance is 0.5 and perfect is 1."""
    start, end = table.fp_above / table.negatives[..., None], table.fp / table.negatives[..., None]
    # A positive lifts the curve along a ramp from `start` to `end`, and from there on.
    on_ramp = np.clip(max_fpr, start, end) - start
    lifted = np.where(end > start, on_ramp**2 / (2 * (end - start)), 0) + np.maximum(max_fpr - end, 0)
    area = _weighted_sum(table.hits, lifted) / table.positives
    return 0.5 + (area - max_fpr**2 / 2) * partial_scale(max_fpr)


def partial_scale(max_fpr: float) -> float:
    return 0.5 / (max_fpr - max_fpr**2 / 2)


def average_precision(table: RankTable) -> np.ndarray:
    tp = table.tp
    return _weighted_sum(table.hits, np.where(tp > 0, tp / (tp + table.fp), 0)) / table.positives


def recall_at_precision(table: RankTable, least: float) -> np.ndarray:
    tp = table.tp
    return np.max(tp * (tp / (tp + table.fp) >= least), -1, initial=0) / table.positives


def recall_at_fpr(table: RankTable, most: float) -> np.ndarray:
    reached = np.max(table.tp * (table.fp / table.negatives[..., None] <= most), -1, initial=0)
    return np.where(table.negatives > 0, reached / table.positives, np.nan)
