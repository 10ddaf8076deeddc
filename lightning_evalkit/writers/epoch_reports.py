"""The reports of one validation, test or training epoch, with their place in the run."""

from collections.abc import Iterator
from dataclasses import dataclass

from lightning_evalkit.dashboard.origin import Origin
from lightning_evalkit.report import Conditions, Report
from lightning_evalkit.report.table_model import Table
from lightning_evalkit.report.tables import condition_table, curve_tables, detailed_tables
from lightning_evalkit.writers.names import key_part
from lightning_evalkit.writers.paths import file_names, key_to_path

# For loggers that show long tables well.
MAX_TABLE_ROWS = 1000


@dataclass(frozen=True)
class LoaderReport:
    """The report of one loader.

    Attributes:
        key: The start of its tags and keys: `val`, or `val/<loader>` if the stage has several loaders.
        folder: The key as a relative path. The two differ only where the key would be no good path.
        loader: The loader's name, if the stage has several loaders.
        report: The report.
    """

    key: str
    folder: str
    loader: str | None
    report: Report


@dataclass(frozen=True)
class LoggedTable:
    """A table, and where it goes.

    Attributes:
        key: Its tag or key, such as `val/class_table` or `val/noisy/slice_table/site`.
        folder: The folder of its loader, or of the stage for the table that compares the loaders.
        file_stem: Its path within an evaluation's folder, without an extension, such as `slice_table/site`.
        table: The table.
    """

    key: str
    folder: str
    file_stem: str
    table: Table


@dataclass(frozen=True)
class StageReports:
    """What every writer takes: the reports of all loaders of a stage, at one step."""

    reports: Report | Conditions
    stage: str
    step: int
    epoch: int | None
    origin: Origin | None = None

    @property
    def stage_folder(self) -> str:
        return key_to_path(self.stage)

    @property
    def by_loader(self) -> list[LoaderReport]:
        if not isinstance(self.reports, Conditions):
            return [LoaderReport(self.stage, self.stage_folder, None, self.reports)]
        folder_names = file_names(self.reports)
        loader_reports = []
        for name, report in self.reports.items():
            key = f"{self.stage}/{key_part(name)}"
            folder = f"{self.stage_folder}/{folder_names[name]}"
            loader_reports.append(LoaderReport(key, folder, name, report))
        return loader_reports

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
            group_file_names = file_names(loader_report.report.slices)
            for table in tables:
                key = f"{loader_report.key}/{table.name}"
                file_stem = table.name
                if table.group is not None:
                    key += f"/{key_part(table.group)}"
                    file_stem += f"/{group_file_names[table.group]}"
                yield LoggedTable(key, loader_report.folder, file_stem, table)
        if isinstance(self.reports, Conditions) and len(self.reports) > 1:
            table = condition_table(self.reports, detailed=True)
            yield LoggedTable(f"{self.stage}/{table.name}", self.stage_folder, table.name, table)
