"""Reports as the artifacts of an MLflow run."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning_evalkit.writers.csv_tables import table_csv
from lightning_evalkit.writers.curve_types import PRECISION_RECALL, ROC
from lightning_evalkit.writers.epoch_reports import StageReports
from lightning_evalkit.writers.figures.report_figures import draw_figures
from lightning_evalkit.writers.paths import unused_path

_ROOT_FOLDER = "evalkit"


class MlflowWriter:
    """Writes the artifacts of one run.

    MLflow's file store fails if one thread reads a run while another logs a new metric to it, and nearly every call
    of the client reads the run. So only the function that `prepare` returns may run outside the training thread.
    """

    def __init__(self, client: Any, run_id: str) -> None:
        self._client = client
        self._run_id = run_id
        self._subfolders_by_folder: dict[str, set[str]] = {}
        self._latest_by_stage: dict[str, StageReports] = {}
        self._logged_tables: set[str] = set()

    def prepare(self, stage_reports: StageReports) -> Callable[[], None] | None:
        """Choose the folders. Returns the function that uploads the files, or None if they are uploaded already."""
        is_first_upload = not self._latest_by_stage
        self._latest_by_stage[stage_reports.stage] = stage_reports
        parents = {stage_reports.stage_folder, *(loader_report.folder for loader_report in stage_reports.by_loader)}
        folders = {name: self._new_subfolder(f"{_ROOT_FOLDER}/{name}", stage_reports.file_stem) for name in parents}
        upload = partial(self._upload, stage_reports, folders)
        if is_first_upload:
            # The first upload reads the run to find its artifact store.
            upload()
            return None
        return upload

    def finish(self) -> None:
        """Log the last tables of each stage as MLflow tables.

        This is not done in every epoch. MLflow rewrites a whole table to add rows, and can list only so many tables.
        """
        # MLflow's tables need pandas, which mlflow-skinny does not install.
        if find_spec("pandas") is None:
            return
        for stage_reports in self._latest_by_stage.values():
            for logged in stage_reports.tables():
                path = f"{_ROOT_FOLDER}/{logged.folder}/{logged.file_stem}.json"
                # After Ctrl-C this runs a second time, and MLflow would add the rows again.
                if path in self._logged_tables:
                    continue
                columns = {column.name: column.values for column in logged.table.columns}
                columns["step"] = [stage_reports.step] * logged.table.num_rows
                self._client.log_table(self._run_id, columns, path)
                self._logged_tables.add(path)

    def _new_subfolder(self, folder: str, name: str) -> str:
        if folder not in self._subfolders_by_folder:
            artifacts = self._client.list_artifacts(self._run_id, folder)
            self._subfolders_by_folder[folder] = {artifact.path for artifact in artifacts}
        subfolders = self._subfolders_by_folder[folder]
        subfolder = unused_path(f"{folder}/{name}", is_taken=lambda path: path in subfolders)
        subfolders.add(subfolder)
        return subfolder

    def _upload(self, stage_reports: StageReports, folders: dict[str, str]) -> None:
        with tempfile.TemporaryDirectory() as temporary_folder:
            for relative_path, content in _files(stage_reports, folders):
                path = Path(temporary_folder, relative_path)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            self._client.log_artifacts(self._run_id, str(Path(temporary_folder, _ROOT_FOLDER)), _ROOT_FOLDER)


def _files(stage_reports: StageReports, folders: dict[str, str]) -> Iterator[tuple[str, bytes]]:
    """The path and the content of each table and each figure."""
    for logged in stage_reports.tables(with_curves=True):
        yield f"{folders[logged.folder]}/{logged.file_stem}.csv", table_csv(logged.table)
    for loader_report in stage_reports.by_loader:
        for name, png in draw_figures(loader_report.report, [ROC, PRECISION_RECALL]):
            yield f"{folders[loader_report.folder]}/{name}.png", png
