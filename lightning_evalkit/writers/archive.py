"""The JSON reports beside the logs."""

from dataclasses import replace

from lightning_evalkit.messages import warn
from lightning_evalkit.report import Report
from lightning_evalkit.writers.files import unused_path
from lightning_evalkit.writers.publication import Publication

# Predictions and curves can take hundreds of megabytes an epoch; the rest of a report is small.
MOST_BULK_BYTES = 512 * 2**20


class Archive:
    """Saves every report. Once a run's predictions and curves pass the limit, only the last ones are kept."""

    def __init__(self) -> None:
        self._bulk = 0
        # By folder and key: the newest report whose file lacks its bulk.
        self._abridged: dict[str, tuple[str, Report]] = {}

    def add(self, publication: Publication, folder: str) -> None:
        for entry in publication.entries:
            series, report = f"{folder}/reports/{entry.key}", entry.report
            path = unused_path(f"{series}/{publication.moment}", ".json")
            if self._bulk < MOST_BULK_BYTES:
                report.save(path)
                self._bulk += _bulk_bytes(report)
                continue
            note = (
                f"Predictions and curves in this run's report files passed {MOST_BULK_BYTES / 2**20:,.0f} "
                "MiB, so later files leave them out, except the last of each stage and loader. To keep "
                "another, call report.save(path)."
            )
            lean = replace(report, predictions=None, curves={}, notes={**report.notes, "abridged": note})
            lean.save(path)
            first = not self._abridged
            self._abridged[series] = path, report
            if first:
                warn(note)

    def finish(self) -> None:
        pending, self._abridged, self._bulk = self._abridged, {}, 0
        for path, report in pending.values():
            report.save(path)


def _bulk_bytes(report: Report) -> int:
    parts = [*report.curves.values(), *([report.predictions] if report.predictions else [])]
    return sum(getattr(value, "nbytes", 0) for part in parts for value in vars(part).values())
