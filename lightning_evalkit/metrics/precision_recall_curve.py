"""Average precision, and the best recall at a given precision or false-positive rate."""

from typing import Any

import numpy as np

from lightning_evalkit.inputs.tasks import Multiclass, Task
from lightning_evalkit.metrics.averaging import fill_zero_division
from lightning_evalkit.metrics.ranking_metric import ClassValues, RankingMetric, sum_over_positives
from lightning_evalkit.metrics.value import Undefined
from lightning_evalkit.options import fraction
from lightning_evalkit.report import codes
from lightning_evalkit.states.rank_tables import RankTable


class AveragePrecision(RankingMetric):
    """Average precision (AP, AUPRC, PR-AUC): the mean, over the positives, of the precision at their score.

    Its name is "average_precision". It is the area under the steps of the precision-recall curve, and its macro
    average is called mAP.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        average: "macro" (the default), "micro", "weighted", or None for one value per class.
        scores: "logits" or "probabilities". By default they are logits if any of them is outside 0 to 1.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import AveragePrecision
        >>> AveragePrecision()(preds=[0.9, 0.8, 0.7, 0.6], target=[1, 0, 0, 1]).item()
        0.75
    """

    name = "average_precision"

    def formula(self, table: RankTable) -> np.ndarray:
        tp = table.tp
        precision = np.where(tp > 0, tp / (tp + table.fp), 0)
        return sum_over_positives(table, precision) / table.positives

    def _handle_undefined(self, task: Task, classes: ClassValues) -> tuple[np.ndarray, Undefined]:
        if isinstance(task, Multiclass):
            return super()._handle_undefined(task, classes)
        # scikit-learn counts a label without positives as 0. One without any row stays out of the average.
        filled, warn_about = fill_zero_division(classes.values, self.options.zero_division)
        has_negatives = classes.negatives > 0
        values = np.where(has_negatives, filled, classes.values)
        return values, Undefined(codes.ZERO_DIVISION, warn_about & has_negatives)


class RecallAtPrecision(RankingMetric):
    """The highest recall of any threshold whose precision is at least `min_precision`, or 0 if there is none.

    Its name is "recall_at_precision_0.9" and so on.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        min_precision: From 0 to 1.
        average: "macro" (the default), "micro", "weighted", or None for one value per class.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import RecallAtPrecision
        >>> RecallAtPrecision(min_precision=0.9)(preds=[0.9, 0.8, 0.7, 0.6], target=[1, 0, 0, 1]).item()
        0.5
    """

    _arguments = ("min_precision",)

    def __init__(self, task: str | None = None, *, min_precision: float, **options: Any) -> None:
        super().__init__(task, **options)
        self.min_precision = fraction("min_precision", min_precision)
        self.name = f"recall_at_precision_{min_precision:g}"

    def formula(self, table: RankTable) -> np.ndarray:
        tp = table.tp
        precise_enough = tp / (tp + table.fp) >= self.min_precision
        return np.max(tp * precise_enough, -1, initial=0) / table.positives


class RecallAtFPR(RankingMetric):
    """The highest recall of any threshold whose false-positive rate is at most `max_fpr` (TPR at FPR).

    Its name is "recall_at_fpr_0.01" and so on. It is the sensitivity at a specificity of 1 - `max_fpr`.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        max_fpr: From 0 to 1.
        average: "macro" (the default), "micro", "weighted", or None for one value per class.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import RecallAtFPR
        >>> RecallAtFPR(max_fpr=0.1)(preds=[0.9, 0.8, 0.7, 0.6], target=[1, 0, 0, 1]).item()
        0.5
    """

    _arguments = ("max_fpr",)

    def __init__(self, task: str | None = None, *, max_fpr: float, **options: Any) -> None:
        super().__init__(task, **options)
        self.max_fpr = fraction("max_fpr", max_fpr)
        self.name = f"recall_at_fpr_{max_fpr:g}"

    def formula(self, table: RankTable) -> np.ndarray:
        allowed = table.fp / table.negatives[..., None] <= self.max_fpr
        best_tp = np.max(table.tp * allowed, -1, initial=0)
        return np.where(table.negatives > 0, best_tp / table.positives, np.nan)
