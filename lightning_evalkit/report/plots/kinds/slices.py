"""One metric in each slice."""

from collections.abc import Mapping, Sequence

import numpy as np

from lightning_evalkit.messages import counted, listed
from lightning_evalkit.report.data import ReportData, scalar_results
from lightning_evalkit.report.plots.charts import ShownValue, SliceChart, SliceRow
from lightning_evalkit.report.plots.kinds.selection import CannotPlotError, PlotSelection, count_range
from lightning_evalkit.report.plots.kinds.values import value_over_runs
from lightning_evalkit.report.records import merit

# Each model's reports of one slice. A run that lacks the slice has None.
_Parts = Mapping[str, Sequence[ReportData | None]]


def slice_chart(selection: PlotSelection) -> SliceChart:
    keys = _slice_keys(selection)
    metric = _metric(selection, keys)
    groups = list(dict.fromkeys(group for group, _ in keys))
    rows = []
    for group, value in keys:
        parts = {
            name: [report.slices.get(group, {}).get(value) for report in reports]
            for name, reports in selection.models.items()
        }
        rows.append(_row(selection, value if len(groups) == 1 else f"{group} = {value}", parts, metric))
    measured = [row for row in rows if any(row.values)]
    if not measured:
        raise CannotPlotError(f"no slice has the samples that {metric!r} needs. Choose another with metric=")
    remarks = []
    if len(measured) < len(rows):
        remarks.append(f"not measurable in {counted(len(rows) - len(measured), 'more slice')}")

    result = selection.first.results[metric]
    lowest_merits = [min(merit(result, shown.value) for shown in row.values if shown) for row in measured]
    has_average = result.average in ("macro", "micro", "weighted", "samples")
    return SliceChart(
        x_label=f"{metric} ({result.average} average)" if has_average else metric,
        y_label=groups[0] if len(groups) == 1 else "",
        models=list(selection.models),
        whole=_row(selection, "all", selection.models, metric),
        rows=measured,
        worst_first=np.argsort(lowest_merits, kind="stable").tolist(),
        runs=selection.runs_text(),
        remarks=remarks,
    )


def _slice_keys(selection: PlotSelection) -> list[tuple[str, str]]:
    """The group and the value of each slice to show."""
    values: dict[str, dict[str, ReportData]] = {}
    for report in selection.reports:
        for group, slices in report.slices.items():
            if slices:
                values.setdefault(group, {}).update(slices)
    if not values:
        raise CannotPlotError("the report has no slices. Pass groups={'site': ...} when you evaluate")
    if selection.group is not None and selection.group not in values:
        raise ValueError(f"The report has no slices of the group {selection.group!r}. It has {listed(values, 20)}.")
    return [(group, value) for group in values for value in values[group] if selection.group in (None, group)]


def _metric(selection: PlotSelection, keys: Sequence[tuple[str, str]]) -> str:
    """The chosen metric, or else the first that is one number in every report and its slices."""
    group, value = keys[0]
    parts = [report.slices[group][value] for report in selection.reports if value in report.slices.get(group, {})]
    reports = [*selection.reports, *parts]
    common = [name for name in selection.first if all(name in scalar_results(report) for report in reports)]
    if selection.metric is not None and selection.metric not in common:
        raise CannotPlotError(
            f"the slices have no single value of {selection.metric!r}. They have {listed(common, 20)}"
        )
    if not common:
        raise CannotPlotError("no metric is a single number in every report. Add one, such as 'accuracy'")
    return selection.metric or common[0]


def _row(selection: PlotSelection, name: str, parts: _Parts, metric: str) -> SliceRow:
    values = []
    for model, runs in parts.items():
        confidence = selection.models[model][0].confidence
        # A mean over some of the runs would not be what the legend says.
        values.append(value_over_runs([_value(part, metric, confidence) for part in runs]))
    sizes = [part.num_samples for runs in parts.values() for part in runs if part is not None]
    return SliceRow(name, count_range(sizes).replace(" to ", "–"), values)


def _value(part: ReportData | None, metric: str, confidence: float | None) -> ShownValue | None:
    result = None if part is None else part.results.get(metric)
    if result is None or result.value is None or not result.informative:
        return None
    return ShownValue(result.value, result.interval, confidence)
