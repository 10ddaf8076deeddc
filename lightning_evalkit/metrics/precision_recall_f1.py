"""Precision, recall, specificity, the F-scores and the Jaccard index."""

import math
import numbers
from typing import Any

import numpy as np

from lightning_evalkit.counts import Counts
from lightning_evalkit.metrics.count_metric import CountMetric
from lightning_evalkit.metrics.overlap_metric import OverlapMetric


class Precision(OverlapMetric):
    """Precision, or the positive predictive value (PPV): tp / (tp + fp). Its name is "precision".

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        threshold: The probability from which a score is positive. The default is 0.5.
        average: "macro", "micro", "weighted", "samples", or None for one value per class. By default it is the
            value of the positive class for a binary task, and otherwise "macro".
        labels: The classes that the average covers, by index or name. All rows still count.
        zero_division: The value of 0/0: 0, 1 or float("nan"). By default 0, with a warning.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import Precision
        >>> Precision()(preds=[0.9, 0.8, 0.1], target=[1, 0, 1]).item()
        0.5
    """

    name = "precision"

    def formula(self, counts: Counts) -> np.ndarray:
        return precision(counts)

    def error_costs(self) -> tuple[float, float]:
        return 1, 0


def precision(counts: Counts) -> np.ndarray:
    return counts.tp / counts.predicted


class Recall(OverlapMetric):
    """Recall, sensitivity or the true-positive rate (TPR): tp / (tp + fn). Its name is "recall".

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        threshold: The probability from which a score is positive. The default is 0.5.
        average: "macro", "micro", "weighted", "samples", or None for one value per class. By default it is the
            value of the positive class for a binary task, and otherwise "macro".
        labels: The classes that the average covers, by index or name. All rows still count.
        zero_division: The value of 0/0: 0, 1 or float("nan"). By default 0, with a warning.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import Recall
        >>> Recall()(preds=[0.9, 0.8, 0.1], target=[1, 0, 1]).item()
        0.5
    """

    name = "recall"

    def formula(self, counts: Counts) -> np.ndarray:
        return recall(counts)

    def error_costs(self) -> tuple[float, float]:
        return 0, 1


def recall(counts: Counts) -> np.ndarray:
    return counts.tp / counts.support


class Specificity(CountMetric):
    """Specificity, or the true-negative rate (TNR): tn / (tn + fp). Its name is "specificity".

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        threshold: The probability from which a score is positive. The default is 0.5.
        average: "macro", "micro", "weighted", or None for one value per class. By default it is the value of the
            positive class for a binary task, and otherwise "macro".
        labels: The classes that the average covers, by index or name. All rows still count.
        zero_division: The value of 0/0: 0, 1 or float("nan"). By default 0, with a warning.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import Specificity
        >>> Specificity()(preds=[0.9, 0.8, 0.1], target=[1, 0, 0]).item()
        0.5
    """

    name = "specificity"

    def formula(self, counts: Counts) -> np.ndarray:
        return specificity(counts)


def specificity(counts: Counts) -> np.ndarray:
    return counts.tn / counts.negatives


class F1Score(OverlapMetric):
    """F1, the harmonic mean of precision and recall: 2 tp / (2 tp + fp + fn). Its name is "f1".

    It is also called the F-measure, or the Dice coefficient of all rows together. `Dice` scores each image.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        threshold: The probability from which a score is positive. The default is 0.5.
        average: "macro", "micro", "weighted", "samples", or None for one value per class. By default it is the
            value of the positive class for a binary task, and otherwise "macro".
        labels: The classes that the average covers, by index or name. All rows still count.
        zero_division: The value of 0/0: 0, 1 or float("nan"). By default 0, with a warning.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import F1Score
        >>> f1 = F1Score()
        >>> f1.update(preds=[0.9, 0.8, 0.1], target=[1, 1, 1])  # for each batch
        >>> f1.compute().item()
        0.8
    """

    name = "f1"

    def formula(self, counts: Counts) -> np.ndarray:
        return f_beta(counts, beta=1)

    def error_costs(self) -> tuple[float, float]:
        return 0.5, 0.5


class FBetaScore(OverlapMetric):
    """F-beta: (1 + beta^2) tp / ((1 + beta^2) tp + beta^2 fn + fp). Its name is "f2" for `beta=2`, and so on.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        beta: How many times as important recall is as precision. 1 gives F1.
        threshold: The probability from which a score is positive. The default is 0.5.
        average: "macro", "micro", "weighted", "samples", or None for one value per class. By default it is the
            value of the positive class for a binary task, and otherwise "macro".
        labels: The classes that the average covers, by index or name. All rows still count.
        zero_division: The value of 0/0: 0, 1 or float("nan"). By default 0, with a warning.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import FBetaScore
        >>> FBetaScore(beta=2)(preds=[0.9, 0.8, 0.7, 0.6], target=[1, 0, 0, 0]).item()
        0.625
    """

    _arguments = ("beta",)

    def __init__(self, task: str | None = None, *, beta: float, **options: Any) -> None:
        super().__init__(task, **options)
        if not (isinstance(beta, numbers.Real) and 0 <= float(beta) < math.inf):
            raise ValueError(f"beta={beta!r} must be a finite number of at least 0, such as 2.")
        self.beta: float = float(beta)
        self.name = f"f{beta:g}"

    def formula(self, counts: Counts) -> np.ndarray:
        return f_beta(counts, self.beta)

    def error_costs(self) -> tuple[float, float]:
        fp_cost = 1 / (1 + self.beta**2)
        return fp_cost, self.beta**2 * fp_cost


def f_beta(counts: Counts, beta: float) -> np.ndarray:
    """`support` is tp + fn, and `predicted` is tp + fp."""
    return (1 + beta**2) * counts.tp / (beta**2 * counts.support + counts.predicted)


class Jaccard(OverlapMetric):
    """The Jaccard index, or intersection over union (IoU): tp / (tp + fp + fn). Its name is "jaccard".

    Its macro average is the mean IoU (mIoU) of segmentation.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        threshold: The probability from which a score is positive. The default is 0.5.
        average: "macro", "micro", "weighted", "samples", or None for one value per class. By default it is the
            value of the positive class for a binary task, and otherwise "macro".
        labels: The classes that the average covers, by index or name. All rows still count.
        zero_division: The value of 0/0: 0, 1 or float("nan"). By default 0, with a warning.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import Jaccard
        >>> Jaccard()(preds=[0.9, 0.8, 0.7, 0.1], target=[1, 1, 0, 1]).item()
        0.5
    """

    name = "jaccard"

    def formula(self, counts: Counts) -> np.ndarray:
        return counts.tp / (counts.support + counts.fp)

    def error_costs(self) -> tuple[float, float]:
        return 1, 1
