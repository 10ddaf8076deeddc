"""Averages of curves over classes and over runs. They are vertical: the mean height at each x."""

from collections.abc import Sequence

import numpy as np

from lightning_evalkit.report.plots.charts import Polyline

# Up to this many, an average has a point wherever one of its lines has one, and its area is their mean area.
_MAX_POINTS = 2001


def mean_line(lines: Sequence[Polyline], weights: Sequence[float] | None = None) -> Polyline:
    if len(lines) == 1:
        return lines[0]
    x, heights = _on_common_points(lines)
    return Polyline(x, np.average(heights, axis=0, weights=weights))


def line_over_runs(lines: Sequence[Polyline]) -> tuple[Polyline, np.ndarray | None]:
    """The mean line, and the standard deviation at its points if there are several lines."""
    if len(lines) == 1:
        return lines[0], None
    x, heights = _on_common_points(lines)
    return Polyline(x, heights.mean(0)), heights.std(0, ddof=1)


def _on_common_points(lines: Sequence[Polyline]) -> tuple[np.ndarray, np.ndarray]:
    """The common x, and each line's heights there."""
    if all(np.array_equal(line.x, lines[0].x) for line in lines):
        return lines[0].x, np.array([line.y for line in lines])
    x = np.unique(np.concatenate([line.x for line in lines]))
    if len(x) > _MAX_POINTS:
        # Evenly along the axis, and also where the lines have most of their points.
        evenly = np.linspace(x[0], x[-1], _MAX_POINTS // 2)
        x = np.union1d(evenly, x[:: len(x) // (_MAX_POINTS // 2)])
    # Each x comes twice, for the two ends of a vertical step.
    heights = [np.stack(_heights_around(line, x), 1).ravel() for line in lines]
    return x.repeat(2), np.array(heights)


def _heights_around(line: Polyline, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The height at which the line reaches each x, and that at which it leaves it. NaN outside the line."""
    between_points = np.interp(x, line.x, line.y, left=np.nan, right=np.nan)
    first = line.x.searchsorted(x, "left")
    last = line.x.searchsorted(x, "right") - 1
    has_point = first <= last
    reaching = np.where(has_point, line.y.take(first, mode="clip"), between_points)
    leaving = np.where(has_point, line.y.take(last, mode="clip"), between_points)
    return reaching, leaving
