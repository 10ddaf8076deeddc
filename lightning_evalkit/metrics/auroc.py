"""The area under the ROC curve: whole, partial and one-against-one."""

from dataclasses import replace
from typing import Any

import numpy as np

from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Binary, Multilabel
from lightning_evalkit.metrics.ranking_metric import RankingMetric, sum_over_positives
from lightning_evalkit.metrics.value import MetricValue, Undefined
from lightning_evalkit.options import fraction
from lightning_evalkit.report import codes
from lightning_evalkit.states.base import Ranking, State
from lightning_evalkit.states.rank_tables import RankTable


class AUROC(RankingMetric):
    """The area under the ROC curve (ROC-AUC, AUC, or the c-statistic). Its name is "auroc".

    It is the share of positive-negative pairs in which the positive has the higher score, a tie counting half.
    A class without positives or without negatives is left out of the average, with a warning.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        max_fpr: Gives the area up to this false-positive rate, rescaled so that chance is 0.5, as in
            scikit-learn. The name is then "auroc_at_fpr_0.1" and so on.
        multi_class: "ovr" ranks each class against the rest. "ovo" averages over all pairs of classes, and the
            name is then "auroc_ovo".
        interval_method: "delong" gives a binary task DeLong's interval, as pROC does, also where there are too few
            positives for it to hold. With "auto" it is used only where it holds.
        average: "macro" (the default), "micro", "weighted", or None for one value per class.
        scores: "logits" or "probabilities". By default they are logits if any of them is outside 0 to 1.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import AUROC
        >>> AUROC()(preds=[0.1, 0.4, 0.35, 0.8], target=[0, 0, 1, 1]).item()
        0.75
    """

    name = "auroc"
    _arguments = ("max_fpr", "multi_class")

    # Older pickles lack it.
    interval_method = "auto"

    def __init__(
        self,
        task: str | None = None,
        *,
        max_fpr: float | None = None,
        multi_class: str = "ovr",
        interval_method: str = "auto",
        **options: Any,
    ) -> None:
        super().__init__(task, **options)
        if multi_class not in ("ovr", "ovo"):
            raise ValueError(f"multi_class={multi_class!r} is not supported. Use 'ovr' or 'ovo'.")
        if max_fpr is not None and (fraction("max_fpr", max_fpr) == 0 or multi_class == "ovo"):
            raise ValueError(f"max_fpr={max_fpr} must be above 0, and needs multi_class='ovr'.")
        if interval_method not in ("auto", "delong"):
            raise ValueError(f"interval_method={interval_method!r} is not supported. Use 'auto' or 'delong'.")
        if interval_method == "delong" and max_fpr is not None:
            raise ValueError("DeLong's interval is for the whole area. Leave out max_fpr or interval_method.")
        self.interval_method = interval_method
        self.max_fpr = max_fpr
        self.multi_class = multi_class
        self.name = "auroc"
        if multi_class == "ovo":
            self.name = "auroc_ovo"
        elif max_fpr is not None:
            self.name = f"auroc_at_fpr_{max_fpr:g}"

    def formula(self, table: RankTable) -> np.ndarray:
        if self.max_fpr is not None:
            return _partial_area(table, self.max_fpr)
        # A pair in the wrong order is in both sums, and a tie in one.
        twice_wrong = sum_over_positives(table, table.fp) + sum_over_positives(table, table.fp_above)
        return 1 - twice_wrong / (2 * table.positives * table.negatives)

    def constructor_arguments(self) -> dict[str, Any]:
        # It is not among `_arguments`, because it does not change the value.
        chosen = {} if self.interval_method == "auto" else {"interval_method": self.interval_method}
        return super().constructor_arguments() | chosen

    def required_states(self, input_format: InputFormat) -> tuple[State, ...]:
        if self.interval_method == "delong" and not isinstance(input_format.task, Binary):
            raise ValueError(
                f"DeLong's interval is for a binary task, but this one is {input_format.task.name}. Leave out "
                "interval_method, or set task='binary' if there are two classes."
            )
        if not self._is_pairwise(input_format):
            return super().required_states(input_format)
        task = input_format.task
        average = self.average_for(task)
        if isinstance(task, Multilabel) or average == "micro":
            raise ValueError(
                f"auroc_ovo is for multiclass tasks with average='macro' or 'weighted', but this one is {task.name} "
                f"with average={average!r}. Use auroc."
            )
        if average == "weighted" and self.options.labels:
            raise ValueError("auroc_ovo with average='weighted' covers all pairs of classes. With labels, use 'macro'.")
        # A class's mean area against each other class is its area against the rest, if all classes weigh the same.
        return (Ranking("balanced"), Ranking()) if average == "weighted" else (Ranking("balanced"),)

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        result = super().from_states(input_format, *states)
        if not self._is_pairwise(input_format):
            return result
        if result.error_bound is not None:
            return MetricValue(np.array(np.nan), undefined=Undefined(codes.HISTOGRAMS, np.array(True)))
        if result.average != "weighted":
            return result
        assert result.per_class is not None
        against_rest = self._class_values(states[1])
        value = _weighted_pairwise_area(result.per_class, against_rest.values, against_rest.positives)
        return replace(result, value=value)

    def _is_pairwise(self, input_format: InputFormat) -> bool:
        return self.multi_class == "ovo" and not isinstance(input_format.task, Binary)

    def _error_bound(self, table: RankTable) -> np.ndarray | None:
        """Each pair that shares a histogram bin was counted half, and is really 0, half or 1."""
        tied_pairs = sum_over_positives(table, table.fp - table.fp_above)
        if not table.dropped_bits:
            tied_pairs = 0 * tied_pairs  # The bins are single scores, so these ties are real.
        return tied_pairs / (2 * table.positives * table.negatives) * _partial_area_scale(self.max_fpr or 1)


def _partial_area(table: RankTable, max_fpr: float) -> np.ndarray:
    """The area up to `max_fpr`, rescaled after McClish so that chance is 0.5 and perfect is 1."""
    # A positive lifts the curve along a ramp from `start` to `end`, and from there on.
    start = table.fp_above / table.negatives[..., None]
    end = table.fp / table.negatives[..., None]
    on_ramp = np.clip(max_fpr, start, end) - start
    under_ramp = np.where(end > start, on_ramp**2 / (2 * (end - start)), 0)
    after_ramp = np.maximum(max_fpr - end, 0)
    area = sum_over_positives(table, under_ramp + after_ramp) / table.positives
    return 0.5 + (area - max_fpr**2 / 2) * _partial_area_scale(max_fpr)


def _partial_area_scale(max_fpr: float) -> float:
    return 0.5 / (max_fpr - max_fpr**2 / 2)


def _weighted_pairwise_area(balanced: np.ndarray, against_rest: np.ndarray, support: np.ndarray) -> np.ndarray:
    """The mean over pairs of classes, each weighing its two sizes, from each class's two one-against-rest areas."""
    num_others = (support > 0).sum(-1, keepdims=True) - 1
    total = support.sum(-1, keepdims=True)
    weighted_areas = support * num_others * balanced + (total - support) * against_rest
    return np.where(support > 0, weighted_areas, 0).sum(-1) / (2 * num_others * total)[..., 0]
