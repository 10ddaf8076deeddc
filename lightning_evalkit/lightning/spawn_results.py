"""Brings the results of a process of `ddp_spawn` or `ddp_fork` back to its parent, which Lightning does not do."""

import json
import os
import shutil
import tempfile
import uuid
import weakref
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from lightning_evalkit.lightning.results import LatestResults, ReportsByStage
from lightning_evalkit.report import Conditions, Report
from lightning_evalkit.report.file_io import write_atomically


class SpawnFolder:
    """A temporary folder that the child writes and the parent reads.

    The parent chooses the path in advance, because no hook of a callback runs there. The folder exists only after
    a spawned run, and is removed together with the parent's callback.
    """

    def __init__(self) -> None:
        self._folder = Path(tempfile.gettempdir(), f"lightning-evalkit-{uuid.uuid4().hex}")
        # The run whose results this process already has.
        self._last_run_id: str | None = None
        weakref.finalize(self, _remove_in_parent, self._folder, os.getpid())

    def __reduce__(self) -> str | tuple[Any, ...]:
        """The copy for a new process keeps the folder. Any other copy gets a new one."""
        is_spawning = get_spawning_popen() is not None
        state = vars(self) if is_spawning else None
        return type(self), (), state

    def send(self, results: LatestResults) -> None:
        """Write the results, in the child. The index comes last, so the parent never reads half of them."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        loader_names: dict[str, list[str] | None] = {}
        for stage, reports in results.reports.items():
            if isinstance(reports, Conditions):
                loader_names[stage] = list(reports)
                for position, report in enumerate(reports.values()):
                    report.save(self._report_path(stage, position))
            else:
                loader_names[stage] = None
                reports.save(self._report_path(stage, 0))
        self._last_run_id = uuid.uuid4().hex
        index = {"run": self._last_run_id, "loaders": loader_names, "thresholds": results.thresholds.for_parent()}
        write_atomically(self._folder / "index.json", json.dumps(index).encode())

    def receive_into(self, results: LatestResults) -> None:
        """Replace `results` by what a child has sent since the last call, if it has sent anything."""
        try:
            index = json.loads((self._folder / "index.json").read_bytes())
        except FileNotFoundError:
            return
        if index["run"] == self._last_run_id:
            return
        reports: ReportsByStage = {}
        for stage, names in index["loaders"].items():
            if names:
                loaded = [Report.load(self._report_path(stage, position)) for position in range(len(names))]
                reports[stage] = Conditions(zip(names, loaded, strict=True))
            else:
                reports[stage] = Report.load(self._report_path(stage, 0))
        self._last_run_id = index["run"]
        results.reports = reports
        results.thresholds.set_from_child(index["thresholds"])

    def _report_path(self, stage: str, position: int) -> Path:
        return self._folder / f"{stage}-{position}.json"


def _remove_in_parent(folder: Path, parent_pid: int) -> None:
    if os.getpid() == parent_pid:
        shutil.rmtree(folder, ignore_errors=True)
