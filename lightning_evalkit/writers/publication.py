"""A report, with its place in a run."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from lightning_evalkit.report import Conditions, Report
from lightning_evalkit.writers.names import segment
from lightning_evalkit.writers.tables import Table, conditions_table, point_tables, tables


@dataclass(frozen=True)
class Entry:
    """One loader's report. `key` is what its tags and paths start with: `val`, or `val/<loader>`."""

    key: str
    loader: str | None
    report: Report


@dataclass(frozen=True)
class Publication:
    """All that one pass over the loaders of a stage found."""

    reports: Report | Conditions
    stage: str
    step: int
    epoch: int | None

    @property
    def entries(self) -> list[Entry]:
        if isinstance(self.reports, Conditions):
            return [Entry(f"{self.stage}/{segment(n)}", n, report) for n, report in self.reports.items()]
        return [Entry(self.stage, None, self.reports)]

    @property
    def moment(self) -> str:
        """As in the name of a checkpoint."""
        return f"step={self.step}" if self.epoch is None else f"epoch={self.epoch}-step={self.step}"

    def tables(self, most: int, *, points: bool = False) -> Iterator[tuple[str, Table]]:
        """Each table with the key of its stage or loader."""
        for entry in self.entries:
            found = chain(tables(entry.report, most), point_tables(entry.report) if points else ())
            yield from ((entry.key, table) for table in found)
        if isinstance(self.reports, Conditions) and len(self.reports) > 1:
            yield self.stage, conditions_table(self.reports)
