"""The sizes, colours and text of all figures. Each artist is styled on its own, so `rcParams` stay as they are."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

# In inches: one column of a two-column paper.
COLUMN_WIDTH = 3.3
# In points.
TEXT_SIZE = 8
SMALL_TEXT_SIZE = 7
# A generous mean width of a character of small text.
CHARACTER_WIDTH = 4.1
# Names are the user's text: `$5_$` is no formula.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}

# Most are Okabe and Ito's colours, which people with colour blindness can tell apart. In grey, the dashes do it.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5e3c99", "#7f6a3c")
_DASHES = (
    (),
    (4, 1.4),
    (1, 1.1),
    (5, 1.2, 1, 1.2),
    (9, 1.6),
    (2.2, 1.2),
    (4, 1.1, 1, 1.1, 1, 1.1),
    (1, 1, 1, 3),
)
_MARKERS = "os^DvPX*"


def series_style(index: int) -> dict[str, Any]:
    """The colour and dashes of a line. Past the eighth, colours come again with other dashes."""
    rounds, position = divmod(index, len(_COLOURS))
    dashes = _DASHES[(position + rounds) % len(_DASHES)]
    return {"color": _COLOURS[position], "linestyle": (0, dashes) if dashes else "-"}


def series_marker(index: int) -> str:
    rounds, position = divmod(index, len(_MARKERS))
    return _MARKERS[(position + rounds) % len(_MARKERS)]


def ink(strength: float = 1.0) -> tuple[float, float, float]:
    """A colour between the background's (0) and the text's (1), so that it also suits a dark style."""
    text = to_rgb(matplotlib.rcParams["text.color"])
    paper = 1.0 if sum(text) < 1.5 else 0.0
    red, green, blue = (paper + strength * (channel - paper) for channel in text)
    return red, green, blue


def label_axes(ax: Axes, title: str, x_label: str, y_label: str) -> None:
    ax.set_title(wrapped(title, 42, max_lines=2), fontsize=TEXT_SIZE, loc="left", pad=5, **PLAIN_TEXT)
    ax.set_xlabel(wrapped(x_label, 36, max_lines=2), fontsize=TEXT_SIZE, labelpad=3, **PLAIN_TEXT)
    ax.set_ylabel(shortened(y_label, 24), fontsize=TEXT_SIZE, labelpad=3, **PLAIN_TEXT)
    ax.tick_params(labelsize=SMALL_TEXT_SIZE, length=2.5, width=0.6, pad=2, color=ink(0.6))
    for side, spine in ax.spines.items():
        spine.set(visible=side in ("left", "bottom"), linewidth=0.6, color=ink(0.6))


def add_heading(ax: Axes, heading: str) -> None:
    """Above the title, if there is one."""
    title_lines = len(ax.get_title("left").splitlines())
    offset = (0, 5 + 1.3 * TEXT_SIZE * title_lines)
    position: dict[str, Any] = {"xycoords": "axes fraction", "xytext": offset, "textcoords": "offset points"}
    ax.annotate(heading, (0, 1), fontsize=TEXT_SIZE + 1, fontweight="bold", **position, **PLAIN_TEXT)


def light_grid(ax: Axes, axis: Any) -> None:
    ax.grid(False)
    ax.grid(True, axis=axis, color=ink(0.08), linewidth=0.5, linestyle="-")
    ax.set_axisbelow(True)


def one_line(text: str) -> str:
    return " ".join(text.split())


def shortened(text: str, limit: int) -> str:
    """Names often differ at their ends, so the middle goes."""
    text = one_line(text)
    if len(text) <= limit:
        return text
    tail = (limit - 1) // 2
    return f"{text[: limit - 1 - tail]}…{text[len(text) - tail :]}"


def short_names(names: Sequence[str], limit: int) -> list[str]:
    """The names in `limit` characters. Those that would then read alike show the part in which they differ."""
    short = [shortened(name, limit) for name in names]
    for text, count in Counter(short).items():
        if count == 1:
            continue
        alike = [index for index, other in enumerate(short) if other == text]
        whole = [one_line(names[index]) for index in alike]
        differing = (position for position, column in enumerate(zip(*whole, strict=False)) if len(set(column)) > 1)
        start = max(next(differing, min(map(len, whole))) - limit // 4, 0)
        parts = ["…" * (start > 0) + shortened(name[start:], limit - 1) for name in whole]
        for index, name in zip(alike, parts if len(set(parts)) == count else whole, strict=True):
            short[index] = name
    return short


def wrapped(text: str, width: int, max_lines: int | None = None) -> str:
    if max_lines is not None:
        text = shortened(text, width * max_lines - width // 4)
    return "\n".join(textwrap.wrap(text, width))
