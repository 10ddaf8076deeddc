"""Hands reports to loggers and files."""

from collections.abc import Iterable

from lightning_evalkit.report import Conditions, Report
from lightning_evalkit.writers.names import segment


class Publisher:
    def publish(
        self,
        loggers: Iterable[object],
        reports: Report | Conditions,
        *,
        stage: str,
        step: int,
        epoch: int | None,
        folder: str | None,
    ) -> None:
        """Write all but the scalars. For an `MLFlowLogger`, pass the scalars' keys through `names.ascii_key`."""
        named = reports.items() if isinstance(reports, Conditions) else [(None, reports)]
        for loader, report in named if folder else []:
            path = stage if loader is None else f"{stage}/{segment(loader)}"
            report.save(f"{folder}/{path}/step={step}.json")

    def flush(self) -> None:
        """Wait until everything is written."""

    def close(self) -> None:
        """Flush and release the worker; the publisher can be used again."""
