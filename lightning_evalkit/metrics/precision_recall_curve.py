"""Average precision, and single points of the precision-recall and ROC curves."""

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


class PrecisionAtRecall(RankingMetric):
    """The highest precision of any threshold whose recall is at least `min_recall`.

    Its name is "precision_at_recall_0.9" and so on.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        min_recall: From 0 to 1.
        average: "macro" (the default), "micro", "weighted", or None for one value per class.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import PrecisionAtRecall
        >>> PrecisionAtRecall(min_recall=0.9)(preds=[0.9, 0.8, 0.7, 0.6, 0.5, 0.4], target=[1, 0, 0, 1, 0, 0]).item()
        0.5
    """

    _arguments = ("min_recall",)

    def __init__(self, task: str | None = None, *, min_recall: float, **options: Any) -> None:
        super().__init__(task, **options)
        self.min_recall = fraction("min_recall", min_recall)
        self.name = f"precision_at_recall_{min_recall:g}"

    def formula(self, table: RankTable) -> np.ndarray:
        tp = table.tp
        allowed = _reaches_recall(tp, self.min_recall) & (tp > 0)
        best = np.max(tp / (tp + table.fp), -1, initial=0, where=allowed)
        return np.where(table.positives > 0, best, np.nan)


class SpecificityAtRecall(RankingMetric):
    """The highest specificity of any threshold whose recall, or sensitivity, is at least `min_recall`.

    Its name is "specificity_at_recall_0.9" and so on.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        min_recall: From 0 to 1.
        average: "macro" (the default), "micro", "weighted", or None for one value per class.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import SpecificityAtRecall
        >>> SpecificityAtRecall(min_recall=0.9)(preds=[0.9, 0.8, 0.7, 0.6, 0.5, 0.4], target=[1, 0, 0, 1, 0, 0]).item()
        0.5
    """

    _arguments = ("min_recall",)

    def __init__(self, task: str | None = None, *, min_recall: float, **options: Any) -> None:
        super().__init__(task, **options)
        self.min_recall = fraction("min_recall", min_recall)
        self.name = f"specificity_at_recall_{min_recall:g}"

    def formula(self, table: RankTable) -> np.ndarray:
        # A recall of 0 needs no positive prediction at all.
        most_fp = np.inf if self.min_recall else 0
        allowed = _reaches_recall(table.tp, self.min_recall)
        fewest_fp = np.min(table.fp.astype(float), -1, initial=most_fp, where=allowed)
        return np.where((table.positives > 0) & (table.negatives > 0), 1 - fewest_fp / table.negatives, np.nan)


def _reaches_recall(tp: np.ndarray, min_recall: float) -> np.ndarray:
    # Divided by the last count, so that the recall ends at exactly 1 also with weights.
    return tp / tp[..., -1:] >= min_recall


class EqualErrorRate(RankingMetric):
    """The equal error rate (EER): where the ROC curve has as high a false-positive rate as a false-negative rate.

    Its name is "eer", and lower is better. The curve's points are joined by straight lines.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        average: "macro" (the default), "micro", "weighted", or None for one value per class.
        scores: "logits" or "probabilities". By default they are logits if any of them is outside 0 to 1.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import EqualErrorRate
        >>> EqualErrorRate()(preds=[0.9, 0.8, 0.7, 0.6], target=[1, 0, 1, 0]).item()
        0.5
    """

    name = "eer"
    higher_is_better = False

    def formula(self, table: RankTable) -> np.ndarray:
        positives = table.positives[..., None]
        negatives = table.negatives[..., None]
        # Each threshold is a straight piece of the curve, from just above it to the threshold itself.
        fnr_drop = table.positives_at / positives
        fpr_rise = (table.fp - table.fp_above) / negatives
        fnr_above = 1 - table.tp / positives + fnr_drop
        fpr_above = table.fp_above / negatives
        # The larger of the two rates is lowest where they are equal. On each piece, go as near to that as it allows.
        along = np.nan_to_num((fnr_above - fpr_above) / (fnr_drop + fpr_rise)).clip(0, 1)
        larger_rate = np.maximum(fnr_above - along * fnr_drop, fpr_above + along * fpr_rise)
        lowest = np.min(larger_rate, -1, initial=1).clip(0)
        return np.where((table.positives > 0) & (table.negatives > 0), lowest, np.nan)
