"""What a figure shows, as plain data: the link between `kinds/` and `drawing/`."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np


class Polyline(NamedTuple):
    """Points joined by straight lines. `x` never falls, and repeats where the line is vertical."""

    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class ShownValue:
    """A metric's value: that of one report with its interval, or the mean and standard deviation of several."""

    value: float
    interval: tuple[float, float] | None = None
    confidence: float | None = None
    deviation: float | None = None
    approximate: bool = False


@dataclass(frozen=True)
class ChartLine:
    """One line of a chart.

    Attributes:
        name: Its name in the legend. A line with neither a name nor a value is left out of the legend.
        points: Its points. Over several runs they are the mean.
        deviation: The standard deviation over runs at each point.
        value: The number in the legend, such as the area under the line.
        role: A "series" has a colour and dashes of its own. The "average" of classes is bold, a "background" line
            is faint, and a "reference", such as chance, is thin and grey.
        marker_shares: If given, each point has a marker, whose area grows with this number from 0 to 1.
    """

    name: str
    points: Polyline
    deviation: np.ndarray | None = None
    value: ShownValue | None = None
    role: Literal["series", "average", "background", "reference"] = "series"
    marker_shares: np.ndarray | None = None


@dataclass(frozen=True)
class LineChart:
    """Lines over an axis from 0 to 1. `value_name` names the legend's numbers, and `runs` what a band is over."""

    title: str
    x_label: str
    y_label: str
    lines: list[ChartLine]
    runs: str
    value_name: str = ""
    y_range: tuple[float, float] = (0.0, 1.0)
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class MatrixChart:
    """A confusion matrix. `shares` are of `share_of`, give the colours, and are NaN in a row without samples."""

    title: str
    x_label: str
    y_label: str
    share_of: str
    row_names: list[str]
    column_names: list[str]
    shares: np.ndarray
    # None if several runs were pooled.
    counts: np.ndarray | None
    # A table of the outcomes of each label is no square matrix. Its weakest labels are listed here, weakest first.
    weakest_rows: list[int] | None = None


class SliceRow(NamedTuple):
    """One slice, with a value for each model. A model in which it cannot be measured has None."""

    name: str
    size: str
    values: list[ShownValue | None]


@dataclass(frozen=True)
class SliceChart:
    """A metric on the whole dataset and in each slice. `worst_first` holds the indices of `rows`."""

    x_label: str
    y_label: str
    models: list[str]
    whole: SliceRow
    rows: list[SliceRow]
    worst_first: list[int]
    runs: str
    remarks: list[str]


Chart = LineChart | MatrixChart | SliceChart
