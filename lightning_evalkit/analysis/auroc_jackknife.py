"""An average AUROC without each sample in turn. A rank finds that for its own samples, from the rank tables.

One minus a class's AUROC, here its error, is the share of its positive-negative pairs that are in the wrong order. That
is also the mean, over its positives or over its negatives, of the share of their own pairs that are wrong. So a
sample's share tells how far the error moves without it.
"""

from collections.abc import Sequence

import numpy as np

from lightning_evalkit.analysis.bootstrap import nearest
from lightning_evalkit.distributed.result import MergedState
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.states.base import Ranking
from lightning_evalkit.states.rank_tables import RankTable

# A negative is compared with this many quantiles of its class's positives, which is much quicker than a search.
_QUANTILES = 32
# In a class with no more negatives than this, each of them matters, and is looked up like a positive.
_FEW_NEGATIVES = 32
_SCORES_AT_ONCE = 2**19
# This many stay in the processor's cache.
_SCORES_IN_TILE = 2**16


class AurocJackknife:
    """For the whole dataset or one slice. `average` is "macro", "weighted" or "micro"."""

    def __init__(self, merged: MergedState, average: str) -> None:
        self._task = merged.input_format.task
        self._score_type = merged.score_type
        self._is_weighted = average == "weighted"
        is_pooled = average == "micro"
        self._tables = tables = _JoinedTables(merged.states[Ranking("pooled") if is_pooled else Ranking()])
        classes = np.arange(self._task.num_ranked_classes)
        self._table_of_class = np.zeros_like(classes) if is_pooled else classes

        # Each table's weight in the average.
        is_defined = (tables.positives > 0) & (tables.negatives > 0)
        self._weights = is_defined * (tables.positives if self._is_weighted else 1.0)
        self._errors = np.where(is_defined, tables.errors(), 0)
        self._mean_error = (self._weights * self._errors).sum() / self._weights.sum()

        sample_weight = (tables.positives + tables.negatives).max() / merged.num_samples
        # Half a sample more, so that rounding never decides.
        has_many = tables.negatives > (_FEW_NEGATIVES + 0.5) * sample_weight
        self._classes_with_few_negatives = np.flatnonzero((is_defined & ~has_many)[self._table_of_class])
        per_negative = np.where(has_many, self._weights / (tables.negatives - sample_weight), 0)
        quantiles, mean_passed = tables.quantiles_of_positives()
        self._quantiles = np.ascontiguousarray(quantiles[:, self._table_of_class])
        self._mean_passed = np.where(is_defined, mean_passed, 0)[self._table_of_class]
        self._per_quantile = per_negative[self._table_of_class] / _QUANTILES

    def values(self, batch: Batch) -> np.ndarray:
        """The AUROC without each sample of the batch."""
        num_scores = batch.num_rows * self._task.num_ranked_classes
        step = max(1, _SCORES_AT_ONCE * batch.num_samples // num_scores)
        parts = batch.split([*range(0, batch.num_samples, step), batch.num_samples])
        return np.concatenate([self._values(part) for part in parts])

    def _values(self, batch: Batch) -> np.ndarray:
        scores = self._task.ranking_scores(batch, self._score_type)
        positive_cells = self._task.positive_cells(batch.target)
        is_negative = np.ones(scores.shape, bool)
        is_negative[positive_cells] = False
        if batch.valid is not None:
            valid = np.broadcast_to(batch.valid.reshape(batch.num_rows, -1), scores.shape)
            is_negative &= valid
            is_valid = valid[positive_cells]
            positive_cells = positive_cells[0][is_valid], positive_cells[1][is_valid]
        rows, columns = np.nonzero(is_negative[:, self._classes_with_few_negatives])
        few_negative_cells = rows, self._classes_with_few_negatives[columns]

        changes = self._changes_of_cells(batch, scores, positive_cells, are_positive=True)
        if len(rows):
            changes += self._changes_of_cells(batch, scores, few_negative_cells, are_positive=False)
        error_change, weight_change = changes
        by_row = self._changes_of_many_negatives(scores, is_negative)
        if batch.weights is not None:
            by_row *= batch.weights
        error_change += np.bincount(batch.sample_of_row(), by_row, batch.num_samples)

        total_weight = self._weights.sum()
        weight_left = total_weight + weight_change
        error = self._mean_error + error_change / weight_left
        return np.where(weight_left > 1e-9 * total_weight, 1 - error.clip(0, 1), np.nan)

    def _changes_of_cells(
        self, batch: Batch, scores: np.ndarray, cells: tuple[np.ndarray, np.ndarray], are_positive: bool
    ) -> np.ndarray:
        """`[2, samples]`: without a sample's cells, the change of two sums over the tables.

        They are those of weight * (error - mean error), and of the weights.
        """
        counts = self._weights[self._table_of_class[cells[1]]] > 0
        rows = cells[0][counts]
        classes = cells[1][counts]
        table_of_cell = self._table_of_class[classes]
        cell_weights = np.ones(len(rows)) if batch.weights is None else batch.weights[rows].astype(float)
        wrong_shares = self._tables.wrong_shares(table_of_cell, scores[rows, classes], are_positive)

        # A sample can have several cells in one table.
        num_tables = len(self._weights)
        pairs, pair_of_cell = np.unique(batch.sample_of_row()[rows] * num_tables + table_of_cell, return_inverse=True)
        sample, table = np.divmod(pairs, num_tables)
        removed = np.bincount(pair_of_cell, cell_weights)
        removed_wrong = np.bincount(pair_of_cell, cell_weights * wrong_shares)

        total = (self._tables.positives if are_positive else self._tables.negatives)[table]
        left = total - removed
        # A class that loses all its positives or negatives leaves the average.
        stays = left > 1e-9 * total
        error = self._errors[table]
        weight = self._weights[table]
        new_error = np.where(stays, (error * total - removed_wrong) / left, 0)
        new_weight = stays * (left if self._is_weighted and are_positive else weight)
        error_change = new_weight * (new_error - self._mean_error) - weight * (error - self._mean_error)
        by_sample = [np.bincount(sample, change, batch.num_samples) for change in (error_change, new_weight - weight)]
        return np.array(by_sample, float)

    def _changes_of_many_negatives(self, scores: np.ndarray, is_negative: np.ndarray) -> np.ndarray:
        """Without each row's negatives, if its weight is 1, the change of the sum of weight * error over the tables."""
        changes = np.empty(len(scores))
        step = max(1, _SCORES_IN_TILE // scores.shape[1])
        for start in range(0, len(scores), step):
            rows = slice(start, start + step)
            below_mean = self._mean_passed - _quantiles_passed(scores[rows], self._quantiles)
            below_mean *= is_negative[rows]
            changes[rows] = np.einsum("ij,j->i", below_mean, self._per_quantile)
        return changes


def _quantiles_passed(scores: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """A tie passes every second quantile, so that it counts half."""
    num_passed = np.zeros(scores.shape, np.uint8)
    passes = np.empty(scores.shape, bool)
    for index, quantile in enumerate(quantiles):
        compare = np.greater_equal if index % 2 else np.greater
        compare(scores, quantile, out=passes)
        num_passed += passes.view(np.uint8)
    return num_passed


class _JoinedTables:
    """Rank tables one after another, each with ascending thresholds, as there can be too many for a loop."""

    def __init__(self, tables: Sequence[RankTable]) -> None:
        def joined(field: str) -> np.ndarray:
            return np.concatenate([getattr(table, field) for table in reversed(tables)])[::-1].copy()

        self.positives = np.array([table.positives for table in tables], float)
        self.negatives = np.array([table.negatives for table in tables], float)
        self._thresholds = joined("thresholds")
        self._positives_at = joined("positives_at")
        self._fp = joined("fp")
        self._fp_above = joined("fp_above")
        sizes = np.array([len(table.thresholds) for table in tables])
        self._lasts = np.cumsum(sizes) - 1
        self._starts = self._lasts + 1 - sizes
        self._keys = _search_keys(np.repeat(np.arange(len(tables)), sizes), self._thresholds)
        # The positives before each position, those of earlier tables included.
        self._positives_before = np.append([0], np.cumsum(self._positives_at, dtype=float))

    def errors(self) -> np.ndarray:
        wrong_pairs = np.add.reduceat(self._positives_at * (self._fp / 2 + self._fp_above / 2), self._starts)
        return wrong_pairs / (self.positives * self.negatives)

    def wrong_shares(self, table: np.ndarray, scores: np.ndarray, are_positive: bool) -> np.ndarray:
        """For each score, the share of its pairs that are in the wrong order. A tie counts half."""
        position = self._keys.searchsorted(_search_keys(table, scores))
        within_table = np.minimum(position, self._lasts[table])
        if are_positive:
            own = nearest(self._thresholds, np.maximum(position - 1, self._starts[table]), within_table, scores)
            return (self._fp[own] / 2 + self._fp_above[own] / 2) / self.negatives[table]
        below = self._positives_before[position] - self._positives_before[self._starts[table]]
        tied = self._positives_at[within_table] * (self._thresholds[within_table] == scores)
        return (below + tied / 2) / self.positives[table]

    def quantiles_of_positives(self) -> tuple[np.ndarray, np.ndarray]:
        """Their scores, `[quantiles, tables]`, and for each table the mean of `_quantiles_passed` of its negatives."""
        quantiles = np.empty((_QUANTILES, len(self._starts)), self._thresholds.dtype)
        num_passed = np.zeros(len(self._starts))
        before_table = self._positives_before[self._starts]
        for index in range(_QUANTILES):
            # A little off the middle, so that rounding never decides between two positives.
            share = (index + 0.4999) / _QUANTILES
            position = self._positives_before.searchsorted(before_table + share * self.positives) - 1
            position = position.clip(self._starts, self._lasts)
            quantiles[index] = self._thresholds[position]
            num_passed += (self._fp if index % 2 else self._fp_above)[position]
        return quantiles, num_passed / self.negatives


def _search_keys(table: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """NumPy orders complex numbers by their real part first, so one search serves all tables."""
    keys = table.astype(complex)
    keys.imag = scores
    return keys
