"""Saves each report as a JSON file beside the logs."""

from dataclasses import replace

from lightning_evalkit.messages import warn
from lightning_evalkit.report import Report, codes
from lightning_evalkit.writers.epoch_reports import StageReports
from lightning_evalkit.writers.paths import unused_path

# Predictions, curves and thumbnails can take hundreds of megabytes in each epoch. The rest of a report is small.
MAX_ARRAY_BYTES_PER_RUN = 512 * 2**20


class ReportFileWriter:
    """Saves every report of a run.

    Once the saved predictions, curves and thumbnails pass the limit, later files leave them out. When the run ends,
    the last file of each stage and loader gets them back.
    """

    def __init__(self) -> None:
        self._saved_array_bytes = 0
        # For each folder, the path and the whole report of the newest file that was saved without its arrays.
        self._last_shortened: dict[str, tuple[str, Report]] = {}

    def write(self, stage_reports: StageReports, log_folder: str) -> None:
        for loader_report in stage_reports.by_loader:
            report = loader_report.report
            folder = f"{log_folder}/reports/{loader_report.folder}"
            path = unused_path(f"{folder}/{stage_reports.file_stem}", ".json")
            if self._saved_array_bytes < MAX_ARRAY_BYTES_PER_RUN:
                report.save(path)
                self._saved_array_bytes += _array_bytes(report)
            else:
                self._save_without_arrays(report, folder, path)

    def finish(self) -> None:
        """Complete the last files, and get ready for another run."""
        last_shortened = self._last_shortened
        self._last_shortened = {}
        self._saved_array_bytes = 0
        for path, report in last_shortened.values():
            report.save(path)

    def _save_without_arrays(self, report: Report, folder: str, path: str) -> None:
        note = (
            "The predictions, curves and thumbnails in this run's report files have passed "
            f"{MAX_ARRAY_BYTES_PER_RUN / 2**20:,.0f} MiB. To save disk space, later files leave them out, except the "
            "last file of each stage and loader. To keep another report whole, call report.save(path)."
        )
        notes = {**report.notes, codes.ABRIDGED: note}
        mistakes = [replace(mistake, image=None) for mistake in report.mistakes]
        replace(report, predictions=None, curves={}, mistakes=mistakes, notes=notes).save(path)
        is_first = not self._last_shortened
        self._last_shortened[folder] = (path, report)
        if is_first:
            warn(note)


def _array_bytes(report: Report) -> int:
    """The size of a report's curves, predictions and thumbnails."""
    parts: list[object] = list(report.curves.values())
    if report.predictions is not None:
        parts.append(report.predictions)
    total = sum(len(mistake.image or b"") for mistake in report.mistakes)
    for part in parts:
        total += sum(getattr(value, "nbytes", 0) for value in vars(part).values())
    return total
