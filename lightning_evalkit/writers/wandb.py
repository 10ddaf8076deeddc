"""Reports as the charts and tables of Weights & Biases."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_evalkit.internals.loggers import key_prefix
from lightning_evalkit.report import Reliability, Report
from lightning_evalkit.report.shown_classes import (
    MAX_MATRIX_CLASSES,
    classes_with_curves,
    logged_curve_limit,
    title_suffix,
)
from lightning_evalkit.writers.curve_types import PRECISION_RECALL, ROC, CurveType
from lightning_evalkit.writers.epoch_reports import StageReports
from lightning_evalkit.writers.names import MIN_KEY_LENGTH, shorten_key

# W&B's charts show no more rows than this.
_MAX_CHART_POINTS = 10_000
_MAX_KEY_LENGTH = 70

# A table becomes an artifact that is named after the run's id and the table's key.
_MAX_ARTIFACT_NAME_LENGTH = 128
# W&B removes these characters from that name. If there are any, it adds a checksum.
_REMOVED_FROM_ARTIFACT_NAME = re.compile(r"[^a-zA-Z0-9_.-]")
_ARTIFACT_CHECKSUM_LENGTH = 7


def write_wandb(logger: Any, stage_reports: StageReports) -> None:
    media = {}
    for logged in stage_reports.tables():
        key = _fit_key(logger, logged.key, suffix="")
        media[key] = _wandb_table(logged.table.column_names, logged.table.rows())
    for loader_report in stage_reports.by_loader:
        for name, chart in _charts(loader_report.report, loader_report.key):
            # W&B logs a chart's data as a table, with this suffix after the chart's key.
            key = _fit_key(logger, f"{loader_report.key}/{name}", suffix="_table")
            media[key] = chart
    # The logger adds its prefix and the step.
    logger.log_metrics(media, stage_reports.step)


def _fit_key(logger: Any, key: str, suffix: str) -> str:
    """The key, shortened until the name of its artifact is short enough for W&B."""
    name_start = f"run-{logger.experiment.id}-{key_prefix(logger)}"
    for max_length in range(_MAX_KEY_LENGTH, MIN_KEY_LENGTH - 1, -1):
        short_key = shorten_key(key, max_length)
        if _artifact_name_length(name_start + short_key + suffix) <= _MAX_ARTIFACT_NAME_LENGTH:
            return short_key
    raise ValueError(
        f"W&B names each table after the run's id and the logger's prefix, in at most {_MAX_ARTIFACT_NAME_LENGTH} "
        "characters, and these two leave no room. Give WandbLogger a shorter id or prefix"
    )


def _artifact_name_length(name: str) -> int:
    cleaned = _REMOVED_FROM_ARTIFACT_NAME.sub("", name)
    return len(name) if cleaned == name else len(cleaned) + _ARTIFACT_CHECKSUM_LENGTH


def _charts(report: Report, key: str) -> Iterator[tuple[str, Any]]:
    """The name and the chart of each curve, and of the confusion matrix. Their titles start with `key`."""
    limit = logged_curve_limit(report)
    shown = classes_with_curves(report, limit)
    if shown:
        for curve_type in (ROC, PRECISION_RECALL):
            title = f"{key} {curve_type.title}{title_suffix(report, shown, limit)}"
            yield curve_type.name, _curve_chart(report, shown, curve_type, title)
    if report.reliability is not None and len(report.reliability.count):
        yield "reliability_curve", _reliability_chart(report.reliability, f"{key} Reliability")
    if report.confusion is not None and len(report.class_names) <= MAX_MATRIX_CLASSES:
        yield "confusion_matrix", _confusion_chart(report, f"{key} Confusion matrix")


def _curve_chart(report: Report, shown: list[int], curve_type: CurveType, title: str) -> Any:
    rows = []
    for index in shown:
        class_name = report.class_names[index]
        points = np.column_stack(curve_type.points(report.curves[class_name]))
        num_kept = min(len(points), _MAX_CHART_POINTS // len(shown))
        kept = np.linspace(0, len(points) - 1, num_kept).round().astype(int)
        rows += [[class_name, x, y] for x, y in points[kept].tolist()]
    return _line_chart(rows, title, curve_type.x_label, curve_type.y_label)


def _reliability_chart(bins: Reliability, title: str) -> Any:
    points = np.column_stack([bins.predicted, bins.observed])
    rows = [["model", x, y] for x, y in points.tolist()]
    rows += [["calibrated", 0.0, 0.0], ["calibrated", 1.0, 1.0]]
    return _line_chart(rows, title, "Predicted probability", "Observed frequency")


def _confusion_chart(report: Report, title: str) -> Any:
    names = report.class_names
    cells = np.ndenumerate(np.asarray(report.confusion_matrix))
    rows = [[names[true], names[predicted], count.item()] for (true, predicted), count in cells]
    return _chart("wandb/confusion_matrix/v1", ["Actual", "Predicted", "nPredictions"], rows, {"title": title})


def _line_chart(rows: list[list[Any]], title: str, x_label: str, y_label: str) -> Any:
    """The chart of `wandb.plot.roc_curve`. That function would need every prediction, and scikit-learn."""
    titles = {"title": title, "x-axis-title": x_label, "y-axis-title": y_label}
    return _chart("wandb/area-under-curve/v0", ["class", "x", "y"], rows, titles)


def _chart(preset: str, columns: list[str], rows: list[list[Any]], titles: dict[str, str]) -> Any:
    import wandb

    fields = {column: column for column in columns}
    return wandb.plot_table(preset, _wandb_table(columns, rows), fields, titles)


def _wandb_table(columns: list[str], rows: list[list[Any]]) -> Any:
    import wandb

    return wandb.Table(columns=list(columns), data=rows)
