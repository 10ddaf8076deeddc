"""DeLong's variance of an AUROC, and Obuchowski's (1997) form of it for clusters of rows."""

from typing import NamedTuple

import numpy as np

from lightning_evalkit.analysis.clusters import cluster_of_row
from lightning_evalkit.distributed.result import MergedState
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.states.base import Ranking
from lightning_evalkit.states.rank_tables import RankTable


class Placements(NamedTuple):
    """DeLong's placement values: the share of a sample's pairs that are in the right order, for each threshold."""

    of_positive: np.ndarray
    of_tied_negative: np.ndarray
    # For a negative between this threshold and the next higher one.
    of_negative_above: np.ndarray


def placements(table: RankTable) -> Placements:
    tp = table.tp
    return Placements(
        of_positive=1 - (table.fp / 2 + table.fp_above / 2) / table.negatives,
        of_tied_negative=(tp - table.positives_at / 2) / table.positives,
        of_negative_above=(tp - table.positives_at) / table.positives,
    )


def delong_variance(table: RankTable, auroc: float) -> float:
    """For independent rows of equal weight."""
    of_positive, of_tied, of_above = ((values - auroc) ** 2 for values in placements(table))
    tied_negatives = table.fp - table.fp_above
    negatives_above = table.fp_above - np.append([0], table.fp[:-1])
    positive_squares = of_positive @ table.positives_at
    negative_squares = of_tied @ tied_negatives + of_above @ negatives_above
    sides = ((positive_squares, table.positives), (negative_squares, table.negatives))
    return float(sum(squares / (count - 1) / count for squares, count in sides))


def placement_of_rows(samples: Batch, merged: MergedState) -> np.ndarray:
    """For a binary task: of each row, the share of its pairs that are in the right order."""
    table = merged.states[Ranking()][0]
    thresholds = table.thresholds
    scores = merged.input_format.task.ranking_scores(samples, merged.score_type)[:, 0]
    # A search for ascending values stays in the processor's cache, which more than pays for the sort.
    order = np.argsort(scores)
    num_reached = np.empty(len(scores), np.int64)
    num_reached[order] = np.ascontiguousarray(thresholds[::-1]).searchsorted(scores[order], "right")
    highest_reached = (len(thresholds) - num_reached).clip(0, len(thresholds) - 1)
    kind = np.where(samples.target[:, 0], 0, np.where(thresholds[highest_reached] == scores, 1, 2))
    return np.array(placements(table))[kind, highest_reached]


class ClusteredVariance(NamedTuple):
    variance: float
    # The clusters that have a positive, and those that have a negative.
    positives: int
    negatives: int

    @property
    def degrees(self) -> int:
        return min(self.positives, self.negatives) - 1


def clustered_variance(row_placements: np.ndarray, samples: Batch) -> ClusteredVariance | None:
    """Of an AUROC, or, from the differences of two models' placements, of the difference of theirs.

    It is DeLong's where each cluster is one row. None with fewer than two positive or two negative clusters.
    """
    cluster, num_clusters = cluster_of_row(samples)
    weights = samples.valid_mask().ravel() * (1.0 if samples.weights is None else samples.weights)
    cells = cluster * 2 + samples.target[:, 0]
    # Each is `[clusters, 2]`: the negatives, then the positives.
    cell_weights = np.bincount(cells, weights, 2 * num_clusters).reshape(-1, 2)
    sums = np.bincount(cells, weights * row_placements, 2 * num_clusters).reshape(-1, 2)
    counts = np.count_nonzero(cell_weights, axis=0)
    if counts.min() < 2:
        return None
    totals = cell_weights.sum(0)
    deviations = (sums - cell_weights * sums.sum(0) / totals) / totals
    num_used = np.count_nonzero(cell_weights.any(1))
    within_sides = counts / (counts - 1) @ (deviations**2).sum(0)
    between_sides = 2 * num_used / (num_used - 1) * deviations[:, 0] @ deviations[:, 1]
    return ClusteredVariance(max(float(within_sides + between_sides), 0), int(counts[1]), int(counts[0]))
