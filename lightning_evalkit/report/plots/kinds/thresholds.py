"""The figures with the threshold on the x axis: metrics of the counts, and the decision curve."""

from collections.abc import Callable, Sequence

import numpy as np

from lightning_evalkit.messages import listed
from lightning_evalkit.report.curves import GRID, Curve, DecisionCurve, decision_curve
from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.metric_names import ALIASES
from lightning_evalkit.report.plots.charts import ChartLine, LineChart, Polyline
from lightning_evalkit.report.plots.kinds.averages import line_over_runs, mean_line
from lightning_evalkit.report.plots.kinds.class_curves import class_curves, has_grid, no_grid_error, with_positives
from lightning_evalkit.report.plots.kinds.selection import CannotPlotError, PlotSelection

# Each takes tp, fp and the curve.
_FORMULAS: dict[str, Callable[[np.ndarray, np.ndarray, Curve], np.ndarray]] = {
    "f1": lambda tp, fp, curve: 2 * tp / (tp + fp + curve.positives),
    "precision": lambda tp, fp, curve: tp / (tp + fp),
    "recall": lambda tp, fp, curve: tp / curve.positives,
    "specificity": lambda tp, fp, curve: 1 - fp / curve.negatives,
}


def threshold_chart(selection: PlotSelection) -> LineChart:
    curves = {
        name: [_threshold_curves(selection, report) for report in reports] for name, reports in selection.models.items()
    }
    all_runs = [run for runs in curves.values() for run in runs]
    if len(curves) == 1 and selection.metric is None:
        y_label = "Value"
        metrics = list(_FORMULAS) if selection.one_class else ["f1", "precision", "recall"]
        lines = [_metric_line(metric.replace("f1", "F1"), metric, all_runs) for metric in metrics]
    else:
        metrics = [_chosen_metric(selection.metric or "f1")]
        y_label = metrics[0].capitalize()
        lines = [_metric_line(name, metrics[0], runs) for name, runs in curves.items()]
    lines += _threshold_marks(selection)
    title = _title(selection, [len(run) for run in all_runs])
    has_macro_precision = "precision" in metrics and any(len(run) > 1 for run in all_runs)
    remarks = ["precision is 0 if never predicted"] if has_macro_precision else []
    return LineChart(title, "Threshold", y_label, lines, selection.runs_text(), remarks=remarks)


def decision_chart(selection: PlotSelection) -> LineChart:
    lines = []
    treat_all: dict[str, Polyline] = {}
    class_counts = []
    for name, reports in selection.models.items():
        runs = [_decision_curves(selection, report) for report in reports]
        class_counts += [len(run) for run in runs]
        of_model = [mean_line([Polyline(curve.thresholds, curve.model) for curve in run]) for run in runs]
        of_all = [mean_line([Polyline(curve.thresholds, curve.treat_all) for curve in run]) for run in runs]
        lines.append(ChartLine(name or "model", *line_over_runs(of_model)))
        treat_all[name] = mean_line(of_all)

    first = next(iter(treat_all.values()))
    if all(np.allclose(line.y, first.y) for line in treat_all.values()):
        lines.append(ChartLine("treat all", first, role="reference"))
    else:  # The models saw different shares of positives.
        lines += [ChartLine(f"treat all ({name})", line, role="reference") for name, line in treat_all.items()]
    lines.append(ChartLine("treat none", Polyline(first.x, np.zeros(len(first.x))), role="reference"))

    # Far below 0 there is nothing to choose, because treating none is better.
    highest = 1.05 * max(line.points.y.max() for line in lines)
    title = _title(selection, class_counts)
    y_range = (-0.15 * highest, highest)
    return LineChart(title, "Threshold probability", "Net benefit", lines, selection.runs_text(), y_range=y_range)


def _title(selection: PlotSelection, class_counts: Sequence[int]) -> str:
    if selection.one_class:
        return selection.class_title()
    against = " vs. rest" if selection.first.task == "multiclass" else ""
    return f"Macro average of {selection.classes_text(class_counts)}{against}"


def _chosen_metric(typed: str) -> str:
    metric = ALIASES.get(typed, typed)
    if metric not in _FORMULAS:
        raise CannotPlotError(f"it cannot show metric={typed!r}. Choose one of {listed(_FORMULAS)}")
    return metric


def _threshold_curves(selection: PlotSelection, report: ReportData) -> list[Curve]:
    curves = list(with_positives(selection, class_curves(selection, report, has_grid)).values())
    if len(curves) > 1 and not all(map(has_grid, curves)):
        raise no_grid_error()
    return curves


def _metric_line(name: str, metric: str, runs: Sequence[Sequence[Curve]]) -> ChartLine:
    # One curve alone can show all its thresholds, which matters for a model that is sure of itself.
    is_alone = len(runs) == len(runs[0]) == 1
    per_run = []
    for curves in runs:
        lines = [_metric_points(curve, metric, on_grid=has_grid(curve) and not is_alone) for curve in curves]
        if len(lines) > 1:  # A class that is never predicted counts as 0, as in the metric.
            lines = [Polyline(line.x, np.nan_to_num(line.y)) for line in lines]
        per_run.append(mean_line(lines))
    return ChartLine(name, *line_over_runs(per_run))


def _metric_points(curve: Curve, metric: str, on_grid: bool) -> Polyline:
    if on_grid:
        thresholds, (tp, fp) = GRID, curve.on_grid()
    else:
        thresholds, tp, fp = curve.thresholds[::-1].astype(float), curve.tp[::-1], curve.fp[::-1]
    with np.errstate(invalid="ignore", divide="ignore"):
        return Polyline(thresholds, _FORMULAS[metric](tp, fp, curve))


def _threshold_marks(selection: PlotSelection) -> list[ChartLine]:
    """Vertical lines at the threshold in use and at the tuned one, if all reports agree on them."""
    marks = []
    for label, read in (("threshold", lambda report: report.threshold), ("tuned", _tuned_threshold)):
        thresholds = {_single_threshold(selection, report, read(report)) for report in selection.reports}
        threshold = thresholds.pop()
        if threshold is not None and not thresholds:
            points = Polyline(np.full(2, threshold), np.array([0.0, 1.0]))
            text = f"{threshold:.3g}" if threshold < 0.995 else f"{threshold:.6g}"
            marks.append(ChartLine(f"{label} {text}", points, role="reference"))
    return marks


def _tuned_threshold(report: ReportData) -> float | list[float] | None:
    """For the scores that the report's curves have: those are without a temperature that was only fitted."""
    if report.calibration is not None and report.calibration.uncalibrated_threshold is not None:
        return report.calibration.uncalibrated_threshold
    return report.tuned_threshold


def _single_threshold(selection: PlotSelection, report: ReportData, given: float | list[float] | None) -> float | None:
    if not isinstance(given, list):
        return given
    if len(set(given)) == 1:
        return given[0]
    return given[report.class_names.index(selection.class_in(report))] if selection.one_class else None


def _decision_curves(selection: PlotSelection, report: ReportData) -> list[DecisionCurve]:
    curves = with_positives(selection, class_curves(selection, report, has_grid))
    if curves.keys() <= report.decision_curves.keys():
        return [report.decision_curves[name] for name in curves]
    if not all(map(has_grid, curves.values())):
        raise no_grid_error()
    return [decision_curve(curve) for curve in curves.values()]
