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
        types = result.entity_types
        if types is not None:
            by_class = types.names, types.values, types.intervals, types.support
        elif result.per_class is not None:
            by_class = report.class_names, result.per_class, result.per_class_intervals, report.support
        else:
            continue
        names, values, intervals, support = by_class
        for index, class_name in enumerate(names):
            low, high = (math.nan, math.nan) if intervals is None else intervals[index]
            yield metric, class_name, group, slice_name, values[index], low, high, support[index]
