"""Brings results from a spawned or forked process back to its parent, which Lightning does not."""

import json
import os
import shutil
import tempfile
import uuid
import weakref
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from lightning_evalkit.report import Conditions, Report
from lightning_evalkit.report.storage import write_atomically

Reports = dict[str, Report | Conditions]


class Handover:
    """A folder that the parent names in advance, since no hook of a callback runs there.

    It exists only after a spawned run, and goes with the parent's callback.
    """

    def __init__(self) -> None:
        self._folder = Path(tempfile.gettempdir(), f"lightning-evalkit-{uuid.uuid4().hex}")
        self._seen: str | None = None
        weakref.finalize(self, _remove, self._folder, os.getpid())

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Only a process that is being started answers to this folder; any other copy gets its own."""
        return type(self), (), vars(self) if get_spawning_popen() is not None else None

    def send(self, reports: Reports, thresholds: dict[str, Any]) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        loaders = {}
        for stage, own in reports.items():
            loaders[stage] = list(own) if isinstance(own, Conditions) else None
            for index, report in enumerate(own.values() if isinstance(own, Conditions) else [own]):
                report.save(self._folder / f"{stage}-{index}.json")
        self._seen = uuid.uuid4().hex
        index_file = {"run": self._seen, "loaders": loaders, "thresholds": thresholds}
        write_atomically(self._folder / "index.json", json.dumps(index_file).encode())

    def receive(self) -> tuple[Reports, dict[str, Any]] | None:
        """What a child has sent since the last call."""
        try:
            sent = json.loads((self._folder / "index.json").read_bytes())
        except FileNotFoundError:
            return None
        if sent["run"] == self._seen:
            return None
        reports: Reports = {}
        for stage, names in sent["loaders"].items():
            loaded = [Report.load(self._folder / f"{stage}-{i}.json") for i in range(len(names or [stage]))]
            reports[stage] = Conditions(zip(names, loaded, strict=True)) if names else loaded[0]
        self._seen = sent["run"]
        return reports, sent["thresholds"]


def _remove(folder: Path, parent: int) -> None:
    if os.getpid() == parent:
        shutil.rmtree(folder, ignore_errors=True)
