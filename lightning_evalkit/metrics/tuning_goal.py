"""Reads the `tune_threshold` option: which metric to make best, and under what constraint."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.clinical import NetBenefit
from lightning_evalkit.metrics.count_metric import CountMetric
from lightning_evalkit.metrics.registry import by_name
from lightning_evalkit.options import Options
from lightning_evalkit.report.metric_names import ALIASES

_RATES = ("precision", "recall", "specificity")
_RATE_NAMES = "|".join([*_RATES, *(alias for alias, name in ALIASES.items() if name in _RATES)])
_CONSTRAINT = re.compile(rf"\s*(?:({_RATE_NAMES})\s*>=|(fpr)\s*<=)\s*(\d*\.?\d+(?:e-\d+)?)\s*")
_ADVICE = (
    "Give a count metric such as 'f1' or 'youden', or 'precision>=0.9', 'recall>=0.9', 'specificity>=0.9' or "
    "'fpr<=0.01'."
)


@dataclass(frozen=True, eq=False)
class TuningGoal:
    """Make the first of `metrics` best, while the rate called `constrained` keeps to `bound`."""

    text: str
    metrics: dict[str, Metric]
    constrained: str | None = None
    bound: float = 0

    def __post_init__(self) -> None:
        if any(metric.is_mean_over_samples for metric in self.metrics.values()):
            raise ValueError(
                f"tune_threshold={self.text!r} cannot tune a metric with average='samples', as thresholds are tuned "
                "on all samples together. Set that average on a metric of another name, as in "
                "metrics={'f1_samples': F1Score(average='samples')}. It then gets the tuned threshold too."
            )

    @classmethod
    def parse(cls, text: str, known: Mapping[str, Metric], options: Options) -> TuningGoal:
        """A name among the `known` metrics means that metric."""

        def find(name: str) -> Metric:
            return known[name] if name in known else by_name(name).with_defaults(options)

        match = _CONSTRAINT.fullmatch(text)
        if match and float(match[3]) <= 1:
            typed = match[1] or match[2]
            rate = ALIASES.get(typed, typed)
            optimised = "precision" if rate == "recall" else "recall"
            constrained = "specificity" if rate == "fpr" else typed
            return cls(text, {optimised: find(optimised), constrained: find(constrained)}, rate, float(match[3]))
        try:
            metric = find(text)
        except ValueError:
            raise ValueError(f"tune_threshold={text!r} is not understood. {_ADVICE}") from None
        if not isinstance(metric, CountMetric):
            raise ValueError(f"tune_threshold={text!r} is not a metric of true and false positives. {_ADVICE}")
        if isinstance(metric, NetBenefit):
            raise ValueError(
                f"tune_threshold={text!r} has no meaning: the threshold of a net benefit states what a false positive "
                f"costs, so it is chosen, not tuned. Set it, as in threshold=0.1. Or tune another goal. {_ADVICE}"
            )
        return cls(text, {text: metric})
