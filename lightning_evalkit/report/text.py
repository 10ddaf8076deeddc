"""Reports as plain text."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lightning_evalkit.messages import counted

if TYPE_CHECKING:
    from lightning_evalkit.report.report import Report

MOST_CLASSES = 30


def printable(name: str) -> str:
    """A user's text on one line, with control characters spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in name)


def number(value: float | None) -> str:
    return "-" if value is None or math.isnan(value) else f"{value:.4f}"


def amount(value: float) -> str:
    """A count, which sample weights can make fractional."""
    return f"{value:,.0f}" if float(value).is_integer() else f"{value:,.2f}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column flush left and the others flush right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for first, *rest in cells:
        padded = [" " * (width - _width(cell)) + cell for cell, width in zip(rest, widths[1:], strict=True)]
        lines.append("  ".join([first + " " * (widths[0] - _width(first)), *padded]).rstrip())
    return "\n".join(lines)


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def weakest_classes(report: Report, most: int) -> list[int]:
    """Indices of all classes in order if they fit, else of the `most` weakest that have samples."""
    if len(report.class_names) <= most:
        return list(range(len(report.class_names)))
    by_class = {name: result for name, result in report.results.items() if result.per_class is not None}
    result = by_class.get("f1") or next(iter(by_class.values()), None)
    strength = report.support
    if result is not None and result.per_class is not None:
        strength = result.per_class if result.higher_is_better else -result.per_class
    shown = np.flatnonzero(report.support > 0)
    return shown[np.argsort(strength[shown], kind="stable")[:most]].tolist()


def report_text(report: Report) -> str:
    sections = [_heading(report), _metrics(report), _classes(report)]
    sections += [_slices(report, group) for group in report.slices]
    if report.mistakes:
        rows = [[str(m.id), m.true, m.predicted, number(m.confidence)] for m in report.mistakes[:5]]
        sections.append("Most confident mistakes\n" + table([["id", "true", "predicted", "confidence"], *rows]))
    for title, lines in (("Findings", report.findings), ("Notes", list(report.notes.values()))):
        if lines:
            sections.append("\n".join([title] + [f"- {printable(line)}" for line in lines]))
    return "\n\n".join(filter(None, sections))


def _heading(report: Report) -> str:
    facts = [report.task, counted(report.num_samples, "sample")]
    if report.num_rows != report.num_samples:
        facts.append(counted(report.num_rows, "counted row"))
    if report.task != "binary":
        facts.append(counted(len(report.class_names), "label" if report.task == "multilabel" else "class"))
    facts.append(f"read as {report.scores}")
    for title, value in (("threshold", report.threshold), ("tuned threshold", report.tuned_threshold)):
        if value is not None:
            facts.append(f"{title} per label" if isinstance(value, list) else f"{title} {value:.4g}")
    return ", ".join(facts)


def _metrics(report: Report) -> str:
    rows = [["metric", "value", "average", f"{(report.confidence or 0) * 100:g}% interval", "error at most"]]
    reasons: dict[str, list[str]] = {}
    for name, result in report.results.items():
        if result.value is None:
            continue
        interval = " to ".join(map(number, result.interval or ()))
        bound = "" if result.error_bound is None else f"{result.error_bound:.1e}"
        rows.append([name, number(result.value), result.average or "", interval, bound])
        if result.interval is None and result.interval_method:
            reasons.setdefault(result.interval_method, []).append(name)
    used = [column for column in zip(*rows, strict=True) if any(column[1:])]
    lines = [f"No interval for {printable(', '.join(names))}: {reason}." for reason, names in reasons.items()]
    return "\n".join([table(list(zip(*used, strict=True))), *lines])


def _classes(report: Report) -> str:
    columns = {name: r.per_class for name, r in report.results.items() if r.per_class is not None}
    if not columns:
        return ""
    shown = weakest_classes(report, MOST_CLASSES)
    rows = [["label" if report.task == "multilabel" else "class", *columns, "support"]]
    for index in shown:
        values = [number(column[index]) for column in columns.values()]
        rows.append([report.class_names[index], *values, amount(report.support[index])])
    total = len(report.class_names)
    return (f"The {len(shown)} weakest of {total:,} classes\n" if len(shown) < total else "") + table(rows)


def _slices(report: Report, group: str) -> str:
    parts = report.slices[group]
    metrics = [n for n, r in report.results.items() if r.value is not None and any(n in p for p in parts.values())]
    rows = [[value, f"{part.num_samples:,}"] + [number(part.get(n)) for n in metrics] for value, part in parts.items()]
    return table([[group, "samples", *metrics], *rows])
