"""Puts charts on a figure, and sizes it so that its text keeps its size and nothing overlaps."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from lightning_evalkit.report.plots.charts import Chart, LineChart, MatrixChart, SliceChart
from lightning_evalkit.report.plots.drawing.legends import LegendContent, add_legend, move_crowded_legend
from lightning_evalkit.report.plots.drawing.lines import draw_lines
from lightning_evalkit.report.plots.drawing.matrix import draw_matrix, finish_matrix, matrix_height
from lightning_evalkit.report.plots.drawing.paper_figure import PaperFigure
from lightning_evalkit.report.plots.drawing.slice_dots import draw_slices, slices_height
from lightning_evalkit.report.plots.drawing.style import COLUMN_WIDTH, add_heading

# In inches: about the side of square axes, and the room for their title and labels.
_SIDE = 2.6
_LABELS_HEIGHT = 1.2


def new_figure(charts: Sequence[Chart], headings: Sequence[str] = ()) -> Figure:
    """A figure with one column's width for each chart, in up to three columns."""
    num_columns = 2 if len(charts) == 4 else min(len(charts), 3)
    num_rows = math.ceil(len(charts) / num_columns)
    is_one_kind = len({type(chart) for chart in charts}) == 1
    needed_height = _needed_height(charts[0]) if is_one_kind else None
    height = needed_height or _SIDE

    engine = ConstrainedLayoutEngine(w_pad=0.05, h_pad=0.05, wspace=0.04, hspace=0.04)
    size = (COLUMN_WIDTH * num_columns, (height + _LABELS_HEIGHT) * num_rows)
    figure = PaperFigure(figsize=size, dpi=150, layout=engine)
    FigureCanvasAgg(figure)
    grid = figure.add_gridspec(num_rows, num_columns)
    cells = [grid[divmod(index, num_columns)] for index in range(len(charts))]
    if isinstance(charts[-1], SliceChart):  # It can use the rest of its row.
        cells[-1] = grid[-1, (len(charts) - 1) % num_columns :]
    axes = [figure.add_subplot(cell) for cell in cells]
    legends = [_draw(ax, chart, height) for ax, chart in zip(axes, charts, strict=True)]
    for ax, heading in zip(axes, headings, strict=False):
        add_heading(ax, heading)

    # Only now is it known how much room the labels take, and so how high square axes are.
    engine.execute(figure)
    width_now = axes[0].bbox.width / figure.dpi
    height_now = axes[0].bbox.height / figure.dpi
    _grow(figure, num_rows * ((needed_height or width_now) - height_now))
    engine.execute(figure)

    below = [_finish(ax, chart, legend) for ax, chart, legend in zip(axes, charts, legends, strict=True)]
    _grow(figure, sum(max(below[start : start + num_columns]) for start in range(0, len(below), num_columns)))
    if any(below):
        engine.execute(figure)
    return figure


def draw_into(ax: Axes, chart: Chart) -> Figure:
    """Draw on the user's axes. Their figure keeps its size."""
    figure = ax.figure.figure  # The axes can be on a subfigure.
    legend = _draw(ax, chart, ax.bbox.height / figure.dpi)
    engine = figure.get_layout_engine()
    if engine is not None:
        engine.execute(figure)
    needs_layout = _finish(ax, chart, legend) > 0
    if engine is None:
        return figure
    # The room for this panel's labels and legend is taken from the panels that were drawn before it.
    for _ in figure.axes:
        if needs_layout:
            engine.execute(figure)
        needs_layout = any(map(move_crowded_legend, figure.axes))
        if not needs_layout:
            break
    return figure


def _needed_height(chart: Chart) -> float | None:
    """In inches. None for square axes."""
    if isinstance(chart, SliceChart):
        return slices_height(chart)
    return matrix_height(chart) if isinstance(chart, MatrixChart) else None


def _draw(ax: Axes, chart: Chart, height: float) -> LegendContent:
    if isinstance(chart, LineChart):
        return draw_lines(ax, chart)
    if isinstance(chart, MatrixChart):
        draw_matrix(ax, chart, height)
        return LegendContent([])
    return draw_slices(ax, chart, height)


def _finish(ax: Axes, chart: Chart, legend: LegendContent) -> float:
    """Add what depends on the size of the axes. Returns the height that this takes below them."""
    if isinstance(chart, MatrixChart):
        legend = finish_matrix(ax, chart)
    return add_legend(ax, legend)


def _grow(figure: Figure, inches: float) -> None:
    figure.set_figheight(figure.get_figheight() + inches)
