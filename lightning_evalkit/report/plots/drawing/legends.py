"""The legend: its words, and a place where it hides no data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.path import Path
from matplotlib.transforms import Bbox, offset_copy

from lightning_evalkit.report.plots.charts import ShownValue
from lightning_evalkit.report.plots.drawing.style import (
    CHARACTER_WIDTH,
    PLAIN_TEXT,
    SMALL_TEXT_SIZE,
    ink,
    short_names,
    wrapped,
)

_PLACES: tuple[Any, ...] = (
    "lower right",
    "lower left",
    "upper right",
    "upper left",
    "lower center",
    "center left",
    "center right",
)
_MAX_NAME_LENGTH = 100
# In points.
_HANDLE_WIDTH = 28
_CLEARANCE = 2


class LegendEntry(NamedTuple):
    """A remark has no handle."""

    handle: Artist | None
    name: str
    value: ShownValue | None = None


@dataclass(frozen=True)
class LegendContent:
    """`value_name` says what the entries' values are."""

    entries: Sequence[LegendEntry]
    value_name: str = ""
    fits_inside: bool = True


_legends_inside: WeakKeyDictionary[Legend, LegendContent] = WeakKeyDictionary()


def add_legend(ax: Axes, content: LegendContent) -> float:
    """Put the legend in a free part of the axes, or else below them. Returns the height that it needs below, in inches.

    matplotlib's own "best" place is only the one that hides least.
    """
    if not content.entries:
        return 0.0
    pixels_per_point = ax.figure.dpi / 72
    axes_width = ax.bbox.width / pixels_per_point
    if content.fits_inside:
        paths = _data_paths(ax)
        legend = _legend(ax, content, axes_width - 12)
        for place in _PLACES:
            legend.set_loc(place)
            if _is_clear(ax, legend, paths):
                legend.set_in_layout(False)
                _legends_inside[legend] = content
                return 0.0

    with_labels = Bbox.union([ax.bbox, *filter(None, [ax.xaxis.get_tightbbox(), ax.yaxis.get_tightbbox()])])
    whole_width = (ax.bbox.x1 - with_labels.x0) / pixels_per_point
    drop = (ax.bbox.y0 - with_labels.y0) / pixels_per_point + 3
    below = offset_copy(ax.transAxes, fig=ax.figure.figure, y=-drop, units="points")
    style = {"frameon": False, "borderaxespad": 0, "borderpad": 0.1, "columnspacing": 1.2}
    legend = _legend(ax, content, whole_width, ncols=2, **style)
    if legend.get_window_extent().width > ax.bbox.width:
        legend = _legend(ax, content, whole_width, **style)
    box = legend.get_window_extent()
    # A wide legend also takes the room under the labels of the y axis.
    is_narrow = box.width <= ax.bbox.width
    legend.set_loc("upper left" if is_narrow else "upper right")
    legend.set_bbox_to_anchor((0 if is_narrow else 1, 0), below)
    return (box.height / pixels_per_point + 3) / 72


def move_crowded_legend(ax: Axes) -> bool:
    """Place our legend again if the axes have shrunk so that it hides data. Returns whether it did."""
    legend = ax.get_legend()
    if legend is None or legend not in _legends_inside or _is_clear(ax, legend, _data_paths(ax)):
        return False
    add_legend(ax, _legends_inside.pop(legend))
    return True


def interval_name(confidence: float | None) -> str:
    return "CI" if confidence is None else f"{100 * confidence:g}% CI"


def _legend(ax: Axes, content: LegendContent, width: float, **options: Any) -> Legend:
    """A legend that is at most `width` points wide."""
    has_handles = any(entry.handle for entry in content.entries)
    characters = max(int((width - _HANDLE_WIDTH * has_handles) / CHARACTER_WIDTH), 20)
    values = [entry.value for entry in content.entries if entry.value is not None]
    names = short_names([entry.name for entry in content.entries], _MAX_NAME_LENGTH)
    # The numbers come first, so that they line up.
    labels = [
        wrapped(f"{_value_text(entry.value, values)}  {name}".strip(), characters).replace("\N{NO-BREAK SPACE}", " ")
        for entry, name in zip(content.entries, names, strict=True)
    ]
    style = {"frameon": True, "borderaxespad": 0.4, "borderpad": 0.35, **options}
    legend = ax.legend(
        [entry.handle or Line2D([], [], linestyle="none") for entry in content.entries],
        # The labels are set afterwards, because matplotlib drops those that start with an underscore.
        ["entry"] * len(labels),
        title=_heading(content.value_name, values),
        title_fontsize=SMALL_TEXT_SIZE,
        fontsize=SMALL_TEXT_SIZE,
        alignment="left",
        handlelength=2.8 * has_handles,
        handletextpad=0.6 * has_handles,
        labelspacing=0.3,
        framealpha=0.9,
        edgecolor="none",
        **style,
    )
    for text, label, entry in zip(legend.get_texts(), labels, content.entries, strict=True):
        text.set(text=label, color=ink(1.0 if entry.handle else 0.65), **PLAIN_TEXT)
    legend.get_title().set(fontweight="bold", **PLAIN_TEXT)
    return legend


def _heading(value_name: str, values: Sequence[ShownValue]) -> str | None:
    if not values:
        return None
    spreads = sorted({interval_name(value.confidence) for value in values if value.interval is not None})
    if any(value.deviation is not None for value in values):
        spreads.append("mean ± SD")
    return f"{value_name} ({' or '.join(spreads)})" if spreads else value_name


def _value_text(shown: ShownValue | None, all_values: Sequence[ShownValue]) -> str:
    """The value with its interval or its standard deviation, joined by spaces at which no line breaks."""
    if shown is None:
        return ""
    # 0.9996 must not read as perfect.
    digits = 4 if any(0.998 < other.value < 1 for other in all_values) else 3
    text = f"{'≈' * shown.approximate}{shown.value:.{digits}f}"
    if shown.deviation is not None:
        text += f" ± {shown.deviation:.{digits}f}"
    elif shown.interval is not None:
        levels = {other.confidence for other in all_values if other.interval is not None}
        level = f"{interval_name(shown.confidence)} " if len(levels) > 1 else ""
        text += f" ({level}{shown.interval[0]:.{digits}f}–{shown.interval[1]:.{digits}f})"
    return text.replace(" ", "\N{NO-BREAK SPACE}")


def _data_paths(ax: Axes) -> list[tuple[Path, bool]]:
    """In pixels, the path of each line, band and marker, and whether it is filled."""
    paths = [(line.get_transform().transform_path(line.get_path()), False) for line in ax.lines]
    for collection in ax.collections:
        if collection.get_offset_transform() is ax.transData:
            centres = ax.transData.transform(collection.get_offsets())
            paths += [(Path.circle(centre, 3 * ax.figure.dpi / 72), True) for centre in centres]
        else:
            is_filled = len(collection.get_facecolor()) > 0
            paths += [(collection.get_transform().transform_path(path), is_filled) for path in collection.get_paths()]
    return paths


def _is_clear(ax: Axes, legend: Legend, paths: Sequence[tuple[Path, bool]]) -> bool:
    """Whether the legend is within the axes and away from the data."""
    box = legend.get_window_extent()
    if not (ax.bbox.contains(box.x0, box.y0) and ax.bbox.contains(box.x1, box.y1)):
        return False
    box = box.padded(_CLEARANCE * ax.figure.dpi / 72)
    return not any(path.intersects_bbox(box, filled) for path, filled in paths if np.isfinite(path.vertices).any())
