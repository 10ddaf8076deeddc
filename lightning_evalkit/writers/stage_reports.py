"""The reports of one validation, test or training epoch, with their place in the run."""

from collections.abc import Iterator
from dataclasses import dataclass

from lightning_evalkit.report import Conditions, Report
from lightning_evalkit.report.table_model import Table
from lightning_evalkit.report.tables import condition_table, curve_tables, detailed_tables
from lightning_evalkit.writers.names import segment

# For loggers that show long tables well.
MAX_TABLE_ROWS = 1000


@dataclass(frozen=True)
class LoaderReport:
    """The report of one loader.

    Attributes:
        key: The start of its tags and keys: `val`, or `val/<loader>` if the stage has several loaders.
        loader: The loader's name, if the stage has several loaders.
        report: The report.
    """

    key: str
    loader: str | None
    report: Report


@dataclass(frozen=True)
class LoggedTable:
    """A table, and where it goes.

    Attributes:
        key: The key of its loader, or of the stage for the table that compares the loaders.
        name: The rest of the table's key, such as `class_table` or `slice_table/site`.
        table: The table.
    """

    key: str
    name: str
    table: Table


@dataclass(frozen=True)
class StageReports:
    """What every writer takes: the reports of all loaders of a stage, at one step."""

    reports: Report | Conditions
    stage: str
    step: int
    epoch: int | None

    @property
    def by_loader(self) -> list[LoaderReport]:
        if not isinstance(self.reports, Conditions):
            return [LoaderReport(self.stage, None, self.reports)]
        return [LoaderReport(f"{self.stage}/{segment(name)}", name, report) for name, report in self.reports.items()]

    @property
    def file_stem(self) -> str:
        """The name of this evaluation's file or folder, in the style of a checkpoint's name."""
        if self.epoch is None:
            return f"step={self.step}"
        return f"epoch={self.epoch}-step={self.step}"

    def tables(self, max_rows: int = MAX_TABLE_ROWS, *, with_curves: bool = False) -> Iterator[LoggedTable]:
        """The tables of each loader, and then the one that compares the loaders."""
        for loader_report in self.by_loader:
            tables = detailed_tables(loader_report.report, max_rows)
            if with_curves:
                tables += curve_tables(loader_report.report)
            for table in tables:
                yield LoggedTable(loader_report.key, _table_name(table), table)
        if isinstance(self.reports, Conditions) and len(self.reports) > 1:
            table = condition_table(self.reports, detailed=True)
            yield LoggedTable(self.stage, table.name, table)


def _table_name(table: Table) -> str:
    if table.group is None:
        return table.name
    return f"{table.name}/{segment(table.group)}"
