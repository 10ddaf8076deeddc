"""The reports and the options of one call of `plot`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_evalkit.messages import listed
from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.tasks import TASK_DISPLAYS, TaskDisplay


class CannotPlotError(ValueError):
    """The reports lack what a kind of figure needs. The overview leaves that kind out."""


@dataclass(frozen=True)
class PlotSelection:
    """Each model has one report for each run, which is a seed or a fold."""

    models: Mapping[str, Sequence[ReportData]]
    class_name: str | None = None
    metric: str | None = None
    group: str | None = None

    @property
    def reports(self) -> list[ReportData]:
        return [report for runs in self.models.values() for report in runs]

    @property
    def first(self) -> ReportData:
        return self.reports[0]

    @property
    def display(self) -> TaskDisplay:
        return TASK_DISPLAYS[self.first.task]

    @property
    def one_class(self) -> bool:
        """Whether the figure is about a single class, and so needs no average over classes."""
        return self.display.has_positive_class or self.class_name is not None

    def describe(self, report: ReportData) -> str:
        """What an error calls one of the reports."""
        if len(self.models) == 1:
            return "the report"
        model = next(name for name, runs in self.models.items() if any(run is report for run in runs))
        return f"the report of {model!r}"

    def class_in(self, report: ReportData) -> str:
        """The class that the figure is about, if `one_class` is true."""
        return report.class_names[1] if self.class_name is None else self.class_name

    def class_title(self) -> str:
        """Names the class that the figure is about. Plain 0 and 1 need no title."""
        if not self.display.has_positive_class:
            return f"Label {self.class_name}" if self.first.task == "multilabel" else f"{self.class_name} vs. rest"
        names = {report.class_names[1] for report in self.reports}
        if len(names) > 1 or names <= {"1", "True"}:
            return ""
        return f"Positive class: {names.pop()}"

    def classes_text(self, counts: Sequence[int]) -> str:
        """`10 classes`, or `9 to 10 classes` if the runs differ."""
        word = self.display.class_word if max(counts) == 1 else self.display.classes_word
        return f"{count_range(counts)} {word}"

    def runs_text(self) -> str:
        """`5 runs`, for the models that have more than one."""
        counts = [len(runs) for runs in self.models.values() if len(runs) > 1]
        return f"{count_range(counts)} runs" if counts else ""


def count_range(counts: Sequence[int]) -> str:
    low, high = min(counts), max(counts)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def select(
    models: Mapping[str, Sequence[ReportData]], class_name: str | int | None, metric: str | None, group: str | None
) -> PlotSelection:
    """Check that the reports can share a figure, and turn the index of a class into its name."""
    if not models or not all(models.values()):
        raise ValueError("There is nothing to plot. Give at least one model, and at least one report for each.")
    reports = [report for runs in models.values() for report in runs]
    tasks = sorted({report.task for report in reports})
    if len(tasks) > 1:
        raise ValueError(f"The reports cannot share a figure, because their tasks are {listed(tasks)}. Plot each.")
    name = None if class_name is None else _class_name(reports, class_name)
    return PlotSelection({str(model): list(runs) for model, runs in models.items()}, name, metric, group)


def _class_name(reports: Sequence[ReportData], given: str | int) -> str:
    names = reports[0].class_names
    name = str(given)
    if isinstance(given, int | np.integer) and 0 <= given < len(names):
        name = names[int(given)]
        if str(given) in names and str(given) != name:
            raise ValueError(
                f"class_name={given} can mean the class {str(given)!r}, or the class {name!r} with that index. "
                "Pass the name as text."
            )
    for report in reports:
        if name not in report.class_names:
            raise ValueError(f"The report has no class {given!r}. It has {listed(report.class_names, 20)}.")
        if TASK_DISPLAYS[report.task].has_positive_class and name != report.class_names[1]:
            raise ValueError(
                f"The curves of a binary task describe its positive class, which is {report.class_names[1]!r} and "
                f"not {name!r}. Leave out class_name."
            )
    return name
