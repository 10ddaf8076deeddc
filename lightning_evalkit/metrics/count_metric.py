"""The bases of metrics that come from true and false positives and negatives."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_evalkit.counts import Counts
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Multilabel, Task
from lightning_evalkit.metrics.averaging import average_counts, fill_zero_division
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.value import MetricValue, Undefined
from lightning_evalkit.report import codes
from lightning_evalkit.states.base import State
from lightning_evalkit.states.counts import ClassCounts


class CountMetric(Metric):
    """The base for your own metric of true and false positives and negatives.

    Subclass it, set `name` and write `formula`. Thresholds, averages, `zero_division`, DDP, slices, intervals
    and threshold tuning then work. Set `higher_is_better = False` for an error rate.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        threshold: The probability from which a score is positive. The default is 0.5.
        average: "macro", "micro", "weighted", or None for one value per class.
        **options: The other options of all metrics, such as `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import CountMetric
        >>> class MissRate(CountMetric):
        ...     name = "miss_rate"
        ...     higher_is_better = False
        ...     def formula(self, counts):
        ...         return counts.fn / (counts.fn + counts.tp)
        >>> MissRate()(preds=[0.9, 0.8, 0.7, 0.1], target=[1, 1, 1, 1]).item()
        0.25
    """

    def formula(self, counts: Counts) -> np.ndarray:
        """The value of each class.

        Args:
            counts: Has the NumPy arrays `tp`, `fp`, `fn` and `tn`, whose last axis is the classes.

        Returns:
            An array of the same shape, such as `counts.tp / (counts.tp + counts.fn)`. Let 0/0 be NaN:
            `zero_division` then applies.
        """
        raise NotImplementedError

    def required_states(self, input_format: InputFormat) -> tuple[State, ...]:
        return (ClassCounts(self.thresholds_for(input_format)),)

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        counts = states[0]
        return self._averaged(self.formula, input_format, counts, input_format.task.present_classes(counts))

    def averages_classes(self, task: Task) -> bool:
        return True

    def _averaged(
        self, formula: Callable[[Counts], np.ndarray], input_format: InputFormat, counts: Counts, present: np.ndarray
    ) -> MetricValue:
        """`formula` for each class, and its average over the covered classes that are `present`."""
        task = input_format.task
        covered = self.covered_classes(input_format)
        # As in scikit-learn, a listed class counts even if it never occurs.
        counts_absent_classes = self.options.labels is not None and not isinstance(task, Multilabel)
        included = covered if counts_absent_classes else covered & present
        result = average_counts(formula, counts, self.average_for(task), self.options.zero_division, covered, included)
        assert result.per_class is not None
        return replace(result, per_class=np.where(input_format.counted_classes(), result.per_class, np.nan))


class AllClassesMetric(CountMetric):
    """`formula` reduces the class axis. Each label of a multilabel task is a binary task, and they are averaged."""

    differs_for_one_hot = True

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        counts = states[0]
        task = input_format.task
        if not isinstance(task, Multilabel):
            return self._single_value(self.formula(counts))
        return self._averaged(self._formula_by_label, input_format, counts, task.present_classes(counts))

    def averages_classes(self, task: Task) -> bool:
        return isinstance(task, Multilabel)

    def _formula_by_label(self, counts: Counts) -> np.ndarray:
        return self.formula(counts.as_binary_tasks())

    def _single_value(self, value: np.ndarray) -> MetricValue:
        value, warn_about = fill_zero_division(value, self.options.zero_division)
        return MetricValue(value, undefined=Undefined(codes.ZERO_DIVISION, warn_about))
