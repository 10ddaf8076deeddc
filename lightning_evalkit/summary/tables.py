"""A summary's tables, in the one table model that text, Markdown, LaTeX and HTML render."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from lightning_evalkit.analysis.comparison import (
    Comparison,
    Difference,
    format_change,
    format_change_interval,
    p_value_title,
)
from lightning_evalkit.report import Result
from lightning_evalkit.report.estimates import Estimate, format_estimate
from lightning_evalkit.report.table_model import Column, Table, format_count
from lightning_evalkit.report.text import printable
from lightning_evalkit.summary.models import ModelRuns

_MIN_DIGITS = 3
_MAX_DIGITS = 6


@dataclass(frozen=True, eq=False)
class SummaryContent:
    """All that `summarize` found."""

    models: list[ModelRuns]
    # For each metric, a result that has its direction.
    definitions: dict[str, Result]
    estimates: dict[str, dict[str, Estimate]]
    notes: list[str]
    digits: int | None
    baseline: str | None
    level: float
    correction: str | None
    differences: dict[str, Comparison]
    difference_notes: list[str]


def document_tables(content: SummaryContent) -> list[Table]:
    """For the forms that have bold type and arrows."""
    columns = [_estimate_column(content, name) for name in content.definitions]
    with_arrows = [
        replace(column, name=f"{column.name} {_arrow(content.definitions[column.name])}") for column in columns
    ]
    return _tables(content, with_arrows, "The best is in bold.")


def terminal_tables(content: SummaryContent) -> list[Table]:
    """With stars for the best, and the directions in words, as not every terminal has arrows."""
    columns = [_with_stars(_estimate_column(content, name)) for name in content.definitions]
    lower = [name for name, result in content.definitions.items() if _arrow(result) == "↓"]
    directions = [f"lower is better for {', '.join(lower)}"] if lower else []
    for name, result in content.definitions.items():
        if result.best_value is not None:
            directions.append(f"nearer to {result.best_value:g} is better for {name}")
    tables = _tables(content, columns, "; ".join(["* marks the best", *directions]) + ".")
    return [replace(table, columns=[_left_aligned(column) for column in table.columns]) for table in tables]


def _tables(content: SummaryContent, metric_columns: list[Column], best_note: str) -> list[Table]:
    has_best = any(estimate.best for row in content.estimates.values() for estimate in row.values())
    footnotes = [best_note, *content.notes] if has_best else content.notes
    columns = [Column("model", list(content.estimates)), *_size_columns(content.models), *metric_columns]
    tables = [Table("summary_table", "", columns, footnotes=footnotes)]
    if content.baseline is not None:
        tables.append(_difference_table(content))
    return tables


def _size_columns(models: list[ModelRuns]) -> list[Column]:
    counts = [len(model.reports) for model in models]
    is_k_fold = [model.pooled is not None for model in models]
    if max(counts) == 1:
        return []
    if any(is_k_fold) and not all(is_k_fold):
        return [Column("runs", [model.size for model in models])]
    return [Column("folds" if all(is_k_fold) else "seeds", counts, format_count)]


def _arrow(result: Result) -> str:
    if result.best_value is not None:
        return f"→ {result.best_value:g}"
    return "↑" if result.higher_is_better else "↓"


def _estimate_column(content: SummaryContent, name: str) -> Column:
    cells = [row.get(name) for row in content.estimates.values()]
    return Column(name, cells, partial(format_estimate, digits=_digits(content, name)), placeholder="-")


def _digits(content: SummaryContent, name: str) -> int:
    """Enough to show the smallest spread, a small value, and that the best is ahead."""
    if content.digits is not None:
        return content.digits
    cells = [row[name] for row in content.estimates.values() if name in row]
    scales = [cell.std for cell in cells if cell.std is not None]
    scales += [(cell.interval[1] - cell.interval[0]) / 2 for cell in cells if cell.interval is not None]
    scales.append(max((abs(cell.value) for cell in cells), default=0) / 10)
    digits = _digits_to_show(scales)

    def hides_the_best(digits: int) -> bool:
        best = {f"{cell.value:.{digits}f}" for cell in cells if cell.best}
        return any(f"{cell.value:.{digits}f}" in best for cell in cells if not cell.best)

    while digits < _MAX_DIGITS and hides_the_best(digits):
        digits += 1
    return digits


def _digits_to_show(scales: Iterable[float]) -> int:
    """Smaller scales than the last decimal can show are rounding errors, or as good as 0."""
    visible = [scale for scale in scales if 10**-_MAX_DIGITS < scale < math.inf]
    return max(_MIN_DIGITS, math.ceil(-math.log10(min(visible, default=1)) - 1e-9))


def _with_stars(column: Column) -> Column:
    """As text, with the decimal points below each other."""
    parts = [text.partition(" ") for text in column.texts()]
    value_width = max(len(value) for value, _, _ in parts)
    texts = []
    for cell, (value, space, spread) in zip(column.values, parts, strict=True):
        star = " *" if cell is not None and cell.best else ""
        texts.append(value.rjust(value_width) + space + spread + star)
    return Column(column.name, texts)


def _left_aligned(column: Column) -> Column:
    """Plain text aligns cells to the right, so a column of text is padded to one width."""
    if column.format is not None or column.name == "model":
        return column
    name, *texts = map(printable, [column.name, *column.texts()])
    width = max(map(len, [name, *texts]))
    return Column(name.ljust(width), [text.ljust(width) for text in texts])


def _difference_table(content: SummaryContent) -> Table:
    """One row for each model and metric. A model's name is in its first row only."""
    model_names: list[str | None] = []
    names = []
    changes: list[Difference] = []
    for model, comparison in content.differences.items():
        model_names += [model if position == 0 else None for position in range(len(comparison))]
        names += list(comparison)
        changes += comparison.values()
    half_widths = [(change.interval[1] - change.interval[0]) / 2 for change in changes]
    shown_digits = max((_digits(content, name) for name in names), default=_MIN_DIGITS)
    digits = max(shown_digits, _digits_to_show(half_widths)) if content.digits is None else content.digits
    columns = [
        Column("model", model_names),
        Column("metric", names),
        Column("difference", [change.difference for change in changes], partial(format_change, digits=digits)),
    ]
    if any(change.method != "undefined" for change in changes):
        intervals = [change.interval for change in changes]
        title = f"{content.level * 100:g}% interval"
        columns.append(Column(title, intervals, partial(format_change_interval, digits=digits)))
        columns.append(Column(p_value_title(content.correction), [change.p_value for change in changes], _format_p))
    return Table("difference_table", f"Difference from {content.baseline}", columns, footnotes=content.difference_notes)


def _format_p(p_value: float) -> str:
    if math.isnan(p_value):
        return "-"
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def long_table(content: SummaryContent) -> Table:
    """For programs: one row for each model and metric, and one number in each cell."""
    names = ["model", "metric", "value", "std", "runs", "low", "high", "best"]
    if content.baseline is not None:
        names += ["difference", "difference_low", "difference_high", "p_value", "method"]
    rows = []
    for model in content.models:
        for name, cell in content.estimates[model.name].items():
            low, high = cell.interval or (None, None)
            row = [model.name, name, cell.value, cell.std, len(model.reports), low, high, cell.best]
            change = content.differences.get(model.name, Comparison()).get(name)
            if change is not None:
                row += [change.difference, *change.interval, change.p_value, change.method]
            rows.append(row + [None] * (len(names) - len(row)))
    return Table("summary_table", "", [Column(name, [row[i] for row in rows]) for i, name in enumerate(names)])
