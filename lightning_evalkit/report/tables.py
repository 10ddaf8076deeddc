"""The tables of a report.

Some have two forms. With `detailed=True`, a table has all its columns and one number in each cell, as loggers and
files need. With `detailed=False`, it is the short form that a printed report shows.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lightning_evalkit.messages import counted
from lightning_evalkit.report.curves import Reliability
from lightning_evalkit.report.data import ReportData, metric_drop, per_class_values, scalar_results
from lightning_evalkit.report.records import Result
from lightning_evalkit.report.shown_classes import (
    MAX_LISTED_CLASSES,
    classes_with_curves,
    commonest_confusions,
    logged_curve_limit,
    title_suffix,
    weakest_classes,
)
from lightning_evalkit.report.table_model import (
    Column,
    Table,
    format_count,
    format_error_bound,
    format_interval,
    format_score,
)
from lightning_evalkit.report.tasks import TASK_DISPLAYS

_PRINTED_MISTAKES = 5
# What loggers and the tab get after each evaluation. The report itself has more.
LOGGED_MISTAKES = 10
_MISTAKE_TEXT_CHARACTERS = 60
_LISTED_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.5)


def summary_tables(report: ReportData) -> list[Table]:
    """The short tables of a printed report."""
    tables = [metric_table(report, detailed=False), calibration_table(report)]
    if per_class_values(report):
        tables.append(class_table(report, MAX_LISTED_CLASSES, detailed=False))
    tables.append(entity_table(report, detailed=False))
    tables += [slice_table(report, group, detailed=False) for group in report.slices]
    if len(report.decision_curves) == 1:
        tables.append(decision_table(report))
    tables.append(mistake_table(report, _PRINTED_MISTAKES))
    return _with_rows(tables)


def detailed_tables(report: ReportData, max_rows: int) -> list[Table]:
    """The tables that loggers get. `max_rows` limits those of classes and of confusions."""
    tables = [
        metric_table(report, detailed=True),
        calibration_table(report),
        class_table(report, max_rows, detailed=True),
        entity_table(report, detailed=True),
        confusion_table(report, max_rows),
        *(slice_table(report, group, detailed=True) for group in report.slices),
        decision_table(report),
        mistake_table(report, LOGGED_MISTAKES),
        finding_table(report),
    ]
    return _with_rows(tables)


def curve_tables(report: ReportData) -> list[Table]:
    """The points of the curves, for loggers that keep numbers and no charts."""
    tables = [curve_table(report), reliability_table(report), calibration_curve_table(report)]
    return _with_rows([*tables, decision_curve_table(report)])


def _with_rows(tables: list[Table]) -> list[Table]:
    return [table for table in tables if table.num_rows]


def describe_samples(report: ReportData) -> str:
    """As in `1,200 samples of 150 units`."""
    if report.aggregate:
        return f"{counted(report.num_samples, 'unit')} (the {report.aggregate} of their samples)"
    samples = counted(report.num_samples, "sample")
    return samples if report.num_units is None else f"{samples} of {counted(report.num_units, 'unit')}"


def describe_average(result: Result) -> str | None:
    """As in `macro of 2 chosen`, where the option `labels` chose the classes."""
    labels = (result.recipe or {}).get("options", {}).get("labels")
    is_of_chosen = isinstance(labels, list | tuple) and result.average not in (None, "positive class")
    return f"{result.average} of {len(labels)} chosen" if is_of_chosen else result.average


def metric_table(report: ReportData, *, detailed: bool) -> Table:
    """One row for each metric that is one number."""
    results_by_name = scalar_results(report)
    results = results_by_name.values()
    level = f"{(report.confidence or 0) * 100:g}%"
    columns = [
        Column("metric", list(results_by_name)),
        Column("value", [result.value for result in results], format_score),
        Column("average", [describe_average(result) for result in results]),
    ]
    if detailed:
        title = f"Metrics on {describe_samples(report)}"
        if report.confidence:
            title += f", with {level} intervals"
        columns += _interval_end_columns(results, prefix="")
        columns.append(Column("interval", [result.interval_method for result in results]))
        footnotes = []
    else:
        title = ""
        columns.append(Column(f"{level} interval", [result.interval for result in results], format_interval))
        columns.append(Column("method", [result.interval and result.interval_method for result in results]))
        footnotes = _reasons_for_missing_intervals(results_by_name)
    columns.append(Column("error at most", [result.error_bound for result in results], format_error_bound))
    return Table("metric_table", title, columns, footnotes=footnotes).without_empty_columns()


def _interval_end_columns(results: Iterable[Result | None], prefix: str) -> list[Column]:
    intervals = [None if result is None else result.interval for result in results]
    lows = [None if interval is None else interval[0] for interval in intervals]
    highs = [None if interval is None else interval[1] for interval in intervals]
    return [Column(f"{prefix}low", lows, format_score), Column(f"{prefix}high", highs, format_score)]


def _class_interval_columns(metric: str, intervals: np.ndarray | None, shown: Any = slice(None)) -> list[Column]:
    if intervals is None:
        return []
    lows, highs = intervals[shown].T.tolist()
    return [Column(f"{metric} low", lows, format_score), Column(f"{metric} high", highs, format_score)]


def _reasons_for_missing_intervals(results: dict[str, Result]) -> list[str]:
    metrics_by_reason: dict[str, list[str]] = {}
    for name, result in results.items():
        if result.interval is None and result.interval_method:
            metrics_by_reason.setdefault(result.interval_method, []).append(name)
    return [f"No interval for {', '.join(names)}: {reason}." for reason, names in metrics_by_reason.items()]


def class_table(report: ReportData, max_rows: int, *, detailed: bool) -> Table:
    """One row for each class, or for the `max_rows` weakest."""
    class_word = TASK_DISPLAYS[report.task].class_word
    shown = weakest_classes(report, max_rows)
    columns = [Column(class_word, [report.class_names[index] for index in shown])]
    for metric, values in per_class_values(report).items():
        columns.append(Column(metric, values[shown].tolist(), format_score))
        if detailed:
            columns += _class_interval_columns(metric, report.results[metric].per_class_intervals, shown)
    if detailed and report.label_confusion is not None:
        counts = report.label_confusion[shown].reshape(-1, 4)
        for position, name in enumerate(("tn", "fp", "fn", "tp")):
            columns.append(Column(name, counts[:, position].tolist(), format_count))
    columns.append(Column("support", report.support[shown].tolist(), format_count))

    num_classes = len(report.class_names)
    if detailed:
        title = f"By {class_word}{title_suffix(report, shown, max_rows)}"
    elif len(shown) < num_classes:
        title = f"The {len(shown)} weakest of {num_classes:,} classes"
    else:
        title = ""
    return Table("class_table", title, columns)


def entity_table(report: ReportData, *, detailed: bool) -> Table:
    """One row for each type of entity."""
    by_metric = {name: result.entity_types for name, result in report.results.items() if result.entity_types}
    columns = []
    if by_metric:
        first = next(iter(by_metric.values()))
        columns.append(Column("entity type", first.names))
        for metric, types in by_metric.items():
            columns.append(Column(metric, types.values.tolist(), format_score))
            if detailed:
                columns += _class_interval_columns(metric, types.intervals)
        columns.append(Column("entities", first.support.tolist(), format_count))
    return Table("entity_table", "By entity type" if detailed else "", columns)


def confusion_table(report: ReportData, max_rows: int) -> Table:
    """One row for each of the commonest pairs of a true class and a wrong predicted class."""
    columns = []
    if report.confusion is not None:
        cells = commonest_confusions(report.confusion, max_rows)
        columns = [
            Column("true", [report.class_names[index] for index in cells.true.tolist()]),
            Column("predicted", [report.class_names[index] for index in cells.predicted.tolist()]),
            Column("count", cells.count.tolist(), format_count),
        ]
    return Table("confusion_table", "Commonest confusions", columns)


def slice_table(report: ReportData, group: str, *, detailed: bool) -> Table:
    """One row for each slice of a group."""
    slices = report.slices[group]
    columns = [Column("slice" if detailed else group, list(slices)), _sample_column(slices.values())]
    if not report.aggregate:
        columns.append(Column("units", [part.num_units for part in slices.values()], format_count))
    for metric in scalar_results(report):
        columns.append(_metric_column(slices.values(), metric, detailed))
        if detailed:
            results = [slice_report.results.get(metric) for slice_report in slices.values()]
            columns += _interval_end_columns(results, prefix=f"{metric} ")
    title = f"By {group}" if detailed else ""
    return Table("slice_table", title, columns, group=group).without_empty_columns()


def condition_table(reports: Mapping[str, ReportData], *, detailed: bool) -> Table:
    """One row for each loader, with each metric's drop from the first loader."""
    baseline = next(iter(reports.values()))
    columns = [Column("loader", list(reports)), _sample_column(reports.values())]
    for metric in scalar_results(baseline):
        drops: list[float | None] = []
        for report in reports.values():
            is_compared = report is not baseline and metric in report
            drops.append(metric_drop(baseline, report, metric) if is_compared else None)
        columns.append(_metric_column(reports.values(), metric, detailed))
        columns.append(Column(f"{metric} drop" if detailed else "drop", drops, format_score))
    title = "Loaders, and each one's drop from the first" if detailed else ""
    return Table("condition_table", title, columns)


def _sample_column(reports: Iterable[ReportData]) -> Column:
    reports = list(reports)
    title = "units" if any(report.aggregate for report in reports) else "samples"
    return Column(title, [report.num_samples for report in reports], format_count)


def _metric_column(reports: Iterable[ReportData], metric: str, detailed: bool) -> Column:
    values = [report.results[metric].value if metric in report.results else None for report in reports]
    return Column(metric, values, format_score, placeholder="" if detailed else "-")


def mistake_table(report: ReportData, max_rows: int) -> Table:
    """One row for each of the most confident mistakes."""
    mistakes = report.mistakes[:max_rows]
    columns = [
        Column("id", [str(mistake.id) for mistake in mistakes]),
        Column("true", [mistake.true for mistake in mistakes]),
        Column("predicted", [mistake.predicted for mistake in mistakes]),
        Column("confidence", [mistake.confidence for mistake in mistakes], format_score),
    ]
    # With two classes the margin follows from the confidence. With more, it explains the order.
    if report.task == "multiclass" and all(mistake.margin is not None for mistake in mistakes):
        columns.append(Column("margin", [mistake.margin for mistake in mistakes], format_score))
    if any(mistake.text is not None for mistake in mistakes):
        columns.append(Column("text", [_start_of(mistake.text or "") for mistake in mistakes]))
    return Table("mistake_table", "Most confident mistakes, worth reviewing", columns)


def _start_of(text: str) -> str:
    """On one line."""
    line = " ".join(text.split())
    return line if len(line) <= _MISTAKE_TEXT_CHARACTERS else line[: _MISTAKE_TEXT_CHARACTERS - 3] + "..."


def finding_table(report: ReportData) -> Table:
    """One row for each finding and each note."""
    row_types = ["finding" for _ in report.findings] + ["note" for _ in report.notes]
    texts = [*report.findings, *report.notes.values()]
    return Table("finding_table", "Findings and notes", [Column("kind", row_types), Column("text", texts)])


def curve_table(report: ReportData) -> Table:
    """One row for each threshold of each class's curve."""
    class_names: list[str] = []
    numbers: dict[str, list[float]] = {"threshold": [], "fpr": [], "recall": [], "precision": []}
    for index in classes_with_curves(report, logged_curve_limit(report)):
        class_name = report.class_names[index]
        curve = report.curves[class_name]
        class_names += [class_name] * len(curve.thresholds)
        numbers["threshold"] += curve.thresholds.tolist()
        with np.errstate(invalid="ignore"):
            numbers["fpr"] += (curve.fp / curve.negatives).round(6).tolist()
            numbers["recall"] += (curve.tp / curve.positives).round(6).tolist()
            numbers["precision"] += (curve.tp / (curve.tp + curve.fp)).round(6).tolist()
    columns = [Column(name, values, format_score) for name, values in numbers.items()]
    return Table("curve_table", "Curves", [Column("class", class_names), *columns])


def reliability_table(report: ReportData) -> Table:
    """One row for each bin of the reliability curve."""
    columns = [] if report.reliability is None else _bin_columns([report.reliability])
    return Table("reliability_table", "Reliability", columns)


def _bin_columns(curves: list[Reliability]) -> list[Column]:
    return [
        Column("predicted", np.concatenate([bins.predicted for bins in curves]).tolist(), format_score),
        Column("observed", np.concatenate([bins.observed for bins in curves]).tolist(), format_score),
        Column("count", np.concatenate([bins.count for bins in curves]).astype(float).tolist(), format_count),
    ]


def calibration_table(report: ReportData) -> Table:
    """One row for the probabilities before the temperature, and one for those after it."""
    calibration = report.calibration
    if calibration is None:
        return Table("calibration_table", "", [])
    sides = (calibration.before, calibration.after)
    columns = [
        Column("calibration", ["before", "after"]),
        Column("temperature", [1.0, report.temperature], format_score),
        Column("log_loss", [side.log_loss for side in sides], format_score),
        Column("calibration_error", [side.calibration_error for side in sides], format_score),
    ]
    title = "The temperature was fitted on these samples. The other results are without it"
    if calibration.applied:
        title = "All results are after the temperature"
    return Table("calibration_table", title, columns)


def calibration_curve_table(report: ReportData) -> Table:
    """One row for each bin of the reliability curves before and after the temperature."""
    columns = []
    if report.calibration is not None:
        before = report.calibration.before.reliability
        after = report.calibration.after.reliability
        sides = ["before"] * len(before.count) + ["after"] * len(after.count)
        columns = [Column("calibration", sides), *_bin_columns([before, after])]
    return Table("calibration_curve_table", "Reliability before and after the temperature", columns)


def decision_table(report: ReportData) -> Table:
    """The decision curves at a few usual thresholds."""
    return Table("decision_table", "Net benefit", _decision_columns(report, _LISTED_THRESHOLDS))


def decision_curve_table(report: ReportData) -> Table:
    """One row for each threshold of each decision curve."""
    return Table("decision_curve_table", "Decision curves", _decision_columns(report, None))


def _decision_columns(report: ReportData, thresholds: tuple[float, ...] | None) -> list[Column]:
    if not report.decision_curves:
        return []
    class_names: list[str] = []
    numbers: dict[str, list[float]] = {"threshold": [], "model": [], "treat all": [], "treat none": []}
    for index in weakest_classes(report, logged_curve_limit(report)):
        curve = report.decision_curves.get(report.class_names[index])
        if curve is None:
            continue
        rows = np.flatnonzero(np.isin(curve.thresholds, thresholds or curve.thresholds))
        class_names += [report.class_names[index]] * len(rows)
        arrays = (curve.thresholds, curve.model, curve.treat_all, curve.treat_none)
        for name, values in zip(numbers, arrays, strict=True):
            numbers[name] += values[rows].tolist()
    columns = [Column(name, values, format_score) for name, values in numbers.items()]
    return [Column(TASK_DISPLAYS[report.task].class_word, class_names), *columns]
