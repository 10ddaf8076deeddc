"""`plot_models`, which `Report.plot` and `Summary.plot` call."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightning_evalkit.messages import listed
from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.plots.charts import Chart
from lightning_evalkit.report.plots.drawing.layout import draw_into, new_figure
from lightning_evalkit.report.plots.kinds.confusion import confusion_charts
from lightning_evalkit.report.plots.kinds.ranking import pr_chart, roc_chart
from lightning_evalkit.report.plots.kinds.reliability import reliability_chart
from lightning_evalkit.report.plots.kinds.selection import CannotPlotError, PlotSelection, select
from lightning_evalkit.report.plots.kinds.slices import slice_chart
from lightning_evalkit.report.plots.kinds.thresholds import decision_chart, threshold_chart


class _PlotKind(NamedTuple):
    heading: str
    charts: Callable[[PlotSelection], Chart | Sequence[Chart]]
    options: tuple[str, ...]


_KINDS = {
    "roc": _PlotKind("ROC curve", roc_chart, ("class_name",)),
    "pr": _PlotKind("Precision-recall curve", pr_chart, ("class_name",)),
    "reliability": _PlotKind("Reliability diagram", reliability_chart, ("class_name",)),
    "confusion": _PlotKind("Confusion matrix", confusion_charts, ()),
    "threshold": _PlotKind("Metrics by threshold", threshold_chart, ("class_name", "metric")),
    "decision": _PlotKind("Decision curve", decision_chart, ("class_name",)),
    "slices": _PlotKind("Slices", slice_chart, ("metric", "group")),
}


def plot_models(
    models: Mapping[str, Sequence[ReportData]],
    kind: str | None = None,
    ax: Axes | None = None,
    *,
    class_name: str | int | None = None,
    metric: str | None = None,
    group: str | None = None,
) -> Figure:
    """Draw several models on shared axes. `Report.plot` describes the other arguments.

    Args:
        models: For each model's name, one report for each seed or fold. A lone report can have the name "".
    """
    if kind is not None and (not isinstance(kind, str) or kind not in _KINDS):
        raise ValueError(f"There is no plot of the kind {kind!r}. Choose one of {listed(_KINDS, 10)}.")
    if ax is not None and not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, such as axes[0], but it is a {type(ax).__name__}.")
    selection = select(models, class_name, metric, group)
    if kind is None:
        if ax is not None:
            raise ValueError("The overview needs a figure of its own. Leave out ax, or name a kind, such as 'roc'.")
        return _overview(selection)

    for option in ("class_name", "metric", "group"):
        if getattr(selection, option) is not None and option not in _KINDS[kind].options:
            users = [name for name, other in _KINDS.items() if option in other.options]
            raise ValueError(f"The plot {kind!r} has no use for {option}, which is for {listed(users)}. Leave it out.")
    try:
        charts = _charts(selection, kind)
    except CannotPlotError as error:
        raise ValueError(f"Cannot plot {kind!r}: {error}.") from None
    if ax is None:
        return new_figure(charts)
    if len(charts) > 1:
        raise ValueError(f"The plot {kind!r} needs axes for each model. Leave out ax, or plot one model.")
    return draw_into(ax, charts[0])


def _charts(selection: PlotSelection, kind: str) -> Sequence[Chart]:
    charts = _KINDS[kind].charts(selection)
    return charts if isinstance(charts, Sequence) else [charts]


def _overview(selection: PlotSelection) -> Figure:
    """Every kind that the reports can give on one pair of axes."""
    charts: list[Chart] = []
    headings = []
    reasons = []
    for kind, plot_kind in _KINDS.items():
        try:
            of_kind = _charts(selection, kind)
        except CannotPlotError as error:
            reasons.append(f"{kind!r}: {error}.")
            continue
        if len(of_kind) == 1:
            charts += of_kind
            headings.append(plot_kind.heading)
    if charts:
        return new_figure(charts, headings)
    if len(reasons) < len(_KINDS):  # The models gave labels, so only their confusion matrices are left.
        return new_figure(_charts(selection, "confusion"))
    raise ValueError("\n".join(["There is nothing to plot.", *reasons]))
