"""The reliability diagram: how often the predictions of each probability came true."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_evalkit.report.curves import Reliability
from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.plots.charts import ChartLine, LineChart, Polyline, ShownValue
from lightning_evalkit.report.plots.kinds.class_curves import class_curves, has_grid, no_grid_error
from lightning_evalkit.report.plots.kinds.saved_predictions import SavedScores, bin_of, has_saved_scores
from lightning_evalkit.report.plots.kinds.selection import CannotPlotError, PlotSelection
from lightning_evalkit.report.plots.kinds.values import built_in_result, result_options, value_of, value_over_runs
from lightning_evalkit.report.records import Calibration

# The default of the metric "calibration_error", and the number that `Reliability.from_grid` makes.
_METRIC_BINS = 15
_CURVE_BINS = 10
_ENDS = np.array([0.0, 1.0])


class _RunBins(NamedTuple):
    """One report's reliability curve, the number of bins that it has room for, and its calibration error."""

    reliability: Reliability
    num_bins: int
    error: ShownValue | None


def reliability_chart(selection: PlotSelection) -> LineChart:
    is_whole_task = selection.class_name is None or selection.display.has_positive_class
    calibrations = [report.calibration for report in selection.reports if report.calibration is not None]
    # All lines must mean the same, so one report that has only its curves decides for all.
    from_curves = not all(_has_bins(report, is_whole_task) for report in selection.reports)
    if is_whole_task and len(selection.models) == 1 and len(calibrations) == len(selection.reports):
        lines = _before_and_after(selection, calibrations)
    else:
        read = _bins_from_curves if from_curves else _bins_of_metric
        models = selection.models.items()
        lines = [_line(name, [read(selection, report) for report in reports]) for name, reports in models]
    lines.append(ChartLine("", Polyline(_ENDS, _ENDS), role="reference"))

    x_label, y_label = "Predicted probability", "Observed frequency"
    classes = selection.classes_text([len(report.class_names) for report in selection.reports])
    value_name = "ECE"
    if selection.one_class:
        title = selection.class_title()
    elif selection.first.task == "multiclass" and not from_curves:
        title, x_label, y_label = f"Top-1 prediction among {classes}", "Confidence", "Accuracy"
    else:
        title, value_name = f"{classes}, pooled", f"ECE, average of {selection.display.classes_word}"
    remarks = ["marker size: count"]
    return LineChart(title, x_label, y_label, lines, selection.runs_text(), value_name, remarks=remarks)


def _has_bins(report: ReportData, is_whole_task: bool) -> bool:
    has_stored_bins = report.reliability is not None or report.calibration is not None
    return has_saved_scores(report) or (is_whole_task and has_stored_bins)


def _before_and_after(selection: PlotSelection, calibrations: Sequence[Calibration]) -> list[ChartLine]:
    after_name = "with temperature"
    if len(calibrations) == 1:
        after_name += f" {selection.first.temperature:.3g}"
    if not all(calibration.applied for calibration in calibrations):
        after_name += " (fitted on this data)"
    stages = {
        "without temperature": [calibration.before for calibration in calibrations],
        after_name: [calibration.after for calibration in calibrations],
    }
    return [
        _line(name, [_RunBins(run.reliability, _METRIC_BINS, ShownValue(run.calibration_error)) for run in runs])
        for name, runs in stages.items()
    ]


def _bins_of_metric(selection: PlotSelection, report: ReportData) -> _RunBins:
    """The bins that the metric "calibration_error" has, or would have."""
    if selection.class_name is None or selection.display.has_positive_class:
        if report.reliability is not None:
            result = built_in_result(report, "CalibrationError")
            error = None if result is None or result.value is None else value_of(report, result)
            return _RunBins(report.reliability, result_options(result).get("bins", _METRIC_BINS), error)
        if report.calibration is not None:
            quality = report.calibration.after if report.calibration.applied else report.calibration.before
            return _RunBins(quality.reliability, _METRIC_BINS, ShownValue(quality.calibration_error))

    scores = SavedScores(report)
    bins = scores.reliability(_METRIC_BINS, selection.class_name)
    of_each_label = [bins]
    if report.task == "multilabel" and not selection.one_class:
        of_each_label = [scores.reliability(_METRIC_BINS, name) for name in report.class_names]
    errors = [_calibration_error(label) for label in of_each_label if len(label.count)]
    if not errors:
        raise _no_rows_error()
    return _RunBins(bins, _METRIC_BINS, ShownValue(float(np.mean(errors))))


def _calibration_error(bins: Reliability) -> float:
    return float(np.average(abs(bins.predicted - bins.observed), weights=bins.count))


def _bins_from_curves(selection: PlotSelection, report: ReportData) -> _RunBins:
    """Other bins give another calibration error, so these have none."""
    curves = class_curves(selection, report, has_grid).values()
    if not curves:
        raise _no_rows_error()
    if not all(map(has_grid, curves)):
        if selection.class_name is not None:
            raise no_grid_error()
        raise CannotPlotError("the report has no calibration bins. Add 'calibration_error' to the metrics")
    tp, fp = np.sum([curve.on_grid() for curve in curves], axis=0)
    return _RunBins(Reliability.from_grid(tp, fp), _CURVE_BINS, None)


def _no_rows_error() -> CannotPlotError:
    return CannotPlotError("no prediction of this class was counted. Choose another with class_name=")


def _line(name: str, runs: Sequence[_RunBins]) -> ChartLine:
    error = value_over_runs([run.error for run in runs])
    if len(runs) == 1:
        bins = runs[0].reliability
        points = Polyline(bins.predicted, bins.observed)
        return ChartLine(name, points, value=error, marker_shares=bins.count / bins.count.max())
    if len({run.num_bins for run in runs}) > 1:
        raise CannotPlotError("the runs of one model have different numbers of bins. Evaluate them with the same bins")

    # [predicted, observed and count; runs; bins]. A bin's mean is over the runs in which it is not empty.
    table = np.full((3, len(runs), runs[0].num_bins), np.nan)
    for index, (bins, num_bins, _) in enumerate(runs):
        # The mean of probabilities on an edge can round to just above it.
        table[:, index, bin_of(bins.predicted - 1e-12, num_bins)] = bins.predicted, bins.observed, bins.count
    filled_runs = np.isfinite(table[0]).sum(0)
    predicted, observed, count = table[:, :, filled_runs > 0]
    has_spread = filled_runs[filled_runs > 0] > 1
    deviation = np.full(len(has_spread), np.nan)
    deviation[has_spread] = np.nanstd(observed[:, has_spread], axis=0, ddof=1)
    points = Polyline(np.nanmean(predicted, 0), np.nanmean(observed, 0))
    totals = np.nansum(count, 0)
    return ChartLine(name, points, deviation, error, marker_shares=totals / totals.max())
