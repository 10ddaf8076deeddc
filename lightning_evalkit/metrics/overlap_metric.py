"""The base of precision, recall, the F-scores and the Jaccard index, which can also score each sample by itself."""

import math
from typing import Any

import numpy as np

from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Multiclass, Multilabel, Task
from lightning_evalkit.metrics.count_metric import CountMetric
from lightning_evalkit.metrics.sample_means import indices_of, means_of
from lightning_evalkit.metrics.value import MetricValue, Undefined
from lightning_evalkit.options import SAMPLES
from lightning_evalkit.report import codes
from lightning_evalkit.states.base import State
from lightning_evalkit.states.sample_scores import EVERY_CLASS, IN_EITHER, SampleScores


class OverlapMetric(CountMetric):
    """A metric of the form tp / (tp + fp_cost * fp + fn_cost * fn), which is known as the Tversky index.

    With `average="samples"`, a multilabel sample's score pools its labels, as in scikit-learn. An image or a
    sequence has the score of the positive class, or the macro average over the classes that occur in it.
    """

    def error_costs(self) -> tuple[float, float]:
        """`fp_cost` and `fn_cost`. They must agree with `formula`, which cannot run on a device."""
        raise NotImplementedError

    def required_states(self, input_format: InputFormat) -> tuple[State, ...]:
        if not self.is_mean_over_samples:
            return super().required_states(input_format)
        task = input_format.task
        zero_division = self.options.zero_division or 0.0
        state = SampleScores(
            self.thresholds_for(input_format),
            *self.error_costs(),
            classes=indices_of(self.covered_classes(input_format)),
            average="micro" if isinstance(task, Multilabel) else "macro",
            scored=IN_EITHER if isinstance(task, Multiclass) else EVERY_CLASS,
            zero_division=None if math.isnan(zero_division) else zero_division,
            per_class=not isinstance(task, Multilabel),
        )
        return (state,)

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        if not self.is_mean_over_samples:
            return super().from_states(input_format, *states)
        sums = states[0]
        value, per_class = means_of(sums, input_format.counted_classes())
        warns = np.asarray((sums.undefined[..., -1] > 0) & (self.options.zero_division is None))
        return MetricValue(value, per_class, SAMPLES, Undefined(codes.ZERO_DIVISION, warns, "in some samples"))

    @property
    def is_mean_over_samples(self) -> bool:
        # A user's subclass with a formula of its own would otherwise be scored with its parent's costs.
        has_formula = next(kind for kind in type(self).__mro__ if "formula" in vars(kind))
        return self.options.average == SAMPLES and "error_costs" in vars(has_formula)

    def needs_whole_samples(self, task: Task) -> bool:
        return self.is_mean_over_samples and not isinstance(task, Multilabel)
