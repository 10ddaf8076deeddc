"""The numbers that a figure shows beside its lines."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.plots.charts import ShownValue
from lightning_evalkit.report.records import Result


def result_options(result: Result | None) -> dict[str, Any]:
    """The arguments of a built-in metric."""
    return {} if result is None or result.recipe is None else result.recipe.get("options", {})


def built_in_result(report: ReportData, metric_class: str) -> Result | None:
    """The result of a built-in metric, under any name. Partial and one-against-one areas fit no drawn curve."""
    for result in report.results.values():
        if result.recipe is None or result.recipe.get("class") != metric_class:
            continue
        options = result_options(result)
        if options.get("max_fpr") is None and options.get("multi_class") != "ovo":
            return result
    return None


def value_of(report: ReportData, result: Result) -> ShownValue:
    assert result.value is not None
    return ShownValue(result.value, result.interval, report.confidence, approximate=bool(result.error_bound))


def value_of_class(report: ReportData, result: Result, name: str) -> ShownValue:
    assert result.per_class is not None
    index = report.class_names.index(name)
    interval = None
    if result.per_class_intervals is not None and np.isfinite(result.per_class_intervals[index]).all():
        low, high = result.per_class_intervals[index].tolist()
        interval = (low, high)
    value = float(result.per_class[index])
    return ShownValue(value, interval, report.confidence, approximate=bool(result.error_bound))


def value_over_runs(values: Sequence[ShownValue | None]) -> ShownValue | None:
    """One run's value with its interval, or the mean and standard deviation of several. None if any is missing."""
    known = [value for value in values if value is not None and np.isfinite(value.value)]
    if len(known) < len(values):
        return None
    if len(known) == 1:
        return known[0]
    numbers = np.array([value.value for value in known])
    approximate = any(value.approximate for value in known)
    return ShownValue(float(numbers.mean()), deviation=float(numbers.std(ddof=1)), approximate=approximate)
