"""The confusion matrix of each model."""

from collections.abc import Sequence

import numpy as np

from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.plots.charts import MatrixChart
from lightning_evalkit.report.plots.kinds.selection import CannotPlotError, PlotSelection


def confusion_charts(selection: PlotSelection) -> list[MatrixChart]:
    return [_model_chart(name, reports) for name, reports in selection.models.items()]


def _model_chart(model: str, reports: Sequence[ReportData]) -> MatrixChart:
    names = reports[0].class_names
    if any(report.class_names != names for report in reports):
        raise CannotPlotError("the runs of one model have different classes. Give all the same class_names")
    counts = np.sum([_matrix(report) for report in reports], axis=0)
    with np.errstate(invalid="ignore"):
        shares = counts / counts.sum(-1, keepdims=True)
    # Summed counts would count each sample once for each seed. Shares are right for seeds and for folds.
    shown_counts = counts if len(reports) == 1 else None
    title = ", ".join(filter(None, [model, f"{len(reports)} runs pooled" if len(reports) > 1 else ""]))
    if counts.ndim == 2:
        return MatrixChart(title, "Predicted class", "True class", "the true class", names, names, shares, shown_counts)

    (_, fp), (fn, tp) = counts.transpose(1, 2, 0)
    with np.errstate(invalid="ignore"):
        f1 = 2 * tp / (2 * tp + fp + fn)
    return MatrixChart(
        title,
        x_label="Outcome",
        y_label="Label",
        share_of="the negatives or positives",
        row_names=names,
        column_names=["TN", "FP", "FN", "TP"],
        shares=shares.reshape(-1, 4),
        counts=None if shown_counts is None else shown_counts.reshape(-1, 4),
        weakest_rows=np.argsort(f1, kind="stable").tolist(),
    )


def _matrix(report: ReportData) -> np.ndarray:
    matrix = report.confusion_matrix
    if matrix is None:
        raise CannotPlotError(
            "a report of more than 1,024 classes has no confusion matrix. Add 'confusion_matrix' to the metrics"
        )
    return matrix
