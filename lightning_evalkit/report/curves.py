"""Curves as a report keeps them: exact counts at a limited number of thresholds."""

from dataclasses import dataclass

import numpy as np

# Up to GRID_CLASSES classes, every curve has a point at each of these probabilities.
GRID = np.arange(101) / 100
GRID_CLASSES = 100

_RELIABILITY_BINS = 10
# Of the steps of GRID, one row for each bin.
_MIDPOINTS = (GRID[:-1] + np.diff(GRID) / 2).reshape(_RELIABILITY_BINS, -1)


@dataclass(frozen=True, eq=False)
class Reliability:
    """A reliability curve, also called a calibration curve. Each array has one entry for each bin that is not empty.

    Attributes:
        predicted: The mean predicted probability in the bin.
        observed: The share of the bin's predictions that came true.
        count: The number of predictions in the bin, or the sum of their weights.

    Example:
        >>> from lightning_evalkit import Evaluator
        >>> evaluator = Evaluator(["calibration_error"])
        >>> evaluator.update([0.25, 0.25, 0.75, 0.75], [0, 1, 1, 1])
        >>> bins = evaluator.compute().reliability
        >>> bins.predicted.tolist(), bins.observed.tolist()
        ([0.25, 0.75], [0.5, 1.0])
    """

    predicted: np.ndarray
    observed: np.ndarray
    count: np.ndarray

    @classmethod
    def from_grid(cls, tp: np.ndarray, fp: np.ndarray) -> "Reliability":
        """Make ten bins of equal width from the counts at the thresholds 0, 0.01, ..., 1.

        Args:
            tp: The true positives at each threshold, as `Curve.on_grid` gives them.
            fp: The false positives at each threshold.

        Returns:
            The bins that are not empty.

        Example:
            >>> counts = np.where(np.arange(101) <= 70, 1, 0)
            >>> Reliability.from_grid(3 * counts, counts).observed.tolist()
            [0.75]
        """
        positives = _counts_between_thresholds(tp)
        predictions = _counts_between_thresholds(tp + fp)
        probability_sums = (predictions * _MIDPOINTS).sum(1)
        count = predictions.sum(1)
        filled = count > 0
        predicted = probability_sums[filled] / count[filled]
        observed = positives.sum(1)[filled] / count[filled]
        return cls(predicted, observed, count[filled])


def _counts_between_thresholds(at_or_above: np.ndarray) -> np.ndarray:
    """The count in each step of GRID, one row for each bin. The last step includes the probability 1."""
    between = np.array(at_or_above[:-1])
    between[:-1] -= at_or_above[1:-1]
    return between.reshape(_RELIABILITY_BINS, -1)


@dataclass(frozen=True, eq=False)
class DecisionCurve:
    """The net benefit of three strategies at each threshold. Get it from `report.decision_curves[class_name]`.

    Attributes:
        thresholds: The probabilities 0.01, 0.02, ..., 0.99.
        model: The net benefit of treating those whose probability reaches the threshold.
        treat_all: That of treating everyone.
        treat_none: That of treating no one, which is 0.

    Example:
        >>> from lightning_evalkit import Evaluator
        >>> evaluator = Evaluator(["net_benefit"], class_names=["healthy", "ill"])
        >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
        >>> curve = evaluator.compute().decision_curves["ill"]
        >>> float(curve.thresholds[49]), float(curve.model[49]), float(curve.treat_all[49])
        (0.5, 0.25, 0.0)
    """

    thresholds: np.ndarray
    model: np.ndarray
    treat_all: np.ndarray

    @property
    def treat_none(self) -> np.ndarray:
        """The net benefit of treating no one.

        Example:
            >>> DecisionCurve(np.array([0.5]), np.array([0.25]), np.array([0.1])).treat_none.tolist()
            [0.0]
        """
        return np.zeros(len(self.thresholds))


@dataclass(frozen=True, eq=False)
class Curve:
    """Exact counts of one class against the rest, at up to a few hundred thresholds.

    Get it from `report.curves[class_name]`. With sample weights, every count is a sum of weights.

    Attributes:
        thresholds: Probabilities, from high to low. Very large or small logits can share a probability.
        tp: The positives whose score is at or above each threshold.
        fp: The negatives whose score is at or above each threshold.
        tp_above: The positives whose score is above each threshold.
        fp_above: The negatives whose score is above each threshold.
        positives: The number of all positives.
        negatives: The number of all negatives.
        grid: The positions of 0, 0.01, ..., 1 in `thresholds`. It is None with more than 100 classes, or if the
            scores were stored as histograms.
        logits: The logit of each threshold, if the model gave logits and some are so large or small that their
            probabilities no longer tell them apart. Otherwise None.

    Example:
        >>> from lightning_evalkit import Evaluator
        >>> evaluator = Evaluator(["auroc"], class_names=["healthy", "ill"])
        >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
        >>> curve = evaluator.compute().curves["ill"]
        >>> curve.positives, curve.negatives
        (2.0, 2.0)
    """

    thresholds: np.ndarray
    tp: np.ndarray
    fp: np.ndarray
    tp_above: np.ndarray
    fp_above: np.ndarray
    positives: float
    negatives: float
    grid: np.ndarray | None = None
    logits: np.ndarray | None = None

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """The points of the ROC curve, from (0, 0) to (1, 1).

        Returns:
            The false-positive rates and the true-positive rates. The first are NaN if there are no negatives, and
            the second if there are no positives.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> evaluator = Evaluator(["auroc"])
            >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
            >>> fpr, tpr = evaluator.compute().curves["1"].roc()
            >>> fpr.tolist(), tpr.tolist()
            ([0.0, 0.0, 0.5, 0.5, 1.0], [0.0, 0.5, 0.5, 1.0, 1.0])
        """
        tp, fp = self._distinct_points()
        with np.errstate(invalid="ignore"):
            return fp / self.negatives, tp / self.positives

    def pr(self) -> tuple[np.ndarray, np.ndarray]:
        """The points of the precision-recall curve.

        Returns:
            The recalls, from low to high, and the precision at each.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> evaluator = Evaluator(["auroc"])
            >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
            >>> recall, precision = evaluator.compute().curves["1"].pr()
            >>> recall.tolist(), precision.round(2).tolist()
            ([0.5, 0.5, 1.0, 1.0], [1.0, 0.5, 0.67, 0.5])
        """
        tp, fp = self._distinct_points()
        predicted_positives = tp + fp
        defined = predicted_positives > 0
        with np.errstate(invalid="ignore"):
            return tp[defined] / self.positives, tp[defined] / predicted_positives[defined]

    def on_grid(self) -> tuple[np.ndarray, np.ndarray]:
        """The counts at the 101 thresholds 0, 0.01, ..., 1.

        Returns:
            `tp` and `fp` at those thresholds. They are exact if the curve has a `grid`. Otherwise each threshold
            gets the counts of the nearest higher threshold that the curve has.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> evaluator = Evaluator(["auroc"])
            >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
            >>> tp, fp = evaluator.compute().curves["1"].on_grid()
            >>> int(tp[30]), int(fp[30])
            (2, 1)
        """
        if self.grid is not None:
            return self.tp[self.grid], self.fp[self.grid]
        points_at_or_above = np.searchsorted(-self.thresholds, -GRID, side="right")
        tp = np.append([0], self.tp)[points_at_or_above]
        fp = np.append([0], self.fp)[points_at_or_above]
        tp[0] = self.positives
        fp[0] = self.negatives
        return tp, fp

    def reliability(self) -> Reliability | None:
        """The reliability curve of this class, in ten bins of equal width.

        Returns:
            The bins, or None if the curve has no `grid`. Their `count` and `observed` are exact, and `predicted` is
            within 0.005.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> evaluator = Evaluator(["auroc"])
            >>> evaluator.update([0.25, 0.25, 0.75, 0.75], [0, 1, 1, 1])
            >>> evaluator.compute().curves["1"].reliability().observed.tolist()
            [0.5, 1.0]
        """
        if self.grid is None:
            return None
        return Reliability.from_grid(*self.on_grid())

    def _distinct_points(self) -> tuple[np.ndarray, np.ndarray]:
        """`tp` and `fp` from 0 to their totals: above and then at each threshold, without repeated points."""
        points = np.zeros((2, 2 * len(self.tp) + 2))
        points[:, 1:-1:2] = self.tp_above, self.fp_above
        points[:, 2:-1:2] = self.tp, self.fp
        points[:, -1] = self.positives, self.negatives
        is_new = np.ones(points.shape[1], bool)
        is_new[1:] = (points[:, 1:] > points[:, :-1]).any(0)
        return points[0, is_new], points[1, is_new]


def decision_curve(curve: Curve) -> DecisionCurve:
    """It is exact if the curve has a `grid`."""
    thresholds = GRID[1:-1].copy()
    odds = thresholds / (1 - thresholds)
    tp, fp = (counts[1:-1] for counts in curve.on_grid())
    total = curve.positives + curve.negatives
    return DecisionCurve(thresholds, (tp - fp * odds) / total, (curve.positives - curve.negatives * odds) / total)
