"""The one model of a table. Plain text, Markdown, CSV, W&B and MLflow all render it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any


def format_score(value: float | None) -> str:
    """A metric's value with four decimals, or `-` if it is not defined."""
    if value is None or math.isnan(value):
        return "-"
    return f"{value:.4f}"


def format_count(value: float) -> str:
    """A count. Sample weights can make it fractional."""
    return f"{value:,.0f}" if float(value).is_integer() else f"{value:,.2f}"


def format_interval(interval: tuple[float, float]) -> str:
    low, high = interval
    return f"{format_score(low)} to {format_score(high)}"


def format_error_bound(value: float) -> str:
    return f"{value:.1e}"


@dataclass(frozen=True)
class Column:
    """One column of a table.

    Attributes:
        name: The column's heading.
        values: Its cells. None is an empty cell.
        format: Turns a cell into text for people. It is None if the cells are text already. Such text can come from
            the user, so a renderer must escape it.
        placeholder: What people see in an empty cell.
    """

    name: str
    values: list[Any]
    format: Callable[[Any], str] | None = None
    placeholder: str = ""

    def texts(self) -> list[str]:
        """The cells as people read them."""
        to_text = self.format or str
        return [self.placeholder if value is None else to_text(value) for value in self.values]


@dataclass(frozen=True)
class Table:
    """Columns of equal length. No text in a table is escaped.

    Attributes:
        name: The table's name in keys and file names, such as `class_table`.
        title: A heading for people. It can be empty.
        columns: The columns, from left to right.
        group: For a table of slices, the name of their group.
        footnotes: Sentences to show below the table.
    """

    name: str
    title: str
    columns: list[Column]
    group: str | None = None
    footnotes: list[str] = field(default_factory=list)

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def num_rows(self) -> int:
        return len(self.columns[0].values) if self.columns else 0

    def rows(self) -> list[list[Any]]:
        """The cells as they are, row by row, for formats that programs read."""
        cells_by_column = [column.values for column in self.columns]
        return [list(row) for row in zip(*cells_by_column, strict=True)]

    def without_empty_columns(self) -> "Table":
        filled = [column for column in self.columns if any(value is not None for value in column.values)]
        return replace(self, columns=filled)
