"""The ROC curve and the precision-recall curve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_evalkit.report import codes
from lightning_evalkit.report.curves import Curve
from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.plots.charts import ChartLine, LineChart, Polyline, ShownValue
from lightning_evalkit.report.plots.kinds.averages import line_over_runs, mean_line
from lightning_evalkit.report.plots.kinds.class_curves import class_curves, is_whole, with_positives
from lightning_evalkit.report.plots.kinds.saved_predictions import result_with_interval
from lightning_evalkit.report.plots.kinds.selection import PlotSelection
from lightning_evalkit.report.plots.kinds.values import (
    built_in_result,
    result_options,
    value_of,
    value_of_class,
    value_over_runs,
)

# With more classes, only the weakest few have a line style and a place in the legend.
_MAX_NAMED_CLASSES = 6
_WEAKEST_CLASSES = 3
_ENDS = np.array([0.0, 1.0])


def roc_chart(selection: PlotSelection) -> LineChart:
    title, lines, _ = _chart_lines(selection, _RankingCurve("AUROC", _roc_points, needs_negatives=True))
    lines.append(ChartLine("", Polyline(_ENDS, _ENDS), role="reference"))
    return LineChart(title, "False positive rate", "True positive rate", lines, selection.runs_text(), "AUROC")


def pr_chart(selection: PlotSelection) -> LineChart:
    title, lines, chances = _chart_lines(selection, _RankingCurve("AveragePrecision", _pr_steps, needs_negatives=False))
    if selection.one_class and np.ptp(chances) < 0.01:
        lines.append(ChartLine("chance", Polyline(_ENDS, np.full(2, np.mean(chances))), role="reference"))
    return LineChart(title, "Recall", "Precision", lines, selection.runs_text(), "Average precision")


def _roc_points(curve: Curve) -> Polyline:
    return Polyline(*curve.roc())


def _pr_steps(curve: Curve) -> Polyline:
    """The steps whose area is the average precision. Slopes between the points would promise too much."""
    recall, precision = curve.pr()
    rises = np.diff(recall, prepend=0) > 1e-12  # Sums of weights can differ by rounding alone.
    edges = np.append([0], recall[rises])
    return Polyline(edges.repeat(2)[1:-1], precision[rises].repeat(2))


def _area(line: Polyline) -> float:
    mean_heights = (line.y[1:] + line.y[:-1]) / 2
    return float(np.diff(line.x) @ mean_heights)


@dataclass(frozen=True)
class _RankingCurve:
    """A kind of curve, and the class of the metric that is its area."""

    metric_class: str
    points: Callable[[Curve], Polyline]
    needs_negatives: bool


class _RunCurves:
    """One report's curves and their areas: of each class, and of the selected class or the average."""

    def __init__(self, selection: PlotSelection, report: ReportData, kind: _RankingCurve, is_only_run: bool) -> None:
        result = built_in_result(report, kind.metric_class)
        if result is None and is_only_run:  # Several runs show their spread instead of an interval.
            result = result_with_interval(report, kind.metric_class)
        all_curves = class_curves(selection, report, is_whole)
        if not selection.one_class:
            all_curves = _among_labels(all_curves, report, result_options(result).get("labels"))
        curves = with_positives(selection, all_curves, kind.needs_negatives or report.task == "multiclass")

        self.lines = {name: kind.points(curve) for name, curve in curves.items()}
        self.areas: dict[str, ShownValue] = {}
        for name, curve in all_curves.items():
            if result is not None and result.per_class is not None:
                area = value_of_class(report, result, name)
            elif name in curves:
                approximate = not is_whole(curve) or codes.HISTOGRAMS in report.notes
                area = ShownValue(_area(self.lines[name]), approximate=approximate)
            else:
                # The metric "average_precision" counts a label without positives as 0, as scikit-learn does.
                counts_as_zero = report.task == "multilabel" and not kind.needs_negatives
                area = ShownValue(0.0 if counts_as_zero else np.nan)
            if np.isfinite(area.value):
                self.areas[name] = area
                self.lines.setdefault(name, Polyline(_ENDS, np.full(2, area.value)))
        self.lines = {name: self.lines[name] for name in self.areas}

        self.average = "weighted" if result is not None and result.average == "weighted" else "macro"
        weights = [all_curves[name].positives if self.average == "weighted" else 1 for name in self.lines]
        self.line = mean_line(list(self.lines.values()), weights)
        self.area = _mean_area(list(self.areas.values()), weights)
        # The report's value brings its interval, but a micro average is the area of another curve.
        if result is not None and result.value is not None:
            is_of_all_classes = selection.class_name is None or selection.display.has_positive_class
            if is_of_all_classes and np.isclose(result.value, self.area.value, rtol=0, atol=1e-9):
                self.area = value_of(report, result)
        first_curve = next(iter(curves.values()))
        self.chance = first_curve.positives / (first_curve.positives + first_curve.negatives)


def _among_labels(curves: dict[str, Curve], report: ReportData, labels: Sequence[Any] | None) -> dict[str, Curve]:
    """The classes that the metric's option `labels` chose, by name or by index."""
    if labels is None:
        return curves
    names = {label if isinstance(label, str) else report.class_names[label] for label in labels}
    return {name: curve for name, curve in curves.items() if name in names}


def _mean_area(areas: Sequence[ShownValue], weights: Sequence[float]) -> ShownValue:
    if len(areas) == 1:
        return areas[0]
    mean = np.average([area.value for area in areas], weights=weights)
    return ShownValue(float(mean), approximate=any(area.approximate for area in areas))


def _chart_lines(selection: PlotSelection, kind: _RankingCurve) -> tuple[str, list[ChartLine], list[float]]:
    """The title, the lines, and each run's share of positives."""
    models = {}
    for name, reports in selection.models.items():
        models[name] = [_RunCurves(selection, report, kind, is_only_run=len(reports) == 1) for report in reports]
    all_runs = [run for runs in models.values() for run in runs]
    chances = [run.chance for run in all_runs]
    if selection.one_class:
        return selection.class_title(), [_model_line(name, runs) for name, runs in models.items()], chances

    classes = selection.classes_text([len(run.lines) for run in all_runs])
    average = " or ".join(sorted({run.average for run in all_runs})) + " average"
    if len(models) > 1:
        return f"{average.capitalize()} of {classes}", [_model_line(*model) for model in models.items()], chances
    title = f"{classes}, each vs. rest" if selection.first.task == "multiclass" else classes
    lines = [_model_line(average, all_runs, role="average"), *_class_lines(selection, all_runs)]
    return title, lines, chances


def _model_line(name: str, runs: Sequence[_RunCurves], role: Any = "series") -> ChartLine:
    points, deviation = line_over_runs([run.line for run in runs])
    return ChartLine(name, points, deviation, value_over_runs([run.area for run in runs]), role)


def _class_lines(selection: PlotSelection, runs: Sequence[_RunCurves]) -> list[ChartLine]:
    """Each class's mean over the runs that have it. Bands would bury the lines."""
    names = list(dict.fromkeys(name for run in runs for name in run.lines))
    points = {name: mean_line([run.lines[name] for run in runs if name in run.lines]) for name in names}
    areas = {name: [run.areas[name] for run in runs if name in run.areas] for name in names}
    named = names
    if len(names) > _MAX_NAMED_CLASSES:
        weakest_first = sorted(names, key=lambda name: np.mean([area.value for area in areas[name]]))
        named = weakest_first[:_WEAKEST_CLASSES]

    prefix = "" if not all(name.isdigit() for name in names) else f"{selection.display.class_word} "
    lines = [ChartLine(prefix + name, points[name], value=value_over_runs(areas[name])) for name in named]
    others = [name for name in names if name not in named]
    for position, name in enumerate(others):
        legend_entry = f"the {selection.classes_text([len(others)])} with larger areas" if position == 0 else ""
        lines.append(ChartLine(legend_entry, points[name], role="background"))
    return lines
