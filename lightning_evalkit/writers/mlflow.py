"""Reports as the artifacts of an MLflow run."""

import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning_evalkit.writers.figures.gallery import figures
from lightning_evalkit.writers.files import csv_files, unused_path
from lightning_evalkit.writers.publication import Publication
from lightning_evalkit.writers.selection import PR, ROC
from lightning_evalkit.writers.tables import MOST_ROWS

ROOT = "evalkit"


class MlflowRun:
    """MLflow's file store fails when one thread reads a run while another logs a new metric to it.

    Most of the client's calls read the run. So only the jobs from `prepare` may leave the training thread.
    """

    def __init__(self, client: Any, run_id: str) -> None:
        self._client, self._run_id = client, run_id
        self._folders: dict[str, set[str]] = {}
        self._latest: dict[str, Publication] = {}

    def prepare(self, publication: Publication) -> list[Callable[[], None]]:
        first = not self._latest
        self._latest[publication.stage] = publication
        keys = {publication.stage, *(entry.key for entry in publication.entries)}
        folders = {key: self._new_folder(key, publication) for key in keys}
        if not first:
            return [partial(self._upload, publication, folders)]
        # The first upload reads the run to find its artifact store.
        self._upload(publication, folders)
        return []

    def finish(self) -> None:
        """Log each stage's last tables as MLflow tables.

        Not every epoch's: MLflow rewrites a whole table to add rows, and can list only so many tables.
        """
        # MLflow's tables need pandas, which mlflow-skinny does not install.
        for publication in self._latest.values() if find_spec("pandas") else ():
            for key, table in publication.tables(MOST_ROWS):
                columns = dict(zip(table.columns, map(list, zip(*table.rows, strict=True)), strict=True))
                columns["step"] = [publication.step] * len(table.rows)
                self._client.log_table(self._run_id, columns, f"{ROOT}/{key}/{table.name}.json")

    def _new_folder(self, key: str, publication: Publication) -> str:
        if key not in self._folders:
            listed = self._client.list_artifacts(self._run_id, f"{ROOT}/{key}")
            self._folders[key] = {artifact.path for artifact in listed}
        folder = unused_path(f"{ROOT}/{key}/{publication.moment}", taken=self._folders[key].__contains__)
        self._folders[key].add(folder)
        return folder

    def _upload(self, publication: Publication, folders: dict[str, str]) -> None:
        with tempfile.TemporaryDirectory() as staging:
            for key, name, content in _files(publication):
                path = Path(staging, folders[key], name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            self._client.log_artifacts(self._run_id, str(Path(staging, ROOT)), ROOT)


def _files(publication: Publication) -> list[tuple[str, str, bytes]]:
    return csv_files(publication) + [
        (entry.key, f"{name}.png", png)
        for entry in publication.entries
        for name, png in figures(entry.report, [ROC, PR])
    ]
