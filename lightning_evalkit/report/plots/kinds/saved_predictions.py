"""Curves and calibration bins from a report's saved predictions, for metrics that were not asked for."""

from importlib import import_module

import numpy as np

from lightning_evalkit.report.curves import GRID, Curve, Reliability
from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.records import Result

# Up to here, a bootstrap is quick enough for a figure.
_MAX_CLASSES = 30
_MAX_SCORES = 2_000_000
# Rows are turned into float64 in parts of about this many scores.
_PART_SIZE = 1 << 20


def has_saved_scores(report: ReportData) -> bool:
    return report.predictions is not None and report.predictions.scores is not None


class SavedScores:
    """The saved predictions of a report, one class against the rest."""

    def __init__(self, report: ReportData) -> None:
        predictions = report.predictions
        assert predictions is not None and predictions.scores is not None
        self._predictions = predictions
        self._is_multiclass = report.task == "multiclass"
        self._are_logits = report.scores == "logits"
        self.class_names = report.class_names[1:] if report.task == "binary" else report.class_names

        scores = predictions.scores
        if scores.shape[1] != len(self.class_names):  # A binary task with a column for each class.
            scores = scores.astype(np.promote_types(scores.dtype, np.float32))
            scores = scores[:, 1:] - scores[:, :1] if self._are_logits else scores[:, 1:]
        if self._is_multiclass and self._are_logits:
            parts = np.array_split(scores, max(scores.size // _PART_SIZE, 1))
            scores = np.concatenate([_log_odds(part) for part in parts])
        # Probabilities, or their log-odds, which keep the order of probabilities that round to 0 or 1.
        self._scores = scores

    def curve(self, name: str) -> Curve:
        """The whole curve: it has a point at each positive's score and at each threshold of the grid."""
        scores, is_positive, weights = self._column(self.class_names.index(name))
        if self._are_logits:
            with np.errstate(divide="ignore"):
                grid = np.log(GRID) - np.log(1 - GRID)
        else:
            grid = GRID.astype(np.promote_types(scores.dtype, np.float32))
            grid[0] = -np.inf  # A score can be a rounding error below 0.
        thresholds = np.union1d(scores[is_positive], grid)[::-1]
        grid_positions = (-thresholds).searchsorted(-grid)
        probabilities = self._probabilities(thresholds)
        probabilities[grid_positions] = GRID

        tp, tp_above, positives = _counts(scores[is_positive], weights[is_positive], thresholds)
        fp, fp_above, negatives = _counts(scores[~is_positive], weights[~is_positive], thresholds)
        return Curve(probabilities, tp, fp, tp_above, fp_above, positives, negatives, grid_positions)

    def reliability(self, bins: int, name: str | None) -> Reliability:
        """The bins of one class. Without a name, those of the metric `calibration_error`."""
        if name is not None:
            columns = [self._column(self.class_names.index(name))]
        elif self._is_multiclass:
            columns = [self._top_class()]
        else:
            columns = [self._column(index) for index in range(len(self.class_names))]
        totals = np.zeros((3, bins))
        for scores, came_true, weights in columns:
            probabilities = self._probabilities(scores)
            cells = bin_of(probabilities, bins)
            for total, amounts in zip(totals, (weights, weights * probabilities, weights * came_true), strict=True):
                total += np.bincount(cells, amounts, bins)
        count, probability_sum, positive_sum = totals[:, totals[0] > 0]
        return Reliability(probability_sum / count, positive_sum / count, count)

    def _column(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        target, valid = self._predictions.target, self._predictions.valid
        if self._is_multiclass:
            return self._counted(self._scores[:, index], target == index, valid)
        return self._counted(self._scores[:, index], target[:, index], None if valid is None else valid[:, index])

    def _top_class(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        predicted = self._predictions.predicted
        if predicted is None:
            predicted = self._scores.argmax(1)
        return self._counted(self._scores.max(1), predicted == self._predictions.target, self._predictions.valid)

    def _counted(
        self, scores: np.ndarray, outcomes: np.ndarray, valid: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The scores, outcomes and weights of the rows that count."""
        given_weights = self._predictions.weights
        weights = np.ones(len(scores)) if given_weights is None else given_weights.astype(float)
        counts = weights > 0 if valid is None else valid & (weights > 0)
        return scores[counts], outcomes[counts].astype(bool), weights[counts]

    def _probabilities(self, scores: np.ndarray) -> np.ndarray:
        if not self._are_logits:
            return scores.astype(float).clip(0, 1)
        with np.errstate(over="ignore"):
            return 1 / (1 + np.exp(-scores.astype(float)))


def bin_of(probabilities: np.ndarray, bins: int) -> np.ndarray:
    """A probability on an edge belongs to the lower bin, as in the metric `calibration_error`."""
    edges = np.arange(1, bins) * (1 / bins)
    return edges.searchsorted(probabilities)


def _log_odds(logits: np.ndarray) -> np.ndarray:
    """log(p / (1 - p)) of the softmax. A masked row can hold anything."""
    with np.errstate(all="ignore"):
        shifted = logits - logits.max(1, keepdims=True).astype(float)
        top = np.arange(len(logits)), shifted.argmax(1)
        powers = np.exp(shifted)
        powers[top] = 0
        # Adding the top class's 1 first would round the others away.
        below_top = powers.sum(1, keepdims=True)
        rest = 1 + (below_top - powers)
        rest[top] = below_top[:, 0]
        return shifted - np.log(rest)


def _counts(scores: np.ndarray, weights: np.ndarray, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The weight at or above each threshold, that above it, and the total."""
    order = scores.argsort()[::-1]
    rising = -scores[order]
    running = np.append([0], weights[order].cumsum())
    at_or_above = running[rising.searchsorted(-thresholds, "right")]
    above = running[rising.searchsorted(-thresholds, "left")]
    return at_or_above, above, float(running[-1])


def result_with_interval(report: ReportData, metric_class: str) -> Result | None:
    """For a ranking metric that the report lacks. None where that is not possible, or would take seconds."""
    scores = None if report.predictions is None else report.predictions.scores
    if scores is None or not report.confidence or scores.shape[1] > _MAX_CLASSES or scores.size > _MAX_SCORES:
        return None
    # By name, because it needs torch, and the rest of report/ must load without it.
    analysis = import_module("lightning_evalkit.analysis.from_predictions")
    return analysis.result_from_predictions(report, metric_class)
