"""Reports and tables as plain text."""

import unicodedata
from collections.abc import Iterable, Sequence

from lightning_evalkit.messages import counted
from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.table_model import Table
from lightning_evalkit.report.tables import describe_samples, summary_tables
from lightning_evalkit.report.tasks import TASK_DISPLAYS


def report_text(report: ReportData) -> str:
    """What `print(report)` shows."""
    sections = [report_heading(report)]
    sections += [table_text(summary) for summary in summary_tables(report)]
    if report.findings:
        sections.append(_bullet_list("Findings", report.findings))
    if report.notes:
        sections.append(_bullet_list("Notes", report.notes.values()))
    return "\n\n".join(sections)


def report_heading(report: ReportData) -> str:
    display = TASK_DISPLAYS[report.task]
    facts = [report.task, describe_samples(report)]
    if report.num_rows != report.num_samples:
        facts.append(counted(report.num_rows, "counted row"))
    if not display.has_positive_class:
        facts.append(counted(len(report.class_names), display.class_word))
    calibration = report.calibration
    facts.append(f"read as {report.scores if calibration is None else calibration.scores}")
    if calibration is not None:
        facts.append(f"{'' if calibration.applied else 'fitted '}temperature {report.temperature:.4g}")
    for title, threshold in (("threshold", report.threshold), ("tuned threshold", report.tuned_threshold)):
        if isinstance(threshold, list):
            facts.append(f"{title} per label")
        elif threshold is not None:
            facts.append(f"{title} {threshold:.4g}")
    return ", ".join(facts)


def _bullet_list(title: str, sentences: Iterable[str]) -> str:
    bullets = [f"- {printable(sentence)}" for sentence in sentences]
    return "\n".join([title, *bullets])


def table_text(content: Table) -> str:
    """A table with its title above it and its footnotes below it."""
    texts_by_column = [column.texts() for column in content.columns]
    rows = [content.column_names, *zip(*texts_by_column, strict=True)]
    lines = [printable(content.title)] if content.title else []
    lines.append(table(rows))
    lines += [printable(footnote) for footnote in content.footnotes]
    return "\n".join(lines)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Rows of text in aligned columns. The first column is aligned to the left, and the others to the right."""
    printable_rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_terminal_width, column)) for column in zip(*printable_rows, strict=True)]
    lines = []
    for row in printable_rows:
        padded_cells = []
        for position, cell in enumerate(row):
            padding = " " * (widths[position] - _terminal_width(cell))
            padded_cells.append(cell + padding if position == 0 else padding + cell)
        lines.append("  ".join(padded_cells).rstrip())
    return "\n".join(lines)


def printable(name: str) -> str:
    """A user's text on one line. Control characters are spelled out, as in a Python string."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in name)


def _terminal_width(text: str) -> int:
    """Accents take no column of a terminal, and Chinese, Japanese and Korean letters take two."""
    width = 0
    for char in text:
        if not unicodedata.combining(char):
            width += 2 if unicodedata.east_asian_width(char) in ("W", "F") else 1
    return width
