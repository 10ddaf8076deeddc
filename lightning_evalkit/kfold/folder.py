"""The folder of a cross-validation: what it was started with, and the folds that are finished."""

import hashlib
import inspect
import itertools
import json
from collections.abc import Mapping
from enum import Enum
from os import PathLike, fspath
from typing import Any

import numpy as np
import torch

from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.report import Report
from lightning_evalkit.report.storage import read_bytes, write_atomically

FORMAT = "lightning-evalkit-cross-validation"
VERSION = 1
DEFAULT_ROOT = "lightning_logs"


class Folder:
    """All ranks open it, with no collective: the `ddp` launcher starts them before any process group exists.

    They agree because a fold is finished only after all have joined it, and all leave it through a barrier.
    """

    def __init__(self, path: str, settings: dict[str, Any]) -> None:
        self.path = path.rstrip("/")
        self._settings = settings
        self._manifest = f"{self.path}/manifest.json"

    @classmethod
    def open(cls, path: str | PathLike[str] | None, settings: dict[str, Any]) -> "Folder":
        """With no path: an unfinished run with these settings, else a new folder."""
        settings = describe(settings)
        if path is not None:
            return cls(fspath(path), settings)
        folders = (cls(f"{DEFAULT_ROOT}/cross_validation_{n}", settings) for n in itertools.count())
        return next(folder for folder in folders if folder._has_room())

    def _has_room(self) -> bool:
        try:
            stored = self._read()
        except ValueError:
            return False
        return stored is None or (stored["settings"] == self._settings and len(self.finished()) < self._settings["k"])

    def fold_path(self, fold: int) -> str:
        return f"{self.path}/fold_{fold}"

    def finished(self) -> dict[int, Report]:
        """The saved folds. Refuses them if they were made with other settings."""
        stored = self._read()
        reports = {}
        for fold in range(stored["settings"]["k"] if stored else self._settings["k"]):
            try:
                reports[fold] = self.load(fold)
            except FileNotFoundError:
                continue
        if reports and stored is None:
            raise ValueError(f"{self.path} holds folds but no manifest.json. Delete it, or give another log_dir.")
        if reports and stored:
            self._refuse_changes(stored["settings"], self._settings)
        return reports

    def check_training(self, training: dict[str, Any]) -> None:
        """Refuses a model or Trainer that is not like those of the finished folds."""
        if stored := self._read():
            self._refuse_changes(stored["training"], training)

    def begin(self, training: dict[str, Any]) -> None:
        """Until a fold is finished there is nothing to mix up, so the settings may be written anew."""
        manifest = {"format": FORMAT, "version": VERSION, "settings": self._settings, "training": training}
        write_atomically(self._manifest, json.dumps(manifest, indent=1).encode())

    def save(self, fold: int, report: Report) -> None:
        report.save(f"{self.fold_path(fold)}/report.json")

    def load(self, fold: int) -> Report:
        return Report.load(f"{self.fold_path(fold)}/report.json")

    def _read(self) -> dict[str, Any] | None:
        try:
            stored = json.loads(read_bytes(self._manifest))
            version = stored["version"]
            if stored["format"] == FORMAT and version == VERSION:
                if isinstance(stored["settings"]["k"], int) and isinstance(stored["training"], dict):
                    return stored
                raise TypeError
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            version = None
        if isinstance(version, int) and version > VERSION:
            raise ValueError(
                f"{self._manifest} has format version {version}, newer than the version {VERSION} that this "
                "release reads. Upgrade lightning-evalkit, or give another log_dir."
            )
        raise ValueError(f"{self._manifest} is damaged, or not ours. Restore it, or give another log_dir.")

    def _refuse_changes(self, then: dict[str, Any], now: dict[str, Any]) -> None:
        changes = [
            f"{name} was {then.get(name, 'not given')!r} and is now {now.get(name, 'not given')!r}"
            for name in {**then, **now}
            if then.get(name) != now.get(name)
        ]
        if changes:
            raise ValueError(
                f"{self.path} holds folds of another cross-validation: {'; '.join(changes)}. To resume, call "
                "as before. To start anew, give another log_dir or delete that folder."
            )


def describe_training(model: Any, trainer_options: dict[str, Any]) -> dict[str, Any]:
    """What is known only once a fold is set up. The Trainer's objects stay out: they may name the fold."""
    plain = {f"trainer.{k}": v for k, v in trainer_options.items() if isinstance(v, int | float | str)}
    shapes = [None if torch.nn.parameter.is_lazy(p) else list(p.shape) for p in model.parameters()]
    hyperparameters = {f"hparams.{name}": value for name, value in model.hparams.items()}
    return describe({"shapes of the parameters": _digest(json.dumps(shapes).encode()), **hyperparameters, **plain})


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()[:16]}"


def describe(value: Any, depth: int = 6) -> Any:
    """A value as JSON that is the same in every process. An object is its class and constructor arguments."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray):
        return _digest(json.dumps(describe(value.tolist()) if value.dtype == object else value.tolist()).encode())
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Enum | PathLike) or (isinstance(value, float) and not np.isfinite(value)):
        return str(value)
    if value is None or isinstance(value, int | float | str):
        return value
    if inspect.isroutine(value) or inspect.isclass(value):
        return getattr(value, "__qualname__", type(value).__name__)
    if depth == 0:
        return type(value).__name__
    if isinstance(value, Mapping):
        return {str(key): describe(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item, depth - 1) for item in value]
    held = getattr(value, "__dict__", {})
    given = describe(value.constructor_arguments()) if isinstance(value, Metric) else {}
    arguments = [name for name in inspect.signature(type(value).__init__).parameters if name in held]
    return {"class": type(value).__name__, **given, **{name: describe(held[name], depth - 1) for name in arguments}}
