"""A report as a pandas DataFrame."""

import math
from collections.abc import Iterator
from typing import Any

from lightning_evalkit.report.data import ReportData

_COLUMNS = ["metric", "class", "group", "slice", "value", "low", "high", "support"]


def to_dataframe(report: ReportData) -> Any:
    """One row for each value of the whole dataset, and then of each slice."""
    import pandas

    rows = list(_rows(report, None, None))
    for group, slices in report.slices.items():
        for slice_name, slice_report in slices.items():
            rows += _rows(slice_report, group, slice_name)
    return pandas.DataFrame(rows, columns=_COLUMNS)


def _rows(report: ReportData, group: str | None, slice_name: str | None) -> Iterator[tuple[Any, ...]]:
    for metric, result in report.results.items():
        if result.value is not None:
            low, high = result.interval or (math.nan, math.nan)
            yield metric, None, group, slice_name, result.value, low, high, report.num_samples
        if result.per_class is not None:
            for class_name, value, support in zip(report.class_names, result.per_class, report.support, strict=True):
                yield metric, class_name, group, slice_name, value, math.nan, math.nan, support
