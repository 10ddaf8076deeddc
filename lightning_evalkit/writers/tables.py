"""A report as plain tables, which each logger stores in its own form."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_evalkit.report import Conditions, Report
from lightning_evalkit.report.text import weakest_classes
from lightning_evalkit.writers.names import segment
from lightning_evalkit.writers.selection import commonest_confusions, curve_classes, most_curves, scope


@dataclass(frozen=True)
class Table:
    """Cells are text, numbers or None. `name` is ready to be a part of a key; the rest is raw text."""

    name: str
    title: str
    columns: list[str]
    rows: list[list[Any]]


# For loggers that show long tables well.
MOST_ROWS = 1000
# These hold counts, which sample weights can make fractional.
COUNT_COLUMNS = {"support", "samples", "count", "tp", "fn", "fp", "tn"}


def tables(report: Report, most: int) -> Iterator[Table]:
    """The tables that have rows; of classes and confusions, the `most` weakest and commonest."""
    mistakes = [[str(m.id), m.true, m.predicted, m.confidence] for m in report.mistakes]
    remarks = [["finding", text] for text in report.findings] + [["note", t] for t in report.notes.values()]
    every = [
        _metrics(report),
        _classes(report, most),
        _confusions(report, most),
        *(_slices(report, group) for group in report.slices),
        Table("mistake_table", "Most confident mistakes", ["id", "true", "predicted", "confidence"], mistakes),
        Table("finding_table", "Findings and notes", ["kind", "text"], remarks),
    ]
    return (table for table in every if table.rows)


def conditions_table(reports: Conditions) -> Table:
    first = next(iter(reports.values()))
    metrics = _single_valued(first)
    rows = []
    for loader, report in reports.items():
        row: list[Any] = [loader, report.num_samples]
        for name in metrics:
            compared = name in report and report is not first
            row += [report.get(name), reports.drop(loader, name) if compared else None]
        rows.append(row)
    columns = ["loader", "samples", *(title for name in metrics for title in (name, f"{name} drop"))]
    return Table("condition_table", "Loaders, and each one's drop from the first", columns, rows)


def point_tables(report: Report) -> Iterator[Table]:
    """The points of the curves, for loggers that keep numbers and not charts."""
    rows: list[list[Any]] = []
    for index in curve_classes(report, most_curves(report)):
        name = report.class_names[index]
        curve = report.curves[name]
        tp, fp = curve.tp, curve.fp
        with np.errstate(invalid="ignore"):
            rates = [fp / curve.negatives, tp / curve.positives, tp / (tp + fp)]
        points = np.column_stack([curve.thresholds, *(rate.round(6) for rate in rates)])
        rows += [[name, *point] for point in points.tolist()]
    if rows:
        yield Table("curve_table", "Curves", ["class", "threshold", "fpr", "recall", "precision"], rows)
    if (bins := report.reliability) is not None:
        rows = np.column_stack([bins.predicted, bins.observed, bins.count]).tolist()
        yield Table("reliability_table", "Reliability", ["predicted", "observed", "count"], rows)


def _single_valued(report: Report) -> list[str]:
    return [name for name, result in report.results.items() if result.value is not None]


def _metrics(report: Report) -> Table:
    rows = [
        [name, r.value, r.average, *(r.interval or (None, None)), r.interval_method, r.error_bound]
        for name, r in report.results.items()
        if r.value is not None
    ]
    title = f"Metrics on {report.num_samples:,} samples"
    if report.confidence:
        title += f", with {report.confidence * 100:g}% intervals"
    columns = ["metric", "value", "average", "low", "high", "interval", "error at most"]
    return _without_empty_columns(Table("metric_table", title, columns, rows))


def _classes(report: Report, most: int) -> Table:
    shown = weakest_classes(report, most)
    columns = [(name, r.per_class) for name, r in report.results.items() if r.per_class is not None]
    if report.label_confusion is not None:
        columns += zip(("tn", "fp", "fn", "tp"), report.label_confusion.reshape(-1, 4).T, strict=True)
    columns.append(("support", report.support))
    values = zip(shown, *(column[shown].tolist() for _, column in columns), strict=True)
    rows = [[report.class_names[index], *rest] for index, *rest in values]
    kind = "label" if report.task == "multilabel" else "class"
    return Table("class_table", f"By {kind}{scope(report, shown, most)}", [kind, *(n for n, _ in columns)], rows)


def _confusions(report: Report, most: int) -> Table:
    rows = []
    if report.confusion is not None:
        cells, names = commonest_confusions(report.confusion, most), report.class_names
        found = zip(cells.true.tolist(), cells.predicted.tolist(), cells.count.tolist(), strict=True)
        rows = [[names[true], names[predicted], count] for true, predicted, count in found]
    return Table("confusion_table", "Commonest confusions", ["true", "predicted", "count"], rows)


def _slices(report: Report, group: str) -> Table:
    metrics = _single_valued(report)
    rows = []
    for value, part in report.slices[group].items():
        row: list[Any] = [value, part.num_samples]
        for result in map(part.results.get, metrics):
            row += [result.value, *(result.interval or (None, None))] if result else [None] * 3
        rows.append(row)
    columns = ["slice", "samples", *(name + end for name in metrics for end in ("", " low", " high"))]
    return _without_empty_columns(Table(f"slice_table/{segment(group)}", f"By {group}", columns, rows))


def _without_empty_columns(table: Table) -> Table:
    used = [i for i in range(len(table.columns)) if any(row[i] is not None for row in table.rows)]
    rows = [[row[i] for i in used] for row in table.rows]
    return Table(table.name, table.title, [table.columns[i] for i in used], rows)
